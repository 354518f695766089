"""Validate a saved cache, jkv's or MLX's, and show what it holds."""

import argparse
import collections
import json
from pathlib import Path

from jkv.cli.common import printable
from jkv.mlx import layouts, reading
from jkv.saving import files
from jkv.saving.container import Limits, Reader
from jkv.saving.description import Layer, State
from jkv.spec.layer import value_dim_of
from jkv.units import size_text, table_text


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path)


def run(options: argparse.Namespace) -> None:
    with options.file.open("rb") as file:
        reader = Reader(file, Limits())
        if layouts.is_mlx(reader):
            entries, metadata = layouts.parse(reader, Limits())
            layers: list[Layer | State] = [layer for layer, _ in reading.examine(reader, entries).values()]
            kind = f"MLX prompt cache, without checksums; {len(entries)} layers, {len(entries) - len(layers)} empty"
        else:
            description = files.examine(reader, Limits())
            files.verify(reader)
            layers, metadata = description.layers, description.metadata
            kind = f"jkv cache, version {reader.metadata['version']}, checksums correct; {len(layers)} layers"
    rows = [["layer", "retention", "keys", "values", "heads x dim", "lengths", "bytes of each"]]
    alike = collections.defaultdict(list)
    for layer in layers:
        nbytes = sum(tensor.nbytes for tensor in layer.tensors().values())
        alike[*_cells(layer), size_text(nbytes)].append(_shown(layer.name)[1:-1])
    for cells, names in alike.items():
        listed = ", ".join(names) if len(names) < 5 else f"{names[0]}, {names[1]} ... {names[-1]} ({len(names)})"
        rows.append([listed, *cells])
    print(printable(f"{options.file}: {kind}; {size_text(reader.size)}"))
    print(table_text(rows, left=4))
    for key, value in metadata.items():
        print(f"{_shown(key)}: {_shown(value)}")


def _cells(layer: Layer | State) -> list[str]:
    if isinstance(layer, State):
        return ["recurrent state", str(layer.tensors()["state"]), "", "", ""]
    spec = layer.spec
    values = f"the first {value_dim_of(spec)} of each key" if spec.latent else spec.value_format
    cells = (spec.retention, spec.key_format, values, f"{spec.num_kv_heads} x {spec.head_dim}")
    dropped = f", and {_shown([gaps[0] for gaps in layer.gaps])} dropped" if layer.gaps else ""
    return [*map(str, cells), _shown(layer.lengths) + dropped]


def _shown(value: object) -> str:
    """On one short line, and with nothing that a terminal would obey."""
    text = json.dumps(value, ensure_ascii=False)
    return printable(text if len(text) <= 100 else f"{text[:96]} ...")

"""Compare the presets' memory for a model, from its config.json alone."""

import argparse
import bisect
import collections
from typing import TYPE_CHECKING

import jkv
from jkv import backends
from jkv.cli import common
from jkv.errors import MAX_LENGTH, KVCacheError
from jkv.spec.format import DTYPES
from jkv.units import parse_bytes, size_text, table_text

if TYPE_CHECKING:
    from jkv.models.shapes import Architecture


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_model(parser, "a hub name, a folder or a config.json")
    common.add_presets(parser)
    parser.add_argument("--context", type=common.positive, default=8192, help="tokens a row, such as 32k (default: 8k)")
    parser.add_argument("--batch", type=common.positive, default=1, help="rows (default: 1)")
    parser.add_argument("--budget", type=common.argument(parse_bytes), help="memory, such as 16GiB or 500 MB")
    parser.add_argument("--dtype", choices=DTYPES, default="bfloat16", help="the logical dtype (default: bfloat16)")
    parser.add_argument("--backend", choices=["auto", *backends.BACKENDS], default="auto")


def run(options: argparse.Namespace) -> None:
    from jkv.models.files import read_config
    from jkv.models.shapes import architecture

    model = architecture(read_config(options.model))
    if not model.attention:
        raise KVCacheError(f"{model.name} has no layer with a KV cache", "model")
    layers, rows, refusals = _layers(model, options.context), [], []
    for preset in common.presets(options):
        try:
            rows.append(_row(model, preset, options))
        except KVCacheError as error:  # one preset may not take these dims, or run on this back end
            refusals.append(f"{preset}: {error}")
    if not rows:
        raise KVCacheError(refusals[0], "preset")

    header = ["preset", "total", "bytes", "of logical"]
    settings = f"batch {options.batch}, context {options.context}, {options.dtype}"
    if options.budget is not None:
        header += ["fits", "most tokens", "most rows"]
        settings += f", budget {size_text(options.budget)}"
    print(*layers, settings, "", table_text([header, *rows]), *refusals, sep="\n")


def _layers(model: "Architecture", context: int) -> list[str]:
    lines = []
    for spec, count in collections.Counter(model.specs(context, latent=True)).items():
        if spec.latent:
            held = f"a latent of dim {spec.head_dim}, counted once for keys and values"
        else:
            values = f", with values of dim {spec.value_dim}" if spec.value_dim else ""
            held = f"{spec.num_kv_heads} KV heads of dim {spec.head_dim}{values}"
        lines.append(f"{count} layers: {spec.retention}, {held}")
    if model.recurrent_layers:
        lines.append(f"{model.recurrent_layers} layers: recurrent state of a fixed size, not counted")
    return lines


def _row(model: "Architecture", preset: str, options: argparse.Namespace) -> list[str]:
    def plan(context: int) -> jkv.MemoryPlan:
        specs = [spec.with_preset(preset, options.dtype) for spec in model.specs(context, latent=True)]
        return jkv.plan(specs, options.batch, backend=options.backend)

    own = plan(options.context)
    row = [preset, size_text(own.total_bytes), f"{own.total_bytes:,}", f"{own.total_bytes / own.logical_bytes:.3f}"]
    if options.budget is None:
        return row
    # Past every window, only the global layers grow. Short of that, the windows shrink too.
    window = max((layer.local.span for layer in model.attention if layer.local), default=0)
    tokens = plan(MAX_LENGTH).max_tokens(options.budget)
    if tokens < window:
        tokens = bisect.bisect(range(1, window + 1), options.budget, key=lambda n: plan(n).total_bytes)
    fits = "yes" if own.total_bytes <= options.budget else "no"
    return [*row, fits, "any" if tokens == MAX_LENGTH else f"{tokens:,}", f"{own.max_rows(options.budget):,}"]

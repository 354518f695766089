"""The validation pass: everything that a file must satisfy, checked on the host.

A restore calls these in the order that they stand in, and puts nothing on a device until all have passed.
"""

import contextlib
import dataclasses
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jkv.encodings import ENCODINGS
from jkv.errors import MAX_LENGTH, KVCacheError, expect_type, integer, one_of
from jkv.format import DTYPES, Format
from jkv.operations.create import checked_layout
from jkv.operations.faults import named_layers
from jkv.retention import RETENTIONS, Full
from jkv.saving.container import Tensor, parse_json
from jkv.saving.description import VERSION, Description, Layer
from jkv.saving.limits import Limits, enforce
from jkv.spec import CacheSpec, Exact
from jkv.state.cache import describe
from jkv.state.layout import Layout


@contextlib.contextmanager
def within(place: str) -> Iterator[None]:
    """Says where in the file an error arose."""
    try:
        yield
    except KVCacheError as error:
        raise KVCacheError(f"{place:.100}: {error}", error.field) from None


def parse_description(header: Mapping[str, str], limits: Limits) -> Description:
    if header.get("format") != "jkv":
        hint = "; it looks like one of MLX's, which jkv.mlx.load opens" if "2.0" in header else ""
        raise KVCacheError(f"this is no jkv cache{hint}", "format")
    version = header.get("version", "")
    if re.fullmatch("[1-9][0-9]{0,8}", version) and int(version) > VERSION:
        raise KVCacheError(f"the file has version {version}, newer than {VERSION}; upgrade jkv to open it", "version")
    one_of("version", version, [str(VERSION)])
    text = _members("header", header, ("format", "version", "description"))["description"]
    members = _members("description", parse_json("description", text), ("layers", "tree", "metadata"))
    expect_type("metadata", members["metadata"], dict, "an object")
    enforce(limits, "nesting", max(_depth(members["metadata"]), _depth(members["tree"]) // 2))
    expect_type("layers", members["layers"], list, "a list")
    enforce(limits, "layers", len(members["layers"]))
    layers = []
    for index, layer in enumerate(members["layers"]):
        with within(f"layer {index}"):
            layers.append(_layer(layer))
    tree = _tree(members["tree"])
    if not layers or (tree is not None and jax.tree.leaves(tree) != list(range(len(layers)))):
        raise KVCacheError(f"the tree must name each of the {len(layers)} layers once, and at least one", "tree")
    return Description(layers, tree, members["metadata"])


def _members(field: str, value: Any, names: Collection[str]) -> Any:
    expect_type(field, value, Mapping, "an object")
    if missing := [name for name in names if name not in value]:
        raise KVCacheError(f"{field} lacks {missing[0]}", missing[0])
    if unknown := [name for name in value if name not in names]:
        raise KVCacheError(f"{field} has the unknown field {unknown[0]!r:.80}", field)
    return value


def _depth(value: Any) -> int:
    level, depth = [value], 0
    while level := [node for node in level if isinstance(node, dict | list)]:
        level = [child for node in level for child in (node.values() if isinstance(node, dict) else node)]
        depth += 1
    return depth


def _tree(node: Any) -> Any:
    match node:
        case None:
            return None
        case {"dict": dict(children)} if len(node) == 1:
            return {key: _tree(child) for key, child in children.items()}
        case {"list": list(children)} | {"tuple": list(children)} if len(node) == 1:
            return (list if "list" in node else tuple)(map(_tree, children))
    return integer("tree", node)


def _field_names(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


def _tagged(field: str, value: Any, kinds: Mapping[str, Any]) -> Any:
    expect_type(field, value, dict, "an object")
    kind = kinds[one_of(field, value.get("kind"), kinds)]
    _members(field, value, ["kind", *_field_names(kind)])
    return kind(**{name: value[name] for name in _field_names(kind)})


def _layer(value: Any) -> Layer:
    members = _members("layer", value, _field_names(Layer))
    expect_type("name", members["name"], str, "a string")
    spec = dict(_members("spec", members["spec"], _field_names(CacheSpec)))
    spec["retention"] = _tagged("retention", spec["retention"], RETENTIONS)
    if spec["exact"] is not None:
        spec["exact"] = Exact(**_members("exact", spec["exact"], _field_names(Exact)))
    for field in ("key_format", "value_format"):
        with within(field):
            format = _members(field, spec[field], _field_names(Format))
            dtype = one_of("dtype", format["dtype"], DTYPES)
            spec[field] = Format(dtype, _tagged("encoding", format["encoding"], ENCODINGS))
    layer = Layer(**members | {"spec": CacheSpec(**spec)})
    check_counters(layer)
    return layer


def check_counters(layer: Layer) -> None:
    """Lengths against the capacity, and what each row holds against what its next query needs."""
    layout = Layout(layer.spec, "xla")
    integer("retention", layout.keep + layout.span + layout.recent_slots, 1, MAX_LENGTH)
    for field in ("lengths", "oldest", "oldest_exact"):
        values = getattr(layer, field)
        if not isinstance(values, list) or not values or len(values) != len(layer.lengths):
            raise KVCacheError(f"{field} must list one number for each row, got {values!r:.80}", field)
    for row, (length, oldest, oldest_exact) in enumerate(zip(layer.lengths, layer.oldest, layer.oldest_exact)):
        with within(f"row {row}"):
            integer("lengths", length, 0, layout.max_length)
            needed = max(layer.spec.retention.first_visible(length), layout.keep)
            integer("oldest", oldest, max(length - layout.span, 0), min(needed, length))
            integer("oldest_exact", oldest_exact, max(length - layout.recent_slots, 0), length)


def check_tensors(expected: Mapping[str, Tensor], actual: Mapping[str, Tensor]) -> None:
    """Counts, dtypes and shapes. Keys and values agree because both agree with the description."""
    for name in sorted(expected.keys() | actual.keys()):
        if expected.get(name) != actual.get(name):
            wanted, found = (each.get(name) or "no such tensor" for each in (expected, actual))
            raise _tensor_error(name, f"expected {wanted}, got {found}")


def check_checksum(name: str, stored: Any, computed: Any) -> None:
    if stored != computed:
        raise _tensor_error(name, "the checksum does not match; the file is damaged")


def check_statistic(name: str, values: np.ndarray) -> None:
    if not np.isfinite(values).all() or (name.endswith("key_scale") and values.min() <= 0):
        raise _tensor_error(name, "a calibration must be finite, with a positive key_scale")


def _tensor_error(name: str, cause: str) -> KVCacheError:
    layer, _, field = name.partition(".")
    place = f"layer {layer}, {field}" if layer.isdecimal() and field else name
    return KVCacheError(f"{place:.100}: {cause}", name)


def choose_layouts(layers: list[Layer], like: Any, backend: str, limits: Limits) -> list[Layout]:
    """The layout that each layer is restored to: `like`'s if they agree, else its own within the limits."""
    if like is None:
        layouts = []
        for index, layer in enumerate(layers):
            with within(f"layer {index}"):
                layouts.append(checked_layout(layer.spec, backend, None))
        needed = (describe(layout, len(layer.lengths)).nbytes for layer, layout in zip(layers, layouts))
        enforce(limits, "memory_bytes", sum(needed))
        return layouts

    targets = layers_of(like)
    if len(targets) != len(layers):
        raise KVCacheError(f"the file has {len(layers)} layers, and like has {len(targets)}", "layers")
    saved_names, wanted_names = [layer.name for layer in layers], [name for name, *_ in targets]
    if saved_names != wanted_names and all(re.search(r"[^\d.]", "".join(n)) for n in (saved_names, wanted_names)):
        saved, wanted = next(pair for pair in zip(saved_names, wanted_names) if pair[0] != pair[1])
        raise KVCacheError(f"the file has layer {saved!r:.80} where like has {wanted!r}", "tree")
    for layer, (name, cache, _) in zip(layers, targets):
        with within(f"layer {name}"):
            check_like(layer, cache, backend)
    return [cache._layout for _, cache, _ in targets]


def layers_of(caches: Any) -> list[tuple[str, Any, tuple[int, ...]]]:
    """Each layer's name, its cache, and its index in that cache's stack."""
    return [
        (".".join([name.removeprefix("layer "), *map(str, index)]), cache, index)
        for name, cache in named_layers(caches).items()
        for index in np.ndindex(cache.lengths.shape[:-1])
    ]


def check_like(layer: Layer, cache: Any, backend: str) -> None:
    if cache._table is not None:
        raise KVCacheError("like is paged; load without it, and insert the rows into their pages", "like")
    one_of("backend", backend, dict.fromkeys(("auto", cache.backend)))
    if len(layer.lengths) != cache.lengths.shape[-1]:
        rows = f"the file has {len(layer.lengths)} rows, and like has {cache.lengths.shape[-1]}"
        raise KVCacheError(rows, "batch_size")
    for field, saved in vars(layer.spec).items():
        wanted = getattr(cache.spec, field)
        if isinstance(saved, Full) and isinstance(wanted, Full):
            if max(layer.lengths) > wanted.capacity:
                raise KVCacheError(f"{max(layer.lengths)} tokens do not fit like's {wanted}", "capacity")
        elif saved != wanted:
            raise KVCacheError(f"the file has {field} {saved}, and like has {wanted}", field)

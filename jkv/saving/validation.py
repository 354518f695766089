"""The validation pass: everything that a file must satisfy, checked on the host.

A restore calls these in the order that they stand in, and puts nothing on a device until all have passed.
"""

import contextlib
import dataclasses
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jkv.cache.kvcache import is_cache, layout_of, table_of
from jkv.cache.layout import Layout
from jkv.cache.leaves import abstract_cache
from jkv.calibration import learning
from jkv.calibration.given import QUERY_AXES
from jkv.create.empty import choose_layout
from jkv.errors import MAX_LENGTH, KVCacheError, expect_type, integer, one_of
from jkv.saving import container, migration, registry
from jkv.saving.container import Limits, Tensor, enforce, parse_json
from jkv.saving.description import LATER_FIELDS, VERSIONS, Description, Layer, State
from jkv.saving.pairing import Spot
from jkv.spec.format import DTYPES, Format
from jkv.spec.layer import CacheSpec, Exact
from jkv.spec.reach import Reach
from jkv.spec.retention import RETENTIONS, Full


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
    if re.fullmatch("[1-9][0-9]{0,8}", version) and int(version) > (newest := VERSIONS[-1]):
        raise KVCacheError(f"the file has version {version}, newer than {newest}; upgrade jkv to open it", "version")
    one_of("version", version, list(map(str, VERSIONS)))
    text = _members("header", header, ("format", "version", "description"))["description"]
    members = _members("description", parse_json("description", text), ("layers", "tree", "metadata"))
    expect_type("metadata", members["metadata"], dict, "an object")
    enforce(limits, "nesting", max(_depth(members["metadata"]), _depth(members["tree"]) // 2))
    expect_type("layers", members["layers"], list, "a list")
    enforce(limits, "layers", len(members["layers"]))
    layers = []
    for index, layer in enumerate(members["layers"]):
        with within(f"layer {index}"):
            layers.append(_state(layer) if isinstance(layer, dict) and "shape" in layer else _layer(layer))
            if layers[-1].version > int(version):
                raise KVCacheError(f"it needs version {layers[-1].version}, and the file has {version}", "version")
    layers = [migration.upgraded(layer) if isinstance(layer, Layer) else layer for layer in layers]
    tree = _tree(members["tree"])
    if not any(isinstance(layer, Layer) for layer in layers) or (
        tree is not None and jax.tree.leaves(tree) != list(range(len(layers)))
    ):
        raise KVCacheError(f"the tree must name each of the {len(layers)} layers once, and at least one cache", "tree")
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


def _tagged(field: str, value: Any, kinds: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A class, and its arguments."""
    expect_type(field, value, dict, "an object")
    kind = kinds[one_of(field, value.get("kind"), kinds)]
    _members(field, value, ["kind", *_field_names(kind)])
    return kind, {name: value[name] for name in _field_names(kind)}


def _format(field: str, value: Any) -> Format:
    members, known = _members(field, value, _field_names(Format)), registry.known_encodings()
    match members["encoding"]:
        case {"kind": str(name)} if name not in known:
            raise KVCacheError(f"the encoding {name!r:.80} is unknown; see jkv.register_encoding", "encoding")
    encoding = registry.from_fields(*_tagged("encoding", members["encoding"], known))
    return Format(one_of("dtype", members["dtype"], DTYPES), encoding)


def _state(value: Any) -> State:
    members = _members("layer", value, _field_names(State))
    expect_type("name", members["name"], str, "a string")
    dtype, shape = jnp.dtype(one_of("dtype", members["dtype"], container.DTYPES)), members["shape"]
    if dtype != jax.dtypes.canonicalize_dtype(dtype):
        raise KVCacheError(f"its dtype is {dtype}, which needs jax_enable_x64", "dtype")
    if not (isinstance(shape, list) and shape):
        raise KVCacheError(f"shape must list sizes, got {shape!r:.80}", "shape")
    return State(members["name"], dtype, tuple(integer("shape", size) for size in shape))


def _layer(value: Any) -> Layer:
    expect_type("layer", value, dict, "an object")
    members = _members("layer", LATER_FIELDS | value, _field_names(Layer))
    expect_type("name", members["name"], str, "a string")
    expect_type("spec", members["spec"], dict, "an object")
    spec = _members("spec", {"latent": False} | members["spec"], _field_names(CacheSpec))
    retention, arguments = _tagged("retention", spec["retention"], RETENTIONS)
    spec["retention"] = retention(**arguments)
    if spec["exact"] is not None:
        spec["exact"] = Exact(**_members("exact", spec["exact"], _field_names(Exact)))
    for field in ("key_format", "value_format"):
        with within(field):
            spec[field] = _format(field, spec[field])
    layer = Layer(**members | {"spec": CacheSpec(**spec)})
    integer("query_axes", layer.query_axes, 0, QUERY_AXES * layer.spec.key_format.encoding.rotated)
    check_counters(layer)
    _check_calibration(layer)
    if layer.gaps is not None:
        _check_gaps(layer, layer.gaps)
    return layer


def _check_gaps(layer: Layer, gaps: Any) -> None:
    is_listed = isinstance(gaps, list) and all(isinstance(each, list) and len(each) == 2 for each in gaps)
    if not is_listed or len(gaps) != len(layer.lengths) or Reach(layer.spec).is_ring:
        raise KVCacheError(f"gaps must list two numbers for each row of a Full cache, got {gaps!r:.80}", "gaps")
    for length, (dropped, gapless) in zip(layer.lengths, gaps):
        integer("gaps", gapless, 0, length if integer("gaps", dropped, 0, MAX_LENGTH - length) else 0)


def _check_calibration(layer: Layer) -> None:
    reach, is_rotated = Reach(layer.spec), layer.spec.key_format.encoding.rotated
    learns = learning.sample_size(reach) > 0 and not layer.uncalibrated
    allowed = {
        "row_calibrations": is_rotated,
        "own_calibrations": is_rotated,
        "uncalibrated": reach.is_lossy,
        "means": learns,
        "hints": learns and reach.recent_cells > 0,
        "noise": reach.is_lossy,
        "policies": reach.is_lossy,
        "queries": layer.policies and migration.sample_size(layer) > 1,
    }
    for field, is_allowed in allowed.items():
        if (value := getattr(layer, field)) and not is_allowed:
            raise KVCacheError(f"a layer with this spec can have no {field}", field)
        if LATER_FIELDS[field] is False:
            expect_type(field, value, bool, "true or false")
        elif value is not None:
            for number in _for_each_row(field, value, layer):
                integer(field, number, 0, 3 if field == "policies" else 1)


def _for_each_row(field: str, values: Any, layer: Layer) -> list[Any]:
    if not isinstance(values, list) or not values or len(values) != len(layer.lengths):
        raise KVCacheError(f"{field} must list one number for each row, got {values!r:.80}", field)
    return values


def check_counters(layer: Layer) -> None:
    """Lengths against the capacity, and what each row holds against what its next query needs."""
    reach = Reach(layer.spec)
    integer("retention", reach.keep + reach.span + reach.recent_cells, 1, MAX_LENGTH)
    for field in ("lengths", "oldest", "oldest_exact"):
        _for_each_row(field, getattr(layer, field), layer)
    for row, (length, oldest, oldest_exact) in enumerate(zip(layer.lengths, layer.oldest, layer.oldest_exact)):
        with within(f"row {row}"):
            integer("lengths", length, 0, reach.max_length)
            integer("oldest", oldest, reach.oldest_held(length), min(reach.oldest_needed(length), length))
            integer("oldest_exact", oldest_exact, reach.oldest_exact_held(length), length)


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
    if name.endswith("means"):
        values = values.view(jnp.bfloat16)
    if name.endswith("noise") and not np.isfinite(values).all():
        raise _tensor_error(name, "the estimate of noise must be finite")
    if not np.isfinite(values).all() or (name.endswith("key_scale") and values.min() <= 0):
        raise _tensor_error(name, "a calibration must be finite, with a positive key_scale")


def _tensor_error(name: str, cause: str) -> KVCacheError:
    layer, _, field = name.partition(".")
    place = f"layer {layer}, {field}" if layer.isdecimal() and field else name
    return KVCacheError(f"{place:.100}: {cause}", name)


def layouts_for(
    layers: Sequence[Layer | State], spots: list[Spot], backend: str, limits: Limits
) -> list[Layout | None]:
    """That which each layer is restored to: its spot's, or without any its own, within the limits."""
    if spots:
        return _layouts_like(layers, spots, backend)
    layouts: list[Layout | None] = []
    needed = 0
    for index, layer in enumerate(layers):
        if isinstance(layer, State):
            layouts.append(None)
            needed += layer.tensors()["state"].nbytes
            continue
        with within(f"layer {index}"):
            layouts.append(layout := choose_layout(layer.spec, backend, None).calibrating(not layer.uncalibrated))
        needed += abstract_cache(layout, len(layer.lengths)).nbytes
    enforce(limits, "memory_bytes", needed)
    return layouts


def _layouts_like(layers: Sequence[Layer | State], spots: list[Spot], backend: str) -> list[Layout | None]:
    """The layout of each layer's spot, if the two agree."""
    for layer, spot in zip(layers, spots):
        with within(f"layer {spot.name}"):
            check_like(layer, spot.node)
            if is_cache(cache := spot.node):
                if table_of(cache) is not None:
                    raise KVCacheError("like is paged; load without it, and insert the rows into their pages", "like")
                one_of("backend", backend, ("auto", cache.backend))
    return [layout_of(spot.node) if is_cache(spot.node) else None for spot in spots]


def check_like(layer: Layer | State, cache: Any) -> None:
    if isinstance(layer, State) or not is_cache(cache):
        saved = f"{layer.dtype} {layer.shape}" if isinstance(layer, State) else "a cache"
        wanted = "a cache" if is_cache(cache) else f"{jax.dtypes.canonicalize_dtype(cache.dtype)} {cache.shape}"
        if saved != wanted:
            raise KVCacheError(f"the file has {saved}, and like has {wanted}", "like")
        return
    if len(layer.lengths) != cache.lengths.shape[-1]:
        rows = f"the file has {len(layer.lengths)} rows, and like has {cache.lengths.shape[-1]}"
        raise KVCacheError(rows, "batch_size")
    if layer.means and layer.spec.key_format == cache.key_format and not layout_of(cache).sample_size:
        raise KVCacheError("the file's keys have calibrated themselves, and those of like cannot", "calibration")
    for field, saved in vars(layer.spec).items():
        wanted = getattr(cache.spec, field)
        if isinstance(saved, Full) and isinstance(wanted, Full):
            if max(layer.lengths) > wanted.capacity:
                raise KVCacheError(f"{max(layer.lengths)} tokens do not fit like's {wanted}", "capacity")
        elif saved != wanted:
            raise KVCacheError(f"the file has {field} {saved}, and like has {wanted}", field)

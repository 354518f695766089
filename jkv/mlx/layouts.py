"""MLX's three file layouts, reduced to one: for each layer a class, named counters and tensor names.

A is mlx-lm up to 0.31, with counters as text in the metadata. B is mlx-lm from 0.32.2, with counters as
tensors. Swift's is like A, with other counters and flat tensor names.
"""

import dataclasses
import re
from collections.abc import Mapping

from jkv.errors import KVCacheError, integer, one_of
from jkv.saving.container import Limits, Reader, enforce
from jkv.saving.validation import within

PLAIN, QUANTIZED, ROTATING, CHUNKED = "KVCache", "QuantizedKVCache", "RotatingKVCache", "ChunkedKVCache"
CONCATENATED = "ConcatenateKVCache"

TENSOR_COUNTERS = {
    PLAIN: ("offset",),
    CONCATENATED: (),
    QUANTIZED: ("offset", "group_size", "bits"),
    ROTATING: ("offset", "keep", "max_size", "idx"),
    CHUNKED: ("offset", "chunk_size", "start_position"),
}
# The forms of each class, Python's first. Their lengths tell them apart.
_TEXT_COUNTERS: dict[str, list[tuple[str, ...]]] = {
    PLAIN: [()],
    CONCATENATED: [()],
    QUANTIZED: [("offset", "group_size", "bits"), ("step", "offset", "group_size", "bits")],
    ROTATING: [
        ("keep", "max_size", "offset", "idx"),
        ("keep", "max_size", "step", "offset", "idx"),
        ("keep", "max_size", "step", "offset", "idx", "origin"),
    ],
    CHUNKED: [("chunk_size", "start_position")],
}
NESTED_TRIPLES = ("0.0", "0.1", "0.2", "1.0", "1.1", "1.2")
_SWIFT_STATE = "__mlx_lm_state_"


@dataclasses.dataclass
class Entry:
    """One layer. `tensors` lists the keys' tensors and then as many for the values; none if it is empty."""

    kind: str
    counters: dict[str, int]
    tensors: list[str]


def _children(names: Mapping[str, object], prefix: str) -> dict[str, str]:
    """The names under a prefix, by what follows it."""
    return {name.removeprefix(prefix): name for name in names if name.startswith(prefix)}


def _by_layer(names: Mapping[str, str], count: int, what: str) -> list[dict[str, str]]:
    layers: dict[str, dict[str, str]] = {str(i): {} for i in range(count)}
    for path, name in names.items():
        index, _, rest = path.partition(".")
        if index not in layers:
            raise KVCacheError(f"{what} {name!r:.80} belongs to none of the {count} layers", name)
        layers[index][rest] = name
    return list(layers.values())


def _in_order(names: Mapping[str, str], what: str) -> list[str]:
    if set(names) != set(map(str, range(len(names)))):
        raise KVCacheError(f"the {what} must be numbered from 0 without a gap, got {sorted(names)!r:.80}", what)
    return [names[str(i)] for i in range(len(names))]


def is_mlx(reader: Reader) -> bool:
    """Whether the file names the class of its first cache."""
    return "2.0" in reader.metadata


def parse(reader: Reader, limits: Limits) -> tuple[list[Entry], dict[str, str]]:
    """The layers and the user's metadata."""
    metadata = reader.metadata
    if not is_mlx(reader):
        hint = "; it is a jkv cache, which jkv.load opens" if metadata.get("format") == "jkv" else ""
        raise KVCacheError(f"this is no MLX prompt cache: it names no cache class{hint}", "format")
    if metadata["2.0"].startswith(_SWIFT_STATE):
        raise KVCacheError("the file carries Swift model state, which jkv cannot continue from", "format")
    is_b = metadata["2.0"] == ""
    classes = [metadata[name] for name in _in_order(_children(metadata, "1." if is_b else "2."), "classes")]
    enforce(limits, "layers", integer("layers", len(classes), 1))
    tensors = _by_layer(_children(reader.tensors, ""), len(classes), "tensor")
    fields = _by_layer({} if is_b else _children(metadata, "0."), len(classes), "field")
    marks = _marks(reader) if is_b else {}
    entries = []
    for index, name in enumerate(classes):
        with within(f"layer {index}"):
            kind = _kind(name)
            if is_b:
                entries.append(_with_tensor_counters(kind, tensors[index], marks, reader))
            else:
                texts = {key: metadata[name] for key, name in fields[index].items()}
                entries.append(_with_text_counters(kind, tensors[index], texts))
    return entries, {key: metadata[name] for key, name in _children(metadata, "0." if is_b else "1.").items()}


def _kind(name: str) -> str:
    if name == "TurboQuantKVCache":
        raise KVCacheError("TurboQuantKVCache cannot be decoded: its rotation is not in the file", "class")
    if name not in TENSOR_COUNTERS and name != "KVCacheSimple":
        known = ", ".join(TENSOR_COUNTERS)
        raise KVCacheError(f"{name!r:.80} is no plain attention cache; jkv opens {known}", "class")
    return PLAIN if name == "KVCacheSimple" else name


def _arrays(kind: str, tensors: Mapping[str, str]) -> list[str]:
    forms = [NESTED_TRIPLES, tuple("012345")] if kind == QUANTIZED else [("0", "1")]
    for form in forms:
        if set(form) == set(tensors):
            return [tensors[name] for name in form]
    biases = " (one without biases is not affine)" if kind == QUANTIZED and len(tensors) == 4 else ""
    raise KVCacheError(f"a {kind} has {len(forms[0])} arrays, got {sorted(tensors.values())!r:.120}{biases}", "arrays")


def _with_text_counters(kind: str, tensors: Mapping[str, str], fields: Mapping[str, str]) -> Entry:
    values = [] if dict(fields) in ({"": ""}, {"0": ""}) else _in_order(fields, "meta_state")
    forms = {len(form): form for form in _TEXT_COUNTERS[kind]}
    if not fields or len(values) not in forms:
        counts = " or ".join(map(str, forms))
        raise KVCacheError(
            f"the meta_state of a {kind} has {counts} fields, got {len(values) if fields else 'none at all'}",
            "meta_state",
        )
    counters = {}
    for name, text in zip(forms[len(values)], values):
        if name == "origin":
            one_of(name, text, ("modelNative", "requested"))
        elif (name, text) != ("chunk_size", "None"):
            counters[name] = integer(name, int(text) if re.fullmatch("-?[0-9]{1,18}", text) else text)
    return Entry(kind, counters, _arrays(kind, tensors) if tensors else [])


def _marks(reader: Reader) -> dict[str, str]:
    """Which tensors of layout B stand for something else: `scalar`, `string` or `none`."""
    listed = {path: reader.metadata[name] for path, name in _children(reader.metadata, "2.").items() if path != "0"}
    marks = {listed.get(f"{n}.0", ""): listed.get(f"{n}.1", "") for n in range(1, len(listed) // 2 + 1)}
    for name, mark in marks.items():
        if name not in reader.tensors:
            raise KVCacheError(
                f"layer {name.partition('.')[0]:.20}: the listed tensor {name!r:.80} is missing", name or "scalars"
            )
        one_of("scalars", mark, ("scalar", "string", "none"))
    if len(listed) != 2 * len(marks):
        raise KVCacheError("the list of scalars is incomplete", "scalars")
    return marks


def _with_tensor_counters(kind: str, tensors: Mapping[str, str], marks: Mapping[str, str], reader: Reader) -> Entry:
    tensors, counters = dict(tensors), {}
    for i, counter in enumerate(TENSOR_COUNTERS[kind], 2):
        name = tensors.pop(str(i), "")
        if marks.get(name) != "scalar" or reader.tensors[name].shape != ():
            raise KVCacheError(f"a {kind} needs the scalar {counter} as entry {i}", counter)
        counters[counter] = integer(counter, reader.read(name).item())
    if set(tensors) == {"0", "1"} and all(marks.get(name) == "none" for name in tensors.values()):
        return Entry(kind, counters, [])
    if marked := [name for name in tensors.values() if name in marks]:
        raise KVCacheError(f"a {kind} has no place for the {marks[marked[0]]} {marked[0]!r:.80}", "arrays")
    return Entry(kind, counters, _arrays(kind, tensors))

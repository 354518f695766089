"""Opening an MLX prompt cache."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jkv.arrays import ceil_div
from jkv.cache.kvcache import KVCache, is_cache
from jkv.encodings import Affine, Dense
from jkv.errors import KVCacheError, integer
from jkv.mlx import bits, layouts
from jkv.mlx.layouts import CHUNKED, QUANTIZED, ROTATING, Entry
from jkv.saving import host, validation
from jkv.saving.container import FilePath, Limits, Reader, Tensor
from jkv.saving.description import Layer
from jkv.saving.pairing import Spot, paired
from jkv.spec.format import Format
from jkv.spec.layer import CacheSpec
from jkv.spec.retention import Chunked, Full, Retention, Window

_ROOM = 1024


def load(
    path: FilePath, *, capacity: int | None = None, like: object = None, limits: Limits = Limits()
) -> tuple[list[KVCache | None], dict[str, str]]:
    """Opens a prompt cache that mlx-lm or mlx-swift-lm saved.

    Args:
        path: The file.
        capacity: That of the `Full` layers. By default they get room for at least 1024 more tokens.
        like: Caches, as in `jkv.load`.
        limits: As in `jkv.load`.

    Returns:
        The layers and the user's metadata. An empty layer has no shape in the file, so without `like` it is None.
    """
    if capacity is not None and like is not None:
        raise KVCacheError("pass capacity or like, not both", "capacity")
    with open(path, "rb") as file:
        reader = Reader(file, limits)
        entries, metadata = layouts.parse(reader, limits)
        spots = [] if like is None else paired(list(map(str, range(len(entries)))), like)
        found = examine(reader, entries, capacity, spots)
        layers = [layer for layer, _ in found.values()]
        hosts = list(map(host.blank, layers, validation.layouts_for(layers, spots, "auto", limits)))
        for target, (index, (_, rows)) in zip(hosts, found.items()):
            _fill(target, reader, entries[index].tensors, rows)
    if spots:
        return host.upload_like(hosts, spots, like), metadata
    caches = dict(zip(found, host.upload(hosts)))
    return [caches.get(i) for i in range(len(entries))], metadata


def examine(
    reader: Reader, entries: list[Entry], capacity: int | None = None, spots: Sequence[Spot] = ()
) -> dict[int, tuple[Layer, list[range]]]:
    """Each layer that has a shape, by index, with the runs of the file's rows that hold its tokens."""
    models = [spot.node for spot in spots] or [None] * len(entries)
    if spots and not all(map(is_cache, models)):
        raise KVCacheError("like must hold caches alone; jkv reads no recurrent state from MLX", "like")
    found = {}
    for index, (entry, model) in enumerate(zip(entries, models)):
        with validation.within(f"layer {index}"):
            if entry.tensors:
                found[index] = _layer(str(index), entry, reader, capacity, model)
                validation.check_counters(found[index][0])
                continue
            for counter in ("offset", "start_position"):
                if entry.counters.get(counter):
                    raise KVCacheError(f"{counter} is {entry.counters[counter]}, but there are no arrays", "arrays")
            if model is not None:
                zeros = [0] * model.lengths.shape[-1]
                found[index] = Layer(str(index), model.spec, zeros, zeros, zeros), []
    return found


def _layer(name: str, entry: Entry, reader: Reader, capacity: int | None, model: Any) -> tuple[Layer, list[range]]:
    half = len(entry.tensors) // 2
    keys, values = ([reader.tensors[name] for name in names] for names in (entry.tensors[:half], entry.tensors[half:]))
    (key_format, key_dim), (value_format, value_dim) = (_format("keys", entry, keys), _format("values", entry, values))
    if keys[0].shape[:3] != values[0].shape[:3]:
        raise KVCacheError(f"the keys are {keys[0]}, but the values {values[0]}", "values")
    batch, heads, rows = keys[0].shape[:3]
    integer("batch", batch, 1, 2**16)
    retention: Retention | None = None
    if entry.kind == ROTATING:
        retention, length, oldest, runs = _ring(entry, rows)
    else:
        start = entry.counters.get("start_position", 0)
        length = entry.counters["offset"] if "offset" in entry.counters else _implied_length(entry, reader, rows)
        oldest, runs = start, [range(integer("offset", length, start, start + rows) - start)]
        if entry.kind == CHUNKED and "chunk_size" in entry.counters:
            retention = Chunked(entry.counters["chunk_size"])
    if retention is None:
        retention = Full(ceil_div(length + _ROOM, _ROOM) * _ROOM if capacity is None else capacity)
        if length > retention.capacity:
            raise KVCacheError(f"{length} tokens do not fit the capacity of {capacity}", "capacity")
    spec = CacheSpec(
        num_kv_heads=heads,
        head_dim=key_dim,
        value_dim=value_dim,
        retention=retention,
        key_format=key_format,
        value_format=value_format,
        rollback=0 if model is None else model.spec.rollback,
    )
    if (excess := length - retention.span - spec.rollback - oldest) > 0:
        # The ring has no room for these, and no query sees them.
        runs, oldest = (_without(runs, retention.keep, oldest + excess - max(oldest, retention.keep)), oldest + excess)
    return Layer(name, spec, [length] * batch, [oldest] * batch, [length] * batch), runs


def _without(runs: list[range], start: int, count: int) -> list[range]:
    """The runs, less `count` entries from the `start`-th on."""
    kept, rest = [], []
    for run in runs:
        kept.append(run[: max(start, 0)])
        rest.append(run[max(start + max(count, 0), 0) :])
        start -= len(run)
    return kept + rest


def _format(side: str, entry: Entry, tensors: list[Tensor]) -> tuple[Format, int]:
    for tensor in tensors:
        if len(tensor.shape) != 4:
            raise KVCacheError(f"the {side} must be [batch, heads, rows, dim], got {tensor}", side)
    with validation.within(side):
        if entry.kind != QUANTIZED:
            return Format(tensors[0].dtype, Dense()), tensors[0].shape[3]
        codes, scales, biases = tensors
        encoding = Affine(entry.counters["bits"], entry.counters["group_size"])
        dim = scales.shape[3] * encoding.group_size
        if biases != scales:
            raise KVCacheError(f"the scales are {scales}, but the biases {biases}", "biases")
        if codes != (expected := Tensor(np.dtype("uint32"), (*scales.shape[:3], dim * encoding.bits // 32))):
            raise KVCacheError(f"for {encoding}, expected codes {expected}, got {codes}", "bits")
        return Format(scales.dtype, encoding), dim


def _ring(entry: Entry, rows: int) -> tuple[Window, int, int, list[range]]:
    """The retention, the length, the oldest position beyond the kept ones, and the rows, oldest first."""
    keep, length = entry.counters["keep"], entry.counters["offset"]
    size = integer("max_size", entry.counters["max_size"], keep + 1)
    held = min(rows, length)
    if held < min(length, size):
        raise KVCacheError(f"offset {length} with max_size {size} needs more than {rows} rows", "offset")
    # Only a ring of exactly max_size rows wraps; otherwise idx follows the last token.
    wrapped = length > rows == size
    idx = integer("idx", entry.counters["idx"], keep if wrapped else held, held)
    runs = [range(keep), range(idx, held), range(keep, idx)] if wrapped else [range(held)]
    return Window(size - keep, keep), length, 0 if held == length else length - held + keep, runs


def _implied_length(entry: Entry, reader: Reader, rows: int) -> int:
    """Layout A saves no offset. After a front trim, its rows may end in zero filler."""
    start = entry.counters.get("start_position", 0)
    if not start:
        return rows
    used = np.flatnonzero(reader.read(entry.tensors[0]).any((0, 1, 3)))
    filler = rows - (used[-1] + 1 if used.size else 0)
    if rows == entry.counters.get("chunk_size") and not filler:  # saved straight after the trim
        return start + rows
    if filler == start < rows:  # fed since, and the writer saved `offset` rows
        return rows
    raise KVCacheError(
        "this ChunkedKVCache does not say how many tokens it holds; save it again with mlx-lm 0.32.2 or later", "offset"
    )


def _fill(target: host.HostLayer, reader: Reader, names: list[str], runs: list[range]) -> None:
    if not any(runs):
        return
    half = len(names) // 2
    for (side, part), own in zip(target.layer.parts.items(), (names[:half], names[half:])):
        arrays = [reader.read(name) for name in own]
        for head in (slice(i, i + 1) for i in range(target.layer.spec.num_kv_heads)):
            held = [np.concatenate([x[:, head, run.start : run.stop] for run in runs], 2) for x in arrays]
            for kind, tensor in bits.to_tensors(part, [x.reshape(1, -1, x.shape[-1]) for x in held]).items():
                target.set(f"{side}.{kind}", head, tensor)

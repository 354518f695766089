"""Caches that span hosts, saved and restored through Orbax. Each process touches only its own shards.

A checkpoint has a file's description and tensors, but each tensor gains a leading axis of rows, padded
to the longest, so that it is sharded as the cache is and can be read back onto any mesh.
"""

import dataclasses
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

from jkv.errors import KVCacheError
from jkv.operations.faults import flatten, on_host
from jkv.placement import sharding
from jkv.saving import host, validation
from jkv.saving.container import FilePath, Tensor, parse_json, raw
from jkv.saving.description import CHECKSUMS, Layer
from jkv.saving.files import description_checksum, header_of
from jkv.saving.limits import Limits, enforce
from jkv.state.cache import KVCache, description_of, leaf_sharding
from jkv.state.layout import Layout


def save_sharded(directory: FilePath, caches: Any, *, metadata: dict[str, Any] | None = None) -> None:
    """Writes placed caches to a new Orbax checkpoint, atomically. Every process must call it."""
    import orbax.checkpoint as ocp

    layers = host.saved_layers(caches)
    _, header = header_of(layers, caches, metadata)
    arrays: dict[str, Array] = {}
    for index, (layer, cache) in enumerate(zip(layers, _placed(caches))):
        arrays |= {f"{index}.{name}": array for name, array in _export(layer, cache).items()}
    items = {
        "header": ocp.args.JsonSave({**header, CHECKSUMS: description_checksum(header)}),
        "tensors": ocp.args.PyTreeSave(arrays),
    }
    if Path(directory).exists():
        raise FileExistsError(f"{directory} exists; a checkpoint is never overwritten")
    with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
        checkpointer.save(Path(directory).resolve(), ocp.args.Composite(**items))


def load_sharded(directory: FilePath, *, like: Any, limits: Limits = Limits()) -> tuple[Any, dict[str, Any]]:
    """Restores a checkpoint onto the placement of `like`, whatever mesh saved it. Every process must call it."""
    import orbax.checkpoint as ocp

    root, models = Path(directory).resolve(strict=True), _placed(like)
    if not (path := root / "header" / "metadata").is_file():
        raise KVCacheError(f"{directory} is no jkv checkpoint: it has no header", "header")
    enforce(limits, "header_bytes", path.stat().st_size)
    header = parse_json("header", path.read_bytes())
    if not isinstance(header, dict) or not all(isinstance(v, str) for k, v in header.items() if k != CHECKSUMS):
        raise KVCacheError("the header must map strings to strings", "header")
    checksum = header.pop(CHECKSUMS, None)
    description = validation.parse_description(header, limits)
    validation.check_checksum("description", checksum, description_checksum(header))
    layouts = validation.choose_layouts(description.layers, like, "auto", limits)

    expected, arguments = {}, {}
    for index, (layer, layout) in enumerate(zip(description.layers, layouts)):
        for name, tensor in _tensors(layer).items():
            expected[f"{index}.{name}"] = tensor
            arguments[f"{index}.{name}"] = ocp.ArrayRestoreArgs(sharding=_sharding(layout))
    with ocp.PyTreeCheckpointer() as checkpointer:
        stored = _guarded(lambda: checkpointer.metadata(root / "tensors").item_metadata.tree)
        actual = _guarded(lambda: {name: Tensor(np.dtype(x.dtype), tuple(x.shape)) for name, x in stored.items()})
        validation.check_tensors(expected, actual)
        arrays = _guarded(lambda: checkpointer.restore(root / "tensors", restore_args=arguments))
    caches = [_import(i, layer, model, arrays) for i, (layer, model) in enumerate(zip(description.layers, models))]
    return jax.tree.unflatten(flatten(like)[1], caches), description.metadata


def _guarded(read: Callable[[], Any]) -> Any:
    try:
        return read()
    except Exception as error:  # Orbax and TensorStore report damage in many types
        raise KVCacheError(f"the checkpoint is damaged: {error!s:.300}", "tensors") from error


def _placed(caches: Any) -> list[KVCache]:
    layers = flatten(caches)[0]
    if any(cache.placement is None for cache in layers):
        raise KVCacheError("every cache needs a placement; for others, use save and load", "placement")
    return layers


def _sharding(layout: Layout) -> Any:
    assert layout.placement is not None
    return sharding(layout.placement, layout.spec.num_kv_heads, "bh")


def _rows(layer: Layer, rows: slice) -> Layer:
    counters = ("lengths", "oldest", "oldest_exact")
    return dataclasses.replace(layer, **{name: getattr(layer, name)[rows] for name in counters})


def _tensors(layer: Layer) -> dict[str, Tensor]:
    """Orbax stores no empty array, so an axis has at least one entry."""
    batch, tensors = len(layer.lengths), {}
    each_row = [_rows(layer, slice(row, row + 1)).tensors() for row in range(batch)]
    for name, tensor in each_row[0].items():
        sizes = zip(*(row[name].shape for row in each_row))
        tensors[name] = Tensor(tensor.dtype, (batch, *(max(1, *size) for size in sizes)))
    return tensors | {CHECKSUMS: Tensor(np.dtype("uint32"), (batch, layer.spec.num_kv_heads, len(tensors)))}


def _row_pieces(layer: Layer, name: str, padded: np.ndarray) -> tuple[list[np.ndarray], int]:
    """Views of each row's own tokens in a padded tensor, and the token axis of a view."""
    shapes = (_rows(layer, slice(row, row + 1)).tensors()[name].shape for row in range(len(layer.lengths)))
    views = [row[(slice(None), *map(slice, shape[1:]))] for row, shape in zip(padded, shapes)]
    return views, 1 if name.endswith("exact") else -1


def _checksums(arrays: dict[str, np.ndarray]) -> np.ndarray:
    """One for each row, head and tensor, so that they hold on any mesh."""
    sums = [[[zlib.crc32(raw(head)) for head in row] for row in arrays[name]] for name in sorted(arrays)]
    return np.moveaxis(np.array(sums, np.uint32), 0, -1)


def _shards(layer: Layer, layout: Layout) -> Iterator[tuple[Any, Layer, int]]:
    """Each of this process's devices, with its rows and its number of heads."""
    shape = (len(layer.lengths), layer.spec.num_kv_heads)
    for device, (rows, heads) in _sharding(layout).addressable_devices_indices_map(shape).items():
        yield device, _rows(layer, rows), len(range(shape[1])[heads])


def _on(device: Any, array: Array) -> np.ndarray:
    return next(np.ascontiguousarray(shard.data) for shard in array.addressable_shards if shard.device == device)


def _assemble(shape: tuple[int, ...], placed: Any, pieces: dict[Any, np.ndarray]) -> Array:
    return jax.make_array_from_single_device_arrays(shape, placed, [jax.device_put(x, d) for d, x in pieces.items()])


def _export(layer: Layer, cache: KVCache) -> dict[str, Array]:
    tensors, local = _tensors(layer), {}
    cache = jax.device_put(cache, jax.tree.map(lambda leaf: leaf_sharding(cache._layout, leaf), description_of(cache)))
    for device, rows, heads in _shards(layer, cache._layout):
        shard = jax.tree.map(lambda x, d=device: _on(d, x), cache)
        source = host.HostLayer(
            rows, dataclasses.replace(shard, _layout=dataclasses.replace(cache._layout, placement=None))
        )
        arrays = {}
        for name, tensor in rows.tensors().items():
            joined = source.get(name, slice(None), np.empty((heads, *tensor.shape[1:]), tensor.dtype))
            arrays[name] = np.zeros((len(rows.lengths), heads, *tensors[name].shape[2:]), tensor.dtype)
            views, axis = _row_pieces(rows, name, arrays[name])
            ends = np.cumsum([view.shape[axis] for view in views])
            pieces = [joined] * len(views) if name.startswith("calibration") else np.split(joined, ends, axis)
            for view, piece in zip(views, pieces):
                view[...] = piece
        local[device] = arrays | {CHECKSUMS: _checksums(arrays)}
    placed = _sharding(cache._layout)
    return {name: _assemble(t.shape, placed, {d: a[name] for d, a in local.items()}) for name, t in tensors.items()}


def _import(index: int, layer: Layer, model: KVCache, arrays: dict[str, Array]) -> KVCache:
    layout, names, local, damage = model._layout, sorted(layer.tensors()), {}, {}
    for device, rows, heads in _shards(layer, layout):
        own = {name: _on(device, arrays[f"{index}.{name}"]) for name in names}
        damage[device] = _checksums(own) != _on(device, arrays[f"{index}.{CHECKSUMS}"])
        target = host.blank(rows, layout, heads)
        for name in names:
            views, axis = _row_pieces(rows, name, own[name])
            target.set(name, slice(None), views[0] if name.startswith("calibration") else np.concatenate(views, axis))
        local[device] = target.cache
    # Every process sees every shard's verdict, so that all raise together.
    damaged = on_host(_assemble(arrays[f"{index}.{CHECKSUMS}"].shape, _sharding(layout), damage)).any((0, 1))
    for name, is_damaged in zip(names, damaged):
        validation.check_checksum(f"{index}.{name}", False, is_damaged)
        if name.startswith("calibration"):
            validation.check_statistic(f"{index}.{name}", on_host(arrays[f"{index}.{name}"]))

    def assemble(leaf: Any, *pieces: np.ndarray) -> Array:
        return _assemble(leaf.shape, leaf_sharding(layout, leaf), dict(zip(local, pieces)))

    return jax.tree.map(assemble, description_of(model), *local.values())

"""A checkpoint's tensors. Each process touches only its own shards of a cache.

They are a file's tensors, but each gains a leading axis of rows, padded to the longest, so that it is sharded as the
cache is and can be read back onto any mesh.
"""

import dataclasses
import zlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from jkv.arrays import on_host
from jkv.cache.host import blank
from jkv.cache.kvcache import KVCache, layout_of
from jkv.cache.layout import Layout
from jkv.cache.leaves import abstract_like, shardings_of
from jkv.cache.views import stack
from jkv.saving import host, validation
from jkv.saving.container import Tensor, raw
from jkv.saving.description import CHECKSUMS, Layer, State, is_statistic
from jkv.saving.pairing import Spot, stack_of
from jkv.spec.placement import Placement, sharding


def tensor_sharding(layout: Layout) -> Any:
    assert layout.placement is not None
    return sharding(layout.placement, layout.spec.num_kv_heads, "bh")


def _rows(layer: Layer, rows: slice) -> Layer:
    """Here every row has its calibration, whether or not they differ."""
    lists: Any = {name: x for name, x in vars(layer).items() if isinstance(x, list)}
    return dataclasses.replace(layer, **{name: x[rows] for name, x in lists.items()}, row_calibrations=True)


def _without_rows(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[::2] if is_statistic(name) else shape


def tensors_of(layer: Layer | State) -> dict[str, Tensor]:
    """Orbax stores no empty array, so an axis has at least one entry."""
    if isinstance(layer, State):
        return layer.tensors() | {CHECKSUMS: Tensor(np.dtype("uint32"), (1,))}
    batch, tensors = len(layer.lengths), {}
    each_row = [_rows(layer, slice(row, row + 1)).tensors() for row in range(batch)]
    for name, tensor in each_row[0].items():
        sizes = zip(*(_without_rows(name, row[name].shape) for row in each_row))
        tensors[name] = Tensor(tensor.dtype, (batch, *(max(1, *size) for size in sizes)))
    return tensors | {CHECKSUMS: Tensor(np.dtype("uint32"), (batch, layer.spec.num_kv_heads, len(tensors)))}


def _row_pieces(layer: Layer, name: str, padded: np.ndarray) -> tuple[list[np.ndarray], int]:
    """Views of each row's own part of a padded tensor, and the axis along which a file joins them."""
    if is_statistic(name):
        return list(padded[:, :, None]), 1
    shapes = (_rows(layer, slice(row, row + 1)).tensors()[name].shape for row in range(len(layer.lengths)))
    views = [row[(slice(None), *map(slice, shape[1:]))] for row, shape in zip(padded, shapes)]
    return views, 1 if name.endswith(("exact", "means")) else -1


def _checksums(arrays: dict[str, np.ndarray]) -> np.ndarray:
    """One for each row, head and tensor, so that they hold on any mesh."""
    sums = [[[zlib.crc32(raw(head)) for head in row] for row in arrays[name]] for name in sorted(arrays)]
    return np.moveaxis(np.array(sums, np.uint32), 0, -1)


def _shards(layer: Layer, layout: Layout) -> Iterator[tuple[Any, Layer, int]]:
    """Each of this process's devices, with its rows and its number of heads."""
    shape = (len(layer.lengths), layer.spec.num_kv_heads)
    for device, (rows, heads) in tensor_sharding(layout).addressable_devices_indices_map(shape).items():
        yield device, _rows(layer, rows), len(range(shape[1])[heads])


def _on(device: Any, array: Array, place: tuple[int, ...] = ()) -> np.ndarray:
    """A device's shard, or that of one layer of a stack."""
    shard = next(shard.data for shard in array.addressable_shards if shard.device == device)
    return np.ascontiguousarray(shard[place] if place else shard)


def _assemble(shape: tuple[int, ...], placed: Any, pieces: dict[Any, np.ndarray]) -> Array:
    return jax.make_array_from_single_device_arrays(shape, placed, [jax.device_put(x, d) for d, x in pieces.items()])


def export(layer: Layer, spot: Spot) -> dict[str, Array]:
    tensors, local = tensors_of(layer), {}
    cache = jax.device_put(spot.node, shardings_of(spot.node))
    for device, rows, heads in _shards(layer, layout_of(cache)):
        shard = jax.tree.map(lambda x, d=device: _on(d, x, spot.place), cache)
        source = host.HostLayer(rows, shard, is_shard=True)
        arrays = {}
        for name, tensor in rows.tensors().items():
            joined = source.get(name, slice(None), np.empty((heads, *tensor.shape[1:]), tensor.dtype))
            arrays[name] = np.zeros((len(rows.lengths), heads, *tensors[name].shape[2:]), tensor.dtype)
            views, axis = _row_pieces(rows, name, arrays[name])
            ends = np.cumsum([view.shape[axis] for view in views])
            for view, piece in zip(views, np.split(joined, ends, axis)):
                view[...] = piece
        local[device] = arrays | {CHECKSUMS: _checksums(arrays)}
    placed = tensor_sharding(layout_of(cache))
    return {name: _assemble(t.shape, placed, {d: a[name] for d, a in local.items()}) for name, t in tensors.items()}


def restored(index: int, layer: Layer, model: KVCache, arrays: dict[str, Array]) -> KVCache:
    layout, names, local, damage = layout_of(model), sorted(layer.tensors()), {}, {}
    for device, rows, heads in _shards(layer, layout):
        own = {name: _on(device, arrays[f"{index}.{name}"]) for name in names}
        damage[device] = _checksums(own) != _on(device, arrays[f"{index}.{CHECKSUMS}"])
        target = host.HostLayer(rows, blank(layout, rows.counters, heads))
        for name in names:
            views, axis = _row_pieces(rows, name, own[name])
            target.set(name, slice(None), np.concatenate(views, axis))
        local[device] = target.filled()
    # Every process sees every shard's verdict, so that all raise together.
    damaged = on_host(_assemble(arrays[f"{index}.{CHECKSUMS}"].shape, tensor_sharding(layout), damage)).any((0, 1))
    for name, is_damaged in zip(names, damaged):
        validation.check_checksum(f"{index}.{name}", False, is_damaged)
        if is_statistic(name):
            validation.check_statistic(f"{index}.{name}", on_host(arrays[f"{index}.{name}"]))

    def assemble(leaf: Any, placed: Any, *pieces: np.ndarray) -> Array:
        return _assemble(leaf.shape, placed, dict(zip(local, pieces)))

    leaves = abstract_like(model)
    return jax.tree.map(assemble, leaves, shardings_of(leaves), *local.values())


def join_like(layers: list[Any], like: Any) -> Any:
    """The restored layers of one node of `like`, joined if that is a stack."""
    if not stack_of(like):
        return layers[0]
    return jax.jit(stack, static_argnums=1, out_shardings=shardings_of(like))(layers, stack_of(like))


def state_sharding(like: Any, placement: Placement) -> Any:
    own = host.sharding_of(like)
    return own if isinstance(own, jax.NamedSharding) else jax.NamedSharding(placement.mesh, jax.P())


def _state_checksum(state: Array) -> np.ndarray:
    """Recurrent state may be sharded in any way, so each process sums all of it."""
    return np.array([zlib.crc32(raw(on_host(state)))], np.uint32)


def export_state(state: Any, placement: Placement) -> dict[str, Array]:
    state = jax.device_put(state, state_sharding(state, placement))
    return {"state": state, CHECKSUMS: jax.device_put(_state_checksum(state), state_sharding(None, placement))}


def restored_state(index: int, arrays: dict[str, Array]) -> Array:
    state, stored = arrays[f"{index}.state"], on_host(arrays[f"{index}.{CHECKSUMS}"])
    validation.check_checksum(f"{index}.state", stored[0], _state_checksum(state)[0])
    return state

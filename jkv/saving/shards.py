"""A checkpoint's tensors. Each process touches only its own shards of a cache.

They are a file's tensors, but each gains a leading axis of rows, padded to the longest, so that it is sharded as the
cache is and can be read back onto any mesh.
"""

import dataclasses
import zlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jkv.arrays import on_host
from jkv.placement import Placement, sharding
from jkv.saving import host, validation
from jkv.saving.container import Tensor, raw
from jkv.saving.description import CHECKSUMS, Layer, State
from jkv.saving.pairing import Slot, stack_of
from jkv.state.blank import blank
from jkv.state.cache import KVCache
from jkv.state.description import description_of, shardings_of
from jkv.state.layout import Layout


def tensor_sharding(layout: Layout) -> Any:
    assert layout.placement is not None
    return sharding(layout.placement, layout.spec.num_kv_heads, "bh")


def _rows(layer: Layer, rows: slice) -> Layer:
    counters = ("lengths", "oldest", "oldest_exact")
    return dataclasses.replace(layer, **{name: getattr(layer, name)[rows] for name in counters})


def tensors_of(layer: Layer | State) -> dict[str, Tensor]:
    """Orbax stores no empty array, so an axis has at least one entry."""
    if isinstance(layer, State):
        return layer.tensors() | {CHECKSUMS: Tensor(np.dtype("uint32"), (1,))}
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
    for device, (rows, heads) in tensor_sharding(layout).addressable_devices_indices_map(shape).items():
        yield device, _rows(layer, rows), len(range(shape[1])[heads])


def _on(device: Any, array: Array, place: tuple[int, ...] = ()) -> np.ndarray:
    """A device's shard, or that of one layer of a stack."""
    shard = next(shard.data for shard in array.addressable_shards if shard.device == device)
    return np.ascontiguousarray(shard[place] if place else shard)


def _assemble(shape: tuple[int, ...], placed: Any, pieces: dict[Any, np.ndarray]) -> Array:
    return jax.make_array_from_single_device_arrays(shape, placed, [jax.device_put(x, d) for d, x in pieces.items()])


def export(layer: Layer, slot: Slot) -> dict[str, Array]:
    tensors, local = tensors_of(layer), {}
    cache = jax.device_put(slot.node, shardings_of(slot.node))
    for device, rows, heads in _shards(layer, cache._layout):
        shard = jax.tree.map(lambda x, d=device: _on(d, x, slot.place), cache)
        source = host.HostLayer(rows, shard, is_shard=True)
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
    placed = tensor_sharding(cache._layout)
    return {name: _assemble(t.shape, placed, {d: a[name] for d, a in local.items()}) for name, t in tensors.items()}


def restored(index: int, layer: Layer, model: KVCache, arrays: dict[str, Array]) -> KVCache:
    layout, names, local, damage = model._layout, sorted(layer.tensors()), {}, {}
    for device, rows, heads in _shards(layer, layout):
        own = {name: _on(device, arrays[f"{index}.{name}"]) for name in names}
        damage[device] = _checksums(own) != _on(device, arrays[f"{index}.{CHECKSUMS}"])
        target = host.HostLayer(rows, blank(layout, rows.counters, heads))
        for name in names:
            views, axis = _row_pieces(rows, name, own[name])
            target.set(name, slice(None), views[0] if name.startswith("calibration") else np.concatenate(views, axis))
        local[device] = target.value
    # Every process sees every shard's verdict, so that all raise together.
    damaged = on_host(_assemble(arrays[f"{index}.{CHECKSUMS}"].shape, tensor_sharding(layout), damage)).any((0, 1))
    for name, is_damaged in zip(names, damaged):
        validation.check_checksum(f"{index}.{name}", False, is_damaged)
        if name.startswith("calibration"):
            validation.check_statistic(f"{index}.{name}", on_host(arrays[f"{index}.{name}"]))

    def assemble(leaf: Any, placed: Any, *pieces: np.ndarray) -> Array:
        return _assemble(leaf.shape, placed, dict(zip(local, pieces)))

    description = description_of(model)
    return jax.tree.map(assemble, description, shardings_of(description), *local.values())


def stacked(layers: list[Any], like: Any) -> Any:
    """The restored layers of one node of `like`, joined if that is a stack."""
    if not (stack := stack_of(like)):
        return layers[0]

    def join(layers: list[KVCache]) -> KVCache:
        return jax.tree.map(lambda *xs: jnp.stack(xs).reshape(*stack, *xs[0].shape), *layers)

    return jax.jit(join, out_shardings=shardings_of(like))(layers)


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

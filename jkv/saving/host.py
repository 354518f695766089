"""Moves tokens between a cache's tiles and a file's tensors in NumPy, so that nothing is compiled."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jkv.errors import Fault
from jkv.operations.faults import check, named_layers, on_host
from jkv.placement import batch_shards, sharding
from jkv.saving.description import Layer
from jkv.saving.validation import layers_of
from jkv.state.addressing import oldest_paged
from jkv.state.cache import KVCache, Leaf, describe, description_of, is_cache, num_pages
from jkv.state.layout import Layout, ceil_div


class HostLayer:
    """A cache whose arrays are NumPy's, seen as the tensors of a `Layer`.

    It may be one device's shard, with fewer heads than the spec has.
    """

    def __init__(self, layer: Layer, cache: KVCache) -> None:
        self.layer, self.cache = layer, cache
        self._runs = list(self._tile_runs())

    def _page(self, row: int, column: int) -> int:
        cache, split = self.cache, batch_shards(self.cache.placement)
        assert cache._table is not None
        return row // (len(cache.lengths) // split) * (num_pages(cache) // split) + int(cache._table[row, column])

    def _tile_runs(self) -> Iterator[tuple[int, slice, slice]]:
        """A tile, some of its lanes, and where those tokens lie in a tensor."""
        layout, done = self.cache._layout, 0
        width = layout.tile
        for row in range(len(self.layer.lengths)):
            for run in filter(None, self.layer.coded(row)):
                for logical in range(run.start // width, ceil_div(run.stop, width)):
                    if layout.page_size is None:
                        tile = row * layout.row_tiles + layout.tile_in_row(logical)
                    else:
                        column, part = divmod(logical, layout.page_tiles)
                        tile = self._page(row, column) * layout.page_tiles + part
                    low, high = max(run.start - logical * width, 0), min(run.stop - logical * width, width)
                    yield tile, slice(low, high), slice(done, done := done + high - low)

    def windows(self, name: str, heads: slice) -> Iterator[tuple[np.ndarray, Any]]:
        """Views of the cache, each with its index in those heads of the tensor."""
        side, kind = name.split(".")
        cache: Any = self.cache
        if side == "calibration":
            yield getattr(cache._calibration, kind)[heads], ...
            return
        part, words = self.layer.parts[side], cache._codes[:, heads, :, 0].view(np.uint32)
        if kind == "codes":
            for tile, lanes, tokens in self._runs:
                yield words[tile, :, part.rows, lanes], (..., tokens)
        elif kind == "scales":
            for i, half in enumerate(part.scales):
                halves = words[:, :, half // 2].view(np.uint16)[..., half % 2 :: 2]
                for tile, lanes, tokens in self._runs:
                    yield halves[tile, :, lanes], (slice(None), i, tokens)
        else:
            exact = ((row, t) for row in range(len(cache.lengths)) for run in self.layer.exact(row) for t in run)
            for i, (row, t) in enumerate(exact):
                if t < cache._layout.exact.first:
                    bits = getattr(cache._first, side)[row if cache._table is None else self._page(row, 0), t]
                else:
                    bits = getattr(cache._recent, side)[row, t % cache._layout.recent_slots]
                yield bits.view(part.format.dtype).reshape(-1, part.dim)[heads], (slice(None), i)

    def get(self, name: str, heads: slice, out: np.ndarray) -> np.ndarray:
        for window, index in self.windows(name, heads):
            out[index] = window
        return out

    def set(self, name: str, heads: slice, piece: np.ndarray) -> None:
        for window, index in self.windows(name, heads):
            window[...] = piece[index]


def saved_layers(caches: Any) -> list[Layer]:
    """What a file will say of each layer. A cache with a fault raises."""
    check(caches)
    layers = []
    for name, cache, index in layers_of(caches):
        lengths, oldest, oldest_exact = (on_host(x)[index] for x in (cache.lengths, cache._oldest, cache._oldest_exact))
        if cache._table is not None:
            oldest = _oldest_with_pages(name, cache._layout, on_host(cache._table)[index], lengths, oldest)
        layers.append(Layer(name, cache.spec, lengths.tolist(), oldest.tolist(), oldest_exact.tolist()))
    return layers


def _oldest_with_pages(name: str, layout: Layout, table: Any, lengths: Any, oldest: Any) -> np.ndarray:
    """A row may have given up the pages of its rollback slack, but none that its next query needs."""
    oldest = oldest_paged(layout, table, lengths, oldest)
    kept = np.arange(table.shape[1]) * layout.page_size < np.minimum(lengths, layout.keep)[:, None]
    needed = np.maximum(layout.spec.retention.first_visible(lengths), layout.keep)
    if (lacking := (oldest > needed) | (kept & (table < 0)).any(1)).any():
        raise Fault.NO_PAGE.error(f"layer {name}, row {lacking.argmax()}")
    return oldest


def fetch(caches: Any) -> list[HostLayer]:
    layers = saved_layers(caches)
    on_cpu = layers_of(jax.tree.map(lambda x: np.ascontiguousarray(on_host(x)), caches))
    return [HostLayer(layer, jax.tree.map(lambda x, i=i: x[i], c)) for layer, (_, c, i) in zip(layers, on_cpu)]


def blank(layer: Layer, layout: Layout, heads: int | None = None) -> HostLayer:
    """A cache with the layer's counters, and no tokens yet."""
    own = dataclasses.replace(layout, spec=dataclasses.replace(layout.spec, num_kv_heads=heads)) if heads else layout
    counters = {"lengths": layer.lengths, "_oldest": layer.oldest, "_oldest_exact": layer.oldest_exact}
    cache = jax.tree.map(_aligned_zeros, describe(own, len(layer.lengths)))
    arrays: Any = {name: np.array(values, np.int32) for name, values in counters.items()}
    return HostLayer(layer, dataclasses.replace(cache, _layout=layout, **arrays))


def _aligned_zeros(leaf: Leaf) -> np.ndarray:
    """Aligned to 64 bytes, so that a CPU device takes the memory over rather than copy it."""
    nbytes = int(np.prod(leaf.shape)) * leaf.dtype.itemsize
    memory = np.zeros(nbytes + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:nbytes].view(leaf.dtype).reshape(leaf.shape)


def upload(hosts: list[HostLayer], like: Any) -> Any:
    """The layers on the device, emptying `hosts` on the way: as a list, or arranged like `like`."""
    if like is None:
        return [jax.device_put(hosts.pop(0).cache, _ambient()) for _ in range(len(hosts))]
    caches = []
    for model in named_layers(like).values():
        stack = model.lengths.shape[:-1]
        layers = [hosts.pop(0).cache for _ in np.ndindex(stack)]
        cache = (
            jax.tree.map(lambda *xs, s=stack: np.stack(xs).reshape(*s, *xs[0].shape), *layers) if stack else layers[0]
        )
        caches.append(jax.tree.map(lambda *each, m=model: _place(m, *each), cache, model, description_of(model)))
    return jax.tree.unflatten(jax.tree.structure(like, is_leaf=is_cache), caches)


def _ambient() -> Any:
    """Where `init` would put a cache with no placement: on the mesh of `jax.set_mesh`, if there is one."""
    mesh = jax.sharding.get_mesh()
    return None if mesh.empty else jax.NamedSharding(mesh, jax.P())


def _place(model: KVCache, array: np.ndarray, like: Any, leaf: Leaf) -> jax.Array:
    if model.placement is None:
        return jax.device_put(array, like.sharding if getattr(like, "committed", False) else _ambient())
    axes = "." * (array.ndim - len(leaf.shape)) + leaf.axes
    return jax.make_array_from_callback(
        array.shape, sharding(model.placement, model.spec.num_kv_heads, axes), array.__getitem__
    )

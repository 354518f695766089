"""Moves tokens between a cache's tiles and a file's tensors in NumPy, so that nothing is compiled."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jkv.arrays import ceil_div, on_host
from jkv.calibration import QUERY_AXES, statistics
from jkv.errors import Fault, KVCacheError
from jkv.operations.faults import raise_faults
from jkv.operations.trees import tree_of
from jkv.saving.description import Layer, State
from jkv.saving.pairing import Slot, slots_of, stack_of
from jkv.state import blank as blanks
from jkv.state.cache import KVCache, is_cache
from jkv.state.description import shardings_of
from jkv.state.layout import Layout
from jkv.state.pages import oldest_listed


class HostLayer:
    """A cache whose arrays are NumPy's, seen as the tensors of a `Layer`.

    It may be one device's shard, with fewer heads than the spec has. Its page ids then count within its own pool.
    """

    def __init__(self, layer: Layer, cache: KVCache, *, is_shard: bool = False) -> None:
        self.layer, self.value = layer, cache
        table: Any = cache._pages and cache._pages.table
        self._table = table if is_shard or table is None else blanks.pool_ids(cache, table)
        self._runs = list(self._tile_runs())

    def _tile_runs(self) -> Iterator[tuple[tuple[int, int], slice, slice]]:
        """A tile, some of its lanes, and where those tokens lie in a tensor. `Row.tile` is the device's rule."""
        layout, done = self.value._layout, 0
        width = layout.tile
        for row in range(len(self.layer.lengths)):
            for run in filter(None, self.layer.coded(row)):
                for logical in range(run.start // width, ceil_div(run.stop, width)):
                    if self._table is None:
                        tile = row, layout.tile_in_row(logical)
                    else:
                        column, part = divmod(logical, layout.page_tiles)
                        tile = 0, self._table[row, column] * layout.page_tiles + part
                    low, high = max(run.start - logical * width, 0), min(run.stop - logical * width, width)
                    yield tile, slice(low, high), slice(done, done := done + high - low)

    def windows(self, name: str, heads: slice) -> Iterator[tuple[np.ndarray, Any]]:
        """Views of the cache, each with its index in those heads of the tensor."""
        side, kind = name.split(".")
        cache: Any = self.value
        if side == "calibration":
            yield from ((of_row[heads], ...) for of_row in statistics(cache._calibration)[kind])
            return
        part, words = self.layer.parts[side], cache._codes[:, :, heads, :, 0].view(np.uint32)
        if kind == "codes":
            for tile, lanes, tokens in self._runs:
                yield words[*tile, :, part.rows, lanes], (..., tokens)
        elif kind == "scales":
            for i, half in enumerate(part.scales):
                halves = words[:, :, :, half // 2].view(np.uint16)[..., half % 2 :: 2]
                for tile, lanes, tokens in self._runs:
                    yield halves[*tile, :, lanes], (slice(None), i, tokens)
        else:
            layout, which = cache._layout, list(self.layer.parts).index(side)
            exact = ((row, t) for row in range(len(cache.lengths)) for run in self.layer.exact(row) for t in run)
            for i, (row, t) in enumerate(exact):
                if t >= layout.exact.first:
                    bits = cache._recent[which][row, layout.recent_slot(t)]
                else:
                    bits = cache._first[which][(row, t) if self._table is None else (0, self._table[row, 0], t)]
                yield bits.view(part.format.dtype).reshape(-1, part.dim)[heads], (slice(None), i)

    def get(self, name: str, heads: slice, out: np.ndarray) -> np.ndarray:
        for window, index in self.windows(name, heads):
            out[index] = window
        return out

    def set(self, name: str, heads: slice, piece: np.ndarray) -> None:
        for window, index in self.windows(name, heads):
            window[...] = piece[index]


class HostState:
    """The same for recurrent state, which is one tensor."""

    def __init__(self, layer: State, value: np.ndarray) -> None:
        self.layer, self.value = layer, value

    def get(self, name: str, rows: slice, out: np.ndarray) -> np.ndarray:
        out[...] = self.value[rows]
        return out

    def set(self, name: str, rows: slice, piece: np.ndarray) -> None:
        self.value[rows] = piece


Host = HostLayer | HostState


def saved_layers(caches: object) -> list[Layer | State]:
    """What a file will say of each layer. A cache with a fault raises."""
    raise_faults(tree_of(caches).caches)
    return [_saved_layer(slot) if is_cache(slot.node) else State.of(slot.name, slot.node) for slot in slots_of(caches)]


def _saved_layer(slot: Slot) -> Layer:
    cache = slot.node
    lengths, oldest, oldest_exact = (
        on_host(x)[slot.place] for x in (cache.lengths, cache._oldest, cache._oldest_exact)
    )
    for statistic in (on_host(x)[slot.place] for x in jax.tree.leaves(cache._calibration)):
        if (statistic != statistic[0]).any():
            raise KVCacheError(f"layer {slot.name}: its rows have different calibrations; save them apart", "caches")
    if cache._pages is not None:
        oldest = oldest_with_pages(slot.name, cache._layout, on_host(cache._pages.table)[slot.place], lengths, oldest)
    has_axes = cache._calibration and any(on_host(x)[slot.place].any() for x in cache._calibration.query_axes)
    axes = QUERY_AXES if has_axes else 0
    return Layer(slot.name, cache.spec, lengths.tolist(), oldest.tolist(), oldest_exact.tolist(), axes)


def oldest_with_pages(name: str, layout: Layout, table: np.ndarray, lengths: np.ndarray, oldest: Any) -> np.ndarray:
    """A row may have given up the pages of its rollback slack, but none that its next query needs."""
    oldest = oldest_listed(layout, table, lengths, oldest)
    kept = np.arange(table.shape[1]) * layout.page_size < np.minimum(lengths, layout.keep)[:, None]
    lacking = (oldest > layout.oldest_needed(lengths)) | (kept & (table < 0)).any(1)
    if (lacking := lacking | (lengths > table.shape[1] * layout.page_size)).any():
        raise Fault.NO_PAGE.error(f"layer {name}, row {lacking.argmax()}")
    return oldest


def fetch(caches: object) -> list[Host]:
    layers = saved_layers(caches)
    slots = slots_of(jax.tree.map(lambda x: np.ascontiguousarray(on_host(x)), caches))
    values = (jax.tree.map(lambda x, i=slot.place: x[i], slot.node) for slot in slots)
    return [HostLayer(each, x) if isinstance(each, Layer) else HostState(each, x) for each, x in zip(layers, values)]


@contextlib.contextmanager
def allocating() -> Iterator[None]:
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
            raise KVCacheError(f"the caches are too large to allocate: {error!s:.200}", "memory_bytes") from None
        raise


def blank(layer: Layer | State, layout: Layout | None) -> Any:
    """A `Host` with the layer's counters, and no tokens yet."""
    with allocating():
        if isinstance(layer, State):
            return HostState(layer, np.zeros(layer.shape, layer.dtype))
        assert layout is not None
        return HostLayer(layer, blanks.blank(layout, layer.counters))


def upload(hosts: list[Any]) -> list[Any]:
    """The layers on the device. It empties `hosts` on the way, to save memory."""
    with allocating():
        return [jax.device_put(hosts.pop(0).value, _ambient()) for _ in range(len(hosts))]


def upload_like(hosts: list[Any], slots: list[Slot], like: object) -> Any:
    """The same, with each in its slot of `like`."""
    tree, values, nodes = tree_of(like), {(slot.leaf, slot.place): hosts.pop(0).value for slot in slots}, []
    for name, model in tree.nodes.items():
        stack = stack_of(model)
        layers = [values.pop((name, index)) for index in np.ndindex(stack)]
        with allocating():
            nodes.append(_placed(_stacked(layers, stack), model))
    return jax.tree.unflatten(tree.structure, nodes)


def _stacked(layers: list[Any], stack: tuple[int, ...]) -> Any:
    return jax.tree.map(lambda *xs: np.stack(xs).reshape(*stack, *xs[0].shape), *layers) if stack else layers[0]


def _ambient() -> Any:
    """Where `init` would put a cache with no placement: on the mesh of `jax.set_mesh`, if there is one."""
    mesh = jax.sharding.get_mesh()
    return None if mesh.empty else jax.NamedSharding(mesh, jax.P())


def _placed(value: Any, model: Any) -> Any:
    if is_cache(model) and model.placement is not None:
        return jax.tree.map(
            lambda x, s: jax.make_array_from_callback(x.shape, s, x.__getitem__), value, shardings_of(value)
        )
    return jax.tree.map(lambda x, like: jax.device_put(x, sharding_of(like) or _ambient()), value, model)


def sharding_of(like: Any) -> Any:
    """That which an array, real or abstract, was given on purpose; None if it has none."""
    sharding = getattr(like, "sharding", None)
    is_real = isinstance(getattr(sharding, "mesh", None), jax.sharding.Mesh)
    return sharding if is_real or getattr(like, "committed", False) else None

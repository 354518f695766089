"""Moves tokens between a cache's tiles and a file's tensors in NumPy, so that nothing is compiled."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jkv.arrays import on_host
from jkv.cache import host as cache_host
from jkv.cache.faults import raise_faults
from jkv.cache.host import Cells, gaps_of, held_by
from jkv.cache.kvcache import KVCache, calibration_state, is_cache, layout_of, means_of
from jkv.cache.layout import Layout
from jkv.cache.leaves import shardings_of
from jkv.cache.trees import tree_of
from jkv.cache.views import stack
from jkv.calibration.given import QUERY_AXES, statistics
from jkv.calibration.state import saved_noise
from jkv.errors import KVCacheError
from jkv.saving import migration
from jkv.saving.description import Layer, State, is_statistic
from jkv.saving.pairing import Spot, spots_of, stack_of


class HostLayer:
    """A cache whose arrays are NumPy's, seen as the tensors of a `Layer`. It may be one device's shard."""

    def __init__(self, layer: Layer, cache: KVCache, *, is_shard: bool = False) -> None:
        self.layer, self.value, self._cells = layer, cache, Cells(cache, is_shard=is_shard)
        runs = ((row, run) for row in range(len(layer.lengths)) for run in layer.coded(row) if run)
        self._records = [tile for row, run in runs for tile in self._cells.records(row, run)]

    def windows(self, name: str, heads: slice, *, to_save: bool = False) -> Iterator[tuple[np.ndarray, Any]]:
        """Views of the cache, each with its index in those heads of the tensor."""
        side, kind = name.split(".")
        rows = range(len(self.layer.lengths))
        if side == "watch":
            yield from migration.windows(self.layer, self._cells, kind, heads)
            return
        if is_statistic(name):
            for row, own in enumerate(self._cells.statistic(kind, to_save=to_save)):
                yield own[heads], (slice(None), row) if self.layer.row_calibrations or kind == "noise" else ...
            return
        if side == "queries" or kind == "means":
            each = (x for row in rows for x in self._bits(side, row))
            yield from ((bits[heads], (slice(None), i)) for i, bits in enumerate(each))
            return
        part, which, done = self.layer.parts[side], list(self.layer.parts).index(side), 0
        if kind == "exact":
            runs = ((row, run) for row in rows for run in self.layer.exact(row) if run)
            for i, bits in enumerate(x for row, run in runs for x in self._cells.exact_copies(row, run, which)):
                yield bits.view(part.format.dtype).reshape(-1, part.dim)[heads], (slice(None), i)
            return
        for words in self._records:
            tokens = slice(done, done := done + words.shape[2])
            if kind == "codes":
                yield words[heads, part.rows], (..., tokens)
                continue
            for i, half in enumerate(part.scales):
                yield words[heads, half // 2].view(np.uint16)[:, half % 2 :: 2], (slice(None), i, tokens)

    def _bits(self, side: str, row: int) -> Iterator[np.ndarray]:
        """Of a row's queries, or of one part of its means."""
        if side == "queries":
            return self._cells.queries(row, self.layer.recent(row))
        return self._cells.means(row, [*itertools.chain(*self.layer.runs(row))], list(self.layer.parts).index(side))

    def filled(self) -> KVCache:
        return migration.completed(self.layer, self.value)

    def get(self, name: str, heads: slice, out: np.ndarray) -> np.ndarray:
        for window, index in self.windows(name, heads, to_save=True):
            out[index] = window
        return out

    def set(self, name: str, heads: slice, piece: np.ndarray) -> None:
        for window, index in self.windows(name, heads):
            window[...] = piece[index]


class HostState:
    """The same for recurrent state, which is one tensor."""

    def __init__(self, layer: State, value: np.ndarray) -> None:
        self.layer, self.value = layer, value

    def filled(self) -> np.ndarray:
        return self.value

    def get(self, name: str, rows: slice, out: np.ndarray) -> np.ndarray:
        out[...] = self.value[rows]
        return out

    def set(self, name: str, rows: slice, piece: np.ndarray) -> None:
        self.value[rows] = piece


Host = HostLayer | HostState


def saved_layers(caches: object) -> list[Layer | State]:
    """What a file will say of each layer. A cache with a fault raises."""
    raise_faults(tree_of(caches).caches)
    return [_saved_layer(spot) if is_cache(spot.node) else State.of(spot.name, spot.node) for spot in spots_of(caches)]


def _saved_layer(spot: Spot) -> Layer:
    held, gaps = held_by(spot.node, spot.place, spot.name), gaps_of(spot.node, spot.place)
    given, is_own, queries, noise = jax.tree.map(lambda x: on_host(x)[spot.place], calibration_state(spot.node))
    is_neutral = given is None or all((x == (name == "key_scale")).all() for name, x in statistics(given).items())
    # Those on other hosts are not fetched just to see whether they are all zeros.
    means = (not getattr(x, "is_fully_addressable", True) or on_host(x)[spot.place].any() for x in means_of(spot.node))
    return Layer(
        spot.name,
        spot.node.spec,
        held.ends.tolist(),
        held.oldest.tolist(),
        held.oldest_exact.tolist(),
        query_axes=QUERY_AXES if given and np.any(given.query_axes) else 0,
        row_calibrations=any((x != x[0]).any() for x in jax.tree.leaves(given)),
        gaps=gaps.tolist() if gaps.any() else None,
        own_calibrations=None if is_neutral or not is_own.any() else is_own.tolist(),
        uncalibrated=not layout_of(spot.node).calibrates,
        means=bool(held.ends.any() and any(means)),
        hints=bool(held.ends.any() and np.any(queries)),
        noise=bool(noise is not None and saved_noise(noise, held.oldest).any()),
    )


def fetch(caches: object) -> list[Host]:
    layers = saved_layers(caches)
    spots = spots_of(jax.tree.map(lambda x: np.ascontiguousarray(on_host(x)), caches))
    values = (jax.tree.map(lambda x, i=spot.place: x[i], spot.node) for spot in spots)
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
        return HostLayer(layer, cache_host.blank(layout, layer.counters))


def upload(hosts: list[Any]) -> list[Any]:
    """The layers on the device. It empties `hosts` on the way, to save memory."""
    with allocating():
        return [jax.device_put(hosts.pop(0).filled(), _ambient()) for _ in range(len(hosts))]


def upload_like(hosts: list[Any], spots: list[Spot], like: object) -> Any:
    """The same, with each in its spot of `like`."""
    tree, values, nodes = tree_of(like), {(spot.leaf, spot.place): hosts.pop(0).filled() for spot in spots}, []
    for name, model in tree.nodes.items():
        layers = [values.pop((name, index)) for index in np.ndindex(stack_of(model))]
        with allocating():
            nodes.append(_placed(stack(layers, stack_of(model)), model))
    return jax.tree.unflatten(tree.structure, nodes)


def _ambient() -> Any:
    """Where `init` would put a cache with no placement: on the mesh of `jax.set_mesh`, if there is one."""
    mesh = jax.sharding.get_mesh()
    return None if mesh.empty else jax.NamedSharding(mesh, jax.P())


def _placed(value: Any, model: Any) -> Any:
    if is_cache(model) and model.placement is not None:
        shardings = shardings_of(value)
        return jax.tree.map(lambda x, s: jax.make_array_from_callback(x.shape, s, x.__getitem__), value, shardings)
    return jax.tree.map(lambda x, like: jax.device_put(x, sharding_of(like) or _ambient()), value, model)


def sharding_of(like: Any) -> Any:
    """That which an array, real or abstract, was given on purpose; None if it has none."""
    sharding = getattr(like, "sharding", None)
    is_real = isinstance(getattr(sharding, "mesh", None), jax.sharding.Mesh)
    return sharding if is_real or getattr(like, "committed", False) else None

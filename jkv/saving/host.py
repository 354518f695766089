"""Moves tokens between a cache's tiles and a file's tensors in NumPy, so that nothing is compiled."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jkv.arrays import on_host
from jkv.cache import host as cache_host
from jkv.cache.faults import raise_faults
from jkv.cache.host import Cells, gaps_of, held_by, saved_calibration
from jkv.cache.kvcache import KVCache, Policy, calibrations_of, is_cache, layout_of, watch_of
from jkv.cache.layout import Layout
from jkv.cache.leaves import shardings_of
from jkv.cache.trees import tree_of
from jkv.cache.views import stack
from jkv.errors import KVCacheError
from jkv.saving.description import SAVED_POLICY, Layer, State, is_statistic
from jkv.saving.pairing import Spot, spots_of, stack_of
from jkv.spec.calibration import QUERY_AXES


class HostLayer:
    """A cache whose arrays are NumPy's, seen as the tensors of a `Layer`. It may be one device's shard."""

    def __init__(self, layer: Layer, cache: KVCache, *, is_shard: bool = False) -> None:
        self.layer, self.value, self._cells = layer, cache, Cells(cache, is_shard=is_shard)
        runs = ((row, run) for row in range(len(layer.lengths)) for run in layer.coded(row) if run)
        self._records = [tile for row, run in runs for tile in self._cells.records(row, run)]

    def windows(self, name: str, heads: slice, *, to_save: bool = False) -> Iterator[tuple[np.ndarray, Any]]:
        """Views of the cache, each with its index in those heads of the tensor."""
        side, kind = name.split(".")
        if is_statistic(name):
            for row, own in enumerate(self._cells.saved_statistic(kind) if to_save else self._cells.statistic(kind)):
                yield own[heads], (slice(None), row) if self.layer.row_calibrations or side == "watch" else ...
            return
        part, which, done = self.layer.parts[side], list(self.layer.parts).index(side), 0
        if kind == "exact":
            runs = ((row, run) for row in range(len(self.layer.lengths)) for run in self.layer.exact(row) if run)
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
    held = held_by(spot.node, spot.place, spot.name)
    calibration, watch = jax.tree.map(
        lambda x: on_host(x)[spot.place], (calibrations_of(spot.node), watch_of(spot.node))
    )
    calibration = saved_calibration(calibration, watch, layout_of(spot.node), held.lengths)
    axes = QUERY_AXES if calibration and np.any(calibration.query_axes) else 0
    differs = any((x != x[0]).any() for x in jax.tree.leaves(calibration))
    counters = (x.tolist() for x in (held.ends, held.oldest, held.oldest_exact))
    layer = Layer(spot.name, spot.node.spec, *counters, query_axes=axes, row_calibrations=differs)  # type: ignore[misc]
    if (gaps := gaps_of(spot.node, spot.place)).any():
        layer = dataclasses.replace(layer, gaps=gaps.tolist())
    if watch is None:
        return layer
    policies, has_samples = watch.policy & SAVED_POLICY, watch.policy & Policy.HAS_LET_GO.value == 0
    if not (policies.any() or watch.noise[has_samples].any() or watch.noise[..., -1].any()):
        return layer
    return dataclasses.replace(layer, policies=policies.tolist(), queries=bool(np.any(watch.queries)))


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
        return [jax.device_put(hosts.pop(0).value, _ambient()) for _ in range(len(hosts))]


def upload_like(hosts: list[Any], spots: list[Spot], like: object) -> Any:
    """The same, with each in its spot of `like`."""
    tree, values, nodes = tree_of(like), {(spot.leaf, spot.place): hosts.pop(0).value for spot in spots}, []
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
        return jax.tree.map(
            lambda x, s: jax.make_array_from_callback(x.shape, s, x.__getitem__), value, shardings_of(value)
        )
    return jax.tree.map(lambda x, like: jax.device_put(x, sharding_of(like) or _ambient()), value, model)


def sharding_of(like: Any) -> Any:
    """That which an array, real or abstract, was given on purpose; None if it has none."""
    sharding = getattr(like, "sharding", None)
    is_real = isinstance(getattr(sharding, "mesh", None), jax.sharding.Mesh)
    return sharding if is_real or getattr(like, "committed", False) else None

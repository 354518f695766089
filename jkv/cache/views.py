"""Stacks of layers, and one layer or some rows as a cache that can be stepped and put back.

A view has its own copy of the small leaves that belong to its rows. The pooled leaves, the codes above all, stay
whole, so that writes are in place; `_owners` tells each row which entry of their leading axes is its own.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jkv.arrays import largest_at, put_rows, repeated, take_rows
from jkv.cache.counters import flag
from jkv.cache.kvcache import KVCache
from jkv.cache.sharding import first_row
from jkv.errors import Fault
from jkv.spec.placement import batch_shards

Result = TypeVar("Result")


def stack(layers: Sequence[Any], shape: tuple[int, ...]) -> Any:
    """Stacks pytrees of the same structure along axes of `shape`. NumPy's arrays stay on the host."""

    def join(*leaves: Any) -> Any:
        return (np if isinstance(leaves[0], np.ndarray) else jnp).stack(leaves).reshape(*shape, *leaves[0].shape)

    return jax.tree.map(join, *layers) if shape else layers[0]


def each_layer(cache: KVCache, function: Callable[..., Any], *arguments: Any) -> Any:
    """`function` of one layer's cache, mapped over the layers if the cache and the arguments are stacks."""
    for _ in cache.lengths.shape[:-1]:
        function = jax.vmap(function)
    return function(cache, *arguments)


def on_layer(
    cache: KVCache, layer: Array | None, step: Callable[[KVCache], tuple[Result, KVCache, Array]]
) -> tuple[Result, KVCache, Array]:
    """Runs a step, which gives a result, the cache and new faults, on the cache or on one layer of a stack."""
    if layer is None:
        return step(cache)
    # With no such layer, the nearest one is flagged, so that the fault is not silent.
    nearest = jnp.clip(layer, 0, len(cache.lengths) - 1)
    view = _map(lambda x: x, lambda x: lax.dynamic_index_in_dim(x, nearest, keepdims=False), cache)
    view = dataclasses.replace(view, _owners=nearest * cache._codes.shape[1] + _owners(view))
    result, stepped, faults = step(flag(view, Fault.BAD_LAYER.where(nearest != layer)))

    def put(whole: Array, own: Array) -> Array:
        return lax.dynamic_update_index_in_dim(whole, own, nearest, 0)

    return result, _put_back(cache, view, stepped, put), put(jnp.zeros_like(cache.lengths), faults)


def on_rows(cache: KVCache, rows: Array, step: Callable[[KVCache], tuple[Result, KVCache]]) -> tuple[Result, KVCache]:
    """Runs a step on some rows. What it does to rows past the last is left out."""
    result, stepped = step(view := rows_view(cache, rows))
    return result, _put_back(cache, view, stepped, lambda whole, own: put_rows(whole, rows, own))


def named_rows(cache: KVCache, rows: Array) -> tuple[Array, Array]:
    """A caller's row numbers within this batch shard, past its last for none, and a fault for each of its rows.

    A number out of range stands for the nearest row, which is flagged so that the fault is not silent.
    As `[1, count]` they are this shard's own list, and a row of another is out of range.
    """
    batch = len(cache.lengths)
    low, shards = (first_row(cache), 1) if rows.ndim == 2 else (0, batch_shards(cache.placement))
    nearest = jnp.clip(rows := rows.ravel(), low, low + batch * shards - 1)
    own = nearest - first_row(cache)
    own = jnp.where((rows != -1) & (own >= 0) & (own < batch), own, batch)
    return own, largest_at(Fault.BAD_INDEX.where((nearest != rows) | repeated(own)), own, batch)


def rows_view(cache: KVCache, rows: Array) -> KVCache:
    """A row out of range stands for the nearest one."""
    view = _map(lambda x: x, lambda x: take_rows(x, rows), cache)
    return dataclasses.replace(view, _owners=_owners(cache).at[rows].get(mode="clip"))


def _put_back(cache: KVCache, view: KVCache, stepped: KVCache, put: Callable[[Array, Array], Array]) -> KVCache:
    """Every leaf that the step changed. Any other would cost an operation for nothing."""

    def per_row(whole: Array, before: Array, after: Array) -> Array:
        return whole if after is before else put(whole, after)

    return dataclasses.replace(_map(lambda *xs: xs[-1], per_row, cache, view, stepped), _owners=cache._owners)


def _owners(cache: KVCache) -> Array:
    """Each row's flat index into the leading axes of the pooled leaves."""
    if cache._owners is not None:
        return cache._owners
    return jnp.arange(len(cache.lengths), dtype=jnp.int32) * (cache._pages is None)


def _map(pooled: Callable[..., Array], per_row: Callable[..., Array], *caches: KVCache) -> KVCache:
    bare = [dataclasses.replace(cache, _owners=None) for cache in caches]
    functions: Any = dataclasses.replace(jax.tree.map(lambda _: per_row, bare[0]), _codes=pooled)  # type: ignore[arg-type]
    functions = dataclasses.replace(functions, _means=jax.tree.map(lambda _: pooled, functions._means))
    if functions._pages is not None:
        first = jax.tree.map(lambda _: pooled, functions._first)
        functions = dataclasses.replace(functions, _first=first, _pages=functions._pages._replace(facts=pooled))
    return jax.tree.map(lambda function, *xs: function(*xs), functions, *bare)

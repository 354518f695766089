"""One layer of a stack, or some rows of a cache, as a cache that can be stepped and put back.

A view has its own copy of the small leaves that belong to its rows. The pooled leaves, the codes above all, stay
whole, so that writes are in place; `_owners` tells each row which entry of their leading axes is its own.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax

from jkv.state.addressing import rows_of
from jkv.state.cache import KVCache


def _owners(cache: KVCache) -> Array:
    """Each row's flat index into the leading axes of the pooled leaves."""
    return rows_of(cache).all().owner[:, 0]


def _map(pooled: Callable[..., Array], per_row: Callable[..., Array], *caches: KVCache) -> KVCache:
    bare = [dataclasses.replace(cache, _owners=None) for cache in caches]
    functions: Any = dataclasses.replace(jax.tree.map(lambda _: per_row, bare[0]), _codes=pooled)  # type: ignore[arg-type]
    if functions._pages is not None:
        first = jax.tree.map(lambda _: pooled, functions._first)
        functions = dataclasses.replace(functions, _first=first, _pages=functions._pages._replace(written=pooled))
    return jax.tree.map(lambda function, *xs: function(*xs), functions, *bare)


def each_layer(cache: KVCache, function: Callable[..., Any], *arguments: Any) -> Any:
    """`function` of one layer's cache, mapped over the layers if the cache and the arguments are stacks."""
    for _ in cache.lengths.shape[:-1]:
        function = jax.vmap(function)
    return function(cache, *arguments)


def layer_view(stack: KVCache, layer: Array) -> KVCache:
    view = _map(lambda x: x, lambda x: lax.dynamic_index_in_dim(x, layer, keepdims=False), stack)
    return dataclasses.replace(view, _owners=layer * stack._codes.shape[1] + _owners(view))


def with_layer(stack: KVCache, layer: Array, view: KVCache) -> KVCache:
    """The stack after a step on its `layer_view`."""
    updated = _map(
        lambda _, new: new, lambda old, new: lax.dynamic_update_index_in_dim(old, new, layer, 0), stack, view
    )
    return _as_stepped(updated, stack)


def rows_view(cache: KVCache, rows: Array) -> KVCache:
    """A row out of range stands for the nearest one."""
    # XLA fuses the slice of a single row into its readers, and then copies the whole leaf to write the row back.
    index = rows.repeat(2) if len(rows) == 1 else rows
    view = _map(lambda x: x, lambda x: lax.optimization_barrier(x.at[index].get(mode="clip"))[: len(rows)], cache)
    return dataclasses.replace(view, _owners=_owners(cache).at[rows].get(mode="clip"))


def with_rows(cache: KVCache, rows: Array, view: KVCache) -> KVCache:
    """The cache after a step on its `rows_view`. Rows past the last are left out."""
    return _as_stepped(
        _map(lambda _, new: new, lambda old, new: old.at[rows].set(new, mode="drop"), cache, view), cache
    )


def _as_stepped(updated: KVCache, before: KVCache) -> KVCache:
    """A step changes neither calibration nor pages, so those need not be written back."""
    return dataclasses.replace(updated, _calibration=before._calibration, _pages=before._pages, _owners=before._owners)

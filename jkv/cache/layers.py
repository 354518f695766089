"""Gives a table to many layers, and checks it once.

Each layer records its own pages, so that a step which one of them missed is found. Their records are otherwise equal,
and comparing them costs far less than looking up a table's entries.
"""

import dataclasses
import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jkv.arrays import is_traced, only_if
from jkv.cache import pages
from jkv.cache.assign import Moves, assign_pages
from jkv.cache.contents import copy_contents
from jkv.cache.kvcache import KVCache
from jkv.cache.leaves import page_counts
from jkv.cache.table import Table
from jkv.cache.views import each_layer, on_rows

_RECORDS = ("lengths", "_oldest", "_oldest_exact", "_faults", "_pages")
_CONTENTS = ("_codes", "_first", "_recent", "_means", "_calibration")
_MOST_COMPARED = 2**21  # numbers of a layer. Only tiny pages need more, and then a check of a few lines is the cheaper.


def kind_of(cache: KVCache) -> Hashable | None:
    """Layers of one kind can share a check, whatever their formats. None is a kind of its own."""
    layout, own = cache._layout, pages.pages_of(cache)
    if sum(x.size for x in own) > _MOST_COMPARED * math.prod(cache.lengths.shape[:-1]):
        return None
    rules = layout.spec.retention, layout.spec.rollback, layout.recent_cells, layout.page_size
    devices = None if is_traced(cache) or not isinstance(own.table, Array) else frozenset(own.table.devices())
    return *rules, devices, layout.placement, layout.spec.num_kv_heads, own.table.shape, own.facts.shape


def assign_to_layers(
    layers: list[KVCache], table: Table | Array, lengths: Array | None = None, rows: Array | None = None
) -> tuple[list[KVCache], list[Array]]:
    """For caches or stacks of one kind: each with its new pages and lengths, and its faults."""
    if layers[0]._layout.is_ring:  # its text may be of any length, so its table grows to fit
        width = max(page_counts(layers[0])[1], table.shape[1])
        layers = [each_layer(cache, lambda one: pages.with_width(one, width)) for cache in layers]
    bare = jax.tree.map(lambda _: None, layers[0])

    def assign(records: dict[str, Any]) -> Any:
        cache, faults, moves = assign_pages(dataclasses.replace(bare, **records), table, lengths, rows)
        return _fields(cache, _RECORDS), faults, moves

    records, faults, moves = zip(*_once_if_equal(assign, [_fields(cache, _RECORDS) for cache in layers]))
    layers = [dataclasses.replace(cache, **own) for cache, own in zip(layers, records)]

    def move(contents: list[dict[str, Any]]) -> list[dict[str, Any]]:
        each = (dataclasses.replace(cache, **own) for cache, own in zip(layers, contents))
        return [_fields(_moved(cache, own, isinstance(table, Table)), _CONTENTS) for cache, own in zip(each, moves)]

    # The usual step moves nothing.
    is_due = jnp.stack([(x.donors != x.rows) | (x.targets >= 0) | x.loses_tokens | x.is_fresh for x in moves]).any()
    contents = only_if(is_due, move, [_fields(cache, _CONTENTS) for cache in layers])
    return [dataclasses.replace(cache, **own) for cache, own in zip(layers, contents)], list(faults)


def _fields(cache: KVCache, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(cache, name) for name in names}


def _once_if_equal(function: Any, layers: list[dict[str, Any]]) -> list[Any]:
    """`function` of each layer, in the list and in any stacks."""
    shape = (len(layers), *layers[0]["lengths"].shape[:-1])
    if shape == (1,):
        return [function(layers[0])]
    function = jax.jit(function)  # so that it is traced once
    joined = jax.tree.map(lambda *xs: lax.collapse(jnp.stack(xs), 0, len(shape)), *layers)
    are_equal = jnp.stack([(x == x[0]).all() for x in jax.tree.leaves(joined)]).all()

    def add(i: Array, results: Any) -> Any:
        found = function(jax.tree.map(lambda x: x[i], joined))
        return jax.tree.map(lambda whole, own: whole.at[i].set(own), results, found)

    count, types = math.prod(shape), jax.eval_shape(function, jax.tree.map(lambda x: x[0], joined))
    results = jax.tree.map(lambda x: jnp.zeros((count, *x.shape), x.dtype), types)
    results = lax.fori_loop(0, jnp.where(are_equal, 1, count), add, results)
    results = jax.tree.map(lambda x: jnp.where(are_equal, x[0], x).reshape(*shape, *x.shape[1:]), results)
    return [jax.tree.map(lambda x, i=i: x[i], results) for i in range(len(layers))]


def _moved(cache: KVCache, moves: Moves, copies: bool) -> KVCache:
    def run(one: KVCache, moves: Moves) -> KVCache:
        def forget(view: KVCache) -> tuple[None, KVCache]:
            state = view._calibration.after_removal(moves.loses_tokens, moves.is_fresh)
            return None, dataclasses.replace(view, _calibration=state)

        def move(x: Array) -> Array:
            return x.at[moves.rows].set(x.at[moves.donors].get(mode="clip"), mode="drop")

        one = on_rows(one, moves.rows, forget)[1]
        recent, queries = jax.tree.map(move, (one._recent, one._calibration.queries))
        return dataclasses.replace(one, _recent=recent, _calibration=one._calibration._replace(queries=queries))

    cache = each_layer(cache, run, moves)
    return copy_contents(cache, moves.sources, moves.targets) if copies else cache

"""Copies a page's contents: onto another page, out of a pool, and into one.

Each function works on one batch shard, and ignores a page of -1. Whoever held a page that is overwritten loses it.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jkv.arrays import repeated
from jkv.cache import pages
from jkv.cache.counters import flag
from jkv.cache.kvcache import KVCache
from jkv.cache.leaves import page_counts
from jkv.cache.record import Parts
from jkv.cache.transfer import get_slices, put_slice, put_slices
from jkv.cache.views import each_layer
from jkv.errors import Fault


def copy_contents(cache: KVCache, sources: Array, targets: Array) -> KVCache:
    """In place, one page at a time, so no target may be a source. The ids lead with a stack's layers."""
    # Pages count through all the layers of a stack, since under `vmap` XLA would copy the pools whole.
    stack, num_pages = cache.lengths.shape[:-1], page_counts(cache)[0]
    first_page = num_pages * jnp.arange(math.prod(stack), dtype=jnp.int32).reshape(*stack, 1)
    owner_axes = len(stack) + 1
    (order,) = jnp.nonzero(targets.ravel() >= 0, size=targets.size)

    def copy(i: Array, pool: Array) -> Array:
        source, target = ((first_page + ids).ravel()[order[i]] for ids in (sources, targets))
        size = pool.shape[owner_axes] // num_pages
        return put_slice(pool, target, get_slices(pool, source[None], size, owner_axes)[0])

    def copy_each(i: Array, pools: tuple) -> tuple:
        return jax.tree.map(lambda pool: copy(i, pool), pools)

    codes, first, means = lax.fori_loop(0, (targets >= 0).sum(), copy_each, (cache._codes, cache._first, cache._means))
    return dataclasses.replace(cache, _codes=codes, _first=first, _means=means)


def copy_last_pages(cache: KVCache, targets: Array) -> tuple[KVCache, Array]:
    """With the page of each row's next token moved to `targets[row]`, unless that is -1, and the faults."""
    cache, sources, targets, faults = each_layer(cache, lambda one: _listing_copies(one, targets))
    return copy_contents(cache, sources, targets), faults


def _listing_copies(cache: KVCache, targets: Array) -> tuple[KVCache, Array, Array, Array]:
    """One layer with its table as after the copies, their sources and targets, and the faults."""
    cache, asked = pages.without_lost(cache), targets >= 0
    own, column = pages.pages_of(cache), cache.lengths[:, None] // cache._layout.page_size
    sources = pages.entries(own.table, column)[:, 0]
    faults = Fault.NO_PAGE.where(asked & (sources < 0))
    clashes = repeated(jnp.concatenate([targets, jnp.where(asked, sources, -1)]))[: len(targets)]
    faults = Fault.BAD_PAGE.where((targets < -1) | (targets >= page_counts(cache)[0]) | clashes, faults)
    faults = Fault.LATE_COPY.where(asked & (sources == targets), faults)
    targets = jnp.where(faults == 0, targets, -1)

    old, overwritten = pages.facts_of(cache, sources), pages.facts_of(cache, targets)
    generation, takes_any = overwritten.generation + 1, ((targets >= 0) & (overwritten.uses > 0)).any()
    low, high = (jnp.minimum(x, cache.lengths) for x in (old.low, old.high))  # past the row's end is another text
    cache = pages.add_uses(cache, jnp.where(targets >= 0, pages.held(cache, column)[:, 0], -1), -1)
    cache = pages.record(cache, targets, low=low, high=high, uses=1, stamp=old.stamp, generation=generation)
    moved = (jnp.arange(own.table.shape[1]) == column) & (targets[:, None] >= 0)
    table = jnp.where(moved, targets[:, None], own.table)
    generations = jnp.where(moved, generation[:, None], own.generations)
    cache = pages.changed(cache, table=table, generations=generations)
    return flag(pages.audit(cache, (targets >= 0) | takes_any), faults), sources, targets, faults


class Contents(NamedTuple):
    records: Array  # int32 [heads, record words, page_size]
    first: Parts | None  # the bits of the exact first tokens, [tokens, heads * dim]
    written: Array  # int32 [2]: from which slot the page holds tokens, and up to which
    means: Parts | None = None  # uint16 [heads, runs, dim]


def read_page(cache: KVCache, page: Array, stamp: Array) -> Contents:
    """Zeros for -1, for what the page has left of earlier texts, and for a page with another stamp. 0 is any."""
    tiles, facts = get_slices(cache._codes, page[None], cache._layout.page_tiles)[0], pages.facts_of(cache, page)
    is_it = (page >= 0) & (facts.low < facts.high) & ((stamp == 0) | (facts.stamp == 0) | (facts.stamp == stamp))
    low, high = written = jnp.where(is_it, jnp.stack([facts.low, facts.high]), 0)
    size = cache._layout.page_size
    slots = (high - 1) // size * size + jnp.arange(size, dtype=jnp.int32)
    is_held = cache._layout.in_range(slots, low, high) & (slots >= 0)
    is_first = (is_held & (slots < cache._layout.exact.first))[: cache._layout.exact.first, None]

    def means_of(pool: Array) -> Array:
        runs = get_slices(pool, page[None], cache._layout.runs.page_tiles)[0, :, :, 0].swapaxes(0, 1)
        return jnp.where(is_held.reshape(runs.shape[1], -1).any(1)[:, None], runs, 0).astype(jnp.uint16)

    return Contents(
        jnp.where(is_held, jnp.moveaxis(tiles, 0, -2).reshape(*tiles.shape[1:3], -1), 0),
        jax.tree.map(lambda x: jnp.where(is_first, get_slices(x, page[None])[0, 0], 0), cache._first),
        written,
        jax.tree.map(means_of, cache._means),
    )


def write_page(cache: KVCache, page: Array, stamp: Array, contents: Contents) -> KVCache:
    (low, high), old = contents.written, pages.facts_of(cache, page)
    tiles = jnp.moveaxis(contents.records.reshape(*contents.records.shape[:2], 1, -1, cache._layout.tile), -2, 0)

    def put_means(pool: Array, new: Array) -> Array:
        return put_slices(pool, page[None], new.swapaxes(0, 1)[None, :, :, None].astype(pool.dtype))

    recorded = pages.record(cache, page, low=low, high=high, uses=0, stamp=stamp, generation=old.generation + 1)
    return dataclasses.replace(
        pages.audit(recorded, (page >= 0) & (old.uses > 0)),
        _codes=put_slices(cache._codes, page[None], tiles[None]),
        _first=jax.tree.map(lambda x, new: put_slices(x, page[None], new[None, None]), cache._first, contents.first),
        _means=jax.tree.map(put_means, cache._means, contents.means),
    )

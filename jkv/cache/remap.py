"""Gives the rows of a paged cache other pages, and moves one page's contents out of a pool and into one.

Each function works on one batch shard, and ignores a page of -1.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jkv.cache import pages, watch
from jkv.cache.counters import flag
from jkv.cache.kvcache import KVCache, Pages
from jkv.cache.layout import Layout
from jkv.cache.leaves import page_counts
from jkv.cache.record import Parts
from jkv.cache.transfer import get_runs, put_runs
from jkv.cache.views import each_layer
from jkv.errors import Fault


def assign_pages(cache: KVCache, table: Array, lengths: Array) -> tuple[KVCache, Array]:
    """The rows on new pages, with new lengths, and their faults. A row with a fault stays as it was."""
    layout, cache, (num_pages, width) = cache._layout, pages.settle(cache), page_counts(cache)
    assert cache._pages is not None
    if layout.is_ring:  # its text may be of any length, so its table grows to fit
        width = max(width, table.shape[1])
    old, table = pages.widened(cache._pages.table, width), pages.widened(table, width)

    oldest, has_kept = pages.oldest_written(layout, cache._pages._replace(table=table), lengths)
    unwritten = ~has_kept | (oldest > layout.oldest_needed(lengths))
    unwritten |= (lengths == cache.lengths) & _skips_a_copy(layout, cache._pages, table, lengths)
    faults = Fault.UNWRITTEN_PAGE.where(unwritten)
    faults = Fault.BAD_LENGTH.where(
        (lengths < 0) | (lengths > min(layout.max_length, width * layout.page_size)), faults
    )
    faults = Fault.BAD_PAGE.where(((table < -1) | (table >= num_pages)).any(1), faults)
    table = jnp.where(faults[:, None] == 0, table, old)
    lengths, oldest = jnp.where(faults == 0, lengths, cache.lengths), jnp.where(faults == 0, oldest, 0)

    newest = (lengths[:, None] - 1) // layout.page_size
    same_text = (lengths == cache.lengths) & (pages.entries(old, newest) == pages.entries(table, newest))[:, 0]
    cache = dataclasses.replace(
        pages.with_table(dataclasses.replace(cache, _pages=cache._pages._replace(settled=lengths)), table),
        lengths=lengths,
        _oldest=jnp.maximum(oldest, jnp.where(same_text, cache._oldest, layout.oldest_held(lengths))),
        _oldest_exact=jnp.where(same_text, cache._oldest_exact, lengths),
    )
    return flag(watch.forget(watch.let_go(cache, ~same_text), (faults == 0) & (lengths == 0)), faults), faults


def _skips_a_copy(layout: Layout, old: Pages, table: Array, lengths: Array) -> Array:
    """Whether a fork leaves its shared, partly filled page for one that no row had.

    That page may be full of a closed sibling's tokens, which the record of written slots cannot tell from its own.
    """
    column = lengths[:, None] // layout.page_size
    was, now = (pages.entries(each, column)[:, 0] for each in (old.table, table))
    was_shared = (was >= 0) & (pages.entries(old.writable.astype(jnp.int32), column)[:, 0] == 0)
    same_prefix = (pages.entries(old.table, column - 1) == pages.entries(table, column - 1))[:, 0]
    return (lengths % layout.page_size != 0) & was_shared & same_prefix & (now >= 0) & ~_among(old, now)


def _among(old: Pages, ids: Array) -> Array:
    listed = jnp.zeros(old.written.shape[-1], bool).at[old.table].set(True, mode="drop", wrap_negative_indices=False)
    return listed[ids]


def copy_last_pages(cache: KVCache, targets: Array) -> tuple[KVCache, Array]:
    """With the page of each row's next token moved to `targets[row]`, unless that is -1, and the faults."""
    cache, sources, targets, faults = each_layer(cache, lambda one: _listing_copies(one, targets))
    # Pages count through all the layers of a stack, since under `vmap` XLA would copy the pools whole.
    stack, num_pages = cache.lengths.shape[:-1], page_counts(cache)[0]
    first_page = num_pages * jnp.arange(math.prod(stack), dtype=jnp.int32).reshape(*stack, 1)
    sources, targets = (jnp.where(ids >= 0, first_page + ids, -1).ravel() for ids in (sources, targets))

    def copy(pool: Array) -> Array:
        owner_axes = len(stack) + 1
        return put_runs(pool, targets, get_runs(pool, sources, pool.shape[owner_axes] // num_pages, owner_axes))

    return dataclasses.replace(cache, _codes=copy(cache._codes), _first=jax.tree.map(copy, cache._first)), faults


def _listing_copies(cache: KVCache, targets: Array) -> tuple[KVCache, Array, Array, Array]:
    """One layer with its table as after the copies, their sources and targets, and the faults."""
    cache, (num_pages, width) = pages.settle(cache), page_counts(cache)
    assert cache._pages is not None
    table, column = cache._pages.table, cache.lengths[:, None] // cache._layout.page_size
    sources, asked = pages.entries(table, column)[:, 0], targets >= 0
    faults = Fault.NO_PAGE.where(asked & (sources < 0))
    faults = Fault.LATE_COPY.where(asked & (sources == targets), faults)
    twice = asked & ((targets[:, None] == targets).sum(1) > 1)
    faults = Fault.BAD_PAGE.where((targets < -1) | (targets >= num_pages) | twice, faults)
    targets = jnp.where(faults == 0, targets, -1)

    written = cache._pages.written
    copied = jnp.minimum(written[..., sources], cache.lengths)  # what lies past the row's end is another text's
    written = written.at[..., targets].set(copied, mode="drop", wrap_negative_indices=False)
    cache = dataclasses.replace(cache, _pages=cache._pages._replace(written=written))
    # A row that still lists an overwritten page now lacks it, rather than read another row's tokens.
    table = jnp.where(jnp.isin(table, targets), -1, table)
    moved = (jnp.arange(width) == column) & (targets[:, None] >= 0)
    return flag(pages.with_table(cache, jnp.where(moved, targets[:, None], table)), faults), sources, targets, faults


class Contents(NamedTuple):
    records: Array  # int32 [heads, record words, page_size]
    first: Parts | None  # the bits of the exact first tokens, [tokens, heads * dim]
    written: Array  # int32 [2]: from which slot the page holds tokens, and up to which


def read_page(cache: KVCache, page: Array) -> Contents:
    """Zeros for -1, and for what the page has left of earlier texts."""
    record = pages.settle(cache)._pages
    assert record is not None
    tiles = get_runs(cache._codes, page[None], cache._layout.page_tiles)[0]
    low, high = written = jnp.where(page >= 0, record.written[0, :, page], 0)
    size = cache._layout.page_size
    slots = (high - 1) // size * size + jnp.arange(size, dtype=jnp.int32)
    is_held = cache._layout.in_range(slots, low, high) & (slots >= 0)
    is_first = (is_held & (slots < cache._layout.exact.first))[: cache._layout.exact.first, None]
    return Contents(
        jnp.where(is_held, jnp.moveaxis(tiles, 0, -2).reshape(*tiles.shape[1:3], -1), 0),
        jax.tree.map(lambda x: jnp.where(is_first, get_runs(x, page[None])[0, 0], 0), cache._first),
        written,
    )


def write_page(cache: KVCache, page: Array, contents: Contents) -> KVCache:
    """A row that still lists the page now lacks it, rather than read another text's tokens."""
    cache, layout = pages.settle(cache), cache._layout
    record = cache._pages
    assert record is not None
    tiles = jnp.moveaxis(contents.records.reshape(*contents.records.shape[:2], 1, -1, layout.tile), -2, 0)
    written = record.written.at[0, :, page].set(contents.written, mode="drop", wrap_negative_indices=False)
    cache = dataclasses.replace(
        cache,
        _codes=put_runs(cache._codes, page[None], tiles[None]),
        _first=jax.tree.map(lambda x, new: put_runs(x, page[None], new[None, None]), cache._first, contents.first),
        _pages=record._replace(written=written),
    )
    return pages.with_table(cache, jnp.where(record.table == page, -1, record.table))

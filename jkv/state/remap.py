"""Gives the rows of a paged cache other pages."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array

from jkv.errors import Fault
from jkv.state import pages
from jkv.state.cache import KVCache, Pages
from jkv.state.counters import flag
from jkv.state.description import page_counts
from jkv.state.layout import Layout
from jkv.state.transfer import get_runs, put_runs
from jkv.state.views import each_layer


def with_pages(cache: KVCache, table: Array, lengths: Array) -> tuple[KVCache, Array]:
    """The rows on new pages, with new lengths, and their faults. A row with a fault stays as it was."""
    layout, cache, (num_pages, width) = cache._layout, pages.settled(cache), page_counts(cache)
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
    return flag(cache, faults), faults


def _skips_a_copy(layout: Layout, old: Pages, table: Array, lengths: Array) -> Array:
    """Whether a fork leaves its shared, partly filled page for one that no row had.

    That page may be full of a closed sibling's tokens, which the record of written positions cannot tell from its own.
    """
    column = lengths[:, None] // layout.page_size
    was, now = (pages.entries(each, column)[:, 0] for each in (old.table, table))
    was_shared = (was >= 0) & (pages.entries(old.writable.astype(jnp.int32), column)[:, 0] == 0)
    same_prefix = (pages.entries(old.table, column - 1) == pages.entries(table, column - 1))[:, 0]
    return (lengths % layout.page_size != 0) & was_shared & same_prefix & (now >= 0) & ~_among(old, now)


def _among(old: Pages, ids: Array) -> Array:
    listed = jnp.zeros(old.written.shape[-1], bool).at[old.table].set(True, mode="drop", wrap_negative_indices=False)
    return listed[ids]


def with_copied_pages(cache: KVCache, targets: Array) -> tuple[KVCache, Array]:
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
    cache, (num_pages, width) = pages.settled(cache), page_counts(cache)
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

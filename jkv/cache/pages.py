"""The page table, and the record of what each page holds. Column `i` is the page for slots from `i * page_size`.

A step only reads the table. The record catches up with the tokens that rows have written, in `settle`, before a
table changes or a length falls. Every function here also takes a contiguous cache, which has nothing to lack.
A paged row drops no position, so its length is its next slot.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jkv.cache.kvcache import KVCache, Pages
from jkv.cache.layout import Layout
from jkv.errors import Fault


def entries(table: Array, columns: Array) -> Array:
    """The pages at some columns `[batch, n]` of each row; -1 beyond the table."""
    inside = (columns >= 0) & (columns < table.shape[1])
    return jnp.where(inside, jnp.take_along_axis(table, columns, 1, mode="clip"), -1)


def widened(table: Array, width: int) -> Array:
    """Padded or cut to `width` columns."""
    return jnp.pad(table, ((0, 0), (0, width)), constant_values=-1)[:, :width]


def _starts(layout: Layout, table: Any) -> np.ndarray:
    """The first slot of each column."""
    return np.arange(table.shape[1], dtype=np.int32) * layout.page_size


def _touched(layout: Layout, table: Array, low: Array, high: Array) -> Array:
    """`[batch, pages per row]`: whether the column has a slot in `[low, high)`."""
    starts = _starts(layout, table)
    return jnp.maximum(low[:, None], starts) < jnp.minimum(high[:, None], starts + layout.page_size)


def _lacks(layout: Layout, counts: Array, low: Array, high: Array) -> Array:
    """Whether one of the table's entries for the slots `[low, high)` adds nothing to a running count."""
    high = jnp.minimum(high, counts.shape[1] * layout.page_size)
    before, last = low // layout.page_size - 1, (high - 1) // layout.page_size
    at_before, at_last = (jnp.maximum(entries(counts, column[:, None])[:, 0], 0) for column in (before, last))
    return (low < high) & (at_last - at_before < last - before)


def read_fault(cache: KVCache, low: Array, high: Array) -> Array:
    """Flags the rows that lack a page for the tokens below `high` that are kept or at least `low`."""
    if cache._pages is None:
        return jnp.zeros_like(low)
    layout, listed = cache._layout, cache._pages.listed
    lacks_kept = _lacks(layout, listed, 0 * high, jnp.minimum(high, layout.keep))
    return Fault.NO_PAGE.where(_lacks(layout, listed, low, high) | lacks_kept)


def write_fault(cache: KVCache, start: Array, end: Array) -> Array:
    """Flags the rows that have no pages of their own for the slots `[start, end)`."""
    if cache._pages is None:
        return jnp.zeros_like(start)
    layout, pages = cache._layout, cache._pages
    fault = Fault.SHARED_PAGE.where(_lacks(layout, pages.owned, start, end))
    fault = Fault.NO_PAGE.where(_lacks(layout, pages.listed, start, end), fault)
    return Fault.OVERFLOW.where(end > pages.table.shape[1] * layout.page_size, fault)


def running_counts(table: Any, uses: Any) -> dict[str, Any]:
    """Those of `Pages`, given how often each entry's page appears. Takes NumPy and JAX arrays."""
    return {"listed": (table >= 0).cumsum(1, np.int32), "owned": ((table >= 0) & (uses == 1)).cumsum(1, np.int32)}


def oldest_listed(layout: Layout, table: Any, lengths: Any, oldest: Any) -> Any:
    """`oldest`, moved past every page that a row has given up. Takes NumPy and JAX arrays."""
    starts = _starts(layout, table)
    missing = (table < 0) & (lengths[:, None] > starts)
    return (missing * (starts + layout.page_size)).max(1).clip(oldest, lengths)


def _written(layout: Layout, pages: Pages) -> tuple[Array, Array]:
    """The run of slots in each entry of the table. It is empty if the page was written for another column."""
    starts, (low, high) = _starts(layout, pages.table), pages.written[0][:, pages.table]
    is_own = (high > starts) & (high <= starts + layout.page_size)
    return jnp.where(is_own, low, starts), jnp.where(is_own, high, starts)


def _record(pages: Pages, changed: Array, low: Array, high: Array) -> Pages:
    ids = jnp.where(changed, pages.table, -1)
    written = pages.written[0].at[:, ids].set(jnp.stack([low, high]), mode="drop", wrap_negative_indices=False)
    return pages._replace(written=written[None])


def settle(cache: KVCache, lengths: Array | None = None) -> KVCache:
    """The cache with its record up to date, for rows that are about to get `lengths`."""
    if (pages := cache._pages) is None:
        return cache
    layout, since, starts = cache._layout, pages.settled[:, None], _starts(cache._layout, pages.table)
    ends, is_new = cache.lengths[:, None], _touched(layout, pages.table, pages.settled, cache.lengths)
    old_low, old_high = _written(layout, pages)
    low = jnp.where(old_high >= since, old_low, since)  # a run goes on if the new tokens join it
    low = jnp.where(is_new, jnp.where(since <= starts, starts, low), old_low)
    high = jnp.minimum(ends, jnp.where(is_new, starts + layout.page_size, old_high))
    # A row with a fault did not write the pages ahead of it, which must not pass for its text with an earlier one's.
    is_missed = (cache._faults != 0)[:, None] & pages.writable & (old_high > ends)
    pages = _record(pages, is_new | is_missed, *(jnp.where(low < high, x, 0) for x in (low, high)))
    return dataclasses.replace(cache, _pages=pages._replace(settled=cache.lengths if lengths is None else lengths))


def with_table(cache: KVCache, table: Array) -> KVCache:
    """The cache must have been through `settle`."""
    pages = cache._pages
    assert pages is not None
    uses = jnp.zeros(pages.written.shape[-1], jnp.int32).at[table].add(1, mode="drop", wrap_negative_indices=False)
    return dataclasses.replace(cache, _pages=pages._replace(table=table, **running_counts(table, uses[table])))


def oldest_written(layout: Layout, pages: Pages, lengths: Array) -> tuple[Array, Array]:
    """From where on the listed pages hold each row's tokens without a gap, and whether they hold its kept ones."""
    starts, (low, high) = _starts(layout, pages.table), _written(layout, pages)
    ends = jnp.minimum(lengths[:, None], starts + layout.page_size)
    listed = (pages.table >= 0) & (starts < ends)
    good_from = jnp.where(high >= ends, jnp.minimum(low, ends), ends)
    oldest = jnp.where(listed & (good_from > np.maximum(starts, layout.keep)), good_from, 0).max(1)
    return oldest, ~(listed & (high < jnp.minimum(ends, layout.keep))).any(1)


def held_runs(layout: Layout, table: Any, lengths: Any, oldest: Any) -> tuple[Any, Any, Any]:
    """For each entry of the table, the run of slots that its row's counters claim, and whether it is in use."""
    starts, oldest = _starts(layout, table), oldest[:, None]
    ends = lengths[:, None].clip(max=starts + layout.page_size)
    only_kept = ends.clip(max=np.maximum(starts, layout.keep))
    high = ends * (oldest < ends) + only_kept * (oldest >= ends)
    return oldest.clip(starts, high), high, (table >= 0) & (starts < ends)


def record_refill(cache: KVCache, rows: Array) -> KVCache:
    """Records that the `rows` hold what their counters say and no more, as after an `insert`.

    The pages that a window had already left were not written, and must not pass for a prefix.
    """
    if (pages := cache._pages) is None:
        return cache
    low, high, is_held = held_runs(cache._layout, pages.table, cache.lengths, cache._oldest)
    pages = _record(pages, rows[:, None] & pages.writable & is_held, low, high)
    return dataclasses.replace(cache, _pages=pages._replace(settled=jnp.where(rows, cache.lengths, pages.settled)))

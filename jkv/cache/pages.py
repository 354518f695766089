"""What each page holds, and which rows hold it. Column `i` of the table is the page for slots from `i * page_size`.

A row holds a page from when it is given that page with tokens in it, or begins to write it, until the page's edition
changes. So nothing need visit a row to take a page from it, and the work of a step follows the rows that take part.
A paged row drops no position, so its length is its next slot. A contiguous cache has nothing to lack or to record.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jkv.arrays import at_least_two, ceil_div, repeated, unraveled, where, where_rows
from jkv.cache.kvcache import KVCache, Pages
from jkv.cache.layout import Layout
from jkv.errors import Fault


class Facts(NamedTuple):
    """Of some pages."""

    low: Any  # it has the tokens of the slots from here
    high: Any  # up to here
    uses: Any  # how many entries of the table hold it
    stamp: Any  # that of a pool's `Table`; 0 if no pool has told of it
    edition: Any  # grows whenever tokens in it are lost, or a pool takes it from its holders
    holder: Any  # a row that may have exact copies of its newest tokens
    trimmed: Any  # the pool's name for a text whose newest token here was taken back


def pages_of(cache: KVCache) -> Pages:
    assert cache._pages is not None
    return cache._pages


def _changed(cache: KVCache, **fields: Any) -> KVCache:
    return dataclasses.replace(cache, _pages=pages_of(cache)._replace(**fields))


def _at(cache: KVCache, names: tuple[str, ...], ids: Array) -> Any:
    """By single numbers, which XLA reads and writes in place. A view of a stack finds its own layer's."""
    facts, owner = pages_of(cache).facts, jnp.int32(0) if cache._owners is None else cache._owners[0]
    fields = np.array([Facts._fields.index(name) for name in names], np.int32).reshape(-1, *[1] * ids.ndim)
    return facts.at[*unraveled(owner, facts.shape[:-2]), fields, ids]


def facts_of(cache: KVCache, ids: Array) -> Facts:
    """Those of -1 mean nothing."""
    return Facts._make(
        _at(cache, (name,), ids).get(mode="clip", wrap_negative_indices=False)[0] for name in Facts._fields
    )


def record(cache: KVCache, ids: Array, **facts: Any) -> KVCache:
    """Leaves out the ids of -1."""
    values = jnp.stack([jnp.broadcast_to(x, ids.shape) for x in facts.values()], dtype=jnp.int32)
    return _changed(cache, facts=_at(cache, tuple(facts), ids).set(values, mode="drop", wrap_negative_indices=False))


def add_uses(cache: KVCache, ids: Array, amount: int) -> KVCache:
    return _changed(cache, facts=_at(cache, ("uses",), ids).add(amount, mode="drop", wrap_negative_indices=False))


def entries(table: Array, columns: Array) -> Array:
    """At some columns `[batch, n]` of each row; -1 beyond the table."""
    inside = (columns >= 0) & (columns < table.shape[1])
    return jnp.where(inside, jnp.take_along_axis(table, columns, 1, mode="clip"), -1)


def held(cache: KVCache, columns: Array | None = None) -> Array:
    """The table, or its `entries`, with -1 wherever the row does not hold the page."""
    ids, editions = (x if columns is None else entries(x, columns) for x in pages_of(cache)[:2])
    return jnp.where(facts_of(cache, ids).edition == editions, ids, -1)


def usable(layout: Layout, pages: Pages, lengths: Any, editions: Any) -> Any:
    """The pages that rows hold or may begin, given each entry's present edition. Takes NumPy and JAX arrays."""
    is_ahead = (pages.editions < 0) & (lengths[..., None] <= starts_of(layout, pages.table))
    return where((pages.editions == editions) | is_ahead, pages.table, -1)


def without_lost(cache: KVCache) -> KVCache:
    """For code that finds tokens through the table alone."""
    if (pages := cache._pages) is None:
        return cache
    table = usable(cache._layout, pages, cache.lengths, facts_of(cache, pages.table).edition)
    return _changed(cache, table=table, editions=jnp.where(table < 0, -1, pages.editions))


def widened(table: Array, width: int) -> Array:
    """Padded or cut to `width` columns."""
    return jnp.pad(table, ((0, 0), (0, max(width - table.shape[1], 0))), constant_values=-1)[:, :width]


def with_width(cache: KVCache, width: int) -> KVCache:
    """Follow a cut with `recount`."""
    pages = pages_of(cache)
    return _changed(cache, table=widened(pages.table, width), editions=widened(pages.editions, width))


def recount(cache: KVCache) -> KVCache:
    """Once rows have been copied or dropped."""
    cleared = _changed(cache, facts=pages_of(cache).facts.at[..., Facts._fields.index("uses"), :].set(0))
    return add_uses(cleared, held(cache), 1)


def starts_of(layout: Layout, table: Any) -> np.ndarray:
    """The first slot of each column."""
    return np.arange(table.shape[-1], dtype=np.int32) * layout.page_size


def read_fault(cache: KVCache, low: Array, high: Array) -> Array:
    """Flags the rows that lack a page for the tokens below `high` that are kept or at least `low`."""
    if cache._pages is None:
        return jnp.zeros_like(low)
    layout, starts, low, high = cache._layout, starts_of(cache._layout, cache._pages.table), low[:, None], high[:, None]
    is_needed = jnp.maximum(low, starts) < jnp.minimum(high, starts + layout.page_size)
    return Fault.NO_PAGE.where(((is_needed | (jnp.minimum(high, layout.keep) > starts)) & (held(cache) < 0)).any(1))


class Writes(NamedTuple):
    """Each row's slots from `start` up to `end`, and a list of the entries of the table that they fall in."""

    start: Array
    end: Array
    rows: Any = None
    columns: Any = None  # -1 for none
    per_row: int | None = None  # how many entries a row has, if all have as many

    @classmethod
    def of_rows(cls, cache: KVCache, start: Array, end: Array, most: int) -> "Writes":
        """For `most` tokens a row."""
        if cache._pages is None:
            return cls(start, end)
        size = cache._layout.page_size
        count = min(ceil_div(most - 1, size) + 1, cache._pages.table.shape[1])
        columns = start[:, None] // size + np.arange(count, dtype=np.int32)
        columns = jnp.where(jnp.maximum(columns * size, start[:, None]) < end[:, None], columns, -1)
        rows = np.arange(len(start), dtype=np.int32).repeat(count)
        return cls(start, end, at_least_two(rows, 0), at_least_two(columns.ravel(), -1), count)

    @classmethod
    def of_tokens(cls, cache: KVCache, start: Array, end: Array, rows: Array, slots: Array) -> "Writes":
        """From each token's row and slot. Padding has the slot -1."""
        if not (size := cache._layout.page_size):
            return cls(start, end)
        columns = jnp.where((slots % size == 0) | (slots == start[rows]), slots // size, -1)
        return cls(start, end, at_least_two(rows, 0), at_least_two(columns, -1))

    def worst(self, faults: Array) -> Array:
        """Of each row's entries. A scatter would take launches of its own."""
        faults, batch = faults * (self.columns >= 0), len(self.start)
        if self.per_row is None:
            return jnp.zeros_like(self.start).at[self.rows].max(faults)
        return faults[: batch * self.per_row].reshape(batch, -1).max(1)


def _targets(cache: KVCache, writes: Writes) -> tuple[Array, Facts, Array]:
    """The pages to write, or -1 where the row has none; their facts; and whether the row holds them already."""
    index, pages = (writes.rows, writes.columns), pages_of(cache)
    is_inside = (writes.columns >= 0) & (writes.columns < pages.table.shape[1])
    ids, editions = (jnp.where(is_inside, x.at[index].get(mode="clip"), -1) for x in pages[:2])
    facts = facts_of(cache, ids)
    is_held = editions == facts.edition
    return lax.optimization_barrier((jnp.where(is_held | (editions < 0), ids, -1), facts, is_held))


def write_fault(cache: KVCache, writes: Writes) -> Array:
    """Flags the rows that have no pages of their own for their writes."""
    if (pages := cache._pages) is None:
        return jnp.zeros_like(writes.start)
    ids, facts, is_held = _targets(cache, writes)
    each = Fault.NO_PAGE.where(ids < 0, Fault.SHARED_PAGE.where((facts.uses != is_held) | repeated(ids)))
    faults = Fault.UNRESERVED.where(writes.end > pages.limit, writes.worst(each))
    return Fault.OVERFLOW.where(writes.end > pages.table.shape[1] * cache._layout.page_size, faults)


def record_writes(cache: KVCache, writes: Writes) -> KVCache:
    """Records the writes of the rows that have no flag.

    A flagged row leaves its pages without tokens from there on, or an earlier text's would pass for its own.
    A pool's stamps see to that already.
    """
    if (pages := cache._pages) is None:
        return cache
    (ids, facts, is_held), rows, size = _targets(cache, writes), writes.rows, cache._layout.page_size
    is_done, first = cache._faults[rows] == 0, jnp.maximum(writes.start[rows], writes.columns * size)
    ids = jnp.where(is_done | ((pages.serial[rows] == 0) & (facts.uses == is_held)), ids, -1)
    low = jnp.where(is_held & (facts.low < first) & (first <= facts.high), facts.low, first)
    high = jnp.where(is_done, jnp.minimum(writes.end[rows], (writes.columns + 1) * size), first)
    edition, holds = facts.edition + (~is_held | (facts.high > first)), is_done | is_held
    cache = record(cache, ids, low=low, high=high, uses=holds, stamp=facts.stamp * is_held, edition=edition)
    own = pages.editions.at[rows, jnp.where(holds & (ids >= 0), writes.columns, -1)]
    return _changed(cache, editions=own.set(edition, mode="drop", wrap_negative_indices=False))


def record_refill(cache: KVCache, rows: Array) -> KVCache:
    """Records that the `rows` hold what their counters say and no more, as after an `insert`.

    The pages that a window had already left were not written, and must not pass for a prefix.
    """
    if (pages := cache._pages) is None:
        return cache
    low, high, is_used = held_runs(cache._layout, pages.table, cache.lengths, cache._oldest)
    facts = facts_of(cache, pages.table)
    is_held = pages.editions == facts.edition
    is_own = rows[:, None] & is_used & (facts.uses == is_held) & (is_held | (pages.editions < 0))
    ids, edition = jnp.where(is_own, pages.table, -1), facts.edition + 1
    cache = record(cache, ids, low=low, high=high, uses=1, stamp=facts.stamp * is_held, edition=edition)
    return _changed(unpark(cache, rows), editions=jnp.where(is_own, edition, pages.editions))


def trim(cache: KVCache, n: Array) -> KVCache:
    """What a pool has reserved is good for one use, so tokens that are taken back do not renew it."""
    if (pages := cache._pages) is None:
        return cache
    newest = held(cache, (cache.lengths[:, None] - 1) // cache._layout.page_size)[:, 0]
    cache = record(cache, jnp.where((n > 0) & (n < cache.lengths), newest, -1), trimmed=pages.text)
    return _changed(unpark(cache, n > 0), limit=pages.limit - n * (pages.serial != 0))


def unpark(cache: KVCache, rows: Array) -> KVCache:
    """The `rows` have other exact tokens than they were parked with."""
    return _changed(cache, parked=where_rows(rows, -1, pages_of(cache).parked))


def oldest_listed(layout: Layout, table: Any, lengths: Any, oldest: Any) -> Any:
    """`oldest`, moved past every page that a row has given up. Takes NumPy and JAX arrays."""
    starts = starts_of(layout, table)
    missing = (table < 0) & (lengths[:, None] > starts)
    return (missing * (starts + layout.page_size)).max(1).clip(oldest, lengths)


def held_runs(layout: Layout, table: Any, lengths: Any, oldest: Any) -> tuple[Any, Any, Any]:
    """For each entry of the table, the run of slots that its row's counters claim, and whether it is in use."""
    starts, oldest = starts_of(layout, table), oldest[:, None]
    ends = lengths[:, None].clip(max=starts + layout.page_size)
    only_kept = ends.clip(max=np.maximum(starts, layout.keep))
    high = ends * (oldest < ends) + only_kept * (oldest >= ends)
    return oldest.clip(starts, high), high, (table >= 0) & (starts < ends)

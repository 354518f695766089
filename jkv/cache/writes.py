"""Checks that rows have pages of their own for a step's tokens, and records that they wrote them.

It is all that a layer's step does with the pages, and its work follows the call.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jkv.arrays import ceil_div, largest_at, repeated, run_of, settled
from jkv.cache import pages
from jkv.cache.kvcache import KVCache
from jkv.errors import MAX_LENGTH, Fault


class _Entries(NamedTuple):
    """Those of the table that some writes fall in: a list, or as many for each row."""

    rows: Any  # None in the latter case
    columns: Any  # -1 for none
    ids: Any  # -1 where the row has no page
    facts: pages.Facts
    is_held: Any  # already

    @classmethod
    def of(cls, cache: KVCache, rows: Any, columns: Array) -> "_Entries":
        own = pages.pages_of(cache)[:2]
        ids, generations = (pages.entries(x, columns) if rows is None else pages.listed(x, rows, columns) for x in own)
        facts = pages.facts_of(cache, ids)._replace(holder=None, trimmed=None)
        is_held = generations == facts.generation
        return cls(rows, columns, jnp.where(is_held | (generations < 0), ids, -1), facts, is_held)

    def of_rows(self, per_row: Array) -> Array:
        return per_row[:, None] if self.rows is None else per_row.at[self.rows].get(mode="clip")

    def worst(self, faults: Array, batch: int) -> Array:
        """Of each row's."""
        return faults.max(1) if self.rows is None else largest_at(faults, self.rows, batch)


class Writes(NamedTuple):
    """Each row's slots from `start` up to `end`."""

    start: Array
    end: Array
    entries: _Entries | None = None  # if the cache is paged

    @classmethod
    def of_rows(cls, cache: KVCache, start: Array, end: Array, most: int) -> "Writes":
        """For `most` tokens a row."""
        if cache._pages is None:
            return cls(start, end)
        size = cache._layout.page_size
        count = min(ceil_div(most - 1, size) + 1, cache._pages.table.shape[1])
        columns = start[:, None] // size + jnp.arange(count, dtype=jnp.int32)
        columns = jnp.where(jnp.maximum(columns * size, start[:, None]) < end[:, None], columns, -1)
        read = functools.partial(_Entries.of, cache, None, columns)
        if columns.size > 1:
            return cls(start, end, read())
        # XLA would fuse a gather by one index into its readers, and on a CPU then copy what they write.
        return cls(start, end, lax.platform_dependent(cpu=lambda: settled(read, start[0]), default=read))

    @classmethod
    def of_segments(cls, cache: KVCache, start: Array, end: Array, rows: Any, starts: Array, tokens: int) -> "Writes":
        """For runs of a list of so many tokens, which begin at `starts` and go to `rows`, or one to each row."""
        if not (size := cache._layout.page_size):
            return cls(start, end)
        # A run falls in at most two pages more than the multiples of a page that it passes in the list.
        firsts = starts // size + 2 * jnp.arange(len(starts), dtype=jnp.int32)
        runs = jnp.maximum(run_of(firsts, count := tokens // size + 2 * len(starts)), 0)
        own = runs if rows is None else rows[runs]
        columns = start[own] // size + jnp.arange(count, dtype=jnp.int32) - firsts[runs]
        is_written = (own < len(start)) & (columns >= start[own] // size)
        is_written &= jnp.maximum(columns * size, start[own]) < end[own]
        return cls(start, end, _Entries.of(cache, own, jnp.where(is_written, columns, -1)))


def write_fault(cache: KVCache, writes: Writes) -> Array:
    """Why each row cannot write its slots, whatever the others write; 0 if it can."""
    start, end, entries = writes
    overflows = (end > cache._layout.max_length) | (end < start) | (end > MAX_LENGTH - cache._dropped)
    if entries is None:
        return Fault.OVERFLOW.where(overflows)
    own, is_shared = pages.pages_of(cache), entries.facts.uses != entries.is_held
    each = Fault.NO_PAGE.where(entries.ids < 0, Fault.SHARED_PAGE.where(is_shared)) * (entries.columns >= 0)
    overflows |= end > own.table.shape[1] * cache._layout.page_size
    return Fault.OVERFLOW.where(overflows, Fault.UNRESERVED.where(end > own.limit, entries.worst(each, len(start))))


class Found(NamedTuple):
    """Faults of the lowest rank, `[batch, any]`, or in a packed call `[tokens]` with the row of each."""

    faults: Array
    rows: Array | None = None


def with_clashes(faults: Array, writes: Writes, found: Found | None = None) -> Array:
    """The rows' faults. One that has none gets one if it would write a page that is written twice, or as `found` says.

    Both are one reduction, and so one launch.
    """
    entries, (least, rows) = writes.entries, found or Found(jnp.zeros_like(faults)[:, None])
    if rows is not None:
        if entries is not None:
            least, rows = (
                jnp.append(least, Fault.SHARED_PAGE.where(repeated(entries.ids))),
                jnp.append(rows, entries.rows),
            )
        return jnp.where(faults == 0, largest_at(least, rows, len(faults)), faults)
    if entries is None:
        return jnp.maximum(faults, least.max(1))
    own = faults.repeat(count := entries.ids.shape[1])
    least = least if count == 1 else least.max(1).repeat(count)[:, None]
    return repeated(entries.ids.ravel(), Fault.SHARED_PAGE.where(own == 0, own), own, least).reshape(-1, count).max(1)


def flag_clashes(cache: KVCache, writes: Writes, found: Found | None, others: Any) -> tuple[KVCache, Writes, Any]:
    """It hands the writes and any `others` back from behind a barrier.

    So XLA computes all that comes before in one launch, and knows all that it will record before it records any.
    """
    faults = cache._faults
    if writes.entries is not None:
        faults, writes, others = lax.optimization_barrier((faults, writes, others))
    return dataclasses.replace(cache, _faults=with_clashes(faults, writes, found)), writes, others


def record_writes(cache: KVCache, writes: Writes) -> KVCache:
    """Records the writes of the rows that have no flag.

    A flagged row leaves its pages without tokens from there on, or an earlier text's would pass for its own.
    A pool's stamps see to that already.
    """
    if (entries := writes.entries) is None:
        return cache
    (rows, columns, ids, facts, is_held), own, size = entries, pages.pages_of(cache), cache._layout.page_size
    faults, serial, start, end = map(entries.of_rows, (cache._faults, own.serial, writes.start, writes.end))
    is_done, first = faults == 0, jnp.maximum(start, columns * size)
    ids = jnp.where(is_done | ((serial == 0) & (facts.uses == is_held)), ids, -1)
    low = jnp.where(is_held & (facts.low < first) & (first <= facts.high), facts.low, first)
    high = jnp.where(is_done, jnp.minimum(end, (columns + 1) * size), first)
    generation, holds = facts.generation + (~is_held | (facts.high > first)), is_done | is_held
    cache = pages.record(cache, ids, low=low, high=high, uses=holds, stamp=facts.stamp * is_held, generation=generation)

    def put(generations: Array, new: Array, *place: Array) -> Array:
        return generations.at[place].set(new, mode="drop", wrap_negative_indices=False)

    columns = jnp.where(holds & (ids >= 0), columns, -1)
    if rows is not None:
        return pages.changed(cache, generations=put(own.generations, generation, rows, columns))
    if columns.size == 1:  # XLA makes three launches of a scatter by one index
        columns = jnp.where(jnp.arange(2) == 0, columns, -1)
    return pages.changed(cache, generations=jax.vmap(put)(own.generations, generation, columns))

"""What each page holds, and which rows hold it. Column `i` of the table is the page for slots from `i * page_size`.

A row holds a page from when it is given that page with tokens in it, or begins to write it, until the page's generation
changes. Whatever may take a page from a row ends with an `audit`, so a step checks only the pages that it writes.
A paged row drops no position, so its length is its next slot. A contiguous cache has nothing to lack or to record.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jkv.arrays import at_least_two, ceil_div, run_of, unraveled, where, where_rows
from jkv.cache.kvcache import KVCache, Pages
from jkv.cache.layout import Layout
from jkv.errors import MAX_LENGTH, Fault

Carry = TypeVar("Carry")

_ENTRIES = 1024  # of a table, that are looked up at once


class Facts(NamedTuple):
    """Of some pages."""

    low: Any  # it has the tokens of the slots from here
    high: Any  # up to here
    uses: Any  # how many entries of the table hold it
    stamp: Any  # that of a pool's `Table`; 0 if no pool has told of it
    generation: Any  # grows whenever tokens in it are lost, or a pool takes it from its holders
    holder: Any  # a row that may have exact copies of its newest tokens
    trimmed: Any  # the pool's name for a text whose newest token here was taken back


def pages_of(cache: KVCache) -> Pages:
    assert cache._pages is not None
    return cache._pages


def changed(cache: KVCache, **fields: Any) -> KVCache:
    return dataclasses.replace(cache, _pages=pages_of(cache)._replace(**fields))


def _at(cache: KVCache, names: tuple[str, ...], ids: Array) -> Any:
    """By single numbers, which XLA reads and writes in place. A view of a stack finds its own layer's."""
    facts, owner = pages_of(cache).facts, jnp.int32(0) if cache._owners is None else cache._owners[0]
    fields = np.array([Facts._fields.index(name) for name in names], np.int32).reshape(-1, *[1] * ids.ndim)
    return facts.at[*unraveled(owner, facts.shape[:-2]), fields, ids]


def facts_of(cache: KVCache, ids: Array) -> Facts:
    """Those of -1 mean nothing."""
    places = (_at(cache, (name,), ids) for name in Facts._fields)
    return Facts._make(x.get(mode="clip", wrap_negative_indices=False)[0] for x in places)


def record(cache: KVCache, ids: Array, **facts: Any) -> KVCache:
    """Leaves out the ids of -1."""
    values = jnp.stack([jnp.broadcast_to(x, ids.shape) for x in facts.values()], dtype=jnp.int32)
    return changed(cache, facts=_at(cache, tuple(facts), ids).set(values, mode="drop", wrap_negative_indices=False))


def add_uses(cache: KVCache, ids: Array, amount: int) -> KVCache:
    return changed(cache, facts=_at(cache, ("uses",), ids).add(amount, mode="drop", wrap_negative_indices=False))


def listed(table: Array, lines: Any, columns: Any) -> Array:
    """Some entries of a table; -1 beyond it."""
    table, width = jnp.asarray(table), table.shape[1]
    found = lax.platform_dependent(
        # There a pair of indices takes a launch to put together. Elsewhere it may take a copy to flatten the table.
        cuda=lambda: table.ravel().at[lines * width + columns].get(mode="clip"),
        default=lambda: table.at[lines, columns].get(mode="clip"),
    )
    return jnp.where((columns >= 0) & (columns < width), found, -1)


def entries(table: Array, columns: Array) -> Array:
    """At some columns `[batch, n]` of each row."""
    return listed(table, jnp.arange(len(table), dtype=jnp.int32)[:, None], columns)


def held_at(cache: KVCache, rows: Array, columns: Array) -> Array:
    """Some entries of the table, with -1 wherever the row does not hold the page."""
    return _if_held(cache, *(listed(x, rows, columns) for x in pages_of(cache)[:2]))


def held(cache: KVCache, columns: Array | None = None) -> Array:
    """The same for the whole table, or for its `entries`."""
    return _if_held(cache, *(x if columns is None else entries(x, columns) for x in pages_of(cache)[:2]))


def _if_held(cache: KVCache, ids: Array, generations: Array) -> Array:
    return jnp.where(facts_of(cache, ids).generation == generations, ids, -1)


def usable(layout: Layout, pages: Pages, lengths: Any, generations: Any) -> Any:
    """The pages that rows hold or may begin, given each entry's present generation. Takes NumPy and JAX arrays."""
    is_ahead = (pages.generations < 0) & (lengths[..., None] <= starts_of(layout, pages.table))
    return where((pages.generations == generations) | is_ahead, pages.table, -1)


def without_lost(cache: KVCache) -> KVCache:
    """For code that finds tokens through the table alone."""
    if (pages := cache._pages) is None:
        return cache
    table = usable(cache._layout, pages, cache.lengths, facts_of(cache, pages.table).generation)
    return changed(cache, table=table, generations=jnp.where(table < 0, -1, pages.generations))


def widened(table: Array, width: int) -> Array:
    """Padded or cut to `width` columns."""
    return jnp.pad(table, ((0, 0), (0, max(width - table.shape[1], 0))), constant_values=-1)[:, :width]


def with_width(cache: KVCache, width: int) -> KVCache:
    """Follow a cut with `recount`."""
    pages = pages_of(cache)
    return changed(cache, table=widened(pages.table, width), generations=widened(pages.generations, width))


def recount(cache: KVCache) -> KVCache:
    """Once rows have been copied or dropped."""
    cleared = changed(cache, facts=pages_of(cache).facts.at[..., Facts._fields.index("uses"), :].set(0))
    return audit(add_uses(cleared, held(cache), 1), True)


def starts_of(layout: Layout, table: Any) -> np.ndarray:
    """The first slot of each column."""
    return np.arange(table.shape[-1], dtype=np.int32) * layout.page_size


def each_entry(
    layout: Layout, table: Array, ends: Array, add: Callable[[Carry, Array, Array], Carry], carry: Carry
) -> Carry:
    """Calls `add(carry, lines, columns)` for each line's entries below a slot, many at a time. The column -1 is none.

    Of the pages that a window has given back it takes only the last. So the work follows the live pages.
    """
    (count, width), kept = table.shape, ceil_div(layout.keep, layout.page_size)
    stops = jnp.clip(ceil_div(jnp.maximum(ends, 0), layout.page_size), 0, width)
    if table.size <= _ENTRIES:
        lines, columns = np.indices(table.shape, np.int32).reshape(2, -1)
        return add(carry, at_least_two(lines, 0), at_least_two(jnp.where(columns < stops[lines], columns, -1), -1))
    skips = jnp.zeros_like(stops)
    if layout.is_ring:
        index = np.arange(width, dtype=np.int32)
        first_listed = jnp.where((table >= 0) & (index >= kept), index, width).min(1)
        skips = jnp.maximum(jnp.minimum(first_listed, stops) - 1 - kept, 0)
    firsts = jnp.pad(jnp.cumsum(stops - skips), (1, 0))

    def turn(i: Array, carry: Carry) -> Carry:
        lines = run_of(firsts - i * _ENTRIES, _ENTRIES)
        own = jnp.minimum(lines, count - 1)
        columns = i * _ENTRIES + np.arange(_ENTRIES, dtype=np.int32) - firsts[own]
        return add(carry, own, jnp.where(lines < count, columns + skips[own] * (columns >= kept), -1))

    return lax.fori_loop(jnp.int32(0), ceil_div(firsts[-1], _ENTRIES), turn, carry)


def missing_at(layout: Layout, starts: Any, ends: Any, is_held: Any) -> Any:
    """`Pages.missing`, as far as the pages at `starts` tell. Every query needs a kept one. Takes NumPy arrays too."""
    stops = where(is_held | (starts >= ends), 0, ends.clip(max=starts + layout.page_size))
    return where((stops > 0) & (starts < layout.keep), MAX_LENGTH, stops)


def audit(cache: KVCache, rows: Any) -> KVCache:
    """Finds which pages are missing, where `rows` is true."""
    return changed(cache, missing=_missing_below(cache, cache.lengths, rows))


def _missing_below(cache: KVCache, ends: Array, rows: Any = None) -> Array:
    """By default it looks only at the rows that miss a page which may lie beyond those ends."""
    layout, pages = cache._layout, pages_of(cache)
    rows = pages.missing > ends if rows is None else rows

    def add(missing: Array, lines: Array, columns: Array) -> Array:
        is_held = (held_at(cache, lines, columns) >= 0) | (columns < 0)
        return missing.at[lines].max(missing_at(layout, columns * layout.page_size, ends[lines], is_held))

    is_looked_at = jnp.broadcast_to(rows, ends.shape)
    return each_entry(layout, pages.table, ends * is_looked_at, add, pages.missing * ~is_looked_at)


def read_fault(cache: KVCache, low: Array, end: Array | None = None) -> Array:
    """Flags the rows that lack a page for their tokens, or those below `end`, that are kept or at least `low`."""
    if cache._pages is None:
        return jnp.zeros_like(low)
    return Fault.NO_PAGE.where(low < (cache._pages.missing if end is None else _missing_below(cache, end)))


def record_refill(cache: KVCache, rows: Array) -> KVCache:
    """Records that the `rows` hold what their counters say and no more, as after an `insert`.

    The pages that a window had already left were not written, and must not pass for a prefix.
    """
    if (pages := cache._pages) is None:
        return cache
    low, high, is_used = held_runs(cache._layout, pages.table, cache.lengths, cache._oldest)
    facts = facts_of(cache, pages.table)
    is_held = pages.generations == facts.generation
    is_own = rows[:, None] & is_used & (facts.uses == is_held) & (is_held | (pages.generations < 0))
    ids, generation = jnp.where(is_own, pages.table, -1), facts.generation + 1
    cache = record(cache, ids, low=low, high=high, uses=1, stamp=facts.stamp * is_held, generation=generation)
    return audit(
        changed(clear_exact_owner(cache, rows), generations=jnp.where(is_own, generation, pages.generations)), rows
    )


def trim(cache: KVCache, n: Array) -> KVCache:
    """What a pool has reserved is good for one use, so tokens that are taken back do not renew it."""
    if (pages := cache._pages) is None:
        return cache
    newest = held(cache, (cache.lengths[:, None] - 1) // cache._layout.page_size)[:, 0]
    cache = record(cache, jnp.where((n > 0) & (n < cache.lengths), newest, -1), trimmed=pages.text)
    missing = _missing_below(cache, cache.lengths - n)
    return changed(clear_exact_owner(cache, n > 0), limit=pages.limit - n * (pages.serial != 0), missing=missing)


def clear_exact_owner(cache: KVCache, rows: Array) -> KVCache:
    """The `rows` have other exact tokens than their `exact_owner` says."""
    return changed(cache, exact_owner=where_rows(rows, -1, pages_of(cache).exact_owner))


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

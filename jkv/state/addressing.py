"""Finds the tiles that hold a row's positions, in contiguous rows and pages alike."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jkv.errors import Fault
from jkv.state.cache import KVCache, num_pages
from jkv.state.layout import Layout


def tile_ids(cache: KVCache, logical: Array) -> Array:
    """The index in the codes of each row's logical tiles `[batch, n]`; -1 where the row has none."""
    layout = cache._layout
    if cache._table is None:
        local = layout.tile_in_row(logical)
        rows = jnp.arange(len(logical), dtype=jnp.int32)[:, None]
        return jnp.where((local >= 0) & (local < layout.row_tiles), rows * layout.row_tiles + local, -1)
    pages = page_entries(cache._table, logical // layout.page_tiles, -1)
    return jnp.where(pages >= 0, pages * layout.page_tiles + logical % layout.page_tiles, -1)


def visited_tiles(cache: KVCache, low: Array, count: int) -> tuple[Array, Array]:
    """`count` tile ids for each row: its kept tiles, then a run from that of position `low` on.

    Also gives how many logical tiles each row skips between the two.
    """
    layout, visit = cache._layout, jnp.arange(count, dtype=jnp.int32)
    skip = jnp.maximum(low // layout.tile - layout.keep_tiles, 0)
    return tile_ids(cache, visit + jnp.where(visit < layout.keep_tiles, 0, skip[:, None])), skip


def with_table(cache: KVCache, table: Array) -> KVCache:
    uses = jnp.zeros(num_pages(cache), jnp.int32).at[table].add(1, mode="drop", wrap_negative_indices=False)
    return dataclasses.replace(cache, _table=table, _writable=(table >= 0) & (uses[table] == 1))


def page_entries(table: Array, columns: Array, missing: int) -> Array:
    inside = (columns >= 0) & (columns < table.shape[1])
    return jnp.where(inside, jnp.take_along_axis(table, columns, 1, mode="clip"), missing)


def first_owners(cache: KVCache) -> Array:
    """Each row's index into the exact first tokens."""
    return jnp.arange(len(cache.lengths), dtype=jnp.int32) if cache._table is None else cache._table[:, 0]


def pages_touched(cache: KVCache, low: Array, high: Array) -> Array:
    """`[batch, pages per row]`: whether the page has a position in `[low, high)`."""
    assert cache._table is not None and cache._layout.page_size is not None
    size, columns = cache._layout.page_size, jnp.arange(cache._table.shape[1])
    return (columns >= low[:, None] // size) & (columns <= (high[:, None] - 1) // size) & (low < high)[:, None]


def oldest_paged(layout: Layout, table: Any, lengths: Any, oldest: Any) -> Any:
    """`oldest`, moved past every page that a row has given up. Takes NumPy and JAX arrays."""
    assert layout.page_size is not None
    starts = np.arange(table.shape[1], dtype=np.int32) * layout.page_size
    missing = (table < 0) & (lengths[:, None] > starts)
    return (missing * (starts + layout.page_size)).max(1).clip(oldest, lengths)


def without_lost_pages(cache: KVCache) -> KVCache:
    """For copying rows out of a pool."""
    if cache._table is None:
        return cache
    return dataclasses.replace(cache, _oldest=oldest_paged(cache._layout, cache._table, cache.lengths, cache._oldest))


def when(condition: Array, fault: Fault, otherwise: Array | int = 0) -> Array:
    return jnp.where(condition, jnp.int32(fault), otherwise)


def view_fault(cache: KVCache, position: Array, end: Array) -> Array:
    """Why each row cannot show the tokens below `end` to queries from `position` on; 0 if it can."""
    layout = cache._layout
    low = jnp.maximum(layout.spec.retention.first_visible(position), layout.keep)
    fault = when(low < jnp.minimum(cache._oldest, end), Fault.TOKENS_LOST)
    if cache._table is None:
        return fault
    needed = pages_touched(cache, low, end) | pages_touched(cache, end * 0, jnp.minimum(end, layout.keep))
    return when((needed & (cache._table < 0)).any(1), Fault.NO_PAGE, fault)


def write_fault(cache: KVCache, start: Array, end: Array) -> Array:
    """Why each row cannot store the positions `[start, end)`; 0 if it can."""
    layout, fault = cache._layout, jnp.zeros_like(start)
    limit = layout.max_length
    if cache._table is not None:
        assert cache._writable is not None and layout.page_size is not None
        touched = pages_touched(cache, start, end)
        fault = when((touched & ~cache._writable).any(1), Fault.SHARED_PAGE)
        fault = when((touched & (cache._table < 0)).any(1), Fault.NO_PAGE, fault)
        limit = min(limit, cache._table.shape[1] * layout.page_size)
    return when((end > limit) | (end < start), Fault.OVERFLOW, fault)

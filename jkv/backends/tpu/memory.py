"""What the kernels hold in a core's two small memories: vectors in VMEM, and the page table in SMEM."""

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import tpu as pltpu

from jkv.arrays import ceil_div, div
from jkv.backends.pallas import KERNEL_TILE
from jkv.backends.tpu.tiles import SUBLANES
from jkv.cache.addressing import Row
from jkv.cache.layout import Layout

LEAST_VMEM = 16 * 2**20  # a v4's
_MOST_VMEM = 32 * 2**20  # XLA keeps arrays in what the kernels leave

# Four rows of the table are in SMEM at once: this step's and the next one's, each in two buffers. They get half of it.
MOST_COLUMNS = 2**20 // 2 // 4 // 4


def vmem_limit() -> int:
    """Away from a TPU, what suits every chip."""
    return min(pltpu.get_tpu_info().vmem_capacity_bytes, _MOST_VMEM) if pltpu.is_tpu_device() else LEAST_VMEM


def attention_bytes(layout: Layout, heads: int, queries: int, tiles: int, floats: int) -> int:
    """A bound on the buffers of a grid step with so many heads, each with so many queries, tiles and floats."""

    def lanes(count: int) -> int:
        return ceil_div(count, KERNEL_TILE) * KERNEL_TILE

    record, narrow = layout.record, lanes(1)
    key, value = sum(lanes(part.dim) for part in record.scored), lanes(record.values.dim)
    # Each query has a sink and a log-sum-exp. Its sight is the same for all heads, and so are the floats' slots.
    of_head = tiles * record.words * KERNEL_TILE + floats * (key + value) + queries * (key + value + 2 * narrow)
    shared = 3 * queries * narrow + lanes(floats) + 2 * (layout.spec.num_kv_heads + SUBLANES) * key
    shared += sum(lanes(part.dim) ** 2 for part in record.parts)  # its rotation and its order, at half a word each
    scratch = heads * queries * (key + value + 3 * narrow) + queries * lanes(floats)
    return 4 * (2 * (heads * of_head + shared) + scratch)  # words of four bytes, all but the scratch in two buffers


def column_count(layout: Layout) -> int:
    """The most columns of the table that a row visits: a ring's tokens may begin mid-page."""
    others = layout.most_visits - layout.keep_tiles
    return _kept_columns(layout) + ceil_div(others, layout.page_tiles) + layout.is_ring


def visited_columns(table: Array, rows: Row, skip: Array) -> Array:
    """Of each row of the table, the columns of the kept tokens, and then those from `skip` tiles further on."""
    layout, count = rows.layout, min(column_count(rows.layout), table.shape[1])
    if not layout.is_ring:
        return table[:, :count]
    columns = jnp.arange(count, dtype=jnp.int32)
    return rows.page(columns + _left_out(layout, columns, skip))


def among_visited(layout: Layout, column: Array, skip: Array) -> Array:
    """Where a column of the table lies in `visited_columns`."""
    return column - _left_out(layout, column, skip)


def _kept_columns(layout: Layout) -> int:
    return ceil_div(layout.keep_tiles, layout.page_tiles)


def _left_out(layout: Layout, column: Array, skip: Array) -> Array:
    """How many columns before this one are not visited."""
    kept, first = _kept_columns(layout), div(layout.keep_tiles + skip, layout.page_tiles)
    return jnp.where(column < kept, 0, jnp.maximum(first - kept, 0))

"""How the attention kernel's work is cut into grid steps that fit a core's VMEM, and its page table's SMEM.

The queries lie in blocks of some tokens. A **piece** is one segment's part of a block, and a step takes one piece for
a group of heads. In a packed call, several pieces may share a block.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import tpu as pltpu

from jkv.arrays import ceil_div, div, largest_divisor, run_of
from jkv.backends.interface import Call
from jkv.backends.pallas import KERNEL_TILE
from jkv.backends.tpu.tiles import SUBLANES
from jkv.cache.addressing import Row
from jkv.cache.layout import Layout
from jkv.spec.placement import first_device

LEAST_VMEM = 16 * 2**20  # a v4's
_MOST_VMEM = 32 * 2**20  # XLA keeps arrays in what the kernels leave

# Four rows of the table are in SMEM at once: this step's and the next one's, each in two buffers. They get half of it.
MOST_COLUMNS = 2**20 // 2 // 4 // 4
_MOST_TILES = 16  # that are fetched at once
_BUFFER_BYTES = 4 * 2**20  # of one of the two buffers for them in VMEM
_SHARED_BYTES = LEAST_VMEM * 3 // 4  # that heads may fill together; the rest is for spilled registers
_SCORES = 2**17  # computed at once
_QUERIES = 256  # of a grid step, over all its heads


def vmem_limit() -> int:
    """Away from a TPU, what suits every chip."""
    return min(pltpu.get_tpu_info().vmem_capacity_bytes, _MOST_VMEM) if pltpu.is_tpu_device() else LEAST_VMEM


def attention_bytes(layout: Layout, heads: int, queries: int, tiles: int, floats: int) -> int:
    """A bound on the buffers of a grid step with so many heads, each with so many queries, tiles and floats."""

    def lanes(count: int) -> int:
        return ceil_div(count, KERNEL_TILE) * KERNEL_TILE

    record, narrow = layout.record, lanes(1)
    key, value = sum(lanes(part.dim) for part in record.scored), lanes(record.values.dim)
    # Each query has a sink and a log-sum-exp. What it sees is the same for all heads, and so are the floats' slots.
    of_head = tiles * record.words * KERNEL_TILE + floats * (key + value) + queries * (key + value + 2 * narrow)
    of_head += 2 * tiles * key * (layout.sample_size > 0)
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


class Pieces(NamedTuple):
    """Those of a packed call that have tokens. The lists have room for any call of its size."""

    size: Any  # [1]
    segments: Any
    blocks: Any

    @classmethod
    def of(cls, call: Call, tokens: int) -> "Pieces":
        starts, counts = call.segments.starts, call.segments.counts
        first_blocks = starts // tokens
        firsts = jnp.pad(jnp.cumsum((ceil_div(starts + counts, tokens) - first_blocks) * (counts > 0)), (1, 0))
        segments = run_of(firsts[:-1], blocks := ceil_div(call.size, tokens) + len(starts))
        own = jnp.arange(blocks, dtype=jnp.int32) + (first_blocks - firsts[:-1])[segments]
        return cls(jnp.maximum(firsts[-1:], 1), segments, jnp.minimum(own, (call.size - 1) // tokens))


class Place(NamedTuple):
    """Of a grid step."""

    heads: Any  # which group
    segment: Any
    block: Any


class Grid(NamedTuple):
    width: int  # the call's
    blocks: int
    tokens: int  # in a block
    group: int  # a token's queries for each head
    queries: int  # of a block and head, with padding
    groups: int
    heads: int  # in a group
    tiles: int  # that are fetched at once
    cores: int

    def steps(self, pieces: Pieces | None) -> Any:
        """Each core takes one run of them, in order, so that it can fetch ahead."""
        return ceil_div(self.groups * (self.blocks if pieces is None else pieces.size[0]), self.cores)

    def place(self, pieces: Pieces | None, core: Any, step: Any) -> Place:
        """Past the end, the last one again."""
        count = self.blocks if pieces is None else pieces.size[0]
        index = jnp.minimum(core * self.steps(pieces) + step, self.groups * count - 1)
        heads, piece = div(index, count), lax.rem(index, jnp.int32(count))
        if pieces is None:
            return Place(heads, div(piece, ceil_div(self.width, self.tokens)), piece)
        return Place(heads, pieces.segments[piece], pieces.blocks[piece])

    def first_token(self, block: Any) -> Any:
        """Unless the call is packed, each segment has blocks of its own."""
        if not self.width:
            return block * self.tokens
        segment = div(block, each := ceil_div(self.width, self.tokens))
        return segment * self.width + (block - segment * each) * self.tokens

    def by_block(self, x: Array) -> Array:
        """From `[tokens, heads, group, ...]` to `[blocks, heads, queries, ...]`."""
        x = x.reshape(-1, self.width or len(x), *x.shape[1:])
        x = padded(x, 1, self.tokens).reshape(self.blocks, self.tokens, *x.shape[2:]).swapaxes(1, 2)
        return padded(lax.collapse(x, 2, 4), 2, self.queries)

    def by_token(self, x: Array, size: int) -> Array:
        """The inverse, to `[tokens, query_heads, ...]`."""
        x = x[:, :, : self.tokens * self.group].reshape(*x.shape[:2], self.tokens, self.group, *x.shape[3:])
        x = lax.collapse(x.swapaxes(1, 2), 2, 4)
        return lax.collapse(x.reshape(size // (self.width or size), -1, *x.shape[2:])[:, : self.width or size], 0, 2)


def padded(x: Array, axis: int, multiple: int, value: int = 0) -> Array:
    widths = [(0, -size % multiple * (i == axis)) for i, size in enumerate(x.shape)]
    return jnp.pad(x, widths, constant_values=value)


def cores(layout: Layout) -> int:
    """Two on v4 and v5p."""
    return getattr(first_device(layout.placement), "num_cores", None) or 1


def grid_for(layout: Layout, call: Call, heads: int) -> Grid:
    group, sharers = call.q.shape[1] // heads, cores(layout)
    tokens = min(call.most, 1 << max(_QUERIES // group, 1).bit_length() - 1)
    queries = ceil_div(tokens * group, SUBLANES) * SUBLANES
    blocks = call.size // call.most * ceil_div(call.most, tokens)
    tiles, floats = _tiles_at_once(layout, queries), _floats(layout, tokens)
    # Cores may not share a block, so those of a packed call share the heads.
    most = min(heads, _QUERIES // queries, heads * (blocks if call.width else 1) // sharers)
    fitting = sum(attention_bytes(layout, n + 1, queries, tiles, floats) <= _SHARED_BYTES for n in range(most))
    together = largest_divisor(heads, fitting)
    groups = heads // together
    used = min(sharers, groups * blocks) if call.width else largest_divisor(groups, sharers)
    return Grid(call.width, blocks, tokens, group, queries, groups, together, tiles, used)


def vmem_needed(layout: Layout) -> int:
    """By a single head, in the worst call."""
    counts = range(SUBLANES, _QUERIES + 1, SUBLANES)
    return max(attention_bytes(layout, 1, n, _tiles_at_once(layout, n), _floats(layout, n)) for n in counts)


def _floats(layout: Layout, tokens: int) -> int:
    """A bound on those of a step: the row's exact tokens, the call's first ones, and the band."""
    return layout.exact_cells and layout.exact_cells + layout.exact.first + layout.exact.recent + tokens + 4 * SUBLANES


def _tiles_at_once(layout: Layout, queries: int) -> int:
    fitting = _BUFFER_BYTES // (4 * layout.record.words * KERNEL_TILE)
    return max(1, min(_MOST_TILES, layout.most_visits, fitting, _SCORES // queries // KERNEL_TILE))

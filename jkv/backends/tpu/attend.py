"""Flash attention on packed codes, for decoding and prefill alike.

A grid step is one row and a group of heads. It loops over as many blocks of tiles as the row holds,
fetching the next block, or the next step's first, while it computes on this one.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jkv.backends.interface import MASKED, Partial, Queries, Visits, capped, is_coded, one_by_one
from jkv.backends.tpu.tiles import SUBLANES, operand, to_operand_order, words_at
from jkv.state.layout import KERNEL_TILE, Layout, ceil_div

_MOST_TILES = 16  # in a block
_BUFFER_BYTES = 4 * 2**20  # of one of the two blocks in VMEM
_SCORES = 2**17  # computed at once
_QUERY_ROWS = 512  # of a grid step, over all its heads


class _Refs(NamedTuple):
    rows: Any  # SMEM: four numbers for each row; see `attend`
    softcap: Any
    tiles: Any  # SMEM: this step's tile ids
    next_tiles: Any
    vectors: Any
    bias: Any
    low: Any
    high: Any
    codes: Any
    weighted: Any
    total: Any
    peak: Any
    buffers: Any
    semaphores: Any
    side: Any  # SMEM: which buffer the current block is in


@one_by_one
def attend(layout: Layout, codes: Array, queries: Queries, visits: Visits) -> Partial:
    batch, heads, count, _ = queries.vectors.shape
    keys, values = layout.record.keys, layout.record.values
    rows = min(ceil_div(count, SUBLANES) * SUBLANES, _QUERY_ROWS)
    tile_bytes = 4 * codes.shape[2] * KERNEL_TILE
    block = max(1, min(_MOST_TILES, visits.tiles.shape[1], _BUFFER_BYTES // tile_bytes, _SCORES // rows // 128))
    fitting = min(_BUFFER_BYTES // (block * tile_bytes), _QUERY_ROWS // rows)
    group = max(n for n in range(1, heads + 1) if heads % n == 0 and n <= max(fitting, 1))
    grid = (batch, heads // group, ceil_div(count, rows))

    def padded(x: Array) -> Array:
        return jnp.pad(x, ((0, 0), (0, 0), (0, -count % rows), (0, 0)))

    def per_head(width: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, group, rows, width), lambda b, h, i, *_: (b, h, i, 0))

    def tile_list(row: Callable[..., Any]) -> pl.BlockSpec:
        shape = (None, 1, visits.tiles.shape[1])
        return pl.BlockSpec(shape, lambda b, h, i, *_: (row(b, h, i), 0, 0), memory_space=pltpu.SMEM)

    per_row = pl.BlockSpec((None, None, rows, 1), lambda b, h, i, *_: (b, 0, i, 0))
    widths = (values.dim, 1, 1)
    weighted, total, peak = pl.pallas_call(
        lambda *refs: _Step(layout, grid, queries.softcap is not None, _Refs(*refs)).run(),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=grid,
            in_specs=[
                tile_list(lambda b, h, i: b),
                tile_list(lambda *step: jnp.minimum(_following(grid, *step)[0], batch - 1)),
                per_head(keys.dim),
                per_head(1),
                per_row,
                per_row,
                pl.BlockSpec(memory_space=pl.ANY),
            ],
            out_specs=[per_head(width) for width in widths],
            scratch_shapes=[
                pltpu.VMEM((2, block, group, *codes.shape[2:]), jnp.int32),
                pltpu.SemaphoreType.DMA((2,)),
                pltpu.SMEM((1,), jnp.int32),
            ],
        ),
        out_shape=[jax.ShapeDtypeStruct((batch, heads, grid[2] * rows, n), jnp.float32) for n in widths],
        compiler_params=pltpu.CompilerParams(dimension_semantics=("arbitrary",) * 3, vmem_limit_bytes=2**25),
        name="jkv_attend",
    )(
        jnp.stack([visits.needed, visits.skip, visits.low, visits.high], 1).ravel(),
        jnp.reshape(jnp.float32(1) if queries.softcap is None else queries.softcap, 1),
        visits.tiles[:, None],
        visits.tiles[:, None],
        padded(to_operand_order(keys, queries.vectors)),
        padded(queries.bias[..., None]),
        padded(queries.low[:, None, :, None]),
        padded(queries.high[:, None, :, None]),
        codes,
    )
    weighted = to_operand_order(values, weighted[:, :, :count], inverse=True)
    return Partial(weighted, total[:, :, :count, 0], peak[:, :, :count, 0])


def _following(grid: tuple[int, int, int], row: Any, group: Any, queries: Any) -> tuple[Any, Any]:
    """The row and the head group of the next grid step."""
    group += (queries == grid[2] - 1).astype(jnp.int32)
    return jnp.where(group == grid[1], row + 1, row), jnp.where(group == grid[1], 0, group)


@dataclasses.dataclass
class _Step:
    layout: Layout
    grid: tuple[int, int, int]
    has_softcap: bool
    refs: _Refs

    def run(self) -> None:
        refs, step = self.refs, [pl.program_id(axis) for axis in range(3)]
        (row, group, _), (next_row, next_group) = step, _following(self.grid, *step)
        # An empty row still takes one turn, in which it fetches for the next.
        blocks = jnp.maximum(pl.cdiv(refs.rows[4 * row], refs.buffers.shape[1]), 1)

        @pl.when(sum(step) == 0)
        def prime() -> None:
            refs.side[0] = 0
            self.copy("start", refs.tiles, row, group, 0, 0)

        refs.weighted[...] = jnp.zeros_like(refs.weighted)
        refs.total[...] = jnp.zeros_like(refs.total)
        refs.peak[...] = jnp.full_like(refs.peak, MASKED)

        @pl.loop(0, blocks)
        def turn(block: Array) -> None:
            side, last = refs.side[0], block == blocks - 1
            pl.when(~last)(lambda: self.copy("start", refs.tiles, row, group, block + 1, 1 - side))
            pl.when(last & (next_row < self.grid[0]))(
                lambda: self.copy("start", refs.next_tiles, next_row, next_group, 0, 1 - side)
            )
            self.copy("wait", refs.tiles, row, group, block, side)
            pl.loop(0, refs.buffers.shape[2])(lambda head: self.accumulate(row, block, side, head))
            refs.side[0] = 1 - side

    def copy(self, action: str, tiles: Any, row: Any, group: Any, block: Any, side: Any) -> None:
        """Starts, or waits for, the copies of one block's tiles."""
        refs = self.refs
        size, heads = refs.buffers.shape[1:3]

        @pl.loop(0, jnp.minimum(refs.rows[4 * row] - block * size, size))
        def _(i: Array) -> None:
            source = refs.codes.at[tiles[0, block * size + i], pl.ds(group * heads, heads)]
            getattr(pltpu.make_async_copy(source, refs.buffers.at[side, i], refs.semaphores.at[side]), action)()

    def accumulate(self, row: Array, block: Array, side: Array, head: Array) -> None:
        layout, refs = self.layout, self.refs
        keys, values, size = layout.record.keys, layout.record.values, refs.buffers.shape[1]
        skip, low, high = (refs.rows[4 * row + i] for i in (1, 2, 3))
        slots = lax.broadcasted_iota(jnp.int32, (1, size * KERNEL_TILE), 1) + block * size * KERNEL_TILE
        positions = layout.visited_positions(slots, skip)
        seen = is_coded(layout, positions, refs.low[...], refs.high[...])

        def words(rows: slice) -> Array:
            return jnp.concatenate([words_at(refs.buffers, side, i, head, rows) for i in range(size)], 1)

        levels, gain = operand(keys, words)
        vectors = refs.vectors[head].astype(levels.dtype)
        scores = _dot(vectors, levels, 0)
        if offset := keys.format.encoding.offset:
            scores += offset * vectors.astype(jnp.float32).sum(1, keepdims=True)
        if gain is not None:
            scores = scores * gain[None] + refs.bias[head]
        scores = jnp.where(seen, capped(scores, refs.softcap[0] if self.has_softcap else None), MASKED)
        peak = jnp.maximum(refs.peak[head], scores.max(1, keepdims=True))
        decay = jnp.exp(refs.peak[head] - peak)
        weights = jnp.where(seen, jnp.exp(scores - peak), 0.0)
        refs.peak[head] = peak
        refs.total[head] = refs.total[head] * decay + weights.sum(1, keepdims=True)

        # A stale NaN would survive a weight of zero.
        live = layout.in_range(positions, low, high)
        levels, gain = operand(values, lambda rows: jnp.where(live, words(rows), 0))
        weights = (weights if gain is None else weights * gain[None]).astype(levels.dtype)
        weighted = _dot(weights, levels, 1)
        if offset := values.format.encoding.offset:
            weighted += offset * weights.astype(jnp.float32).sum(1, keepdims=True)
        refs.weighted[head] = refs.weighted[head] * decay + weighted


def _dot(rows: Array, levels: Array, axis: int) -> Array:
    precision = "highest" if levels.dtype == jnp.float32 else "default"
    return lax.dot_general(rows, levels, (((1,), (axis,)), ((), ())), precision, jnp.float32)

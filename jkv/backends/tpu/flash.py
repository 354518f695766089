"""The body of the attention kernel: flash attention on packed codes, for decoding and prefill alike.

A grid step is one row, a group of heads and some queries. It loops over as many blocks of tiles as the row
holds, fetching the next block, or the next step's first, while it computes on this one.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jkv.backends.interface import MASKED, Floats, capped, is_coded
from jkv.backends.tpu.tiles import operand, words_at
from jkv.state.layout import KERNEL_TILE, Layout


class Refs(NamedTuple):
    rows: Any  # SMEM: each row's `Visits.needed`, `skip`, `low` and `high`
    softcap: Any
    codes: Any
    tiles: Any  # SMEM: this step's tile ids
    next_tiles: Any
    vectors: Any
    bias: Any
    low: Any
    high: Any
    floats: Floats
    basis: Any  # takes a sum of levels to the true basis
    weighted: Any  # in the end, the output
    total: Any
    peak: Any
    buffers: Any
    semaphores: Any
    side: Any  # SMEM: which buffer the current block is in


def following(grid: tuple[int, int, int], row: Any, group: Any, queries: Any) -> tuple[Any, Any]:
    """The row and the head group of the next grid step."""
    group += (queries == grid[2] - 1).astype(jnp.int32)
    return jnp.where(group == grid[1], row + 1, row), jnp.where(group == grid[1], 0, group)


@dataclasses.dataclass
class Step:
    layout: Layout
    grid: tuple[int, int, int]
    has_softcap: bool
    refs: Refs

    def run(self) -> None:
        refs, step = self.refs, [pl.program_id(axis) for axis in range(3)]
        (row, group, _), (next_row, next_group) = step, following(self.grid, *step)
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

        pl.loop(0, refs.buffers.shape[2])(self.finish)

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
        scores = jnp.where(seen, self.capped(scores), MASKED)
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

    def finish(self, head: Array) -> None:
        """Takes the sum over the codes to the true basis, adds the floats, and divides."""
        refs, floats = self.refs, self.refs.floats
        seen = floats.seen[...] != 0
        scores = jnp.where(seen, self.capped(_dot(floats.queries[head], floats.keys[head], 1)), MASKED)
        peak = jnp.maximum(refs.peak[head], scores.max(1, keepdims=True))
        peak = peak if floats.sinks is None else jnp.maximum(peak, floats.sinks[head])
        decay, weights = jnp.exp(refs.peak[head] - peak), jnp.where(seen, jnp.exp(scores - peak), 0.0)
        total = refs.total[head] * decay + weights.sum(1, keepdims=True)
        total = total if floats.sinks is None else total + jnp.exp(floats.sinks[head] - peak)
        coded = refs.weighted[head] if refs.basis is None else _dot(refs.weighted[head], refs.basis[...], 0)
        weighted = coded * decay + _dot(weights, floats.values[head], 0)
        refs.weighted[head] = weighted / jnp.where(total == 0, 1.0, total)

    def capped(self, scores: Array) -> Array:
        return capped(scores, self.refs.softcap[0] if self.has_softcap else None)


def _dot(rows: Array, levels: Array, axis: int) -> Array:
    precision = "highest" if levels.dtype == jnp.float32 else "default"
    return lax.dot_general(rows, levels, (((1,), (axis,)), ((), ())), precision, jnp.float32)

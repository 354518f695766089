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

from jkv.backends.interface import Floats
from jkv.backends.pallas import KERNEL_TILE
from jkv.backends.scores import (
    MASKED,
    Product,
    coded_scores,
    final_scores,
    is_coded,
    weights_of,
    with_gain,
    with_offset,
)
from jkv.backends.tpu.tiles import operand, words_at
from jkv.state.layout import Layout
from jkv.state.record import Part


class Refs(NamedTuple):
    rows: Any  # SMEM: each row's `Visits.needed`, `skip`, `low` and `high`
    softcap: Any
    codes: Any
    tiles: Any  # SMEM: this step's tile ids
    next_tiles: Any
    vectors: list[Any]
    bias: Any
    low: Any
    high: Any
    floats: Floats | None
    basis: Any  # takes a sum of levels to the true basis
    weighted: Any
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

        if (floats := refs.floats) is not None:
            pl.loop(0, refs.buffers.shape[2])(lambda head: self.add_floats(floats, head))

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
        values, size = layout.record.values, refs.buffers.shape[1]
        skip, low, high = (refs.rows[4 * row + i] for i in (1, 2, 3))
        slots = lax.broadcasted_iota(jnp.int32, (1, size * KERNEL_TILE), 1) + block * size * KERNEL_TILE
        positions = layout.visited_positions(slots, skip)
        seen = is_coded(layout, positions, refs.low[...], refs.high[...])

        def words(rows: slice) -> Array:
            return jnp.concatenate([words_at(refs.buffers, side, i, head, rows) for i in range(size)], 1)

        def product(part: Part, ref: Any) -> Product:
            levels, gain = operand(part, words)
            vectors = ref[head].astype(levels.dtype)
            return Product(_dot(vectors, levels, 0), _sums(vectors), gain)

        products = list(map(product, layout.record.scored, refs.vectors))
        weights, decay = self.softmax(head, coded_scores(layout, products, refs.bias[head], self.softcap, seen), seen)

        # A stale NaN would survive a weight of zero.
        live = layout.in_range(positions, low, high)
        levels, gain = operand(values, lambda rows: jnp.where(live, words(rows), 0))
        weights = with_gain(weights, gain).astype(levels.dtype)
        weighted = with_offset(values, _dot(weights, levels, 1), _sums(weights))
        refs.weighted[head] = refs.weighted[head] * decay + weighted

    def add_floats(self, floats: Floats, head: Array) -> None:
        """Takes the sum over the codes to the true basis, and goes on with the floats."""
        refs, seen = self.refs, floats.seen[...] != 0
        scores = final_scores(_dot(floats.queries[head], floats.keys[head], 1), self.softcap, seen)
        weights, decay = self.softmax(head, scores, seen, None if floats.sinks is None else floats.sinks[head])
        coded = refs.weighted[head] if refs.basis is None else _dot(refs.weighted[head], refs.basis[...], 0)
        refs.weighted[head] = coded * decay + _dot(weights, floats.values[head], 0)

    def softmax(self, head: Array, scores: Array, seen: Array, sinks: Array | None = None) -> tuple[Array, Array]:
        """Adds scores to the running softmax. Gives their weights, and the factor that earlier weights shrink by."""
        refs = self.refs
        peak = jnp.maximum(refs.peak[head], scores.max(1, keepdims=True))
        peak = peak if sinks is None else jnp.maximum(peak, sinks)
        weights, decay = weights_of(scores, peak, seen), jnp.exp(refs.peak[head] - peak)
        total = refs.total[head] * decay + _sums(weights)
        refs.total[head] = total if sinks is None else total + jnp.exp(sinks - peak)
        refs.peak[head] = peak
        return weights, decay

    @property
    def softcap(self) -> Array | None:
        return self.refs.softcap[0] if self.has_softcap else None


def _sums(rows: Array) -> Array:
    return rows.astype(jnp.float32).sum(1, keepdims=True)


def _dot(rows: Array, levels: Array, axis: int) -> Array:
    precision = "highest" if levels.dtype == jnp.float32 else "default"
    return lax.dot_general(rows, levels, (((1,), (axis,)), ((), ())), precision, jnp.float32)

"""Shares thread blocks among the rows. Each block attends to one **split**: a run of one row's tokens."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jkv.arrays import ceil_div, div
from jkv.backends.gpu.matrices import ROWS
from jkv.backends.gpu.vectors import WARP, line_layout
from jkv.backends.interface import Sight
from jkv.backends.pallas import KERNEL_TILE
from jkv.cache.layout import Layout

_LEAST_STEPS = 8  # of 64 tokens, that are worth a thread block
_MOST_ROWS = 1024  # whose lengths a block holds in registers


class Run(NamedTuple):
    """The splits of one row."""

    row: Any
    first: Any
    size: Any


class Splits(NamedTuple):
    """How many there are for each head. Either all rows have as many, or each has one and a share of the rest."""

    size: int
    follow_lengths: bool

    @classmethod
    def of(cls, layout: Layout, batch: int, room: int, *, even: bool) -> "Splits":
        """`room` splits can run at once, and a second wave would take as long as the first."""
        useful = batch * max(1, layout.most_visits * KERNEL_TILE // ROWS // _LEAST_STEPS)
        if even or not 1 < batch <= _MOST_ROWS or useful == batch:
            return cls(min(batch * max(1, room // batch), useful), False)
        # Rows that fill the GPU by themselves take several waves anyway, and a long one among them needs help most.
        return cls(min(room if 2 * batch <= room else batch + max(room, 1), useful), True)

    def of_row(self, layout: Layout, sight: Sight, row: Array) -> Run:
        """`sight` refers to that of each row."""
        if self.follow_lengths:
            return _Shares(layout, sight, self.size).run(row)
        each = self.size // sight.low.shape[0]
        return Run(row, row * each, each)

    def around(self, layout: Layout, sight: Sight, split: Array) -> Run:
        """The run that a split belongs to, or the last run if no row needs the split."""
        if not self.follow_lengths:
            return self.of_row(layout, sight, div(split, self.size // sight.low.shape[0]))
        shares = _Shares(layout, sight, self.size)
        return shares.run(shares.row_of(split))


class _Shares:
    """With the rows' tokens laid end to end, a row gets another split for each multiple of `share` among its own."""

    def __init__(self, layout: Layout, sight: Sight, splits: int) -> None:
        self.batch = batch = sight.low.shape[0]
        lanes, self.steps = min(WARP, 1 << batch.bit_length() - 1), []
        line = line_layout(lanes)
        for start in range(0, batch, lanes):
            offset = min(start, batch - lanes)  # the last load overlaps the one before
            rows = plgpu.broadcasted_iota(jnp.int32, (lanes,), 0, layout=line) + offset
            low, high = (plgpu.load(ref.at[pl.ds(offset, lanes)], layout=line, optimized=False) for ref in sight[:2])
            seen = jnp.minimum(high, jnp.maximum(high - low, 0) + layout.keep)
            self.steps.append((rows, jnp.where(rows >= start, ceil_div(seen, ROWS), 0)))
        spare = splits - batch
        self.share = jnp.maximum(ceil_div(self._steps_before(batch), spare), _LEAST_STEPS)

    def run(self, row: Array) -> Run:
        first = self._first(row)
        return Run(row, first, self._first(row + 1) - first)

    def row_of(self, split: Array) -> Array:
        bits = (self.batch - 1).bit_length()

        def bisect(i: Array, row: Array) -> Array:
            later = row + (1 << bits - 1 >> i)
            return jnp.where((later < self.batch) & (self._first(later) <= split), later, row)

        return lax.fori_loop(0, bits, bisect, jnp.int32(0))

    def _first(self, row: Array) -> Array:
        return row + lax.div(self._steps_before(row), self.share)

    def _steps_before(self, row: Any) -> Array:
        first, *others = (jnp.where(rows < row, steps, 0) for rows, steps in self.steps)
        total = sum(others, first).sum()
        # Only after a reduction over a whole warp does ptxas trust that threads agree, and use its uniform registers.
        return plgpu.layout_cast(jnp.full(WARP, total), line_layout(WARP)).max()

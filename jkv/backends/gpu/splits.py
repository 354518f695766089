"""Shares a decode step's thread blocks among the segments. Each attends to one **split**: a run of one row's tokens."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jkv.arrays import ceil_div, div
from jkv.backends.gpu import chip
from jkv.backends.gpu.matrices import ROWS
from jkv.backends.gpu.vectors import WARP, line_layout
from jkv.backends.gpu.work import Refs
from jkv.backends.pallas import KERNEL_TILE
from jkv.cache.layout import Layout

_LEAST_STEPS = 8  # of 64 tokens, that are worth a thread block
_MOST_SEGMENTS = 1024  # whose lengths a block holds in registers


def most_splits(layout: Layout) -> int:
    """Of a row."""
    return max(1, layout.most_visits * KERNEL_TILE // ROWS // _LEAST_STEPS)


class Run(NamedTuple):
    """The splits of one segment."""

    segment: Any
    first: Any
    size: Any


class Splits(NamedTuple):
    """How many there are for each head. Either all segments have as many, or each has one and a share of the rest."""

    size: int
    follow_lengths: bool

    @classmethod
    def of(cls, layout: Layout, segments: int, room: int) -> "Splits":
        """`room` splits can run at once, and a second wave would take as long as the first."""
        useful = segments * most_splits(layout)
        if not 1 < segments <= _MOST_SEGMENTS or useful == segments:
            return cls(min(segments * max(1, room // segments), useful), False)
        # Rows that fill the GPU by themselves take several waves anyway, and a long one among them needs help most.
        return cls(min(room if 2 * segments <= room else segments + max(room, 1), useful), True)

    def of_segment(self, refs: Refs, segment: Array) -> Run:
        if self.follow_lengths:
            return _Shares(refs, self.size).run(segment)
        each = self.size // refs.segments
        return Run(segment, segment * each, each)

    def around(self, refs: Refs, split: Array) -> Run:
        """The run that a split belongs to, or the last run if no segment needs the split."""
        if not self.follow_lengths:
            return self.of_segment(refs, div(split, self.size // refs.segments))
        shares = _Shares(refs, self.size)
        return shares.run(chip.last_where(lambda segment: shares.first(segment) <= split, refs.segments))


class _Shares:
    """With the rows' tokens laid end to end, a row gets another split for each multiple of `share` among its own."""

    def __init__(self, refs: Refs, splits: int) -> None:
        count, segments, layout = refs.segments, refs.call.segments, refs.layout
        lanes, self.steps = min(WARP, 1 << count.bit_length() - 1), []
        line = line_layout(lanes)
        for start in range(0, count, lanes):
            offset = min(start, count - lanes)  # the last load overlaps the one before
            index = plgpu.broadcasted_iota(jnp.int32, (lanes,), 0, layout=line) + offset
            own = (ref.at[pl.ds(offset, lanes)] for ref in (segments.first, segments.sizes))
            slots, sizes = (plgpu.load(ref, layout=line, optimized=False) for ref in own)
            seen = jnp.maximum(slots - layout.first_visible(slots), 0) + layout.keep
            self.steps.append((index, jnp.where((index >= start) & refs.takes(sizes), ceil_div(seen, ROWS), 0)))
        self.share = jnp.maximum(ceil_div(self._steps_before(count), splits - count), _LEAST_STEPS)

    def run(self, segment: Array) -> Run:
        first = self.first(segment)
        return Run(segment, first, self.first(segment + 1) - first)

    def first(self, segment: Array) -> Array:
        return segment + lax.div(self._steps_before(segment), self.share)

    def _steps_before(self, segment: Any) -> Array:
        first, *others = (jnp.where(index < segment, steps, 0) for index, steps in self.steps)
        total = sum(others, first).sum()
        # Only after a reduction over a whole warp does ptxas trust that threads agree, and use its uniform registers.
        return plgpu.layout_cast(jnp.full(WARP, total), line_layout(WARP)).max()

"""The body of the attention kernel: flash attention on packed codes, for decoding and prefill alike.

A grid step is one row, a group of heads and some queries. It takes the queries to the basis of the codes, and loops
over as many blocks of tiles as the row holds, fetching the next block, or the next step's first, while it computes on
this one. Then it goes back to the true basis, and adds the floats.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jkv.backends import scores
from jkv.backends.floats import Floats
from jkv.backends.interface import Partial, Sight
from jkv.backends.pallas import KERNEL_TILE
from jkv.backends.tpu.grid import Grid, Place
from jkv.backends.tpu.memory import among_visited
from jkv.backends.tpu.operands import operand
from jkv.backends.tpu.products import EXACT, product, rotation
from jkv.backends.tpu.tiles import words_at
from jkv.cache import exact
from jkv.cache.addressing import Row, Rows, Visits
from jkv.cache.layout import Layout
from jkv.cache.record import Part
from jkv.encodings.base import spread
from jkv.encodings.floats import from_bits
from jkv.spec.basis import Basis

_SHORT = 4  # tiles; the last block of a row is computed in such pieces


class Scalars(NamedTuple):
    rows: Rows  # without the table, which may be too large for SMEM
    sight: Sight  # of each row
    softcap: Any


class Inputs(NamedTuple):
    codes: Any
    tables: Any  # SMEM: the visited columns of the page table, for this step's row and the next one's
    queries: Any  # scaled
    ranges: Any  # of each query; None if a row's queries share theirs
    sinks: Any
    buffers: list[Any]  # the exact tokens as the cache holds them, unless they are among the floats
    floats: Floats | None
    calibrations: dict[str, Any]  # for each part
    rotations: dict[str, Any]
    orders: dict[str, Any]


class Scratch(NamedTuple):
    queries: list[Any]  # in the basis of the codes, for each part of a key
    bias: Any
    tiles: Any
    semaphores: Any
    side: Any  # SMEM: which buffer the current block is in

    @classmethod
    def of(cls, layout: Layout, grid: Grid) -> "Scratch":
        return cls(
            queries=[pltpu.VMEM((grid.heads, grid.queries, part.dim), jnp.float32) for part in layout.record.scored],
            bias=pltpu.VMEM((grid.heads, grid.queries, 1), jnp.float32),
            tiles=pltpu.VMEM((2, grid.tiles, grid.heads, layout.record.words, 1, KERNEL_TILE), jnp.int32),
            semaphores=pltpu.SemaphoreType.DMA((2,)),
            side=pltpu.SMEM((1,), jnp.int32),
        )


class _Work(NamedTuple):
    """What a grid step attends to."""

    at: Place
    row: Row
    visits: Visits


@dataclasses.dataclass
class Step:
    grid: Grid
    scalars: Scalars
    inputs: Inputs
    sums: Partial
    scratch: Scratch

    def run(self) -> None:
        scratch, size, step = self.scratch, self.grid.tiles, pl.program_id(1)
        work, following = self._work(0), self._work(1)
        # An empty row still takes one turn, in which it fetches for the next.
        blocks = jnp.maximum(pl.cdiv(work.visits.tiles, size), 1)

        @pl.when(step == 0)
        def prime() -> None:
            scratch.side[0] = 0
            self._fetch(work, 0, 0)

        for ref, nothing in zip(self.sums, (0, 0, scores.MASKED)):
            ref[...] = jnp.full_like(ref, nothing)
        for head in range(self.grid.heads):  # unrolled, so that the heads' small products overlap
            self._enter(work, head)

        @pl.loop(0, blocks)
        def turn(block: Array) -> None:
            side, last = scratch.side[0], block == blocks - 1
            pl.when(~last)(lambda: self._fetch(work, block + 1, 1 - side))
            pl.when(last & (step + 1 < self.grid.shape[1]))(lambda: self._fetch(following, 0, 1 - side))
            self._compute(work, block, side)
            scratch.side[0] = 1 - side

        for head in range(self.grid.heads):
            self._leave(work, head)

    def _work(self, ahead: int) -> _Work:
        at, tables = self.grid.place(pl.program_id(0), pl.program_id(1) + ahead), self.inputs.tables
        row = self.scalars.rows.at(at.row)
        visits = row.visits(self.scalars.sight.low[at.row], self.scalars.sight.high[at.row])

        def page(column: Array) -> Array:
            # Only a row with a fault could ask for a column that is not there.
            last = tables[ahead].shape[1] - 1
            return tables[ahead][0, jnp.clip(among_visited(row.layout, column, visits.skip), 0, last)]

        return _Work(at, dataclasses.replace(row, page=page), visits)

    def _fetch(self, work: _Work, block: Any, side: Any) -> None:
        size, heads = self.grid.tiles, pl.ds(work.at.heads * self.grid.heads, self.grid.heads)

        @pl.loop(0, jnp.minimum(work.visits.tiles - block * size, size))
        def _(i: Array) -> None:
            source = self.inputs.codes.at[jnp.maximum(work.row.visited(block * size + i, work.visits.skip), 0), heads]
            pltpu.make_async_copy(source, self.scratch.tiles.at[side, i], self.scratch.semaphores.at[side]).start()

    def _compute(self, work: _Work, block: Array, side: Array) -> None:
        size = self.grid.tiles
        held, piece = jnp.minimum(work.visits.tiles - block * size, size), size if size % _SHORT else _SHORT

        def wait(ref: Any) -> None:
            """A semaphore counts bytes, so one wait serves any copies that add up to `ref`."""
            pltpu.make_async_copy(ref, ref, self.scratch.semaphores.at[side]).wait()

        def each_head(count: int, first: Any) -> None:
            pl.loop(0, self.grid.heads)(functools.partial(self._accumulate, work, block * size, side, first, count))

        pl.when(held == size)(lambda: wait(self.scratch.tiles.at[side]))
        pl.loop(0, jnp.where(held == size, 0, held))(lambda i: wait(self.scratch.tiles.at[side, i]))
        pl.when(held > size - piece)(lambda: each_head(size, 0))
        if piece < size:
            pl.loop(0, jnp.where(held > size - piece, 0, held), step=piece)(functools.partial(each_head, piece))

    def _accumulate(self, work: _Work, start: Array, side: Array, first: Any, count: int, head: Array) -> None:
        """Over `count` tiles from the `first` of a block, which begins at the visit `start`."""
        layout, visits, scratch = work.row.layout, work.visits, self.scratch
        cells = lax.broadcasted_iota(jnp.int32, (1, count * KERNEL_TILE), 1) + (start + first) * KERNEL_TILE
        slots, ranges = layout.visited_slots(cells, visits.skip), self.inputs.ranges
        low, high = (visits.low, visits.high) if ranges is None else (ref[...] for ref in ranges)
        seen = scores.is_coded(layout, slots, low, high)

        def words(rows: slice) -> Array:
            return jnp.concatenate([words_at(scratch.tiles, side, first + i, head, rows)[...] for i in range(count)], 1)

        products = []
        for part, ref in zip(layout.record.scored, scratch.queries):
            levels, gain = operand(part, words)
            products.append(scores.Product(*_with_levels(part, ref[head], levels, 0), gain))
        found = scores.coded_scores(layout, products, scratch.bias[head], self._softcap, seen)
        weights, decay = self._softmax(head, found, seen)

        # A stale NaN would survive a weight of zero.
        values, live = layout.record.values, layout.in_range(slots, visits.low, visits.high)
        levels, gain = operand(values, lambda rows: jnp.where(live, words(rows), 0))
        weighted = scores.with_offset(values, *_with_levels(values, scores.with_gain(weights, gain), levels, 1))
        self.sums.weighted[head] = self.sums.weighted[head] * decay + weighted

    def _basis(self, work: _Work, part: Part, head: int) -> Basis:
        own = pl.ds(work.at.heads * self.grid.heads + head, 1)
        calibration = jax.tree.map(lambda ref: ref[own, :], self.inputs.calibrations[part.name])
        return Basis(part.format, calibration, rotation(self.inputs.rotations[part.name]))

    def _reordered(self, part: Part, x: Array, *, back: bool) -> Array:
        order = self.inputs.orders[part.name]
        return x if order is None else product(x, order[...], int(back))

    def _enter(self, work: _Work, head: int) -> None:
        biases = []
        for part, ref in zip(work.row.layout.record.scored, self.scratch.queries):
            x, bias = self._basis(work, part, head).query(part.of_key(self.inputs.queries[head]))
            ref[head] = self._reordered(part, x, back=False)
            biases.append(spread(bias, x[:, :1]))
        self.scratch.bias[head] = sum(biases[1:], biases[0])

    def _leave(self, work: _Work, head: int) -> None:
        values, sums, sinks = work.row.layout.record.values, self.sums, self.inputs.sinks
        weighted = self._reordered(values, sums.weighted[head], back=True)
        weighted = self._basis(work, values, head).leave(weighted, sums.total[head])
        if (own := self._floats(work, head)) is not None:
            found = scores.final_scores(product(self.inputs.queries[head], own.keys, 1), self._softcap, own.seen)
            weights, decay = self._softmax(head, found, own.seen)
            weighted = weighted * decay + product(weights, own.values, 0)
        if sinks is not None:
            weighted *= self._softmax(head, sinks[head], sinks[head] > -jnp.inf)[1]
        sums.weighted[head] = weighted

    def _floats(self, work: _Work, head: int) -> Floats | None:
        row, buffers, given = work.row, self.inputs.buffers, self.inputs.floats
        if not buffers:
            return given and Floats(given.keys[head], given.values[head], given.seen[...] != 0)

        def tokens(i: int, part: Part) -> Array:
            bits = (buffer.bits[i][:, head * part.dim : (head + 1) * part.dim].astype(jnp.int32) for buffer in buffers)
            return from_bits(jnp.concatenate(list(bits)), part.format.dtype)

        def seen(shape: tuple[int, ...], axis: int) -> Array:
            cells = lax.broadcasted_iota(jnp.int32, shape, axis)
            slots, start = cells, 0
            for buffer in buffers:
                slots = jnp.where(cells >= start, buffer.slot(row, cells - start), slots)
                start += exact.cell_count(buffer)
            return Sight(*(ref[row.index] for ref in self.scalars.sight)).sees_copy(row.layout, slots)

        keys, values = row.layout.record.join([tokens(i, part) for i, part in enumerate(row.layout.record.parts)])
        return Floats(keys, jnp.where(seen(values.shape, 0), values, 0), seen((self.grid.queries, len(keys)), 1))

    def _softmax(self, head: Any, found: Array, seen: Array) -> tuple[Array, Array]:
        """Adds scores to the running softmax. Gives their weights, and the factor that earlier weights shrink by."""
        sums = self.sums
        peak = jnp.maximum(sums.peak[head], found.max(1, keepdims=True))
        weights, decay = scores.weights_of(found, peak, seen), jnp.exp(sums.peak[head] - peak)
        sums.total[head] = sums.total[head] * decay + weights.sum(1, keepdims=True)
        sums.peak[head] = peak
        return weights, decay

    @property
    def _softcap(self) -> Array | None:
        return jax.tree.map(lambda ref: ref[0], self.scalars.softcap)


def _with_levels(part: Part, x: Array, levels: Array, axis: int) -> tuple[Array, Array]:
    """The product of some factors with the levels, and the factors' sums. A bfloat16 cache rounds them to that."""
    is_rounded = part.format.dtype == jnp.bfloat16
    x = x.astype(jnp.bfloat16).astype(x.dtype) if is_rounded else x
    return product(x, levels, axis, 1 if is_rounded else EXACT), x.sum(1, keepdims=True)

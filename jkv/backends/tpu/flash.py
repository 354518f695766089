"""The body of the attention kernel: flash attention on packed codes, for decoding and prefill alike.

A grid step takes its queries to the basis of the codes, and loops over the cache's tiles and then over the call's own.
It fetches the next tiles, or the next step's first, while it computes on these. Then it goes back to the true basis,
and adds the exact tokens.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jkv.backends import scores
from jkv.backends.interface import Attended, Options, Partial, Segments, Visible
from jkv.backends.pallas import KERNEL_TILE, Blocks
from jkv.backends.tpu.grid import Grid, Pieces, Place, among_visited
from jkv.backends.tpu.operands import EXACT, operand, product, rotation
from jkv.backends.tpu.tiles import words_at
from jkv.cache.addressing import Row, Rows
from jkv.cache.layout import Layout
from jkv.cache.record import Part
from jkv.calibration.basis import Basis
from jkv.calibration.learning import RUN
from jkv.encodings import floats
from jkv.encodings.base import spread

_SHORT = 4  # tiles; the last few of a row are computed in such runs


class Scalars(NamedTuple):
    rows: Rows  # without the table, which may be too large for SMEM
    skips: Any  # for each segment, the tiles that its visited columns leave out
    segments: Segments
    pieces: Pieces | None
    options: Options

    def row_of(self, segment: Array) -> Array:
        rows = self.segments.rows
        return segment if rows is None else jnp.minimum(rows[segment], self.rows.counters.lengths.shape[0] - 1)


class Floats(NamedTuple):
    keys: Any  # [heads, tokens, dim]
    values: Any
    slots: Any  # [1, tokens]; None for the band, whose slots are consecutive


class Inputs(NamedTuple):
    codes: Any
    records: Any  # the call's own codes
    means: list[Any]  # for each part of a key, if they learn any
    new_means: list[Any]  # the same for each of the call's tokens
    tables: Any  # SMEM: the visited columns of the page table, for this step's row and the next one's
    queries: Any
    visible: Visible | None  # of each query; None if a row's queries share theirs
    sinks: Any
    held: Floats | None
    band: Floats | None
    calibrations: dict[str, Any]  # for each part
    rotations: dict[str, Any]
    orders: dict[str, Any]


class Scratch(NamedTuple):
    queries: list[Any]  # in the basis of the codes, for each part of a key
    bias: Any
    sums: Partial
    tiles: Any
    means: list[Any]  # of each tile's first token, and of its last if it may be one of the call's
    semaphores: Any
    side: Any  # SMEM: which buffer the current tiles are in

    @classmethod
    def of(cls, layout: Layout, grid: Grid, has_new: bool) -> "Scratch":
        def per_query(width: int) -> Any:
            return pltpu.VMEM((grid.heads, grid.queries, width), jnp.float32)

        return cls(
            queries=[per_query(part.dim) for part in layout.record.scored],
            bias=per_query(1),
            sums=Partial(per_query(layout.record.values.dim), per_query(1), per_query(1)),
            tiles=pltpu.VMEM((2, grid.tiles, grid.heads, layout.record.words, 1, KERNEL_TILE), jnp.int32),
            means=[
                pltpu.VMEM((2, grid.tiles, 1 + has_new, grid.heads, 1, part.dim), jnp.int32)
                for part in layout.record.scored
                if layout.sample_size
            ],
            semaphores=pltpu.SemaphoreType.DMA((2,)),
            side=pltpu.SMEM((1,), jnp.int32),
        )


class _Source(NamedTuple):
    """Of codes: the slots from `start` to `stop`, which lie `shift` cells further on."""

    visits: Blocks
    start: Any
    stop: Any
    shift: Any


class _Work(NamedTuple):
    """What a grid step attends to."""

    at: Place
    segment: Segments
    row: Row
    tokens: tuple[Array, Array]  # the range of the piece's, in the call
    visible: Visible  # the range that any of its queries sees, with the least `high`
    cached: _Source
    new: _Source | None


class _Turn(NamedTuple):
    """Some tiles of one source, which are fetched at once."""

    is_new: Any
    source: _Source
    first: Array  # visit
    size: Array


@dataclasses.dataclass
class Step:
    grid: Grid
    are_consecutive: bool  # the slots of a segment's queries
    scalars: Scalars
    inputs: Inputs
    outputs: Attended
    scratch: Scratch

    def run(self) -> None:
        scratch, step, work, following = self.scratch, pl.program_id(1), self._work(0), self._work(1)
        # An empty piece still takes one turn, in which it fetches for the next.
        turns = jnp.maximum(self._turns(work.cached) + self._turns(work.new), 1)

        @pl.when(step == 0)
        def prime() -> None:
            scratch.side[0] = 0
            self._fetch(work, jnp.int32(0), 0)

        @pl.when(has_queries := work.tokens[0] < work.tokens[1])
        def _() -> None:
            for ref, nothing in zip(scratch.sums, (0, 0, scores.MASKED)):
                ref[...] = jnp.full_like(ref, nothing)
            for head in range(self.grid.heads):  # unrolled, so that the heads' small products overlap
                self._enter(work, head)

        @pl.loop(0, turns)
        def _(turn: Array) -> None:
            side, last = scratch.side[0], turn == turns - 1
            pl.when(~last)(lambda: self._fetch(work, turn + 1, 1 - side))
            pl.when(last & (step + 1 < pl.num_programs(1)))(lambda: self._fetch(following, jnp.int32(0), 1 - side))
            self._compute(work, self._turn(work, turn), side)
            scratch.side[0] = 1 - side

        @pl.when(has_queries)
        def _() -> None:
            for head in range(self.grid.heads):
                self._leave(work, head)

    def _work(self, ahead: int) -> _Work:
        scalars, tables = self.scalars, self.inputs.tables
        at = self.grid.place(scalars.pieces, pl.program_id(0), pl.program_id(1) + ahead)
        segment, row = scalars.segments.at(at.segment), scalars.rows.at(scalars.row_of(at.segment))
        layout, first, shift = row.layout, self.grid.first_token(at.block), segment.starts - segment.first
        start = jnp.maximum(first, segment.starts)
        stop = jnp.minimum(first + self.grid.tokens, segment.starts + segment.counts)
        slots = (start - shift, stop - 1 - shift) if self.are_consecutive else (segment.first, segment.last)
        bounds = (jnp.where(start < stop, jnp.maximum(x, -1), -1) for x in slots)
        earliest, latest = (Visible.of(layout, x, row.oldest_exact) for x in bounds)

        def page(column: Array) -> Array:
            # Only a row with a fault could ask for a column that is not there.
            last = tables[ahead].shape[1] - 1
            return tables[ahead][0, jnp.clip(among_visited(layout, column, scalars.skips[at.segment]), 0, last)]

        def source(start: Any, stop: Array, shift: Any) -> _Source:
            return _Source(Blocks.of_codes(layout, KERNEL_TILE, start, earliest.low, stop, shift), start, stop, shift)

        cached = source(0, jnp.minimum(latest.high, row.end), 0)
        new = None if self.inputs.records is None else source(segment.first, latest.high, shift)
        visible = earliest._replace(end=latest.end)
        return _Work(at, segment, dataclasses.replace(row, page=page), (start, stop), visible, cached, new)

    def _turns(self, source: _Source | None) -> Any:
        return 0 if source is None else pl.cdiv(source.visits.size, self.grid.tiles)

    def _turn(self, work: _Work, turn: Array) -> _Turn:
        is_new, source = False, work.cached
        if work.new is not None:
            is_new = turn >= self._turns(work.cached)
            turn -= jnp.where(is_new, self._turns(work.cached), 0)
            source = jax.tree.map(lambda a, b: a if a is b else jnp.where(is_new, a, b), work.new, work.cached)
        first = turn * self.grid.tiles
        return _Turn(is_new, source, first, jnp.minimum(source.visits.size - first, self.grid.tiles))

    def _fetch(self, work: _Work, index: Array, side: Any) -> None:
        turn, heads = self._turn(work, index), pl.ds(work.at.heads * self.grid.heads, self.grid.heads)

        def fetch(codes: Any, means: list[Any], places: Callable[[Array], tuple[Array, ...]]) -> None:
            """`places` gives the index of a tile in the codes, and those of its first and last means."""

            @pl.loop(0, turn.size)
            def _(i: Array) -> None:
                tile, *ends = (jnp.maximum(x, 0) for x in places(turn.source.visits.at(turn.first + i)))
                copies = [(codes.at[tile, heads], self.scratch.tiles.at[side, i])]
                for source, target in zip(means, self.scratch.means):
                    copies += [(source.at[ends[j], heads], target.at[side, i, j]) for j in range(target.shape[2])]
                for source, target in copies:
                    pltpu.make_async_copy(source, target, self.scratch.semaphores.at[side]).start()

        def of_call(tile: Array) -> tuple[Array, Array, Array]:
            first, last = work.segment.starts, work.segment.starts + work.segment.counts - 1
            return tile, jnp.maximum(tile * KERNEL_TILE, first), jnp.minimum((tile + 1) * KERNEL_TILE - 1, last)

        inputs = self.inputs  # a cache's tile is a run
        pl.when(jnp.logical_not(turn.is_new))(
            lambda: fetch(inputs.codes, inputs.means, lambda x: (work.row.tile(x), *[work.row.runs.tile(x)] * 2))
        )
        pl.when(turn.is_new)(lambda: fetch(inputs.records, inputs.new_means, of_call))

    def _compute(self, work: _Work, turn: _Turn, side: Array) -> None:
        size, held = self.grid.tiles, turn.size
        run = size if size % _SHORT else _SHORT

        def wait(*index: Array) -> None:
            """A semaphore counts bytes, so one wait serves any copies that add up to a buffer."""
            for ref in (self.scratch.tiles, *self.scratch.means):
                own = ref.at[side, *index]
                pltpu.make_async_copy(own, own, self.scratch.semaphores.at[side]).wait()

        def each_head(count: int, first: Any) -> None:
            pl.loop(0, self.grid.heads)(functools.partial(self._accumulate, work, turn, side, first, count))

        pl.when(held == size)(wait)
        pl.loop(0, jnp.where(held == size, 0, held))(wait)
        pl.when(held > size - run)(lambda: each_head(size, 0))
        if run < size:
            pl.loop(0, jnp.where(held > size - run, 0, held), step=run)(functools.partial(each_head, run))

    def _accumulate(self, work: _Work, turn: _Turn, side: Array, first: Any, count: int, head: Array) -> None:
        """Over `count` of a turn's tiles, from the `first`."""
        layout, source, scratch, visible = work.row.layout, turn.source, self.scratch, self._visible(work)
        lanes = lax.broadcasted_iota(jnp.int32, (1, count * KERNEL_TILE), 1)
        tiles = source.visits.at((lanes >> KERNEL_TILE.bit_length() - 1) + (turn.first + first))
        slots = tiles * KERNEL_TILE + (lanes & KERNEL_TILE - 1) - source.shift
        live = scores.is_coded(layout, slots, work.visible.low, source.stop, source.start)
        seen = scores.is_coded(layout, jnp.where(live, slots, 2**31 - 1), visible.low, visible.high)

        def words(rows: slice) -> Array:
            return jnp.concatenate([words_at(scratch.tiles, side, first + i, head, rows)[...] for i in range(count)], 1)

        products = []
        for part, ref in zip(layout.record.scored, scratch.queries):
            levels, gain = operand(part, words)
            products.append(scores.Product(*_with_levels(part, ref[head], levels, 0), gain))
        # A tile of the call's may lie in two runs. The second begins where the slots pass a multiple of 128.
        is_second = slots & RUN - 1 < lanes & KERNEL_TILE - 1
        bias, means = scratch.bias[head], self._means(layout, side, first, count, head)
        for own, is_in in zip(means, (~is_second, is_second)):
            each = functools.reduce(jnp.add, (product(ref[head], x, 1) for ref, x in zip(scratch.queries, own)))
            columns = [jnp.broadcast_to(each[:, i : i + 1], (len(each), KERNEL_TILE)) for i in range(count)]
            wide = jnp.concatenate(columns, 1)
            bias += wide if len(means) == 1 else jnp.where(is_in, wide, 0)
        found = scores.coded_scores(layout, products, bias, self._softcap, seen)
        weights, decay = self._softmax(head, found, seen)

        # A stale NaN would survive a weight of zero.
        values = layout.record.values
        levels, gain = operand(values, lambda rows: jnp.where(live, words(rows), 0))
        weighted = scores.with_offset(values, *_with_levels(values, scores.with_gain(weights, gain), levels, 1))
        for own, is_in in zip(means * layout.spec.latent, (~is_second, is_second)):
            own_weights, tile = jnp.where(is_in, weights, 0), lax.broadcasted_iota(jnp.int32, (len(weights), count), 1)
            sums = (own_weights[:, i * KERNEL_TILE : (i + 1) * KERNEL_TILE].sum(1, keepdims=True) for i in range(count))
            by_tile = functools.reduce(jnp.add, (jnp.where(tile == i, x, 0) for i, x in enumerate(sums)))
            weighted += product(by_tile, own[0], 0)
        scratch.sums.weighted[head] = scratch.sums.weighted[head] * decay + weighted

    def _means(self, layout: Layout, side: Array, first: Any, count: int, head: Array) -> list[list[Array]]:
        """Of the tiles' first tokens, and perhaps of their last: each part `[tiles, dim]`, in the queries' order."""

        def load(part: Part, ref: Any, end: int) -> Array:
            x = floats.from_bits(ref[side, pl.ds(first, count), end, head, 0, :], jnp.bfloat16)
            x = jnp.where(jnp.abs(x) < jnp.inf, x, 0)  # a stale NaN would survive a weight of zero
            return self._reordered(part, x, back=False).astype(jnp.bfloat16)

        ends = self.scratch.means[0].shape[2] if self.scratch.means else 0
        return [[load(*each, end) for each in zip(layout.record.scored, self.scratch.means)] for end in range(ends)]

    def _visible(self, work: _Work) -> Visible:
        return work.visible if self.inputs.visible is None else Visible(*(ref[...] for ref in self.inputs.visible))

    def _basis(self, work: _Work, part: Part, head: int) -> Basis:
        own = pl.ds(work.at.heads * self.grid.heads + head, 1)
        calibration = jax.tree.map(lambda ref: ref[own, :], self.inputs.calibrations[part.name])
        return Basis(part.format, calibration, rotation(self.inputs.rotations[part.name]))

    def _reordered(self, part: Part, x: Array, *, back: bool) -> Array:
        order = self.inputs.orders[part.name]
        return x if order is None else product(x, order[...], int(back))

    def _enter(self, work: _Work, head: int) -> None:
        q, biases = self.inputs.queries[head].astype(jnp.float32) * self.scalars.options.scale[0], []
        for part, ref in zip(work.row.layout.record.scored, self.scratch.queries):
            x, bias = self._basis(work, part, head).query(part.of_key(q))
            ref[head] = self._reordered(part, x, back=False)
            biases.append(spread(bias, x[:, :1]))
        self.scratch.bias[head] = sum(biases[1:], biases[0])

    def _leave(self, work: _Work, head: int) -> None:
        layout, sums, inputs = work.row.layout, self.scratch.sums, self.inputs
        weighted = self._reordered(layout.record.values, sums.weighted[head], back=True)
        weighted = self._basis(work, layout.record.values, head).leave(weighted, sums.total[head])
        for keys, values, slots in self._floats(work, head):
            seen, q = self._visible(work).sees_copy(layout, slots), inputs.queries[head].astype(jnp.float32)
            products = product(q, keys, 1, 1) * self.scalars.options.scale[0]
            weights, decay = self._softmax(head, scores.final_scores(products, self._softcap, seen), seen)
            weighted = weighted * decay + product(weights, values, 0, 1)
        if inputs.sinks is not None:
            weighted *= self._softmax(head, inputs.sinks[head], inputs.sinks[head] > -jnp.inf)[1]
        total = sums.total[head]
        results = weighted / jnp.where(total == 0, 1.0, total), sums.peak[head] + jnp.log(total)
        for ref, x in zip(jax.tree.leaves(self.outputs), results):
            if not self.grid.width:  # the other pieces of the block keep their queries
                first = self.grid.first_token(work.at.block)
                start, stop = ((token - first) * self.grid.group for token in work.tokens)
                index = lax.broadcasted_iota(jnp.int32, x.shape, 0)
                x = jnp.where((index >= start) & (index < stop), x, ref[head].astype(x.dtype))
            ref[head] = x.astype(ref.dtype)

    def _floats(self, work: _Work, head: int) -> list[Floats]:
        layout, segment, held, band = work.row.layout, work.segment, self.inputs.held, self.inputs.band
        groups = [] if held is None else [Floats(held.keys[head], held.values[head], held.slots[...])]
        if band is None:
            return groups
        first = self.grid.first_token(work.at.block) + 1 - layout.exact.recent - segment.starts + segment.first

        def slots(shape: tuple[int, ...], axis: int) -> Array:
            """-1 before the segment, and for the first tokens, which are among the held ones."""
            own = lax.broadcasted_iota(jnp.int32, shape, axis) + first
            return jnp.where(own >= jnp.maximum(segment.first, layout.exact.first), own, -1)

        values = band.values[head]
        values = jnp.where(work.visible.sees_copy(layout, slots(values.shape, 0)), values.astype(jnp.float32), 0)
        return [*groups, Floats(band.keys[head], values.astype(band.values.dtype), slots((1, len(values)), 1))]

    def _softmax(self, head: Any, found: Array, seen: Array) -> tuple[Array, Array]:
        """Adds scores to the running softmax. Gives their weights, and the factor that earlier weights shrink by."""
        sums = self.scratch.sums
        peak = jnp.maximum(sums.peak[head], found.max(1, keepdims=True))
        weights, decay = scores.weights_of(found, peak, seen), jnp.exp(sums.peak[head] - peak)
        sums.total[head] = sums.total[head] * decay + weights.sum(1, keepdims=True)
        sums.peak[head] = peak
        return weights, decay

    @property
    def _softcap(self) -> Array | None:
        return jax.tree.map(lambda ref: ref[0], self.scalars.options.softcap)


def _with_levels(part: Part, x: Array, levels: Array, axis: int) -> tuple[Array, Array]:
    """The product of some factors with the levels, and the factors' sums. A bfloat16 cache rounds them to that."""
    is_rounded = part.format.dtype == jnp.bfloat16
    x = x.astype(jnp.bfloat16).astype(x.dtype) if is_rounded else x
    return product(x, levels, axis, 1 if is_rounded else EXACT), x.sum(1, keepdims=True)

"""The step of rows with one token, in two launches.

In the first, three kinds of thread block run side by side, since none needs another's result. One encodes the new token
and rates the noise, one attends to the exact tokens, and many attend to the codes. The second merges their results, and
moves the encoded token into the cache, which nothing reads any more. A **split** is a run of one row's tokens.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jkv.arrays import ceil_div, div
from jkv.backends.gpu import chip, encode, finish, warps
from jkv.backends.gpu.matrices import COLUMNS, ROWS, join
from jkv.backends.gpu.vectors import WARP, Vectors, copy_line, either, line_layout
from jkv.backends.gpu.work import Refs, Work
from jkv.backends.interface import Attended, Partial
from jkv.backends.pallas import KERNEL_TILE
from jkv.cache.layout import Layout
from jkv.calibration.learning import RUN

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


class _Results(NamedTuple):
    """Of the first launch."""

    coded: Partial  # [splits, heads, queries, ...]
    exact: Partial | None  # [segments, heads, queries, ...]
    records: Any  # [segments, heads, words]
    seen: Any  # each part of the new token as its own query sees it, [segments, heads, dim]


def step(refs: Refs, outputs: Attended) -> Any:
    """It writes into `outputs` if those are references, and else returns arrays of their shapes."""
    groups = ceil_div(refs.group, COLUMNS)
    room = chip.current().multiprocessors * warps.blocks_together(refs.layout.record) // (refs.heads * groups)
    splits = Splits.of(refs.layout, refs.segments, room)
    return _finish(refs, splits, jax.tree.map(jax.new_ref, _attend(refs, splits, groups)), outputs)


def _query_vectors(refs: Refs) -> Vectors:
    """Four only if those are all of a head's queries, since a block of the first launch takes eight."""
    return Vectors.for_record(refs.layout.record, refs.group)


def _attend(refs: Refs, splits: Splits, groups: int) -> _Results:
    layout, segments, heads, record = refs.layout, refs.segments, refs.heads, refs.layout.record
    encodes, has_exact, lone = refs.call.tokens is not None, bool(refs.storage.buffers), Vectors.for_record(record, 1)
    exact_from, codes_from = segments * encodes, segments * (encodes + has_exact)

    def new_token(index: Array, head: Array, results: _Results, shared: Any) -> None:
        work = refs.work(index, head, lone)
        pl.when(work.segment.counts > 0)(lambda: _encode(work, index, results, shared))

    def exact_tokens(index: Array, head: Array, first: Array, results: _Results) -> None:
        work = refs.work(index, head, _query_vectors(refs))
        own = finish.partial_at(results.exact, index, work, first)
        pl.when(work.segment.counts > 0)(lambda: finish.save(own, finish.exact_tokens(work, first)))

    def codes(split: Array, head: Array, first: Array, results: _Results, shared: warps.Shared) -> None:
        run = splits.around(refs, split)
        work = refs.work(run.segment, head, Vectors(COLUMNS))
        own = finish.partial_at(results.coded, split, work, first)
        is_needed = (split < run.first + run.size) & (work.segment.counts > 0)
        pl.when(is_needed)(lambda: warps.attend(work, first, split - run.first, run.size, own, shared))

    def body(block: Array, head: Array, group: Array, results: _Results, shared: Any) -> None:
        first, is_exact = group * COLUMNS, (block >= exact_from) & (block < codes_from)
        if encodes:
            pl.when((block < exact_from) & (group == 0))(lambda: new_token(block, head, results, shared[1]))
        if has_exact:
            pl.when(is_exact)(lambda: exact_tokens(block - exact_from, head, first, results))
        pl.when(block >= codes_from)(lambda: codes(block - codes_from, head, first, results, shared[0]))

    def partials(count: int) -> Partial:
        return finish.partial_shapes(count, heads, groups * COLUMNS, record.values.dim)

    records = jax.ShapeDtypeStruct((segments, heads, record.words), jnp.int32)
    seen = tuple(jax.ShapeDtypeStruct((segments, heads, part.dim), jnp.float32) for part in record.parts)
    results = _Results(partials(splits.size), partials(segments) if has_exact else None, None, None)
    results = results._replace(records=records, seen=seen) if encodes else results
    shared = warps.shared_memory(record), encode.shared_memory(layout, lone)
    return chip.launch("jkv_decode", (codes_from + splits.size, heads, groups), body, results, shared)


def _encode(work: Work, index: Array, results: _Results, shared: encode.Shared) -> None:
    """Stored tokens that are encoded again, and a new mean, go straight into the cache. No query is looking at them."""
    layout, vectors, last = work.layout, work.vectors, work.segment.first

    @pl.loop(last - encode.resumed(work), last + 1)
    def _(slot: Array) -> None:
        # This adds zero. What was lifted out of the loop would take the registers of a third block.
        own = work.refs.work(index + (slot >> 31), work.head + (slot >> 31), vectors)
        encoded, record = encode.encode(own, slot, shared, is_lone=True), encode.record_of(own, shared, 0)
        if layout.sample_size:
            pl.when(slot & RUN - 1 == 0)(lambda: encode.keep_means(shared, own.stored_means(slot)))
            pl.when(slot < last)(lambda: encode.store_record(own, record, slot, slot))
        copy_line(record, results.records.at[own.index, own.head])
        for (basis, _, codes), x, ref, through in zip(encoded, own.new_token(0), results.seen, shared.floats):
            if layout.is_lossy and not layout.exact.recent:
                x = either(slot < layout.exact.first, x, basis.decode(codes))
            vectors.store_one(x, through, ref.at[own.index, own.head])

    store = encode.storer(work, shared)
    encode.observe(work, lambda _: join([vectors.repeated(x.at[0]) for x in shared.errors]), store)


def _finish(refs: Refs, splits: Splits, results: _Results, outputs: Attended) -> Any:
    vectors, are_fresh = _query_vectors(refs), isinstance(outputs.out, jax.ShapeDtypeStruct)

    def body(index: Array, head: Array, group: Array, fresh: Any, shared: Any) -> None:
        work, first = refs.work(index, head, vectors), group * vectors.count

        def attended() -> Partial:
            run = splits.of_segment(refs, index)
            found = [finish.merged_splits(work, results.coded, run.first, run.size, first, at_once=8)]
            if results.exact is not None:
                found.append(finish.load(work, finish.partial_at(results.exact, index, work, first)))
            if results.seen is not None:
                token = tuple(vectors.repeated(ref.at[index, head]) for ref in results.seen)
                found.append(finish.of_token(work, work.queries(first), token))
            return finish.merged(found)

        finish.finish(work, first, attended, fresh if are_fresh else outputs, shared, clears=are_fresh)
        if results.records is not None:
            is_due = (group == 0) & (work.segment.counts > 0)
            pl.when(is_due)(lambda: encode.store(work, 0, 1, lambda _: results.records.at[index, head]))

    grid = (refs.segments, refs.heads, ceil_div(refs.group, vectors.count))
    shared = finish.shared_memory(refs.layout.record, vectors)
    return chip.launch("jkv_merge", grid, body, outputs if are_fresh else (), shared)

"""The step of rows with one token, in two launches.

In the first, three kinds of thread block run side by side, since none needs another's result. One watches and encodes
the new token, one attends to the exact tokens, and many attend to the codes. The second merges their results, and
moves the encoded token into the cache, which nothing reads any more.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jkv.arrays import ceil_div
from jkv.backends.gpu import chip, encode, finish, store, warps, watch
from jkv.backends.gpu.matrices import COLUMNS
from jkv.backends.gpu.splits import Splits
from jkv.backends.gpu.vectors import Vectors, copy_line, either
from jkv.backends.gpu.work import Refs, Work
from jkv.backends.interface import Attended, Partial
from jkv.spec.format import decode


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
        pl.when(work.segment.counts > 0)(lambda: _encode(work, index, results, *shared))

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
            pl.when((block < exact_from) & (group == 0))(lambda: new_token(block, head, results, shared[1:]))
        if has_exact:
            pl.when(is_exact)(lambda: exact_tokens(block - exact_from, head, first, results))
        pl.when(block >= codes_from)(lambda: codes(block - codes_from, head, first, results, shared[0]))

    def partials(count: int) -> Partial:
        return finish.partial_shapes(count, heads, groups * COLUMNS, record.values.dim)

    records = jax.ShapeDtypeStruct((segments, heads, record.words), jnp.int32)
    seen = tuple(jax.ShapeDtypeStruct((segments, heads, part.dim), jnp.float32) for part in record.parts)
    results = _Results(partials(splits.size), partials(segments) if has_exact else None, None, None)
    results = results._replace(records=records, seen=seen) if encodes else results
    shared = warps.shared_memory(record), encode.shared_memory(layout, lone), watch.shared_memory(layout, lone)
    return chip.launch("jkv_decode", (codes_from + splits.size, heads, groups), body, results, shared)


def _encode(work: Work, index: Array, results: _Results, shared: encode.Shared, watching: Any) -> None:
    watch.watch(work, shared, watching)
    layout, token, slot = work.layout, work.new_token(0), work.segment.first
    encoded = encode.encode(work, token, shared, are_alike=True)
    copy_line(encode.record_of(work, shared, 0), results.records.at[index, work.head])
    for part, x, codes, ref, through in zip(layout.record.parts, token, encoded, results.seen, shared.floats):
        if layout.is_lossy and not layout.exact.recent:
            x = either(slot < layout.exact.first, x, work.basis(part).leave(decode(part.format, codes)))
        work.vectors.store_one(x, through, ref.at[index, work.head])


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
            pl.when((group == 0) & (work.segment.counts > 0))(
                lambda: store.store(work, 0, 1, lambda _: results.records.at[index, head])
            )

    grid = (refs.segments, refs.heads, ceil_div(refs.group, vectors.count))
    shared = finish.shared_memory(refs.layout.record, vectors)
    return chip.launch("jkv_merge", grid, body, outputs if are_fresh else (), shared)

"""The end of attention for a few queries: their splits are merged, and joined by the exact tokens and the sinks."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jkv.arrays import ceil_div, div
from jkv.backends.gpu import registers
from jkv.backends.gpu.vectors import Vectors, copy_line
from jkv.backends.gpu.work import Work
from jkv.backends.interface import Attended, Partial
from jkv.backends.scores import MASKED, final_scores
from jkv.cache import exact
from jkv.cache.record import Parts, Record
from jkv.calibration import noise
from jkv.encodings.base import spread


def partial_shapes(count: int, heads: int, queries: int, dim: int) -> Partial:
    return Partial(*(jax.ShapeDtypeStruct((count, heads, queries, *rest), jnp.float32) for rest in ([dim], [], [])))


def partial_at(refs: Any, index: Any, work: Work, first: Any) -> Partial:
    """References to the work's vectors, from the query `first` on, in arrays of those shapes."""
    weighted, total, peak = (ref.at[index, work.head, pl.ds(first, work.vectors.count)] for ref in refs)
    return Partial(weighted.at[:, : work.layout.record.values.dim], total, peak)


def load(work: Work, refs: Partial) -> Partial:
    return Partial(*map(work.vectors.load, refs))


def save(refs: Partial, found: Partial) -> None:
    for ref, x in zip(refs, found):
        registers.store(ref, x)


def merged(found: list[Partial]) -> Partial:
    peak = functools.reduce(jnp.maximum, (each.peak for each in found))
    shares = [jnp.exp(each.peak - peak) for each in found]
    weighted = (each.weighted * spread(share, each.weighted) for each, share in zip(found, shares))
    totals = (each.total * share for each, share in zip(found, shares))
    return Partial(functools.reduce(operator.add, weighted), functools.reduce(operator.add, totals), peak)


def merged_splits(work: Work, coded: Partial, start: Any, count: Any, first: Any, *, at_once: int) -> Partial:
    """In the true basis. Some are loaded `at_once`, so that their loads overlap."""
    values = work.layout.record.values
    at_once = max(1, min(at_once, 4096 // values.dim // work.vectors.count))  # as far as the registers go

    def split(index: Array) -> Partial:
        """One past the last weighs nothing."""
        found = load(work, partial_at(coded, start + jnp.minimum(index, count - 1), work, first))
        return found._replace(peak=found.peak + jnp.where(index < count, 0.0, -jnp.inf))

    def add(turn: Array, so_far: Partial) -> Partial:
        return merged([so_far, *(split(turn * at_once + i) for i in range(at_once))])

    whole = lax.fori_loop(0, ceil_div(count, at_once), add, _nothing(work))
    return whole._replace(weighted=work.basis(values).leave(whole.weighted, spread(whole.total, whole.weighted)))


def of_token(work: Work, q: Array, token: Parts, seen: Array | None = None) -> Partial:
    """Attention over one token. A stale NaN would survive a weight of zero, so an unseen value is cleared."""
    key, value = work.joined(token)
    seen = work.vectors.zeros() == 0 if seen is None else seen
    total = jnp.where(seen, 1.0, 0.0)
    scores = final_scores((q * key).sum(1), work.softcap, seen)
    return Partial(jnp.where(spread(total, value) > 0, value, 0.0), total, scores)


def exact_tokens(work: Work, first: Any) -> Partial:
    """Attention over those that the cache holds."""
    layout, vectors, q, whole = work.layout, work.vectors, work.queries(first), _nothing(work)
    visible = work.visible(first, vectors.places(), vectors.load)
    (earliest, latest) = work.widest_visible(first, vectors.count)
    end = jnp.minimum(latest.end, work.row.end)

    def add(buffer: exact.Buffer, slot: Array, so_far: Partial) -> Partial:
        seen = visible.sees_copy(layout, vectors.zeros(dtype=jnp.int32) + slot)
        return merged([so_far, of_token(work, q, work.exact_token(buffer, slot), seen)])

    for buffer in work.refs.storage.buffers:
        is_first = isinstance(buffer, exact.First)
        start = 0 if is_first else jnp.maximum(jnp.maximum(earliest.high, work.row.oldest_exact), layout.exact.first)
        stop = jnp.minimum(end, layout.exact.first) if is_first else end
        whole = lax.fori_loop(start, stop, functools.partial(add, buffer), whole)
    return whole


def shared_memory(record: Record, vectors: Vectors) -> Attended:
    return Attended(*(plgpu.SMEM((vectors.count, *rest), jnp.float32) for rest in ([record.values.dim], [])))


def finish(
    work: Work, first: Any, attend: Callable[[], Partial], outputs: Attended, shared: Attended, *, clears: bool = False
) -> None:
    """Stores the results of the queries from `first` on. With `clears`, an empty segment has a token of padding."""
    segment, group, vectors = work.segment, work.refs.group, work.vectors
    stop = jnp.minimum(first + vectors.count, group if clears else segment.sizes * group)

    def put(out: Array, lse: Array) -> None:
        registers.store(shared.out, out)
        if outputs.lse is not None:
            registers.store(shared.lse, lse)

    @pl.when(first < stop)
    def _() -> None:
        has_failed = (segment.faults != 0) | _is_too_noisy(work)

        @pl.when((segment.sizes > 0) & ~has_failed)
        def _() -> None:
            whole = _with_sinks(work, attend(), first)
            shares = 1 / jnp.where(whole.total == 0, 1.0, whole.total)
            put(whole.weighted * spread(shares, whole.weighted), whole.peak + jnp.log(whole.total))

        @pl.when((segment.sizes == 0) | has_failed)
        def _() -> None:
            out, lse = (jnp.where(segment.sizes > 0, jnp.nan, padding) for padding in (0.0, -jnp.inf))
            put(vectors.zeros(shared.out.shape[1]) + out, vectors.zeros() + lse)

        @pl.loop(first, stop)
        def _(query: Array) -> None:
            place = segment.starts + div(query, group), work.head, lax.rem(query, group)
            copy_line(shared.out.at[query - first], outputs.out.at[place])
            if outputs.lse is not None:
                outputs.lse[place] = shared.lse[query - first]


def _nothing(work: Work) -> Partial:
    zeros = work.vectors.zeros
    return Partial(zeros(work.layout.record.values.dim), zeros(), zeros() + MASKED)


def _with_sinks(work: Work, so_far: Partial, first: Any) -> Partial:
    if (sinks := work.refs.call.options.sinks) is None:
        return so_far
    vectors, group, dim = work.vectors, work.refs.group, so_far.weighted.shape[1]
    logits, places = vectors.zeros(), vectors.places()
    for i in range(vectors.count):
        logits = jnp.where(places == i, sinks[work.head * group + lax.rem(first + i, group)], logits)
    return merged([so_far, Partial(vectors.zeros(dim), vectors.zeros() + 1, logits)])


def _is_too_noisy(work: Work) -> Any:
    if not work.layout.can_be_too_noisy:
        return False
    estimate, heads = work.refs.storage.calibration.noise, work.refs.heads
    row, level = work.row.index, noise.Noise.places(work.layout.spec).level.start
    worst = lax.fori_loop(0, heads, lambda i, x: jnp.maximum(x, estimate[row, i, level]), 0.0, unroll=heads <= 16)
    return worst > noise.FAULT_LEVEL

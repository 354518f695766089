"""The plan that every call shares: which rows must stop, and where the tokens of the others stand."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jkv.arrays import largest_at, zero_after
from jkv.backends import dispatch
from jkv.backends.interface import Call, Segments, flat
from jkv.cache import counters
from jkv.cache.kvcache import KVCache, ends_of, layout_of
from jkv.cache.layout import Layout
from jkv.cache.sharding import on_any_head
from jkv.cache.storage import append, record_noise, storage_of
from jkv.cache.writes import Found, Writes, flag_clashes, record_writes, write_fault
from jkv.errors import Fault
from jkv.spec.format import overflows
from jkv.step.call import Arguments, Mode, compact


def as_call(layout: Layout, given: Arguments, options: Any, mode: Mode) -> Call:
    """Each row's valid tokens as a segment."""
    (q, k, v, _, mask, depths), sizes = compact(given)
    batch, width = jax.tree.leaves((q, k))[0].shape[:2]
    if not mode.causal and k is None:  # all stand where the newest token does
        depths = jnp.zeros((batch, width), jnp.int32)
    elif not mode.causal and mask is None:
        mask = jnp.ones((1, 1, 1), bool)
    segments = Segments(None, jnp.asarray(np.arange(batch, dtype=np.int32) * width), sizes)
    q, tokens, depths = flat((q, None if k is None else layout.record.split(k, v), depths))
    return Call(segments, q, tokens, options, depths, mask, width, mode.write, mode.return_lse)


def run(cache: KVCache, call: Call, bad_arguments: Array, mode: Mode) -> tuple[Any, KVCache, Array]:
    """Plans a call, and hands it to a back end. Gives the attention, the cache, and the faults that are new."""
    cache, call, faults = _planned(cache, call, bad_arguments, mode)
    step = functools.partial(dispatch, layout_of(cache), lambda backend, *given: backend.step(*given))
    if call.writes:
        return *append(cache, lambda storage: step(storage, call)), faults
    attended, storage = step(storage_of(cache), call)
    # Whatever writes to the returned cache now waits for these reads, and so can write in place.
    cache = counters.flag(cache, zero_after(call.by_segment(attended.out)))
    return attended, record_noise(cache, storage), faults


def _planned(cache: KVCache, call: Call, bad_arguments: Array, mode: Mode) -> tuple[KVCache, Call, Array]:
    """`bad_arguments` are faults of the segments, or one for them all."""
    layout, ends, segments = layout_of(cache), ends_of(cache), call.segments
    by_row = functools.partial(segments.by_row, batch=len(ends))
    asked = by_row(segments.sizes)
    first = ends if call.tokens else ends - asked if mode.causal else ends - 1
    obstacles = [] if call.q is None else [counters.read_fault(cache, first)]
    if call.width:
        writes = Writes.of_rows(cache, first, first + asked, call.width)
    else:
        writes = Writes.of_segments(cache, first, first + asked, segments.rows, segments.starts, call.size)
    # A tree need not fit the cache; only its accepted path must.
    must_fit = call.tokens is not None and (mode.write or not mode.is_masked)
    if call.tokens is None:
        # Beside its log-sum-exp, an empty part of a split cache is no mistake.
        too_few = Fault.TOO_FEW_TOKENS.where((first < 0) & ((ends > 0) | (not mode.return_lse)))
        obstacles.append(counters.gap_fault(cache, first + 1, too_few))
    else:
        if (too_large := _range_faults(layout, call)) is not None:
            obstacles.append(by_row(too_large))
        if must_fit:
            obstacles.append(write_fault(cache, writes))
    was_flagged, cache = counters.is_flagged(cache), counters.admit(cache, asked, by_row(bad_arguments), *obstacles)
    first, sizes = segments.of_rows(first), segments.sizes
    if must_fit:
        found = _not_finite(call) if mode.write else None
        cache, writes, (first, sizes) = flag_clashes(cache, writes, found, (first, sizes))
    if mode.write:
        cache = record_writes(cache, writes)
    faults = counters.faults_of(cache)
    return cache, call.having(first=first, sizes=sizes, faults=segments.of_rows(faults)), faults * ~was_flagged


def _not_finite(call: Call) -> Found:
    """It stops a row only on the devices that have that head. To tell the others would cost each step a collective."""
    numbers, rows = jnp.concatenate([lax.collapse(x, 1) for x in call.tokens], 1), call.segments.rows
    faults = Fault.NOT_FINITE.where(~jnp.isfinite(numbers))
    if call.width:
        return Found(lax.collapse(call.by_segment(faults * (call.offsets >= 0)[:, None]), 1))
    rows = jnp.arange(len(call.segments.sizes), dtype=jnp.int32) if rows is None else rows
    return Found(faults.max(1) * (call.offsets >= 0), call.per_token(rows))


def _range_faults(layout: Layout, call: Call) -> Array | None:
    """For each segment, a fault if a finite number in it overflows the logical dtype. None if none can."""
    each = ((part, overflows(x, part.format)) for part, x in zip(layout.record.parts, call.tokens))
    found = [part.range_fault.where(too_large.any((-2, -1))) for part, too_large in each if too_large is not None]
    if not found:
        return None
    faults = on_any_head(layout, functools.reduce(jnp.maximum, found)) * (call.offsets >= 0)
    if call.width:
        return call.by_segment(faults).max(1)
    count = len(call.segments.sizes)
    return largest_at(faults, call.per_token(jnp.arange(count, dtype=jnp.int32)), count)

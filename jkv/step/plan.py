"""What each row of a step reads and writes. Every rule of who sees what is applied here, and none in a back end."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jkv.backends.interface import Sight
from jkv.cache import counters, pages
from jkv.cache.kvcache import KVCache, ends_of, layout_of
from jkv.cache.layout import Layout
from jkv.cache.record import Parts
from jkv.cache.sharding import on_any_head
from jkv.cache.storage import Storage
from jkv.errors import Fault
from jkv.spec.format import overflows
from jkv.step.call import Call


class Mode(NamedTuple):
    """A call's static switches."""

    causal: bool = True
    write: bool = True
    allows_empty: bool = False  # whether queries may meet a row that holds nothing


class Plan(NamedTuple):
    slots: Array  # [batch, tokens]: where each token or query stands; -1 for padding, and in a row with a fault
    faults: Array  # those that are new


def plan_call(cache: KVCache, call: Call, asked: Array, bad_arguments: Array, mode: Mode) -> tuple[KVCache, Plan]:
    """For a compacted call with `asked` tokens in each row. It flags the rows that cannot take part."""
    layout, ends, size = layout_of(cache), ends_of(cache), call.shape[1]
    start = ends if call.k is not None else ends - asked if mode.causal else ends - 1
    obstacles = [] if call.q is None else [counters.read_fault(cache, start, ends)]
    writes = pages.Writes.of_rows(cache, start, start + asked, size)
    if call.k is None:
        too_few = Fault.TOO_FEW_TOKENS.where((start < 0) & ((ends > 0) | (not mode.allows_empty)))
        obstacles.append(counters.gap_fault(cache, start + 1, too_few))
    else:
        if (too_large := range_faults(layout, layout.record.split(call.k, call.v))) is not None:
            obstacles.append(jnp.where(jnp.arange(size) < asked[:, None], too_large, 0).max(1))
        if mode.write or call.mask is None:  # a tree need not fit the cache; only its accepted path must
            obstacles.append(counters.write_fault(cache, writes))
    cache, count, faults = counters.admit(cache, asked, bad_arguments, *obstacles)
    if mode.write:
        cache = pages.record_writes(cache, writes)

    if call.depths is None and (call.k is not None or mode.causal):
        return cache, Plan(consecutive(start, count, size), faults)
    slots = start[:, None] + (0 if call.depths is None else call.depths)
    return cache, Plan(jnp.where(jnp.arange(size) < count[:, None], slots, -1), faults)


def consecutive(start: Array, count: Array, tokens: int) -> Array:
    """`[batch, tokens]`: `count` slots from `start`, then -1."""
    steps = jnp.arange(tokens, dtype=jnp.int32)
    return jnp.where(steps < count[:, None], jnp.maximum(start[:, None] + steps, -1), -1)


def range_faults(layout: Layout, tokens: Parts) -> Array | None:
    """For each token, a fault if a finite number of it overflows the logical dtype. None if none can."""
    found = [
        part.range_fault.where(too_large.any((-2, -1)))
        for part, x in zip(layout.record.parts, tokens)
        if (too_large := overflows(x, part.format)) is not None
    ]
    return on_any_head(layout, functools.reduce(jnp.maximum, found)) if found else None


def sight_of(storage: Storage, slots: Array) -> Sight:
    """What queries at those slots see, once their own tokens are in the cache."""
    layout, end = storage.layout, slots + 1
    exact_from = jnp.maximum(layout.first_recent(slots), storage.rows.counters.oldest_exact[:, None])
    return Sight(layout.first_visible(slots), jnp.minimum(exact_from, end), end)


def sees_own(layout: Layout, queries: Array, tokens: Array, mask: Array | None) -> Array:
    """`[batch, queries, tokens]`, from the slots of a call's queries and of its own tokens. No mask is causal."""
    queries, tokens = queries[:, :, None], tokens[:, None]
    if mask is None:
        return (tokens >= 0) & layout.sees(queries, tokens)
    return mask & (queries >= 0) & (tokens >= 0) & layout.in_range(tokens, layout.first_visible(queries), 2**31 - 1)

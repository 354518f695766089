"""The steps of storing tokens, which `update` and the attention functions share."""

import functools

import jax.numpy as jnp
from jax import Array

from jkv.backends import backend_of
from jkv.backends.interface import CHUNK, Writes
from jkv.format import overflows, rounded
from jkv.operations.calls import chunk_at, each_chunk
from jkv.operations.sharded import on_any_head
from jkv.state import counters, exact
from jkv.state.addressing import with_codes, write_targets
from jkv.state.cache import KVCache, row_calibration
from jkv.state.layout import Layout
from jkv.state.record import Parts


def range_faults(layout: Layout, tokens: Parts) -> Array | None:
    """For each token, a fault if a finite number of it overflows the logical dtype. None if none can."""
    found = [
        part.range_fault.where(too_large.any((-2, -1)))
        for part, x in zip(layout.record.parts, tokens)
        if (too_large := overflows(x, part.format)) is not None
    ]
    return on_any_head(layout, functools.reduce(jnp.maximum, found)) if found else None


def row_range_faults(layout: Layout, tokens: Parts, count: Array) -> Array:
    """The same for each row, over its first `count` tokens."""
    if (faults := range_faults(layout, tokens)) is None:
        return jnp.zeros_like(count)
    return jnp.where(jnp.arange(faults.shape[1]) < count[:, None], faults, 0).max(1)


def admit(cache: KVCache, count: Array, bad_arguments: Array, *obstacles: Array) -> tuple[KVCache, Array, Array]:
    """Flags the rows that cannot go on, and takes their tokens away. Also gives the faults that are new.

    `obstacles` are faults that only matter to a row with tokens.
    """
    faults = jnp.where(count > 0, functools.reduce(jnp.maximum, obstacles), 0)
    faults = jnp.where(counters.is_flagged(cache), 0, jnp.where(bad_arguments != 0, bad_arguments, faults))
    cache = counters.flag(cache, faults)
    return cache, jnp.where(counters.is_flagged(cache), 0, count), faults


def logical(layout: Layout, tokens: Parts) -> Parts:
    """Rounded to the logical dtypes, in float32."""
    return tuple(rounded(x, part.format) for part, x in zip(layout.record.parts, tokens))


def writes_of(cache: KVCache, tokens: Parts, count: Array) -> Writes:
    """The back end's share of storing the first `count` of each row's `logical` tokens, which fit one chunk."""
    return Writes(tokens, row_calibration(cache), cache.lengths, write_targets(cache, tokens[0].shape[1], count))


def appended(cache: KVCache, tokens: Parts, count: Array, codes: Array) -> KVCache:
    """The cache once the back end has made those writes."""
    return counters.advanced(exact.store(with_codes(cache, codes), tokens, count), count)


def stored(cache: KVCache, tokens: Parts, count: Array, most: Array | int) -> KVCache:
    """With each admitted row's first `count` tokens, however many. No row has more than `most`."""
    layout = cache._layout

    def store(cache: KVCache, offset: Array) -> KVCache:
        chunk, own = logical(layout, chunk_at(tokens, offset)), jnp.clip(count - offset, 0, CHUNK)
        return appended(cache, chunk, own, backend_of(layout).write(layout, cache._codes, writes_of(cache, chunk, own)))

    return each_chunk(store, cache, tokens[0].shape[1], most)

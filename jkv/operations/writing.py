"""What `update` and the attention functions share: finding the layer, admitting rows, and storing tokens."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jkv.backends import backend_of
from jkv.backends.interface import CHUNK
from jkv.errors import Fault
from jkv.format import overflows
from jkv.operations.calls import chunk_at, each_chunk
from jkv.operations.sharded import on_any_head
from jkv.state import counters
from jkv.state.cache import KVCache
from jkv.state.layout import Layout
from jkv.state.record import Parts
from jkv.state.views import layer_view, with_layer

Result = TypeVar("Result")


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


def consecutive(start: Array, count: Array, tokens: int) -> Array:
    """`[batch, tokens]`: `count` positions from `start`, then -1."""
    steps = jnp.arange(tokens, dtype=jnp.int32)
    return jnp.where(steps < count[:, None], jnp.maximum(start[:, None] + steps, -1), -1)


def zero_after(read: Array) -> Array:
    """A zero for each row, which XLA cannot know before it has computed `read`. On a CPU, a barrier is not enough."""
    return (read.reshape(len(read), -1)[:, 0] < -jnp.inf).astype(jnp.int32)


def stored(cache: KVCache, tokens: Parts, count: Array, most: Array | int) -> KVCache:
    """With each admitted row's first `count` tokens, however many. No row has more than `most`."""

    def store(cache: KVCache, offset: Array) -> KVCache:
        chunk, own = chunk_at(tokens, offset), jnp.clip(count - offset, 0, CHUNK)
        positions = consecutive(cache.lengths, own, chunk[0].shape[1])
        return backend_of(cache._layout).write(cache, chunk, positions)

    return each_chunk(store, cache, tokens[0].shape[1], most)


def on_layer(
    cache: KVCache, layer: Array | None, step: Callable[[KVCache], tuple[Result, KVCache, Array]]
) -> tuple[Result, KVCache, Array]:
    """Runs a step, which gives a result, the cache and new faults, on the cache or on one layer of a stack."""
    if layer is None:
        return step(cache)
    # With no such layer, the nearest one is flagged, so that the fault is not silent.
    nearest = jnp.clip(layer, 0, len(cache.lengths) - 1)
    no_such_layer = Fault.BAD_LAYER.where(nearest != layer)
    result, view, faults = step(counters.flag(layer_view(cache, nearest), no_such_layer))
    faults = jax.lax.dynamic_update_index_in_dim(jnp.zeros_like(cache.lengths), faults, nearest, 0)
    return result, with_layer(cache, nearest, view), faults

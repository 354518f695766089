"""Brings a call's tokens into the form that back ends take: no padding in front, and few at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jkv.backends.interface import CHUNK
from jkv.operations.exact import pick
from jkv.state.cache import KVCache


def compact(arrays: Any, valid: Array | None, batch: int, tokens: int) -> tuple[Any, Array]:
    """Moves each row's valid tokens to its front, in order, and counts them."""
    if valid is None:
        return arrays, jnp.full(batch, tokens, jnp.int32)
    if tokens > 1:
        order = jnp.argsort(~valid, axis=1, stable=True)
        arrays = jax.tree.map(lambda x: pick(x, order), arrays)
    return arrays, valid.sum(1, dtype=jnp.int32)


def expand(out: Array, valid: Array | None) -> Array:
    """Undoes `compact`, with zeros for the padding."""
    if valid is None:
        return out
    return jnp.where(valid[..., None, None], pick(out, jnp.cumsum(valid, 1) - 1), 0)


def next_positions(cache: KVCache, tokens: int, valid: Array | None) -> Array:
    """`[batch, tokens]`: the positions that a call's valid tokens will take."""
    steps = jnp.arange(tokens, dtype=jnp.int32) if valid is None else jnp.cumsum(valid, 1, jnp.int32) - 1
    return cache.lengths[:, None] + steps


def scan_chunks(
    step: Callable[[KVCache, Any, Array, Array], tuple[KVCache, Any]],
    cache: KVCache,
    arrays: Any,
    start: Array,
    count: Array,
) -> tuple[KVCache, Any]:
    """Calls `step(cache, arrays, start, count)` on one chunk after another, and joins its outputs."""
    batch, tokens = jax.tree.leaves(arrays)[0].shape[:2]
    if tokens <= CHUNK:
        return step(cache, arrays, start, count)

    def split(x: Array) -> Array:
        padded = jnp.pad(x, ((0, 0), (0, -tokens % CHUNK), (0, 0), (0, 0)))
        return padded.reshape(batch, -1, CHUNK, *x.shape[2:]).swapaxes(0, 1)

    def body(cache: KVCache, inputs: tuple[Any, Array]) -> tuple[KVCache, Any]:
        chunk, offset = inputs
        return step(cache, chunk, start + jnp.minimum(offset, count), jnp.clip(count - offset, 0, CHUNK))

    offsets = jnp.arange(0, tokens, CHUNK, dtype=jnp.int32)
    cache, outputs = lax.scan(body, cache, (jax.tree.map(split, arrays), offsets))
    return cache, jax.tree.map(lambda y: y.swapaxes(0, 1).reshape(batch, -1, *y.shape[3:])[:, :tokens], outputs)

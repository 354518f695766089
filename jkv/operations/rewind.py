"""`trim` and `reset`, which move a row's counters and touch no token."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jkv.arrays import booleans, integers
from jkv.errors import Fault
from jkv.operations.faults import flag, flatten, raise_if_concrete
from jkv.operations.sharded import axes_of, per_shard
from jkv.state.addressing import view_fault, when
from jkv.state.cache import KVCache


def trim(caches: Any, n: Any) -> Any:
    """Drops each row's newest `n` tokens, a scalar or `[batch]`, in all the layers or in none."""
    layers, structure, batch = flatten(caches)
    n = integers("n", n)
    trimmed, faults = _trim(layers, integers("n", n, (batch,)) if n.ndim else jnp.broadcast_to(n, batch))
    raise_if_concrete(caches, faults)
    return jax.tree.unflatten(structure, trimmed)


@jax.jit
def _trim(layers: list[KVCache], n: Array) -> tuple[list[KVCache], list[Array]]:
    def each(body: Any, cache: KVCache, *per_row: Array, result: Any) -> Any:
        return per_shard(cache._layout, body, (axes_of(cache), *["b"] * len(per_row)), result)(cache, *per_row)

    flagged = functools.reduce(jnp.logical_or, (cache._faults != 0 for cache in layers))
    faults = [each(_refusal, cache, n, flagged, result="b") for cache in layers]
    refusal = functools.reduce(jnp.maximum, faults)
    return [each(_shorten, cache, n, flagged, refusal, result=axes_of(cache)) for cache in layers], faults


def _refusal(cache: KVCache, n: Array, flagged: Array) -> Array:
    layout, lengths = cache._layout, cache.lengths - n
    lost = view_fault(cache, lengths - 1, lengths) != 0
    if layout.is_ring and layout.exact.recent:
        visible = layout.spec.retention.first_visible(lengths - 1) * (not layout.keep)
        needed = jnp.maximum(jnp.maximum(lengths - layout.exact.recent, layout.exact.first), visible)
        lost |= needed < jnp.minimum(cache._oldest_exact, lengths)
    fault = when((n < 0) | (lengths < 0), Fault.BAD_TRIM, when(lost & (n > 0), Fault.DEEP_TRIM))
    return jnp.where(flagged, 0, fault)


def _shorten(cache: KVCache, n: Array, flagged: Array, refusal: Array) -> KVCache:
    return flag(_with_lengths(cache, cache.lengths - jnp.where(flagged | (refusal != 0), 0, n)), refusal)


def _with_lengths(cache: KVCache, lengths: Array) -> KVCache:
    oldest, oldest_exact = jnp.minimum(cache._oldest, lengths), jnp.minimum(cache._oldest_exact, lengths)
    return dataclasses.replace(cache, lengths=lengths, _oldest=oldest, _oldest_exact=oldest_exact)


def reset(caches: Any, mask: Any) -> Any:
    """Empties the rows where the boolean `[batch]` mask is true, and clears their faults."""
    layers, structure, batch = flatten(caches)
    # Integers are refused: [0, 1] could as well be meant as row numbers.
    return jax.tree.unflatten(structure, _reset(layers, booleans("mask", mask, (batch,), strict=True)))


@jax.jit
def _reset(layers: list[KVCache], mask: Array) -> list[KVCache]:
    def local(cache: KVCache, mask: Array) -> KVCache:
        cache = _with_lengths(cache, jnp.where(mask, 0, cache.lengths))
        return dataclasses.replace(cache, _faults=jnp.where(mask, 0, cache._faults))

    return [per_shard(c._layout, local, (axes_of(c), "b"), axes_of(c))(c, mask) for c in layers]

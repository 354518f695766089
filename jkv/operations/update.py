"""Writing tokens."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jkv.arrays import booleans, floating, without_gradient
from jkv.backends import backend_of
from jkv.backends.interface import Writes
from jkv.encodings import floats
from jkv.operations import exact
from jkv.operations.chunks import compact, scan_chunks
from jkv.operations.faults import batch_size, flag, raise_if_concrete
from jkv.operations.sharded import axes_of, per_shard
from jkv.state.addressing import tile_ids, write_fault
from jkv.state.cache import KVCache, Tokens, bases


def update(cache: KVCache, k: Any, v: Any, *, valid: Any = None) -> KVCache:
    """Appends keys and values `[batch, tokens, kv_heads, dim]`; `valid` masks padding on either side."""
    tokens = checked_tokens(cache, k, v)
    valid = None if valid is None else booleans("valid", valid, tokens.keys.shape[:2])
    if not tokens.keys.shape[1]:
        return cache
    updated, faults = _update(cache, tokens, valid)
    raise_if_concrete(cache, [faults])
    return updated


def checked_tokens(cache: KVCache, k: Any, v: Any, count: int | str = "tokens") -> Tokens:
    batch = batch_size(cache)
    record, heads = cache._layout.record, cache.spec.num_kv_heads
    k = floating("k", k, (batch, count, heads, record.keys.dim))
    return Tokens(k, floating("v", v, (batch, k.shape[1], heads, record.values.dim)))


@jax.jit
def _update(cache: KVCache, tokens: Tokens, valid: Array | None) -> tuple[KVCache, Array]:
    def local(cache: KVCache, tokens: Tokens, valid: Array | None) -> tuple[KVCache, Array]:
        tokens, count = compact(tokens, valid, *tokens.keys.shape[:2])
        cache, count, faults = admit(cache, count, write_fault(cache, cache.lengths, cache.lengths + count))

        def step(cache: KVCache, chunk: Tokens, _: Array, count: Array) -> tuple[KVCache, None]:
            chunk = logical(cache, chunk)
            codes = backend_of(cache._layout).write(cache._layout, cache._codes, writes_of(cache, chunk, count))
            return appended(cache, chunk, count, codes), None

        return scan_chunks(step, cache, tokens, cache.lengths, count)[0], faults

    axes = axes_of(cache)
    run = per_shard(cache._layout, local, (axes, "b.h", "b"), (axes, "b"))
    return run(cache, without_gradient(tokens), valid)


def admit(cache: KVCache, count: Array, faults: Array) -> tuple[KVCache, Array, Array]:
    """Flags the rows that cannot go on and takes their tokens away. Also gives the faults that are new."""
    faults = jnp.where((count > 0) & (cache._faults == 0), faults, 0)
    cache = flag(cache, faults)
    return cache, jnp.where(cache._faults == 0, count, 0), faults


def logical(cache: KVCache, tokens: Tokens) -> Tokens:
    """Rounded to the logical dtypes, in float32."""

    def cast(x: Array, dtype: Any) -> Array:
        narrow = x.astype(dtype).astype(jnp.float32)
        # XLA is allowed to skip a pair of casts, so the rounding is spelled out as well.
        return narrow if x.dtype == dtype else floats.round_to(narrow, dtype)

    return Tokens(cast(tokens.keys, cache.key_format.dtype), cast(tokens.values, cache.value_format.dtype))


def writes_of(cache: KVCache, tokens: Tokens, count: Array) -> Writes:
    """The back end's share of storing the first `count` tokens of each row of one admitted chunk."""
    layout, start = cache._layout, cache.lengths
    end = start + count
    positions = start[:, None] + jnp.arange(tokens.keys.shape[1], dtype=jnp.int32)
    stored = positions < end[:, None]
    if layout.is_ring and layout.page_size is None:
        # Of tokens that would share a slot, only the last is written.
        kept, slots = layout.keep_tiles * layout.tile, layout.row_tiles * layout.tile
        stored &= (positions < kept) | (positions >= end[:, None] - (slots - kept))
    key_basis, value_basis = bases(cache)
    return Writes(
        key_basis.enter(tokens.keys),
        value_basis.enter(tokens.values),
        key_basis.direction,
        start,
        jnp.where(stored, tile_ids(cache, positions // layout.tile), -1),
    )


def appended(cache: KVCache, tokens: Tokens, count: Array, codes: Array) -> KVCache:
    """The cache once the back end has made those writes."""
    layout, start, end = cache._layout, cache.lengths, cache.lengths + count
    return dataclasses.replace(
        exact.store(cache, tokens, start, end),
        _codes=codes,
        lengths=end,
        _oldest=jnp.maximum(cache._oldest, end - layout.span),
        _oldest_exact=jnp.maximum(cache._oldest_exact, end - layout.recent_slots),
    )

"""`attend`: its arguments, its faults and its sharding. The arithmetic is in `attention`."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jkv.arrays import booleans, floating, without_gradient
from jkv.backends.interface import CHUNK
from jkv.errors import KVCacheError, expect_type
from jkv.operations.attention import Options, attend_chunk
from jkv.operations.chunks import compact, expand, scan_chunks
from jkv.operations.faults import batch_size, raise_if_concrete
from jkv.operations.sharded import axes_of, per_shard
from jkv.operations.update import admit, appended, checked_tokens, logical, writes_of
from jkv.placement import head_axes
from jkv.state.addressing import view_fault, write_fault
from jkv.state.cache import KVCache, Tokens


def attend(
    cache: KVCache,
    q: Any,
    k: Any = None,
    v: Any = None,
    *,
    valid: Any = None,
    scale: Any = None,
    softcap: Any = None,
    sinks: Any = None,
    write: bool = True,
) -> tuple[Array, KVCache]:
    """Appends `k` and `v`, and attends causally with `q`, `[batch, tokens, query_heads, dim]`.

    Without `k` and `v` the queries stand at the newest positions. `scale` defaults to
    `head_dim ** -0.5`, `softcap` bounds the scores by a tanh, and `sinks` is one logit for each query
    head that joins the softmax's denominator. `write=False` leaves the cache as it is.
    """
    batch = batch_size(cache)
    spec = cache.spec
    q = floating("q", q, (batch, "tokens", "query_heads", spec.head_dim))
    tokens, query_heads = q.shape[1:3]
    if not query_heads or query_heads % spec.num_kv_heads:
        raise KVCacheError(f"q has {query_heads} heads; expected a multiple of {spec.num_kv_heads}", "q")
    if (k is None) != (v is None):
        raise KVCacheError("pass both k and v, or neither", "k" if k is None else "v")
    fresh = None if k is None else checked_tokens(cache, k, v, tokens)
    if fresh is None and tokens > spec.rollback + 1 and (cache._layout.is_ring or spec.exact):
        raise KVCacheError(
            f"without k and v, a cache with rollback={spec.rollback} can serve {spec.rollback + 1} queries, "
            f"got {tokens}; pass k and v, or raise rollback",
            "rollback",
        )
    expect_type("write", write, bool, "True or False, and static under jit")
    valid = None if valid is None else booleans("valid", valid, (batch, tokens))
    options = Options(
        _number("scale", spec.head_dim**-0.5 if scale is None else scale, -math.inf),
        None if softcap is None else _number("softcap", softcap, 0),
        None if sinks is None else floating("sinks", sinks, (query_heads,)).astype(jnp.float32),
    )
    if not tokens:
        return jnp.zeros((*q.shape[:3], cache._layout.record.values.dim), q.dtype), cache
    out, updated, faults = _attend(cache, q, fresh, valid, options, write)
    raise_if_concrete(cache, [faults])
    if cache.placement and not isinstance(out, jax.core.Tracer) and isinstance(q.sharding, jax.NamedSharding):
        out = jax.device_put(out, q.sharding)
    return out, updated if write else cache


def _number(field: str, value: Any, above: float) -> Array:
    number = floating(field, float(value) if isinstance(value, int) else value, ()).astype(jnp.float32)
    if not isinstance(value, jax.core.Tracer) and not above < float(value) < math.inf:
        raise KVCacheError(f"{field} must be finite and above {above}, got {value}", field)
    return number


@functools.partial(jax.jit, static_argnames="write")
def _attend(
    cache: KVCache, q: Array, fresh: Tokens | None, valid: Array | None, options: Options, write: bool
) -> tuple[Array, KVCache | None, Array]:
    q, fresh, options = without_gradient((q, fresh, options))
    placement, query_heads = cache.placement, q.shape[2]
    if placement is None:
        run = per_shard(cache._layout, functools.partial(_attend_shard, write=write), (), ())
        return run(cache, q, fresh, valid, options)

    kv_axes = head_axes(placement, cache.spec.num_kv_heads)
    query_axes = head_axes(placement, query_heads)
    replicas = query_axes[len(kv_axes) :]

    def local(cache: KVCache, q: Array, fresh: Tokens | None, valid: Array | None, options: Options) -> Any:
        if not replicas:
            return _attend_shard(cache, q, fresh, valid, options, write)
        # These devices hold the same KV heads and different query heads. Each fills in zeros for the
        # query heads that it lacks, rather than ask for them.
        own, at = q.shape[2], lax.axis_index(replicas) * q.shape[2]
        padded = jnp.zeros((*q.shape[:2], own * lax.axis_size(replicas), q.shape[3]), q.dtype)
        padded = lax.dynamic_update_slice_in_dim(padded, q, at, 2)
        out, *rest = _attend_shard(cache, padded, fresh, valid, options, write)
        return lax.dynamic_slice_in_dim(out, at, own, 2), *rest

    axes, like_q = axes_of(cache), jax.P(placement.batch, None, query_axes or None)
    option_axes: Any = ("", "", "h")
    inputs = (axes, like_q, "b.h", "b", Options(*option_axes))
    run = per_shard(cache._layout, local, inputs, (like_q, axes if write else None, "b"))
    out, updated, faults = run(cache, q, fresh, valid, options)
    if placement.mesh.explicit_axes:
        out = jax.sharding.reshard(out, jax.NamedSharding(placement.mesh, jax.typeof(q).sharding.spec))
    return out, updated, faults


def _attend_shard(
    cache: KVCache, q: Array, fresh: Tokens | None, valid: Array | None, options: Options, write: bool
) -> tuple[Array, KVCache | None, Array]:
    (q, fresh), count = compact((q, fresh), valid, *q.shape[:2])
    start = cache.lengths if fresh is not None else cache.lengths - count
    faults = view_fault(cache, start, cache.lengths)
    if fresh is not None:
        faults = jnp.maximum(faults, write_fault(cache, start, start + count))
    cache, count, faults = admit(cache, count, faults)
    stores = write or q.shape[1] > CHUNK  # a later chunk needs the earlier ones

    def step(cache: KVCache, chunk: Any, start: Array, count: Array) -> tuple[KVCache, Array]:
        q, fresh = chunk
        fresh = fresh and logical(cache, fresh)
        writes = writes_of(cache, fresh, count) if fresh and stores else None
        out, codes = attend_chunk(cache, q, fresh, start, count, options, writes)
        return appended(cache, fresh, count, codes) if writes else cache, out.astype(q.dtype)

    cache, out = scan_chunks(step, cache, (q, fresh), start, count)
    out = jnp.where(cache._faults[:, None, None, None] != 0, jnp.nan, out)
    return expand(out, valid), cache if write else None, faults

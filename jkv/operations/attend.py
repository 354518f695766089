"""`attend`: its arguments and its sharding. `passes` leads a call's tokens through the cache."""

import functools
from typing import Any, Literal, overload

import jax
import numpy as np
from jax import Array

from jkv.arrays import is_traced, standard_promotion, without_gradient
from jkv.errors import KVCacheError, expect_type
from jkv.inputs import Numbers, binary, integers
from jkv.operations import buckets, probes
from jkv.operations.arguments import Options, checked_layer, checked_options, checked_queries, checked_tokens
from jkv.operations.attention import Attended
from jkv.operations.calls import Call, bucketed
from jkv.operations.faults import raise_if_concrete
from jkv.operations.passes import attend_rows, blank_result
from jkv.operations.sharded import QueryHeads, per_shard
from jkv.operations.trees import batch_size
from jkv.operations.writing import on_layer
from jkv.state.cache import KVCache
from jkv.state.description import axes_of


@overload
def attend(
    cache: KVCache, q: Numbers, *kv: Numbers | None, return_lse: Literal[True], **options: Any
) -> tuple[Array, KVCache, Array]: ...
@overload
def attend(cache: KVCache, q: Numbers, *kv: Numbers | None, **options: Any) -> tuple[Array, KVCache]: ...
@standard_promotion  # type: ignore[misc]
def attend(
    cache: KVCache,
    q: Numbers,
    k: Numbers | None = None,
    v: Numbers | None = None,
    *,
    valid: Numbers | None = None,
    scale: Numbers | None = None,
    softcap: Numbers | None = None,
    sinks: Numbers | None = None,
    write: bool = True,
    mask: Numbers | None = None,
    depths: Numbers | None = None,
    causal: bool = True,
    layer: Numbers | None = None,
    return_lse: bool = False,
) -> tuple[Array, KVCache] | tuple[Array, KVCache, Array]:
    """Appends keys and values, and attends to everything that each query may see. It serves prefill and decoding alike.

    Args:
        cache: One layer's cache, or with `layer` a stack of them.
        q: Queries `[batch, tokens, query_heads, head_dim]`. Neighbouring query heads share a KV head.
        k: Keys `[batch, tokens, kv_heads, head_dim]`. Without them, the queries stand at the newest positions.
        v: Values `[batch, tokens, kv_heads, value_dim]`. A latent cache takes none.
        valid: Booleans, or 0 and 1, `[batch, tokens]`. The other tokens are padding: not stored, with outputs of zero.
        scale: Multiplies the scores; by default `head_dim ** -0.5`.
        softcap: Bounds the scores, as `softcap * tanh(score / softcap)`.
        sinks: One logit for each query head, which joins the softmax's denominator.
        write: If false, the output is the same and nothing is stored.
        mask: Booleans `[batch or 1, tokens, tokens]`, which replace the causal rule among this call's tokens.
            Query `i` may see token `j`, also one ahead of it, where `mask[b, i, j]`.
        depths: For a tree of drafts, integers `[batch or 1, tokens]`: token `i` stands at the row's length plus
            `depths[b, i]`. It needs a `mask` and `write=False`.
        causal: If false, queries see all of this call's tokens. Without `k`, each sees what the newest token sees,
            which is cross-attention.
        layer: Which layer of a stack to work on. It may be traced.
        return_lse: Whether to return the log of each softmax's denominator too.

    Returns:
        The output `[batch, tokens, query_heads, value_dim]` in the dtype of `q`, and the new cache. With `return_lse`,
        also float32 `[batch, tokens, query_heads]`, which is `-inf` for a query that sees nothing.

    Example:
        >>> out, cache = jkv.attend(cache, q, k, v)
    """
    for field, switch in (("write", write), ("causal", causal), ("return_lse", return_lse)):
        expect_type(field, switch, bool, "True or False, and static under jit")
    q = checked_queries(cache, q, (batch_size(cache, stacked=layer is not None), "tokens"))
    call = _checked_call(cache, q, k, v, valid, mask, depths, causal, write)
    options, layer = checked_options(cache, q.shape[2], scale, softcap, sinks), checked_layer(cache, layer)

    def run(cache: KVCache) -> tuple[Array, KVCache, Array]:
        # An eager call that stores nothing would only copy the cache.
        returns_cache = (write and call.k is not None) or is_traced(cache, call, options, layer)
        padded = bucketed(call, cache, options, layer)
        attended, updated, faults = _attend(cache, padded, options, layer, causal, write, returns_cache)
        raise_if_concrete({"0": cache}, [faults])
        out, lse = (like_queries(buckets.cut(x, q.shape[1], 1), q, cache) for x in attended)
        return out, updated or cache, lse

    if q.shape[1]:
        out, cache, lse = probes.attend(cache, probes.Tokens(q, call.k, call.valid, layer, causal, write), run)
    else:
        out, lse = blank_result(cache, q)
    return (out, cache, lse) if return_lse else (out, cache)


def _checked_call(
    cache: KVCache, q: Array, k: Any, v: Any, valid: Any, mask: Any, depths: Any, causal: bool, write: bool
) -> Call:
    spec, (batch, tokens) = cache.spec, q.shape[:2]
    if k is not None or v is not None:
        k, v = checked_tokens(cache, k, v, (batch, tokens))
    elif mask is not None:
        raise KVCacheError("a mask is over the call's own tokens, so it needs k", "mask")
    elif causal and tokens > spec.rollback + 1 and (cache._layout.is_ring or spec.exact):
        raise KVCacheError(
            f"without k and v, a cache with rollback={spec.rollback} can serve {spec.rollback + 1} queries, "
            f"got {tokens}; pass k and v, or raise rollback; for cross-attention, pass causal=False",
            "rollback",
        )
    if mask is not None:
        # Floats are refused: a mask to be added to the scores can be all zeros, and then means the opposite.
        mask = _for_rows("mask", binary("mask", mask, ("batch", tokens, tokens), floats=False), batch)
    if depths is not None:
        if mask is None or write:
            raise KVCacheError("depths describe a tree of drafts, which needs a mask and write=False", "depths")
        depths = _for_rows("depths", integers("depths", depths, ("batch", tokens)), batch)
    return Call(q, k, v, None if valid is None else binary("valid", valid, (batch, tokens)), mask, depths)


def _for_rows(field: str, x: Array, batch: int) -> Array:
    if len(x) not in (1, batch):
        raise KVCacheError(f"{field} must have 1 or {batch} rows, got shape {x.shape}", field)
    if len(x) == batch:
        return x
    return x.repeat(batch, 0) if is_traced(x) else jax.device_put(np.asarray(x).repeat(batch, 0))


def like_queries(x: Array, q: Array, cache: KVCache) -> Array:
    """An eager result, on the devices of `q`."""
    if cache.placement and not is_traced(x) and isinstance(q.sharding, jax.NamedSharding):
        return jax.device_put(x, q.sharding.update(spec=jax.P(*q.sharding.spec[: x.ndim])))
    return x


@functools.partial(jax.jit, static_argnames=("causal", "write", "returns_cache"))
def _attend(
    cache: KVCache, call: Call, options: Options, layer: Array | None, causal: bool, write: bool, returns_cache: bool
) -> tuple[Attended, KVCache | None, Array]:
    q = call.q
    assert q is not None
    heads = QueryHeads(cache._layout, q.shape[2])

    def local(cache: KVCache, call: Any, options: Options, layer: Array | None) -> tuple[Attended, Any, Array]:
        filled = call._replace(q=heads.filled(call.q))
        attended, cache, faults = on_layer(
            cache, layer, lambda cache: attend_rows(cache, filled, options, causal, write)
        )
        return jax.tree.map(lambda x: heads.own(x, call.q), attended), cache if returns_cache else None, faults

    axes, like_q = axes_of(cache), jax.P(cache.placement and cache.placement.batch, None, heads.axes or None)
    inputs = (axes, Call._make([like_q, "b.h", "b.h", "b", "b", "b"]), Options._make(["", "", "h"]), "")
    run = per_shard(cache._layout, local, inputs, (like_q, axes if returns_cache else None, axes.lengths))
    attended, updated, faults = run(cache, *without_gradient((call, options)), layer)
    return jax.tree.map(lambda x: heads.like(x, q), attended), updated, faults

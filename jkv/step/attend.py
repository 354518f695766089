"""`attend`, from the caller's arguments down to the chunks. Read it from top to bottom for one step."""

import functools
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
from jax import Array

from jkv.arrays import is_traced, standard_promotion, where_rows, without_gradient
from jkv.backends.base import zero_after
from jkv.backends.watch import Fresh
from jkv.cache import counters, probes
from jkv.cache.faults import report_step
from jkv.cache.kvcache import KVCache, layout_of
from jkv.cache.leaves import axes_of
from jkv.cache.sharding import QueryHeads, per_shard
from jkv.cache.storage import append, storage_of
from jkv.cache.trees import batch_size
from jkv.cache.views import on_layer
from jkv.cache.watch import estimate_of, keep_if_loud
from jkv.errors import expect_type
from jkv.inputs import Numbers
from jkv.step.call import (
    Call,
    Options,
    check_call,
    check_layer,
    check_masks,
    check_options,
    check_queries,
    compact,
    expand,
    pad_to_bucket,
    unpad,
)
from jkv.step.chunks import Attended, attend_and_write, attend_only, rehearsed, watched, write_only
from jkv.step.plan import Mode, plan_call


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
    q = check_queries(cache, q, (batch_size(cache, stacked=layer is not None), "tokens"))
    call = check_call(cache, q, k, v, valid, mask, depths, causal, write)
    options, layer = check_options(cache, q.shape[2], scale, softcap, sinks), check_layer(cache, layer)
    # Beside its log-sum-exp, an empty part of a split cache is no mistake.
    mode = Mode(causal, write and call.k is not None, allows_empty=return_lse and call.k is None)

    def run(cache: KVCache) -> tuple[Array, KVCache, Array]:
        # An eager call that writes nothing would only copy the cache.
        returns_cache = mode.write or is_traced(cache, call, options, layer)
        padded = pad_to_bucket(call, cache, options, layer)
        attended, updated, faults, noise = _attend(cache, padded, options, layer, mode, returns_cache)
        report_step(cache, faults, noise if updated is None else estimate_of(updated))
        return unpad(attended.out, q, 1, cache), updated or cache, unpad(attended.lse, q, 1, cache)

    if q.shape[1]:
        out, cache, lse = probes.attend(cache, probes.Tokens(q, call.k, call.valid, layer, causal, write), run)
    else:
        out, lse = Attended.blank(layout_of(cache), q)
    return (out, cache, lse) if return_lse else (out, cache)


@functools.partial(jax.jit, static_argnames=("mode", "returns_cache"))
def _attend(
    cache: KVCache, call: Call, options: Options, layer: Array | None, mode: Mode, returns_cache: bool
) -> tuple[Attended, KVCache | None, Array, Array | None]:
    """Gives each device its own rows and heads, of the one layer."""
    heads = QueryHeads(layout_of(cache), call.q.shape[2])

    def local(cache: KVCache, call: Call, options: Options, layer: Array | None) -> tuple:
        step = functools.partial(_step, given=call._replace(q=heads.filled(call.q)), options=options, mode=mode)
        attended, cache, faults = on_layer(cache, layer, step)
        attended = jax.tree.map(lambda x: heads.own(x, call.q), attended)
        return attended, cache if returns_cache else None, faults, None if returns_cache else estimate_of(cache)

    axes, like_q = axes_of(cache), jax.P(cache.placement and cache.placement.batch, None, heads.axes or None)
    inputs = (axes, Call._make([like_q, "b.h", "b.h", "b", "b", "b"]), Options._make(["", "", "h"]), "")
    outputs = (like_q, axes, axes.lengths, None) if returns_cache else (like_q, None, axes.lengths, estimate_of(axes))
    run = per_shard(layout_of(cache), local, inputs, outputs)
    attended, *others = run(cache, *without_gradient((call, options)), layer)
    return jax.tree.map(lambda x: heads.like(x, call.q), attended), *others


def _step(cache: KVCache, given: Call, options: Options, mode: Mode) -> tuple[Attended, KVCache, Array]:
    """Checks what only the trace can tell, plans, and runs the chunks. Also gives the faults that are new."""
    given, bad_masks = check_masks(given)
    call, asked = compact(given)
    cache, (slots, faults) = plan_call(cache, call, asked, jnp.maximum(bad_masks, options.fault), mode)

    tokens = None if call.k is None else layout_of(cache).record.split(call.k, call.v)
    fresh = Fresh(call.q, options.scale, tokens, slots)
    if mode.write:
        _, cache = append(cache, lambda storage: (None, watched(storage, fresh)))
    if tokens and mode.write and mode.causal and call.mask is None:
        attended, cache = append(cache, lambda storage: attend_and_write(storage, call.q, tokens, slots, options))
    else:
        mask = jnp.ones((1, 1, 1), bool) if call.mask is None and not mode.causal else call.mask
        storage, early = (storage_of(cache), None) if mode.write else rehearsed(storage_of(cache), fresh)
        attended = attend_only(storage, fresh, mask, options, early)
        # Whatever writes to the returned cache now waits for these reads, and so can write in place.
        after = zero_after(attended.out)
        if tokens and mode.write:
            _, cache = append(cache, lambda storage: (None, write_only(storage, tokens, slots + after[:, None])))
        else:
            cache = keep_if_loud(counters.flag(cache, after), storage.watch)

    out, lse = (where_rows(counters.gives_nan(cache), jnp.nan, x) for x in attended)
    return Attended(expand(out, given, 0), expand(lse, given, -jnp.inf)), cache, faults

"""`attend` and `update`, from the caller's arguments down to the plan. Read it from top to bottom for one step."""

import functools
from typing import Any, Literal, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
from jax import Array

from jkv.arrays import is_traced, standard_promotion, without_gradient
from jkv.backends.interface import Attended, Options
from jkv.cache import probes
from jkv.cache.faults import raise_if_concrete, report_step
from jkv.cache.kvcache import KVCache, calibration_state, layout_of
from jkv.cache.leaves import axes_of
from jkv.cache.sharding import QueryHeads, per_shard
from jkv.cache.trees import batch_size
from jkv.cache.views import on_layer
from jkv.errors import expect_type, integer
from jkv.inputs import Numbers, binary
from jkv.step import call as calls
from jkv.step import plan
from jkv.step.call import (
    Arguments,
    Mode,
    check_call,
    check_layer,
    check_masks,
    check_options,
    check_queries,
    check_tokens,
    pad_to_bucket,
)


class _Keywords(TypedDict, total=False):
    valid: Numbers | None
    scale: Numbers | None
    softcap: Numbers | None
    sinks: Numbers | None
    write: bool
    mask: Numbers | None
    depths: Numbers | None
    causal: bool
    layer: Numbers | None


_Given = Numbers | None


@overload
def attend(
    cache: KVCache, q: Numbers, k: _Given = None, v: _Given = None, *, return_lse: Literal[True], **_: Unpack[_Keywords]
) -> tuple[Array, KVCache, Array]: ...
@overload
def attend(
    cache: KVCache,
    q: Numbers,
    k: _Given = None,
    v: _Given = None,
    *,
    return_lse: Literal[False] = False,
    **_: Unpack[_Keywords],
) -> tuple[Array, KVCache]: ...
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
    mode = Mode(causal, write and call.k is not None, call.mask is not None, return_lse)

    def run(cache: KVCache) -> tuple[Array, KVCache, Array]:
        # An eager call that writes nothing would only copy the cache.
        returns_cache = mode.write or is_traced(cache, call, options, layer)
        padded = calls.pad_to_bucket(call, cache, options, layer)
        attended, after, faults = _attend(cache, padded, options, layer, mode, returns_cache)
        report_step(cache, faults, calibration_state(after).noise if returns_cache else after)
        out, lse = jax.tree.map(lambda x: calls.unpad(x, q, 1, cache), attended)
        return out, after if returns_cache else cache, lse

    if q.shape[1]:
        out, cache, lse = probes.attend(cache, probes.Tokens(q, call.k, call.valid, layer, causal, write), run)
    else:
        out, lse = Attended.blank(layout_of(cache), q)
    return (out, cache, lse) if return_lse else (out, cache)


@functools.partial(jax.jit, static_argnames=("mode", "returns_cache"))
def _attend(
    cache: KVCache, call: Arguments, options: Options, layer: Array | None, mode: Mode, returns_cache: bool
) -> tuple[Attended, Any, Array]:
    """Gives each device its own rows and heads, of the one layer. In the place of the cache it may give the noise."""
    heads = QueryHeads(layout_of(cache), call.q.shape[2])

    def local(cache: KVCache, call: Arguments, options: Options, layer: Array | None) -> tuple:
        step = functools.partial(_step, given=call._replace(q=heads.filled(call.q)), options=options, mode=mode)
        attended, cache, faults = on_layer(cache, layer, step)
        attended = jax.tree.map(lambda x: heads.own(x, call.q), attended)
        return attended, cache if returns_cache else calibration_state(cache).noise, faults

    axes, like_q = axes_of(cache), jax.P(cache.placement and cache.placement.batch, None, heads.axes or None)
    inputs = (axes, Arguments._make([like_q, "b.h", "b.h", "b", "b", "b"]), Options._make(["", "", "h"]), "")
    outputs = (like_q, axes if returns_cache else calibration_state(axes).noise, axes.lengths)
    run = per_shard(layout_of(cache), local, inputs, outputs)
    attended, *others = run(cache, *without_gradient((call, options)), layer)
    return jax.tree.map(lambda x: heads.like(x, call.q), attended), *others


def _step(cache: KVCache, given: Arguments, options: Options, mode: Mode) -> tuple[Attended, KVCache, Array]:
    given, bad_masks = check_masks(given)
    call = plan.as_call(layout_of(cache), given, options, mode)
    attended, cache, faults = plan.run(cache, call, jnp.maximum(bad_masks, options.fault), mode)
    out, lse = call.by_segment(attended)
    return (
        Attended(calls.expand(out, given, 0), None if lse is None else calls.expand(lse, given, -jnp.inf)),
        cache,
        faults,
    )


@standard_promotion
def update(
    cache: KVCache, k: Numbers, v: Numbers | None = None, *, valid: Numbers | None = None, layer: Numbers | None = None
) -> KVCache:
    """Appends keys and values to each row.

    Args:
        cache: One layer's cache, or with `layer` a stack of them.
        k: Keys `[batch, tokens, kv_heads, head_dim]`, in any float dtype.
        v: Values `[batch, tokens, kv_heads, value_dim]`. A latent cache takes none.
        valid: Booleans, or 0 and 1, `[batch, tokens]`. Only the valid tokens are stored, in their order.
        layer: Which layer of a stack to work on. It may be traced.

    Returns:
        The cache, or the stack, with the tokens in it.
    """
    batch = batch_size(cache, stacked=layer is not None)
    k, v = check_tokens(cache, k, v, (batch, "tokens"))
    call = Arguments(k=k, v=v, valid=None if valid is None else binary("valid", valid, k.shape[:2]))
    layer = check_layer(cache, layer)

    def run(cache: KVCache) -> KVCache:
        updated, faults = _update(cache, pad_to_bucket(call, cache, layer), layer)
        raise_if_concrete({"0": cache}, [faults])
        return updated

    return probes.update(cache, probes.Tokens(None, k, call.valid, layer), run) if k.shape[1] else cache


@jax.jit
def _update(cache: KVCache, call: Arguments, layer: Array | None) -> tuple[KVCache, Array]:
    def local(cache: KVCache, call: Arguments, layer: Array | None) -> tuple[KVCache, Array]:
        return on_layer(cache, layer, lambda cache: _update_step(cache, call))[1:]

    axes, call_axes = axes_of(cache), Arguments._make(["", "b.h", "b.h", "b", "", ""])
    run = per_shard(layout_of(cache), local, (axes, call_axes, ""), (axes, axes.lengths))
    return run(cache, without_gradient(call), layer)


def _update_step(cache: KVCache, given: Arguments) -> tuple[None, KVCache, Array]:
    given, bad_masks = check_masks(given)
    return plan.run(cache, plan.as_call(layout_of(cache), given, None, Mode()), bad_masks, Mode())


@standard_promotion
def next_positions(cache: KVCache, tokens: int, valid: Numbers | None = None, *, layer: Numbers | None = None) -> Array:
    """The positions that the tokens of the next call will take, as RoPE needs them.

    Args:
        cache: One layer's cache, or with `layer` a stack of them.
        tokens: How many tokens a row of that call has, padding included.
        valid: That call's `valid`. A padding token gets the position of the valid one before it, or 0.
        layer: Which layer of a stack to ask. It may be traced.

    Returns:
        int32 `[batch, tokens]`.
    """
    batch, tokens = batch_size(cache, stacked=layer is not None), integer("tokens", tokens)
    layer = check_layer(cache, layer)
    lengths = cache.lengths if layer is None else cache.lengths.at[layer].get(mode="clip", wrap_negative_indices=False)
    if valid is None:
        return lengths[:, None] + jnp.arange(tokens, dtype=jnp.int32)
    steps = jnp.cumsum(binary("valid", valid, (batch, tokens)) != 0, 1, jnp.int32) - 1
    return jnp.maximum(lengths[:, None] + steps, 0)

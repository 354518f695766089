"""Writing tokens without attending to them, and where the next ones will stand."""

import jax
import jax.numpy as jnp
from jax import Array

from jkv.arrays import standard_promotion, without_gradient
from jkv.cache import probes
from jkv.cache.faults import raise_if_concrete
from jkv.cache.kvcache import KVCache, layout_of
from jkv.cache.leaves import axes_of
from jkv.cache.sharding import per_shard
from jkv.cache.trees import batch_size
from jkv.cache.views import on_layer
from jkv.errors import integer
from jkv.inputs import Numbers, binary
from jkv.step import plan
from jkv.step.call import Arguments, Mode, check_layer, check_masks, check_tokens, pad_to_bucket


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
        return on_layer(cache, layer, lambda cache: _step(cache, call))[1:]

    axes, call_axes = axes_of(cache), Arguments._make(["", "b.h", "b.h", "b", "", ""])
    run = per_shard(layout_of(cache), local, (axes, call_axes, ""), (axes, axes.lengths))
    return run(cache, without_gradient(call), layer)


def _step(cache: KVCache, given: Arguments) -> tuple[None, KVCache, Array]:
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

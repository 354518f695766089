"""What an attached `nnx.MultiHeadAttention` runs."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

import jkv
from jkv import reference
from jkv.errors import Fault, KVCacheError
from jkv.operations.chunks import next_positions
from jkv.operations.faults import flag, raise_if_concrete
from jkv.state.addressing import when


def rope_of(attention_fn: Any) -> Any:
    """The RoPE module of one of Flax's own attention functions, if it has one. Any other function raises."""
    function, keywords = attention_fn, {}
    if isinstance(attention_fn, functools.partial) and not attention_fn.args:
        function, keywords = attention_fn.func, dict(attention_fn.keywords)
    keywords.pop("is_causal", None)
    if function is nnx.dot_product_attention and not keywords:
        return None
    if function is getattr(nnx, "dot_product_attention_with_rope", object()) and set(keywords) == {"rope"}:
        return keywords["rope"]
    raise KVCacheError(
        f"a cache cannot honour the custom attention_fn {attention_fn!r:.120}; skip this module, "
        "or call jkv.attend yourself",
        "attention_fn",
    )


class CachedAttentionFn(nnx.Module):
    """Stands in for a module's `attention_fn`. Being a module, its cache passes through NNX transforms."""

    def __init__(self, cache: jkv.KVCache, original: Any) -> None:
        self.cache = nnx.Cache(cache)
        self.valid: Any = nnx.data(None)
        self.original = nnx.static(original)

    def __call__(
        self,
        q: Array,
        k: Array,
        v: Array,
        *,
        mask: Array | None,
        deterministic: bool,
        module: Any,
        input_positions: Array | None = None,
        # None of these matters to a causal call without dropout.
        is_causal: bool = False,
        dropout_rng: Any = None,
        dropout_rate: float = 0.0,
        broadcast_dropout: bool = True,
        dtype: Any = None,
        precision: Any = None,
    ) -> Array:
        cache, rope = self.cache.get_value(), rope_of(self.original)
        valid = None if self.valid is None else self.valid.get_value()
        if not deterministic:
            raise KVCacheError("a cache cannot apply attention dropout; call model.eval() first", "deterministic")
        if module is not None:
            raise KVCacheError("a cache never forms the attention weights, so it cannot sow them", "sow_weights")
        if rope is None and input_positions is not None:
            raise KVCacheError("input_positions need Flax's RoPE attention function", "input_positions")
        if q.ndim != 4 or q.shape[:1] != cache.lengths.shape or (valid is not None and valid.shape != q.shape[:2]):
            expected = f"[{cache.lengths.shape[-1]}, {'tokens' if valid is None else valid.shape[-1]}, features]"
            raise KVCacheError(f"inputs must be {expected}, got leading axes {q.shape[:-2]}", "inputs_q")
        positions = next_positions(cache, q.shape[1], valid)
        if mask is not None:
            faults = when(~_is_causal(mask, cache, positions, valid, q.shape[2]), Fault.MASK)
            raise_if_concrete(cache, [faults])
            cache = flag(cache, faults)
        if rope is not None:
            at = positions if input_positions is None else jnp.broadcast_to(input_positions, positions.shape)
            rotate = jax.vmap(jax.vmap(rope, (1, None), 1))
            q, k = rotate(q, at).astype(q.dtype), rotate(k, at).astype(k.dtype)
        out, cache = jkv.attend(cache, q, k, v, valid=valid)
        self.cache.set_value(cache)
        return out


def _is_causal(mask: Array, cache: jkv.KVCache, positions: Array, valid: Array | None, heads: int) -> Array:
    """For each row, whether a mask over the call's own tokens asks for just what the cache does anyway."""
    batch, tokens = positions.shape
    shape = (batch, heads, tokens, tokens)
    if mask.ndim > 4 or any(n not in (1, m) for n, m in zip(mask.shape[::-1], shape[::-1])):
        raise KVCacheError(f"a mask must be causal and of shape {shape}, got {mask.shape}", "mask")
    allowed = jnp.broadcast_to(mask != 0, shape)
    needed = reference.visibility(cache.spec, positions, positions)[:, None]
    wrong = (needed & ~allowed) | (allowed & ~jnp.tri(tokens, dtype=bool))
    if valid is not None:
        wrong &= valid[:, None, :, None] & valid[:, None, None]
    return ~wrong.any((1, 2, 3))


class CachedMultiHeadAttention(nnx.MultiHeadAttention):
    """Keeps Flax's own decode cache out of the way, whatever `decode` says."""

    def __call__(self, inputs_q: Array, inputs_k: Any = None, inputs_v: Any = None, **options: Any) -> Any:  # type: ignore[override]
        if inputs_k is not None and inputs_k is not inputs_q:
            raise KVCacheError("this is cross-attention; leave the module out with attach(skip=...)", "inputs_k")
        options["decode"] = False
        return super().__call__(inputs_q, inputs_k, inputs_v, **options)


@functools.cache
def cached_class(original: Any) -> type:
    """A user's subclass keeps its methods, and reaches the cached call through `super()`."""
    if original is nnx.MultiHeadAttention:
        return CachedMultiHeadAttention
    return type(original)(original.__name__, (original, CachedMultiHeadAttention), {})

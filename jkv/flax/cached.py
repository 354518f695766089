"""What an attached `nnx.MultiHeadAttention` runs."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jkv
from jkv import reference
from jkv.arrays import standard_promotion
from jkv.cache.counters import flag
from jkv.cache.faults import raise_if_concrete
from jkv.cache.kvcache import layout_of
from jkv.errors import Fault, KVCacheError
from jkv.flax.library import nnx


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

    def __init__(self, cache: jkv.KVCache, original: Any, path: str | None) -> None:
        """`path` names the module in the refusal of calls that are not causal; None turns that off."""
        self.cache = nnx.Cache(cache)
        self.valid: Any = nnx.data(None)
        self.original, self.path = nnx.static(original), nnx.static(path)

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
        positions = jkv.next_positions(cache, q.shape[1], valid)
        if mask is not None:
            faults = Fault.MASK.where(~_is_causal(mask, cache, positions, valid, q.shape[2]))
            raise_if_concrete({"0": cache}, [faults])
            cache = flag(cache, faults)
        if rope is not None:
            at = positions if input_positions is None else jnp.broadcast_to(input_positions, positions.shape)
            rotate = jax.vmap(jax.vmap(rope, (1, None), 1))
            q, k = rotate(q, at).astype(q.dtype), rotate(k, at).astype(k.dtype)
        out, cache = jkv.attend(cache, q, k, v, valid=valid)
        self.cache.set_value(cache)
        return out


@standard_promotion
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
        wrong &= (valid[:, None, :, None] != 0) & (valid[:, None, None] != 0)
    return ~wrong.any((1, 2, 3))


class CachedMultiHeadAttention(nnx.MultiHeadAttention):
    """Keeps Flax's own decode cache out of the way, whatever `decode` says."""

    def __call__(self, inputs_q: Array, inputs_k: Any = None, inputs_v: Any = None, **options: Any) -> Any:  # type: ignore[override]
        if inputs_k is not None and inputs_k is not inputs_q:
            raise KVCacheError("this is cross-attention; leave the module out with attach(skip=...)", "inputs_k")
        self._refuse_unless_causal(inputs_q, options)
        options["decode"] = False
        return super().__call__(inputs_q, inputs_k, inputs_v, **options)

    def _refuse_unless_causal(self, inputs: Array, options: dict[str, Any]) -> None:
        """A call with a mask passes here, since the mask itself is checked."""
        function: Any = self.attention_fn
        decodes = self.decode if options.get("decode") is None else options["decode"]
        is_causal = options.get("is_causal") or getattr(function.original, "keywords", {}).get("is_causal")
        if decodes or is_causal or options.get("mask") is not None or function.path is None:
            return
        if np.shape(inputs)[-2:-1] > (1,):
            raise KVCacheError(
                f"{function.path} was called with no mask, so Flax would attend both ways, but its cache is causal. "
                "Leave an encoder out with attach(skip=...), or pass attach(assume_causal=True) if this is meant.",
                "assume_causal",
            )

    def init_cache(self, input_shape: Any, dtype: Any = None) -> None:
        """Empties the cache for a new batch of texts. Its retention and its formats stay those of `attach`."""
        function: Any = self.attention_fn
        if len(input_shape) != 3:
            raise KVCacheError(f"input_shape must be [batch, length, features], got {input_shape}", "input_shape")
        emptied: Any = functools.partial(_emptied, batch_size=input_shape[0])
        for _ in function.cache.get_value().lengths.shape[:-1]:
            emptied = jax.vmap(emptied)
        function.cache.set_value(emptied(function.cache.get_value()))


def _emptied(cache: jkv.KVCache, batch_size: int) -> jkv.KVCache:
    if batch_size == len(cache.lengths):
        return jkv.reset(cache, np.ones(batch_size, bool))
    backend, calibration = layout_of(cache).asked_for, layout_of(cache).calibrates and cache.calibration
    return jkv.init(cache.spec, batch_size, backend=backend, calibration=calibration, placement=cache.placement)


@functools.cache
def cached_class(original: Any) -> type:
    """A user's subclass keeps its methods, and reaches the cached call through `super()`."""
    if original is nnx.MultiHeadAttention:
        return CachedMultiHeadAttention
    return type(original)(original.__name__, (original, CachedMultiHeadAttention), {})

"""Causal self-attention for new models. Without a cache it trains, and sees what the cache will show it."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

import jkv
from jkv import reference, rope
from jkv.arrays import standard_promotion, where_rows
from jkv.errors import KVCacheError, expect_type, integer
from jkv.flax.library import linen, nnx
from jkv.inputs import Numbers, binary, floating, not_binary
from jkv.spec.layer import value_dim_of


def _head_shapes(spec: jkv.CacheSpec, num_heads: int, rope_theta: float | None) -> dict[str, tuple[int, int]]:
    expect_type("spec", spec, jkv.CacheSpec, "a CacheSpec")
    if spec.latent:
        raise KVCacheError("this layer projects its own values; for a latent cache, call jkv.attend", "latent")
    if integer("num_heads", num_heads, 1) % spec.num_kv_heads:
        raise KVCacheError(f"num_heads {num_heads} is no multiple of {spec.num_kv_heads} KV heads", "num_heads")
    if rope_theta is not None and spec.head_dim % 2:
        raise KVCacheError(f"RoPE needs an even head_dim, got {spec.head_dim}", "head_dim")
    heads, dim = spec.num_kv_heads, spec.head_dim
    return {"query": (num_heads, dim), "key": (heads, dim), "value": (heads, value_dim_of(spec))}


def _without_padding(x: Any, valid: Any) -> tuple[Array, Array | None]:
    x = floating("x", x, ("batch", "tokens", "features"))
    if valid is None:
        return x, None
    valid = binary("valid", valid, x.shape[:2])
    return jnp.where(valid[..., None] != 0, x, 0), valid


@standard_promotion
def _attend(
    spec: jkv.CacheSpec, rope_theta: float | None, qkv: list[Array], cache: jkv.KVCache | None, valid: Array | None
) -> tuple[Array, jkv.KVCache | None]:
    q, k, v = qkv
    if cache is not None and cache.lengths.shape != q.shape[:1]:
        raise KVCacheError(f"x has {len(q)} rows, and the cache's lengths are {cache.lengths.shape}", "x")
    if rope_theta is not None:
        if cache is None:
            positions = reference.positions_of(jnp.ones(q.shape[:2], bool) if valid is None else valid != 0)
        else:
            positions = jkv.next_positions(cache, q.shape[1], valid)
        q, k = (rope.rotate(x, positions, rope.frequencies(spec.head_dim, rope_theta)) for x in (q, k))
    if cache is None:
        if valid is None:
            return reference.attention(spec, q, k, v), None
        # With no cache to flag, a traced `valid` that is not 0 or 1 shows as NaN.
        return where_rows(not_binary(valid), jnp.nan, reference.attention(spec, q, k, v, valid != 0)), None
    return jkv.attend(cache, q, k, v, valid=valid)


class Attention(nnx.Module):
    """`y, cache = layer(x, cache)`, with a cache from `jkv.init(layer.spec, batch_size)` or None to train."""

    def __init__(
        self,
        features: int,
        num_heads: int,
        spec: jkv.CacheSpec,
        *,
        rope_theta: float | None = None,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.spec, self.rope_theta = spec, rope_theta
        shapes = _head_shapes(spec, num_heads, rope_theta)
        options: dict[str, Any] = {"use_bias": False, "dtype": dtype, "rngs": rngs}
        self.query, self.key, self.value = (nnx.LinearGeneral(features, shape, **options) for shape in shapes.values())
        self.out = nnx.LinearGeneral((num_heads, shapes["value"][1]), features, axis=(-2, -1), **options)

    def __call__(
        self, x: Numbers, cache: jkv.KVCache | None = None, *, valid: Numbers | None = None
    ) -> tuple[Array, Any]:
        x, valid = _without_padding(x, valid)
        attended, cache = _attend(self.spec, self.rope_theta, [self.query(x), self.key(x), self.value(x)], cache, valid)
        return self.out(attended), cache


class LinenAttention(linen.Module):
    """The same layer in linen. With `decode=True` its cache is the variable `kv` of the `cache` collection."""

    num_heads: int
    spec: jkv.CacheSpec
    rope_theta: float | None = None
    dtype: DTypeLike | None = None
    decode: bool = False

    @linen.compact
    def __call__(self, x: Numbers, *, valid: Numbers | None = None) -> Array:
        x, valid = _without_padding(x, valid)
        options: dict[str, Any] = {"use_bias": False, "dtype": self.dtype}
        shapes = _head_shapes(self.spec, self.num_heads, self.rope_theta)
        qkv = [linen.DenseGeneral(shape, name=name, **options)(x) for name, shape in shapes.items()]
        if not self.decode:
            attended, _ = _attend(self.spec, self.rope_theta, qkv, None, valid)
        else:
            variable: Any = self.variable("cache", "kv", jkv.init, self.spec, len(x))
            # `init` leaves the cache empty.
            cache = None if self.is_initializing() else variable.value
            attended, cache = _attend(self.spec, self.rope_theta, qkv, cache, valid)
            if cache is not None:
                variable.value = cache
        return linen.DenseGeneral(x.shape[-1], axis=(-2, -1), name="out", **options)(attended)

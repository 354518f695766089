"""Attention over a whole text with no cache, by the same rules: for training, and to check kernels against."""

import jax
import jax.numpy as jnp
from jax import Array

from jkv.arrays import standard_promotion
from jkv.spec.basis import roundtrip
from jkv.spec.layer import CacheSpec
from jkv.spec.reach import Reach


def positions_of(valid: Array) -> Array:
    return jnp.cumsum(valid, 1, jnp.int32) - 1


def visibility(spec: CacheSpec, queries: Array, keys: Array) -> Array:
    """`[batch, queries, keys]`, from the positions of each."""
    return Reach(spec).sees(queries[:, :, None], keys[:, None])


@standard_promotion
def attention(spec: CacheSpec, q: Array, k: Array, v: Array, valid: Array | None = None) -> Array:
    """What `attend` gives on an empty cache, but differentiable. With fewer queries than keys, they are the last."""
    valid = jnp.ones(k.shape[:2], bool) if valid is None else valid
    asking = valid[:, -q.shape[1] :]
    t = positions_of(valid)
    p = t[:, -q.shape[1] :]
    seen = (visibility(spec, p, t) & valid[:, None] & asking[..., None])[:, None, None]
    k, v = (jnp.where(valid[..., None, None], x, 0) for x in (k, v))
    grouped = jnp.where(asking[..., None, None], q, 0).reshape(*q.shape[:2], k.shape[2], -1, q.shape[3])

    def scores(keys: Array) -> Array:
        return _product("bphgd,bthd->bhgpt", grouped, keys) * q.shape[3] ** -0.5

    logits, coded_values = scores(roundtrip(k, spec.key_format)), roundtrip(v, spec.value_format)
    if spec.exact:
        is_exact = Reach(spec).is_exact(p[..., None], t[:, None])[:, None, None]
        logits = jnp.where(is_exact, scores(k.astype(spec.key_format.dtype)), logits)
    weights = jax.nn.softmax(jnp.where(seen, logits, -1e30)) * seen
    out = _product("bhgpt,bthd->bphgd", weights * ~is_exact if spec.exact else weights, coded_values)
    if spec.exact:
        out += _product("bhgpt,bthd->bphgd", weights * is_exact, v.astype(spec.value_format.dtype))
    return out.reshape(*q.shape[:3], -1).astype(q.dtype)


def _product(pattern: str, a: Array, b: Array) -> Array:
    return jnp.einsum(pattern, a.astype(jnp.float32), b.astype(jnp.float32), precision="highest")

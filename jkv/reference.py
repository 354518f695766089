"""Attention over a whole text with no cache, by the same rules: for training, and to check kernels against."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jkv.arrays import pick, standard_promotion, where_rows
from jkv.spec.basis import roundtrip
from jkv.spec.calibration import Calibration
from jkv.spec.format import rounded
from jkv.spec.layer import CacheSpec
from jkv.spec.learning import from_first_tokens, sampled_queries
from jkv.spec.reach import Reach


def positions_of(valid: Array) -> Array:
    return jnp.cumsum(valid, 1, jnp.int32) - 1


def visibility(spec: CacheSpec, queries: Array, keys: Array) -> Array:
    """`[batch, queries, keys]`, from the positions of each."""
    return Reach(spec).sees(queries[:, :, None], keys[:, None])


@standard_promotion
def attention(
    spec: CacheSpec, q: Array, k: Array, v: Array, valid: Array | None = None, *, learns: bool = True
) -> Array:
    """What `attend` gives on an empty cache, but differentiable. With fewer queries than keys, they are the last.

    Without `learns`, the cache has no calibration. With it, each row has its own, which gets no gradient.
    """
    valid = jnp.ones(k.shape[:2], bool) if valid is None else valid
    asking = valid[:, -q.shape[1] :]
    t = positions_of(valid)
    p = t[:, -q.shape[1] :]
    seen = (visibility(spec, p, t) & valid[:, None] & asking[..., None])[:, None, None]
    k, v = (jnp.where(valid[..., None, None], x, 0) for x in (k, v))
    grouped = jnp.where(asking[..., None, None], q, 0).reshape(*q.shape[:2], k.shape[2], -1, q.shape[3])

    def scores(keys: Array) -> Array:
        return _product("bphgd,bthd->bhgpt", grouped, keys) * q.shape[3] ** -0.5

    learned = _learned(spec, grouped, k, v, valid) if learns and Reach(spec).sample_size else None
    coded_keys = jax.vmap(lambda row, own: roundtrip(row, spec.key_format, calibration=own))(k, learned)
    logits, coded_values = scores(coded_keys), roundtrip(v, spec.value_format)
    if spec.exact:
        is_exact = Reach(spec).is_exact(p[..., None], t[:, None])[:, None, None]
        logits = jnp.where(is_exact, scores(k.astype(spec.key_format.dtype)), logits)
    weights = jax.nn.softmax(jnp.where(seen, logits, -1e30)) * seen
    out = _product("bhgpt,bthd->bphgd", weights * ~is_exact if spec.exact else weights, coded_values)
    if spec.exact:
        out += _product("bhgpt,bthd->bphgd", weights * is_exact, v.astype(spec.value_format.dtype))
    return out.reshape(*q.shape[:3], -1).astype(q.dtype)


def _learned(spec: CacheSpec, groups: Array, k: Array, v: Array, valid: Array) -> Calibration:
    size, start = Reach(spec).sample_size, k.shape[1] - groups.shape[1]
    first = pick(jnp.argsort(~valid, 1), jnp.broadcast_to(jnp.arange(size), (len(k), size)))
    queries = sampled_queries(where_rows(first < start, 0, pick(groups, first - start)), k.shape[3] ** -0.5)
    tokens = rounded(pick(k, first), spec.key_format), rounded(pick(v, first), spec.value_format)
    return from_first_tokens(*lax.stop_gradient((*tokens, queries)), valid.sum(1))


def _product(pattern: str, a: Array, b: Array) -> Array:
    return jnp.einsum(pattern, a.astype(jnp.float32), b.astype(jnp.float32), precision="highest")

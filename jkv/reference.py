"""Attention over a whole text with no cache, by the same rules: for training, and to check kernels against."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jkv.arrays import pick, standard_promotion
from jkv.calibration.basis import Basis, roundtrip, straight_through
from jkv.calibration.given import neutral
from jkv.calibration.learning import RUN, hint_count, sample_size, sampled
from jkv.encodings.floats import round_to
from jkv.spec.format import rounded
from jkv.spec.layer import CacheSpec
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

    Without `learns`, the cache has `calibration=False`. What it learns gets no gradient.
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

    learns = learns and sample_size(Reach(spec)) > 0
    coded_keys = _as_learned(spec, grouped, k, valid) if learns else roundtrip(k, spec.key_format)
    logits, coded_values = scores(coded_keys), roundtrip(v, spec.value_format)
    if spec.exact:
        is_exact = Reach(spec).is_exact(p[..., None], t[:, None])[:, None, None]
        logits = jnp.where(is_exact, scores(k.astype(spec.key_format.dtype)), logits)
    weights = jax.nn.softmax(jnp.where(seen, logits, -1e30)) * seen
    out = _product("bhgpt,bthd->bphgd", weights * ~is_exact if spec.exact else weights, coded_values)
    if spec.exact:
        out += _product("bhgpt,bthd->bphgd", weights * is_exact, v.astype(spec.value_format.dtype))
    return out.reshape(*q.shape[:3], -1).astype(q.dtype)


def _as_learned(spec: CacheSpec, groups: Array, k: Array, valid: Array) -> Array:
    """The keys from their codes, in a cache that calibrates itself."""
    reach, order, slots = Reach(spec), jnp.argsort(~valid, 1), jnp.arange(k.shape[1])
    groups = jnp.pad(groups, [(0, 0), (k.shape[1] - groups.shape[1], 0), *[(0, 0)] * 3])
    keys, groups = lax.stop_gradient((rounded(pick(k, order), spec.key_format), pick(groups, order)))
    queries = round_to(groups[:, slots, :, slots % groups.shape[3]].swapaxes(0, 1).astype(jnp.float32), jnp.bfloat16)
    hints = [jnp.roll(queries, age, 1) * (slots % RUN >= age)[:, None, None] for age in range(hint_count(reach))]
    low, high = sampled(size := sample_size(reach), slots[::RUN], valid.sum(1, keepdims=True))
    index, basis = slots[::RUN] + jnp.arange(size)[:, None, None], Basis(spec.key_format, neutral(*k.shape[2:]))
    means = basis.mean_of(keys[:, index[:, 0]].swapaxes(0, 1), (index >= low) & (index < high))
    learned = {"mean": means[:, slots // RUN], "hints": tuple(hints)}
    learned = jax.tree.map(lambda x: pick(x, positions_of(valid)), learned)
    return straight_through(k, spec.key_format, basis.calibration, **learned)


def _product(pattern: str, a: Array, b: Array) -> Array:
    return jnp.einsum(pattern, a.astype(jnp.float32), b.astype(jnp.float32), precision="highest")

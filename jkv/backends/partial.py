"""Attention over floats in XLA, and the merging of attention over different tokens by log-sum-exp."""

import jax.numpy as jnp
from jax import Array

from jkv.backends.interface import Floats, Partial
from jkv.backends.scores import final_scores, weights_of


def with_floats(so_far: Partial, floats: Floats, softcap: Array | None) -> Partial:
    """`so_far`, which is in the true basis, joined by the floats and the sinks."""
    seen = floats.seen[:, None]
    products = jnp.einsum("bhqd,bhtd->bhqt", floats.queries, floats.keys, precision="highest")
    scores = final_scores(products, softcap, seen)
    peak = jnp.maximum(so_far.peak, scores.max(-1))
    peak = peak if floats.sinks is None else jnp.maximum(peak, floats.sinks)
    decay, weights = jnp.exp(so_far.peak - peak), weights_of(scores, peak[..., None], seen)
    total = so_far.total * decay + weights.sum(-1) + (0 if floats.sinks is None else jnp.exp(floats.sinks - peak))
    weighted = jnp.einsum("bhqt,bhtd->bhqd", weights, floats.values, precision="highest")
    return Partial(so_far.weighted * decay[..., None] + weighted, total, peak)


def merged(splits: Partial, axis: int) -> Partial:
    """Joins the attention over runs of the tokens that lie along `axis`."""
    peak = splits.peak.max(axis, keepdims=True)
    share = jnp.exp(splits.peak - peak)
    return Partial((splits.weighted * share[..., None]).sum(axis), (splits.total * share).sum(axis), peak.squeeze(axis))


def normalized(whole: Partial) -> tuple[Array, Array]:
    """The output, and the log of the softmax's denominator."""
    return whole.weighted / jnp.where(whole.total == 0, 1, whole.total)[..., None], whole.peak + jnp.log(whole.total)

"""Attention over the floats in XLA, merged by log-sum-exp with a back end's attention over the codes."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jkv.backends.interface import MASKED, Floats, capped
from jkv.calibration import Basis
from jkv.state.layout import Layout


class Partial(NamedTuple):
    """Attention over some of the tokens: `weighted / total`, with weights `exp(score - peak)`."""

    weighted: Array  # [batch, heads, queries, dim]
    total: Array
    peak: Array


def finish(layout: Layout, coded: Partial, floats: Floats, softcap: Array | None) -> Array:
    seen = floats.seen[:, None]
    scores = capped(jnp.einsum("bhqd,bhtd->bhqt", floats.queries, floats.keys, precision="highest"), softcap)
    scores = jnp.where(seen, scores, MASKED)
    peak = jnp.maximum(coded.peak, scores.max(-1))
    peak = peak if floats.sinks is None else jnp.maximum(peak, floats.sinks)
    decay, weights = jnp.exp(coded.peak - peak), jnp.where(seen, jnp.exp(scores - peak[..., None]), 0)
    total = coded.total * decay + weights.sum(-1) + (0 if floats.sinks is None else jnp.exp(floats.sinks - peak))
    weighted = Basis(layout.spec.value_format).leave(coded.weighted) * decay[..., None]
    weighted += jnp.einsum("bhqt,bhtd->bhqd", weights, floats.values, precision="highest")
    return weighted / jnp.where(total == 0, 1, total)[..., None]

"""The calibration that a row learns from its own first tokens.

The rules are elementwise, with sums along a vector, so that XLA and the GPU's kernel share them.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jkv.encodings.base import spread
from jkv.spec.calibration import QUERY_AXES, Calibration, axis_length, balance, channel_mean

# Sums `term(key, query, counted)` over a sample. A query of zeros is absent; `counted` is 1 or 0, like a key.
Total = Callable[[Callable[[Array, Array, Array], Any]], Any]

_ROUNDS = 3  # of power iteration, for each axis
# So few tokens prove only what stands out.
_DOUBT = 2.0  # a mean is half believed where its square is this many variances
_SLACK = 0.3  # comes off the log of each scale
_OUTLYING = 4.0  # times the typical channel, in a single token
_P = 0.5


def dot(a: Array, b: Array) -> Array:
    """Along the vectors, and repeated along them."""
    return spread((product := a * b).sum(-1), product)


def typical(squares: Array) -> Array:
    """The geometric mean of the channels that are not zero, which a few large ones hardly move."""
    share = jnp.maximum(channel_mean(jnp.where(squares > 0, 1.0, 0.0)), 1e-6)
    return jnp.exp(channel_mean(jnp.log(jnp.where(squares > 0, squares, 1.0))) / share)


def from_sample(total: Total) -> Calibration:
    """As `calibrate` would measure it, shrunk toward none at all."""

    def asked(query: Array, counted: Array) -> Array:
        return jnp.where(dot(query, query) > 0, counted, 0.0)

    sums = total(lambda k, q, counted: (counted, asked(q, counted), k * counted, q * counted))
    keys, queries = (jnp.maximum(count, 1) for count in sums[:2])
    key_mean, query_mean = sums[2] / keys, sums[3] / queries

    def centred(q: Array, counted: Array) -> Array:
        return (q - query_mean) * asked(q, counted)

    sums = total(lambda k, q, counted: (jnp.square(k - key_mean) * counted, jnp.square(centred(q, counted))))
    key_variance, query_variance = sums[0] / keys, sums[1] / queries
    log_scale = balance(key_variance, query_variance)
    scale = jnp.exp(log_scale - jnp.clip(log_scale, -_SLACK, _SLACK))
    variance = channel_mean(query_variance * scale * scale)

    def covariance_times(x: Array) -> Array:
        return total(lambda _, q, counted: (c := centred(q, counted) * scale) * dot(c, x)) / queries

    axes = _leading_axes(covariance_times, jnp.sqrt(query_variance), variance)
    believed = jnp.square(key_mean) / (jnp.square(key_mean) + _DOUBT * key_variance + 1e-30)
    query_spread = jnp.sqrt(variance + 1e-4 * channel_mean(jnp.square(query_mean * scale)) + 1e-30)
    return Calibration(key_mean * believed, scale, query_mean / query_spread, tuple(x / scale for x in axes))


def _leading_axes(covariance_times: Callable[[Array], Array], start: Array, variance: Array) -> list[Array]:
    """By power iteration, one axis at a time. While it runs, an axis is as long as the variance along it."""

    def improve(_: Array, axes: tuple[Array, ...]) -> tuple[Array, ...]:
        def apart(x: Array) -> Array:
            return x - sum(other * dot(other, x) / (dot(other, other) + 1e-30) for other in axes[1:])

        guess = apart(jnp.where(dot(axes[0], axes[0]) > 0, axes[0], start))
        return *axes[1:], apart(covariance_times(guess * lax.rsqrt(dot(guess, guess) + 1e-30)))

    axes = lax.fori_loop(0, _ROUNDS * QUERY_AXES, improve, (start * 0,) * QUERY_AXES)
    along, dim = [jnp.sqrt(dot(axis, axis)) for axis in axes], start.shape[-1]
    rest = jnp.maximum(variance * dim - sum(along), 0) / max(dim - QUERY_AXES, 1)
    return [axis / (own + 1e-30) * axis_length(own, rest, variance) for axis, own in zip(axes, along)]


def from_one_token(key: Array, query: Array) -> Calibration:
    """For keys with no exact copies, whose very first code may be read. Only its outlying channels tell anything."""
    squares = query * query
    logs = -_P / 2 * jnp.log(squares + _OUTLYING * typical(squares) + 1e-30)
    logs -= channel_mean(logs)
    return Calibration(key, jnp.exp(logs - jnp.clip(logs, -_SLACK, _SLACK)), key * 0, (key * 0,) * QUERY_AXES)

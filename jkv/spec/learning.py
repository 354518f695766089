"""The calibration that a row learns from its own first tokens.

The rules are elementwise, with sums along a vector, so that XLA and the GPU's kernel share them.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jkv.arrays import where_rows
from jkv.encodings.base import spread
from jkv.spec.calibration import QUERY_AXES, Calibration, axis_length, balance, channel_mean

# Sums `term(key, query, counted)` over a sample. A query of zeros is absent; `counted` is 1 or 0, like a key.
Total = Callable[[Callable[[Array, Array, Array], Any]], Any]

_ROUNDS = 3  # of power iteration, for each axis
# So few tokens prove only what stands out.
_DOUBT = 2.0  # a mean is half believed where its square is this many variances
_SLACK, _LONE_SLACK = 0.3, 0.5  # comes off the log of each scale


def dot(a: Array, b: Array) -> Array:
    """Along the vectors, and repeated along them."""
    return spread((product := a * b).sum(-1), product)


def typical(squares: Array) -> Array:
    """The geometric mean of the channels that are not zero, which a few large ones hardly move."""
    share = jnp.maximum(channel_mean(jnp.where(squares > 0, 1.0, 0.0)), 1e-6)
    return jnp.exp(channel_mean(jnp.log(jnp.where(squares > 0, squares, 1.0))) / share)


def from_first_tokens(keys: Array, queries: Array, count: Array) -> Calibration:
    """For XLA, from each row's first `count` keys `[batch, tokens, heads, dim]`.

    With several tokens, there is a query for each but token 0, a sink that is unlike any other. With one token,
    `queries` are the mean squares of its group's.
    """
    if keys.shape[1] == 1:
        return from_one_token(where_rows(count == 0, 0, keys[:, 0]), queries[:, 0])
    is_counted = jnp.arange(1, keys.shape[1]) < count[:, None]
    sample = [where_rows(~is_counted, 0, x) for x in (keys[:, 1:], queries, jnp.ones_like(queries))]
    learned = from_sample(lambda term: jax.tree.map(lambda x: x.sum(1, keepdims=True), term(*sample)))
    return jax.tree.map(lambda x: x[:, 0], learned)


def from_sample(total: Total) -> Calibration:
    """As `calibrate` would measure it, shrunk toward none at all."""

    def asked(query: Array, counted: Array) -> Array:
        return jnp.where(dot(query, query) > 0, counted, 0.0)

    sums = total(lambda k, q, counted: (counted, asked(q, counted), k * counted, q * counted))
    keys, queries = (jnp.maximum(count, 1) for count in sums[:2])
    key_mean, query_mean, has_queries = sums[2] / keys, sums[3] / queries, sums[1] > 1

    def centred(q: Array, counted: Array) -> Array:
        return (q - query_mean) * asked(q, counted)

    sums = total(lambda k, q, counted: (jnp.square(k - key_mean) * counted, jnp.square(centred(q, counted))))
    key_variance, query_variance = sums[0] / keys, sums[1] / queries
    guessed = _guessed_queries(key_variance + key_mean * key_mean)
    scale = _shrunk(balance(key_variance, jnp.where(has_queries, query_variance, guessed)), _SLACK)
    variance = channel_mean(query_variance * scale * scale)

    def covariance_times(x: Array) -> Array:
        return total(lambda _, q, counted: (c := centred(q, counted) * scale) * dot(c, x)) / queries

    axes = _leading_axes(covariance_times, jnp.sqrt(query_variance), variance)
    believed = jnp.square(key_mean) / (jnp.square(key_mean) + _DOUBT * key_variance + 1e-30)
    query_spread = jnp.sqrt(variance + 1e-4 * channel_mean(jnp.square(query_mean * scale)) + 1e-30)
    learned = Calibration(key_mean * believed, scale, query_mean / query_spread, tuple(x / scale for x in axes))
    return _or_neutral(learned)


def from_one_token(key: Array, query_squares: Array) -> Calibration:
    """For keys with no exact copies, whose very first code may be read. Only outlying channels tell anything."""
    squares = jnp.where(channel_mean(query_squares) > 0, query_squares, key * key)
    logs, zeros = -jnp.log(_guessed_queries(squares)) / 2, key * 0
    return _or_neutral(Calibration(key, _shrunk(logs - channel_mean(logs), _LONE_SLACK), zeros, (zeros,) * QUERY_AXES))


def _guessed_queries(squares: Array) -> Array:
    """Their mean squares, from few queries or from keys: a channel that stands out in either does so in both."""
    return squares / typical(squares) + 1


def _shrunk(log_scale: Array, slack: float) -> Array:
    return jnp.exp(log_scale - jnp.clip(log_scale, -slack, slack))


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


def _or_neutral(learned: Calibration) -> Calibration:
    """A NaN or a huge number among the first tokens must spoil no other token."""
    is_usable = channel_mean(sum((x * x for x in jax.tree.leaves(learned)), 1 / learned.key_scale)) < 1e30
    mean, scale, query_mean, *axes = (jnp.where(is_usable, x, 0.0) for x in jax.tree.leaves(learned))
    return Calibration(mean, jnp.where(is_usable, scale, 1.0), query_mean, tuple(axes))

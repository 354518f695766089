"""The calibration that a row learns from its own first tokens.

The rules are elementwise, with sums along a vector, so that XLA and the GPU's kernel share them. None sums
what is only repeated along a vector, since Mosaic finds no layout for that. A kernel has no room for the covariance
that `calibrate` keeps, so the axes come from power iteration over the sample.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jkv.arrays import where_rows
from jkv.encodings import floats
from jkv.encodings.base import spread
from jkv.spec.calibration import QUERY_AXES, Calibration, axis_length, balance, channel_mean


class Token(NamedTuple):
    """Of a sample. One that is not counted is all zeros, and so is a query that is absent."""

    key: Array
    value: Array
    query: Array
    counted: Array  # 1 or 0, like a key


Total = Callable[[Callable[[Token], Any]], Any]  # sums a function of a token over the sample

_ROUNDS = 3  # of power iteration, for each axis
# So few tokens prove only what stands out.
_DOUBT = 2.0  # a mean is half believed where its square is this many variances
_SLACK = 0.3  # comes off the log of each scale
_VARIED = 0.4  # in a text, at least this share of a value's square varies from token to token
_LARGE = 8.0  # a query's length times a key's RMS, at which the error of 8 bits begins to move a score


def dot(a: Array, b: Array) -> Array:
    """Along the vectors, and repeated along them."""
    return spread((product := a * b).sum(-1), product)


def typical(squares: Array) -> Array:
    """Of each vector, the geometric mean of the channels that are not zero. A few large ones hardly move it."""
    count = jnp.maximum(jnp.where(squares > 0, 1.0, squares * 0).sum(-1), 1)
    return jnp.exp(jnp.log(jnp.where(squares > 0, squares, 1.0)).sum(-1) / count)


def sampled_queries(groups: Array, scale: Array | float) -> Array:
    """What is learned from, of the first tokens' queries `[batch, tokens, heads, group, dim]`.

    The heads of a group take turns, in bfloat16, but not at token 0. A lone token gives their mean scaled squares.
    """
    if groups.shape[1] == 1:
        return jnp.square(groups.astype(jnp.float32) * scale).mean(3)
    slots = np.arange(1, groups.shape[1])
    return floats.round_to(
        groups[:, slots, :, slots % groups.shape[3]].swapaxes(0, 1).astype(jnp.float32), jnp.bfloat16
    )


def from_first_tokens(keys: Array, values: Array, queries: Array, count: Array) -> Calibration:
    """For XLA, from each row's first `count` tokens `[batch, tokens, heads, dim]`, and their `sampled_queries`.

    Of several tokens, token 0 is left out: it is a sink, unlike any other.
    """
    if keys.shape[1] == 1:
        return from_one_token(keys[:, 0], queries[:, 0])
    is_counted = jnp.arange(1, keys.shape[1]) < count[:, None]
    sample = Token(
        *(where_rows(~is_counted, 0, x) for x in (keys[:, 1:], values[:, 1:], queries, jnp.ones_like(queries)))
    )
    learned = from_sample(lambda term: jax.tree.map(lambda x: x.sum(1, keepdims=True), term(sample)))
    return jax.tree.map(lambda x: x[:, 0], learned)


def from_sample(total: Total) -> Calibration:
    """As `calibrate` would measure it, shrunk toward none at all."""

    def asked(token: Token) -> Array:
        return jnp.where(dot(token.query, token.query) > 0, 1.0, 0.0)

    sums, askers, value_squares = total(lambda x: (x, asked(x), x.value * x.value))
    keys = jnp.maximum(sums.counted, 1)
    per_query = jnp.where(askers > QUERY_AXES, 1 / askers, 0.0)  # fewer queries tell nothing
    key_mean, query_mean = sums.key / keys, sums.query * per_query

    def centred(token: Token) -> Array:
        return (token.query - query_mean) * asked(token)

    squares = total(lambda x: (jnp.square(x.key - key_mean) * x.counted, jnp.square(centred(x))))
    key_variance, query_variance = squares[0] / keys, squares[1] * per_query
    logs = balance(key_variance, query_variance)
    # Copies of one token differ only where RoPE turns them, which says nothing of a text. Their values give them away.
    alike = (sums.value * sums.value / (value_squares + 1e-30)).sum(-1) * (1 / value_squares.shape[-1])
    trust = jnp.clip((1 - spread(alike, keys) / keys) * (1 / _VARIED), 0.0, 1.0)
    scale = jnp.exp(trust * (logs - jnp.clip(logs, -_SLACK, _SLACK)))
    variance = channel_mean(query_variance * scale * scale)

    def covariance_times(x: Array) -> Array:
        return total(lambda token: (c := centred(token) * scale) * dot(c, x)) * per_query

    axes = _leading_axes(covariance_times, jnp.sqrt(query_variance), variance)
    believed = jnp.square(key_mean) / (jnp.square(key_mean) + _DOUBT * key_variance + 1e-30)
    query_spread = jnp.sqrt(variance + 1e-4 * channel_mean(jnp.square(query_mean * scale)) + 1e-30)
    learned = Calibration(key_mean * believed, scale, query_mean / query_spread, tuple(x / scale for x in axes))
    return _or_neutral(learned)


def from_one_token(key: Array, query_squares: Array) -> Calibration:
    """For keys with no exact copies, whose very first code may be read. One token counts only if it is very large."""
    query_size = channel_mean(query_squares)
    size = jnp.where(query_size > 0, query_size, channel_mean(key * key) * (1 / key.shape[-1])) * dot(key, key)
    trust, zeros = size / (size + _LARGE**2), key * 0
    logs = -jnp.log(query_squares / spread(typical(query_squares), key) + 1) / 2
    scale = jnp.exp(trust * (logs - channel_mean(logs)))
    return _or_neutral(Calibration(key * trust, scale, zeros, (zeros,) * QUERY_AXES))


def _leading_axes(covariance_times: Callable[[Array], Array], start: Array, variance: Array) -> list[Array]:
    """By power iteration, one axis at a time. While it runs, an axis is as long as the variance along it."""
    negligible = jnp.square(variance / 100) + 1e-30

    def improve(_: Array, axes: tuple[Array, ...]) -> tuple[Array, ...]:
        def apart(x: Array) -> Array:
            return x - sum(other * dot(other, x) / (dot(other, other) + negligible) for other in axes[1:])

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

"""A calibration that a caller gives: how it is measured from a layer's keys and queries, and how it is checked."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jkv.arrays import is_traced, standard_promotion, where_rows
from jkv.encodings.base import spread
from jkv.errors import Fault, KVCacheError, expect_type
from jkv.inputs import Numbers, floating

QUERY_AXES = 3
_DAMPING = 0.3  # of the queries' mean variance: what any direction is trusted to have, whatever the sample showed


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Calibration:
    """One layer's key and query statistics, each float32 `[kv_heads, head_dim]`.

    The rotated encodings store `(key - key_mean) / key_scale`. Other encodings, and values, make no use of it.

    Attributes:
        key_mean: The mean key.
        key_scale: A positive scale for each channel of the keys.
        query_mean: The mean query, in units of the queries' spread. `RotatedInt` avoids errors along it.
        query_axes: Up to three directions in which the queries vary most, each as long as an error along it is
            harmful. With them, `RotatedInt` below 8 bits cancels errors along all four.
    """

    key_mean: Array
    key_scale: Array
    query_mean: Array
    query_axes: tuple[Array, ...] = ()


def neutral(*shape: int) -> Calibration:
    """That which changes nothing."""
    zeros: Any = np.zeros(shape, np.float32)
    return Calibration(zeros, zeros + 1, zeros, (zeros,) * QUERY_AXES)


def is_neutral(calibration: Calibration) -> Array:
    return are_equal(calibration, neutral())


def are_equal(first: Calibration, second: Calibration) -> Array:
    """One answer for all the heads, as from `is_usable`."""
    return functools.reduce(jnp.logical_and, jax.tree.leaves(jax.tree.map(jnp.equal, first, second))).all((-2, -1))


def without_queries(calibration: Calibration) -> Calibration:
    """All that decoding needs."""
    return Calibration(calibration.key_mean, calibration.key_scale, None)  # type: ignore[arg-type]


@standard_promotion
def calibrate(q: Numbers, k: Numbers) -> Calibration:
    """Measures one layer's queries and keys, to make the rotated encodings more faithful.

    Args:
        q: Sample queries after RoPE, `[batch, tokens, query_heads, head_dim]`.
        k: Sample keys after RoPE, `[batch, tokens, kv_heads, head_dim]`.

    Returns:
        The `calibration` to pass to `init`, `convert` or `roundtrip`.
    """
    k = floating("k", k, ("batch", "tokens", "kv_heads", "head_dim"))
    q = floating("q", q, ("batch", "tokens", "query_heads", k.shape[3]))
    if min(q.shape[1], k.shape[1]) < 2 or not q.size or not k.size:
        raise KVCacheError(f"calibration needs at least 2 tokens, got q {q.shape} and k {k.shape}", "k")
    if q.shape[2] % k.shape[2]:
        raise KVCacheError(f"q has {q.shape[2]} heads, which is no multiple of k's {k.shape[2]}", "q")
    return check_calibration(_statistics(q, k), *k.shape[2:])


class Moments(NamedTuple):
    """Of some vectors, for each row."""

    size: Array  # [batch]
    mean: Array  # [batch, heads, dim]
    scatter: Array  # [batch, heads, dim, dim]: the sum of the outer products of the vectors less their mean

    @classmethod
    def empty(cls, rows: tuple[int, ...], heads: int, dim: int) -> "Moments":
        return cls(*(jnp.zeros((*rows, *rest), jnp.float32) for rest in ([], [heads, dim], [heads, dim, dim])))

    def including(self, x: Array, positions: Array) -> "Moments":
        """With `[batch, tokens, heads * group, dim]`, centred first for precision. Padding has position -1."""
        counted = positions > 0  # token 0 is an attention sink, unlike any other
        x = jnp.asarray(x, jnp.float32).reshape(*counted.shape, self.mean.shape[1], -1, x.shape[-1])
        count = self.size + counted.sum(1) * x.shape[3]
        shift = where_rows(~counted, 0, x - self.mean[:, None, :, None]).sum((1, 3))
        shift /= jnp.maximum(count, 1)[:, None, None]
        centred = where_rows(~counted, 0, x - (self.mean + shift)[:, None, :, None])
        scatter = jnp.einsum("bthgd,bthge->bhde", centred, centred, precision="highest")
        moved = self.size[:, None, None, None] * shift[..., None] * shift[..., None, :]
        return Moments(count, self.mean + shift, self.scatter + moved + scatter)

    def pooled(self) -> tuple[Array, Array]:
        """The mean and the covariance over all the rows."""
        total = jnp.maximum(self.size.sum(), 1)
        mean = (self.size[:, None, None] * self.mean).sum(0) / total
        between = (self.mean - mean)[..., None] * (self.mean - mean)[..., None, :]
        return mean, (self.scatter + self.size[:, None, None, None] * between).sum(0) / total


@jax.jit
def _statistics(q: Array, k: Array) -> Calibration:
    def moments(x: Array) -> Moments:
        return Moments.empty(x.shape[:1], *k.shape[2:]).including(x, jnp.indices(x.shape[:2])[1])

    return from_moments(moments(q), moments(k))


@jax.jit
@standard_promotion
def from_moments(queries: Moments, keys: Moments) -> Calibration:
    (query_mean, query_covariance), (key_mean, key_covariance) = queries.pooled(), keys.pooled()
    key_variance, query_variance = (x.diagonal(0, 1, 2) for x in (key_covariance, query_covariance))
    logs = jnp.log(_deviation(key_variance) / _deviation(query_variance)) / 2
    scale = jnp.exp(logs - channel_mean(logs))  # that which minimises the variance of a score's error
    query_spread = jnp.sqrt(channel_mean(jnp.square(_deviation(query_variance) * scale)))
    axes = _leading_axes(lax.stop_gradient(query_covariance * scale[:, None] * scale[..., None])) / scale
    return Calibration(key_mean, scale, query_mean / query_spread, tuple(axes))


def channel_mean(x: Array) -> Array:
    """Of each vector, and repeated along it."""
    return spread(x.sum(-1), x) * (1 / x.shape[-1])


def _deviation(variance: Array) -> Array:
    """A channel that was still in the sample may move later, so none is trusted to be tiny."""
    return jnp.maximum(std := jnp.sqrt(variance), 0.1 * channel_mean(std) + 1e-6)


def _leading_axes(covariance: Array) -> Array:
    """`[axes, heads, dim]`, such that the covariance is about `I + sum(axis axis')`, times a constant."""
    variances, vectors = jnp.linalg.eigh(covariance)  # the largest come last
    count = min(QUERY_AXES, variances.shape[1] - 1)
    rest = variances[:, : variances.shape[1] - count].mean(-1, keepdims=True)
    lengths = jnp.sqrt(jnp.maximum(variances - rest, 0) / (rest + _DAMPING * variances.mean(-1, keepdims=True) + 1e-12))
    return jnp.moveaxis(vectors * lengths[:, None], -1, 0)[::-1][:count]


def check_calibration(calibration: Calibration, heads: int, dim: int) -> Calibration:
    """A caller's calibration in float32, or an error. Under a trace, the caller must ask `is_usable` itself."""
    expect_type("calibration", calibration, Calibration, "a Calibration")
    axes: Any = calibration.query_axes
    if not isinstance(axes, tuple | list) or len(axes) > QUERY_AXES:
        raise KVCacheError(f"query_axes must be a tuple of up to {QUERY_AXES} arrays", "calibration.query_axes")
    axes = (*axes, *[np.zeros((heads, dim), np.float32)] * (QUERY_AXES - len(axes)))
    named = statistics(dataclasses.replace(calibration, query_axes=axes))
    arrays = (floating(f"calibration.{name}", x, (heads, dim)) for name, x in named.items())
    mean, scale, query, *axes = (x.astype(jnp.float32) for x in arrays)
    checked = Calibration(mean, scale, query, tuple(axes))
    if not is_traced(usable := is_usable(checked)) and not usable:
        raise Fault.BAD_CALIBRATION.error()
    return checked


def statistics(calibration: Calibration) -> dict[str, Any]:
    """Its arrays, under the names that files give them."""
    named = {name: x for name, x in vars(calibration).items() if name != "query_axes"}
    return named | {f"query_axis_{i}": axis for i, axis in enumerate(calibration.query_axes)}


def is_usable(calibration: Calibration) -> Array:
    """One answer for all the heads, and so one for each entry of any axes before them."""
    finite = functools.reduce(jnp.logical_and, map(jnp.isfinite, jax.tree.leaves(calibration)))
    return (finite & (calibration.key_scale > 0)).all((-2, -1))

"""The basis that vectors are encoded in: a calibrated shift and scale for keys, then the rotation."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jkv.arrays import Numbers, floating, is_traced, standard_promotion
from jkv.encodings import Encoded
from jkv.encodings.rotation import IN_XLA, Rotation
from jkv.errors import Fault, KVCacheError, expect_type
from jkv.format import Format, decode, encode, saturated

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
    return checked_calibration(_statistics(q, k), *k.shape[2:])


@jax.jit
def _statistics(q: Array, k: Array) -> Calibration:
    # Token 0 is an attention sink, unlike any other.
    k = k[:, 1:].astype(jnp.float32)
    q = q[:, 1:].astype(jnp.float32).reshape(q.shape[0], -1, k.shape[2], q.shape[2] // k.shape[2], k.shape[3])
    centred = q - (mean := q.mean((0, 1, 3)))[:, None]
    covariance = jnp.einsum("bthgd,bthge->hde", centred, centred, precision="highest") / (q.size // mean.size)
    return from_moments(k.mean((0, 1)), k.var((0, 1)), mean, covariance)


def from_moments(key_mean: Array, key_variance: Array, query_mean: Array, query_covariance: Array) -> Calibration:
    """The covariance is `[heads, dim, dim]`."""
    key_std, query_std = (_floored(jnp.sqrt(x)) for x in (key_variance, query_covariance.diagonal(0, 1, 2)))
    # This balance of key and query channels minimises the variance of a score's error.
    scale = jnp.sqrt(key_std / query_std)
    scale /= jnp.exp(jnp.log(scale).mean(-1, keepdims=True))
    query_spread = jnp.sqrt(jnp.square(query_std * scale).mean(-1, keepdims=True))
    axes = _leading_axes(lax.stop_gradient(query_covariance * scale[:, None] * scale[..., None])) / scale
    return Calibration(key_mean, scale, query_mean / query_spread, tuple(axes))


def _leading_axes(covariance: Array) -> Array:
    """`[axes, heads, dim]`, such that the covariance is about `I + sum(axis axis')`, times a constant."""
    variances, vectors = jnp.linalg.eigh(covariance)  # the largest come last
    count = min(QUERY_AXES, variances.shape[1] - 1)
    rest = variances[:, : variances.shape[1] - count].mean(-1, keepdims=True)
    excess = jnp.maximum(variances - rest, 0) / (rest + _DAMPING * variances.mean(-1, keepdims=True) + 1e-12)
    return jnp.moveaxis(vectors * jnp.sqrt(excess)[:, None], -1, 0)[::-1][:count]


def _floored(std: Array) -> Array:
    """A channel that was still in the sample may move later, so none is trusted to be tiny."""
    return jnp.maximum(std, 0.1 * std.mean(-1, keepdims=True) + 1e-6)


def checked_calibration(calibration: Calibration, heads: int, dim: int) -> Calibration:
    """A caller's calibration in float32, or an error. Under a trace, the caller must ask `is_usable` itself."""
    expect_type("calibration", calibration, Calibration, "a Calibration")
    axes: Any = calibration.query_axes
    if not isinstance(axes, tuple | list) or len(axes) > QUERY_AXES:
        raise KVCacheError(f"query_axes must be a tuple of up to {QUERY_AXES} arrays", "calibration.query_axes")
    axes = (*axes, *[np.zeros((heads, dim), np.float32)] * (QUERY_AXES - len(axes)))
    named = statistics(dataclasses.replace(calibration, query_axes=axes))
    mean, scale, query, *axes = (
        floating(f"calibration.{name}", x, (heads, dim)).astype(jnp.float32) for name, x in named.items()
    )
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


@dataclasses.dataclass(frozen=True)
class Basis:
    """Maps float32 vectors to and from the basis of a format's codes. The calibration broadcasts against them."""

    format: Format
    calibration: Calibration | None = None
    rotation: Rotation = IN_XLA

    def calibrated(self, x: Array) -> Array:
        return x if self.calibration is None else (x - self.calibration.key_mean) / self.calibration.key_scale

    def enter(self, x: Array) -> Array:
        return self.rotation.forward(self.calibrated(x)) if self.format.encoding.rotated else x

    def leave(self, x: Array, weight: Array | float = 1.0) -> Array:
        """`x` may also be a sum of vectors under weights that add up to `weight`."""
        if not self.format.encoding.rotated:
            return x
        x = self.rotation.backward(x)
        return x if self.calibration is None else x * self.calibration.key_scale + weight * self.calibration.key_mean

    def query(self, q: Array) -> tuple[Array, Array]:
        """A vector and a bias with `vector . enter(k) + bias == q . k`."""
        if self.calibration is None:
            return self.enter(q), jnp.zeros(q.shape[:-1], q.dtype)
        return self.rotation.forward(q * self.calibration.key_scale), (q * self.calibration.key_mean).sum(-1)

    @property
    def harmful(self) -> tuple[Array, ...]:
        """The queries along which the encoder avoids errors: their mean, then any axes."""
        if self.calibration is None:
            return ()
        return self.calibration.query_mean, *(self.calibration.query_axes if self.format.encoding.refines else ())

    @property
    def directions(self) -> tuple[Array, ...]:
        """The same in this basis."""
        return tuple(self.query(jnp.stack(self.harmful))[0]) if self.harmful else ()

    def encode(self, x: Array) -> Encoded:
        return encode(self.format, self.enter(x), self.directions)

    def quantize(self, x: Array) -> Array:
        """What a vector that is already in this basis decodes to once stored."""
        return decode(self.format, encode(self.format, x, self.directions))


@standard_promotion
def roundtrip(x: Numbers, format: Format, *, calibration: Calibration | None = None) -> Array:
    """What a cache would give back for `x`, with a straight-through gradient, for training.

    Args:
        x: Vectors along the last axis. With a calibration they are keys, `[..., kv_heads, head_dim]`.
        format: How they would be stored.
        calibration: Its `key_mean` and `key_scale` get gradients too: they see how the size of the error
            depends on them. A traced one that is not usable gives NaN.

    Returns:
        `decode(encode(x))`, in the shape of `x` and the format's dtype.
    """
    expect_type("format", format, Format, "a Format")
    x = floating("x", x)
    if x.ndim < (1 if calibration is None else 2) or not x.shape[-1]:
        raise KVCacheError(f"x must end in a head dim, after heads if calibrated; got shape {x.shape}", "x")
    format.encoding.check_dim("dim", x.shape[-1])
    if calibration is not None:
        calibration = checked_calibration(calibration, *x.shape[-2:])
    return _straight_through(x, format, calibration if format.encoding.rotated else None)


@functools.partial(jax.jit, static_argnames="format")
def _straight_through(x: Array, format: Format, calibration: Calibration | None) -> Array:
    logical, basis = x.astype(format.dtype), Basis(format, calibration)
    inside = basis.enter(lax.stop_gradient(logical).astype(jnp.float32))
    quantized = Basis(format, lax.stop_gradient(calibration)).quantize(lax.stop_gradient(inside))
    if calibration is not None:
        # The error is modelled as fixed noise times the vector's norm.
        norm = jnp.sqrt(jnp.square(inside).sum(-1, keepdims=True) + 1e-30)
        moved = inside + lax.stop_gradient((quantized - inside) / norm) * norm
        quantized = jnp.where(is_usable(calibration), _with_gradient_of(moved, quantized), jnp.nan)
    return _with_gradient_of(logical, saturated(basis.leave(quantized), format).astype(format.dtype))


@jax.custom_jvp
def _with_gradient_of(source: Array, value: Array) -> Array:
    """`value`, with the gradient of `source` added to its own."""
    return value


_with_gradient_of.defjvp(lambda primals, tangents: (primals[1], tangents[0] + tangents[1]))

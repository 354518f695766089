"""The basis that vectors are encoded in: for keys a given shift and scale, the rotation, and their run's mean."""

import dataclasses
import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jkv.arrays import standard_promotion, where_rows
from jkv.calibration import learning
from jkv.calibration.given import Calibration, check_calibration, is_usable
from jkv.encodings import Encoded, floats
from jkv.encodings.rotation import IN_XLA, Rotation
from jkv.errors import KVCacheError, expect_type
from jkv.inputs import Numbers, floating
from jkv.spec.format import Format, decode, encode, saturated


@dataclasses.dataclass(frozen=True)
class Basis:
    """Maps float32 vectors to and from the basis of a format's codes. Its arrays broadcast against them."""

    format: Format
    calibration: Calibration | None = None
    rotation: Rotation = IN_XLA
    mean: Array | None = None  # of the vectors' run
    hints: tuple[Array, ...] = ()  # queries for the encoder, the newest first

    def calibrated(self, x: Array) -> Array:
        return x if self.calibration is None else (x - self.calibration.key_mean) / self.calibration.key_scale

    def enter(self, x: Array) -> Array:
        x = self.rotation.forward(self.calibrated(x)) if self.format.encoding.rotated else x
        return x if self.mean is None else x - self.mean

    def leave(self, x: Array, weight: Array | float = 1.0) -> Array:
        """`x` may also be a sum of vectors under weights that add up to `weight`."""
        if not self.format.encoding.rotated:
            return x
        x = self.rotation.backward(x if self.mean is None else x + weight * self.mean)
        return x if self.calibration is None else x * self.calibration.key_scale + weight * self.calibration.key_mean

    def query(self, q: Array) -> tuple[Array, Array]:
        """A vector and a bias with `vector . enter(k) + bias == q . k`, less the vector's product with the mean."""
        if self.calibration is None:
            return self.rotation.forward(q) if self.format.encoding.rotated else q, jnp.zeros(q.shape[:-1], q.dtype)
        return self.rotation.forward(q * self.calibration.key_scale), (q * self.calibration.key_mean).sum(-1)

    def run_mean(self, total: Array, squares: Array, count: Array) -> Array:
        """As it is stored, from sums over calibrated keys."""
        return floats.round_to(self.rotation.forward(learning.run_mean(total, squares, count)), jnp.bfloat16)

    def mean_of(self, keys: Array, is_sampled: Array) -> Array:
        """The same for XLA, from some of the keys along the first axis."""
        x, count = where_rows(~is_sampled, 0, self.calibrated(keys)), is_sampled.sum(0, jnp.float32)
        return self.run_mean(x.sum(0), (x * x).sum(0), jnp.maximum(count, 1)[..., None, None])

    @property
    def directions(self) -> list[Array]:
        """Along these the encoder avoids errors. They are the hints, or without any the calibration's mean and axes."""
        if self.calibration is None:
            return []
        given = [self.calibration.query_mean, *(self.calibration.query_axes if self.format.encoding.refines else ())]
        if not self.hints:
            return [self.query(x)[0] for x in given]
        is_hinted = learning.has_direction(self.hints[0])
        pairs = itertools.zip_longest(self.hints, given, fillvalue=0.0)
        turned = [self.query(jnp.where(is_hinted, x, y))[0] for x, y in pairs]
        return [jnp.where(is_hinted, x, y) for x, y in zip(learning.directions(turned), turned)]

    def encode(self, x: Array) -> Encoded:
        return encode(self.format, self.enter(x), self.directions)

    def decode(self, encoded: Encoded) -> Array:
        return self.leave(decode(self.format, encoded))


@standard_promotion
def roundtrip(x: Numbers, format: Format, *, calibration: Calibration | None = None) -> Array:
    """What a cache that learns nothing would give back for `x`, with a straight-through gradient, for training.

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
        calibration = check_calibration(calibration, *x.shape[-2:])
    return straight_through(x, format, calibration if format.encoding.rotated else None)


@functools.partial(jax.jit, static_argnames="format")
def straight_through(x: Array, format: Format, calibration: Calibration | None, **learned: Any) -> Array:
    """What is `learned` are the other fields of a `Basis`."""
    logical, basis = x.astype(format.dtype), Basis(format, calibration, **learned)
    inside = basis.enter(lax.stop_gradient(logical).astype(jnp.float32))
    directions = lax.stop_gradient(basis.directions)
    quantized = decode(format, encode(format, lax.stop_gradient(inside), directions))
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

"""The basis that vectors are encoded in: a calibrated shift and scale for keys, then the rotation."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jkv.arrays import standard_promotion
from jkv.encodings import Encoded
from jkv.encodings.rotation import IN_XLA, Rotation
from jkv.errors import KVCacheError, expect_type
from jkv.inputs import Numbers, floating
from jkv.spec.calibration import Calibration, check_calibration, is_usable
from jkv.spec.format import Format, decode, encode, saturated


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
        calibration = check_calibration(calibration, *x.shape[-2:])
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

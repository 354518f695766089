"""Narrow floats handled with 32-bit integer operations.

TPU kernels have no float16, and XLA may drop a cast down and up again, so no narrow type appears.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

_MANTISSA = 23
_EXPONENT = 0x7F800000
_MAGNITUDE = 0x7FFFFFFF


def _as_int(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def _as_float(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def _is_truncated_float32(dtype: DTypeLike) -> bool:
    return jnp.finfo(dtype).nexp == 8


def _rebias(dtype: DTypeLike) -> int:
    return (126 + jnp.finfo(dtype).minexp) << _MANTISSA


def nearest(x: Array) -> Array:
    """The nearest whole number, ties to even."""
    return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)


def from_integers(small: Array) -> Array:
    """A GPU converts integers slowly. Added to the bits of 1.5 * 2**23, those below 2**22 are a float already.

    Add no constant to the result: XLA may merge it with this one, and round it away.
    """
    return _as_float(small + 0x4B400000) - 1.5 * 2**23


def round_to(x: Array, dtype: DTypeLike) -> Array:
    """The nearest value of `dtype`, still in float32. The caller keeps `x` within its range."""
    info = jnp.finfo(dtype)
    dropped = _MANTISSA - info.nmant
    if not dropped:
        return jnp.where(x == x, x, jnp.nan)  # keeps a product from fusing, unrounded, with a later sum
    bits = _as_int(x)
    rounded = _as_float((bits + ((bits >> dropped) & 1) + ((1 << dropped - 1) - 1)) & -(1 << dropped))
    if not _is_truncated_float32(dtype):
        step = float(info.smallest_subnormal)
        rounded = jnp.where(jnp.abs(x) < float(info.tiny), nearest(x * (1 / step)) * step, rounded)
    return jnp.where(x == x, rounded, jnp.nan)


def to_bits(x: Array, dtype: DTypeLike) -> Array:
    """The bit pattern in `dtype` of a float32 that it holds exactly. Higher bits are arbitrary."""
    info = jnp.finfo(dtype)
    bits, dropped = _as_int(x), _MANTISSA - info.nmant
    if _is_truncated_float32(dtype):
        return bits >> dropped
    magnitude, sign = bits & _MAGNITUDE, 1 << info.bits - 1
    subnormal = (jnp.abs(x) * (1 / float(info.smallest_subnormal))).astype(jnp.int32)
    narrow = jnp.where(jnp.abs(x) < float(info.tiny), subnormal, (magnitude - _rebias(dtype)) >> dropped)
    narrow = jnp.where(magnitude >= _EXPONENT, (magnitude >> dropped) & (sign - 1), narrow)
    return narrow | ((bits >> 31) & sign)


def from_bits(bits: Array, dtype: DTypeLike) -> Array:
    """The float32 for a bit pattern of `dtype`. Higher bits are ignored."""
    info = jnp.finfo(dtype)
    dropped = _MANTISSA - info.nmant
    if _is_truncated_float32(dtype):
        return _as_float(bits << dropped if dropped else bits)
    magnitude = bits & ((1 << info.bits - 1) - 1)
    normal = (magnitude << dropped) + _rebias(dtype)
    subnormal = _as_int(_as_float(normal + (1 << _MANTISSA)) - float(info.tiny))
    wide = jnp.where(magnitude < 1 << info.nmant, subnormal, normal)
    if dtype == jnp.float16:  # fp8 codes are always finite
        wide = jnp.where(magnitude >= 0x7C00, wide | _EXPONENT, wide)
    return _as_float(wide | ((bits << 32 - info.bits) & ~_MAGNITUDE))

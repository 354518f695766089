"""What a vector is and how it is stored. Every width in jkv comes from here."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jkv.arrays import ceil_div
from jkv.encodings import Dense, Encoding, floats
from jkv.encodings.base import Encoded, spread
from jkv.errors import KVCacheError, expect_type, freeze, integer

DTYPES = ("float32", "bfloat16", "float16")
WORD_BITS = 32


@dataclasses.dataclass(frozen=True, repr=False)
class Format:
    """A logical dtype, which reads return, and the encoding that stores it."""

    dtype: Any  # given in any spelling that `jnp.dtype` takes, and kept as a `np.dtype`
    encoding: Encoding = Dense()  # noqa: RUF009

    def __post_init__(self) -> None:
        try:
            dtype = jnp.dtype(self.dtype)
        except (TypeError, ValueError):
            dtype = None
        if dtype is None or dtype.name not in DTYPES:
            got = self.dtype if dtype is None else dtype.name
            raise KVCacheError(f"dtype must be one of {', '.join(DTYPES)}; got {got!r:.80}", "dtype")
        expect_type("encoding", self.encoding, Encoding, "an encoding, such as RotatedInt(4)")
        freeze(self, dtype=jnp.dtype(dtype.name), encoding=self.encoding.for_dtype(dtype))

    def __repr__(self) -> str:
        arguments = ", ".join(map(str, dataclasses.astuple(self.encoding)))
        return f"Format({self.dtype}, {type(self.encoding).__name__}({arguments}))"

    def bytes_per_element(self, dim: int) -> float:
        """The true width of an element in a vector of `dim`, scales included."""
        return vector_bytes(self, dim) / dim


def field_widths(format: Format) -> list[int]:
    """A code's bits as powers of two, low bits first, so that no field straddles a word."""
    bits = format.encoding.code_bits(format.dtype)
    return [width for width in (32, 16, 8, 4, 2, 1) if bits & width]


def field_words(dim: int, width: int) -> int:
    return ceil_div(dim * width, WORD_BITS)


def vector_bytes(format: Format, dim: int) -> int:
    dim = integer("dim", dim, 1)
    format.encoding.check_dim("dim", dim)
    words = sum(field_words(dim, width) for width in field_widths(format))
    return 4 * words + 2 * format.encoding.num_scales(dim, format.dtype)


def encode(format: Format, x: Array, directions: Sequence[Array] = (), *, in_kernel: bool = False) -> Encoded:
    """Encodes float32 vectors along the last axis. `directions` are those of `Basis.directions`."""
    encoded = format.encoding.encode(x, format.dtype, directions[0] if directions else None, in_kernel)
    return format.encoding.refine(x, encoded, directions, in_kernel) if directions else encoded


def decode(format: Format, encoded: Encoded, axis: int = -1) -> Array:
    """The float32 vectors along `axis`, in the basis that they were encoded in."""
    encoding = format.encoding
    levels = encoding.levels(encoded, format.dtype, axis)
    if encoding.offset:
        levels += encoding.offset
    gain = encoding.gain(encoded.scales)
    return levels if gain is None else levels * spread(gain, levels, axis)


def saturated(x: Array, format: Format) -> Array:
    """Clips finite numbers to the logical dtype's range, which a rounding error must not push them out of."""
    largest = float(jnp.finfo(format.dtype).max)
    return jnp.where(jnp.isinf(x), x, jnp.clip(x, -largest, largest))


def rounded(x: Array, format: Format) -> Array:
    """`x` in float32, rounded to the logical dtype.

    The rounding is spelled out, also for an `x` of that dtype: XLA may skip a cast down and up, the caller's included.
    """
    x = x.astype(jnp.float32)
    return x if format.dtype == jnp.float32 else floats.round_to(saturated(x, format), format.dtype)


def overflows(x: Array, format: Format) -> Array | None:
    """Which finite numbers of `x` the logical dtype cannot hold. None if `x`'s dtype has no such numbers."""
    if jnp.finfo(x.dtype).maxexp <= jnp.finfo(format.dtype).maxexp:
        return None
    info = jnp.finfo(format.dtype)
    rounds_to_infinity = (float(info.max) + 2.0**info.maxexp) / 2
    return jnp.isfinite(x) & (jnp.abs(x.astype(jnp.promote_types(x.dtype, jnp.float32))) >= rounds_to_infinity)

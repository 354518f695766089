"""What an encoding supplies, and the array helpers that lower in XLA and in both kinds of kernel."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jkv.encodings import floats


class Encoded(NamedTuple):
    """Some vectors as they are stored."""

    codes: Array  # int32, one for each element; only the low `code_bits` count
    scales: list[Array]  # int32 holding 16 bits, each with one entry for each vector


@dataclasses.dataclass(frozen=True)
class Encoding(abc.ABC):
    """How a vector is stored. Derive a frozen dataclass from this, and name it with `register_encoding`.

    A vector decodes to `(levels + offset) * gain`. Attention multiplies by the levels alone, and applies the rest to
    scores and probabilities. The methods are traced inside the kernels, so they keep to elementwise operations on
    32-bit values and reductions over one axis. In each method, `dtype` is the logical dtype.

    Attributes:
        rotated: Whether vectors are calibrated and rotated before they are encoded.
        signed: Whether codes are in two's complement.
        levels_fit_bfloat16: Whether bfloat16 holds every level exactly, which saves the kernels work.
    """

    rotated: ClassVar[bool] = False
    signed: ClassVar[bool] = False
    levels_fit_bfloat16: ClassVar[bool] = False

    @abc.abstractmethod
    def code_bits(self, dtype: np.dtype) -> int:
        """The bits of one element's code."""

    @abc.abstractmethod
    def encode(self, x: Array, dtype: np.dtype, direction: Array | None, in_kernel: bool) -> Encoded:
        """Encodes float32 vectors along the last axis. An error along `direction` costs extra."""

    @abc.abstractmethod
    def levels(self, encoded: Encoded, dtype: np.dtype, axis: int) -> Array:
        """The tile decoder: float32 for each code, with the vectors lying along `axis`."""

    @property
    def refines(self) -> bool:
        """Whether `refine` does anything."""
        return False

    def refine(self, x: Array, encoded: Encoded, directions: Sequence[Array], in_kernel: bool) -> Encoded:
        """Better codes for `x`, given that an error along each of the `directions` costs extra."""
        return encoded

    def relative_error(self, dtype: np.dtype) -> float:
        """The typical RMS of an error, over that of its vector. `check` warns by it."""
        return 1.6 * 2.0 ** -self.code_bits(dtype)

    def num_scales(self, dim: int, dtype: np.dtype) -> int:
        """How many 16-bit scales a vector has."""
        return 1

    def gain(self, scales: list[Array]) -> Array | None:
        """Each vector's factor, or None if there is none. By default it is the first scale, as bfloat16."""
        return floats.from_bits(scales[0], jnp.bfloat16)

    @property
    def offset(self) -> float:
        """What is added to every level."""
        return 0.0

    @property
    def runs_in_kernels(self) -> bool:
        """Whether the methods lower in Pallas. If not, `"auto"` takes XLA."""
        return True

    def native_dtype(self, dtype: np.dtype) -> np.dtype | None:
        """A machine type whose values are the levels, which a TPU bitcasts to. Signed codes may be narrower."""
        return None

    def for_dtype(self, dtype: np.dtype) -> "Encoding":
        """This encoding with whatever the logical dtype decides filled in."""
        return self

    def check_dim(self, field: str, dim: int) -> None:  # noqa: B027
        """Raises if vectors of this length cannot be encoded."""


def spread(per_vector: Array, like: Array, axis: int = -1) -> Array:
    """Repeats one number for each vector along `axis` of `like`."""
    kept = tuple(i for i in range(like.ndim) if i != axis % like.ndim)
    return lax.broadcast_in_dim(per_vector, like.shape, kept)


def divide(x: Array, per_vector: Array) -> Array:
    """Divides each vector by its number, leaving it alone where that is zero."""
    return x / spread(jnp.where(per_vector == 0, 1.0, per_vector), x)


def peak(x: Array) -> Array:
    """Each vector's largest magnitude. Infinite for NaN, which some hardware maxima would drop."""
    return jnp.max(jnp.where(x == x, jnp.abs(x), jnp.inf), axis=-1)


def unit_rms(x: Array) -> tuple[Array, Array]:
    """Each vector scaled to a mean square of one, and its RMS. Squares neither overflow nor vanish."""
    largest = peak(x)
    x = divide(x, largest)
    rms = jnp.sqrt(jnp.sum(x * x, axis=-1) * (1 / x.shape[-1]))
    return divide(x, rms), rms * largest


def stored_gain(gain: Array) -> tuple[Array, list[Array]]:
    """A gain rounded as it will be stored, and its bits. bfloat16, since float16 ends at 65504."""
    rounded = floats.round_to(jnp.where(gain < jnp.inf, gain, jnp.nan), jnp.bfloat16)
    return rounded, [floats.to_bits(rounded, jnp.bfloat16)]

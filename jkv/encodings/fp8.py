import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array

from jkv.encodings import floats
from jkv.encodings.base import Encoded, Encoding, divide, peak, stored_gain

_E4M3 = jnp.float8_e4m3fn
_LARGEST = 448.0


@dataclasses.dataclass(frozen=True)
class Fp8(Encoding):
    """float8 e4m3, with a scale for each token and head."""

    levels_fit_bfloat16 = True

    def code_bits(self, dtype: np.dtype) -> int:
        return 8

    def relative_error(self, dtype: np.dtype) -> float:
        return 0.027

    def native_dtype(self, dtype: np.dtype) -> np.dtype:
        return np.dtype(_E4M3)

    def encode(self, x: Array, dtype: np.dtype, direction: Array | None, in_kernel: bool) -> Encoded:
        gain, scales = stored_gain(peak(x) * (1 / _LARGEST))
        scaled = jnp.clip(divide(x, gain), -_LARGEST, _LARGEST)
        return Encoded(floats.to_bits(floats.round_to(scaled, _E4M3), _E4M3), scales)

    def levels(self, encoded: Encoded, dtype: np.dtype, axis: int) -> Array:
        return floats.from_bits(encoded.codes, _E4M3)

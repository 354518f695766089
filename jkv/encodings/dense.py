import dataclasses

import numpy as np
from jax import Array

from jkv.encodings import floats
from jkv.encodings.base import Encoded, Encoding
from jkv.errors import KVCacheError, freeze, one_of


@dataclasses.dataclass(frozen=True)
class Dense(Encoding):
    """Every element as it is, `nbytes` wide. A `Format` fills the width in from its dtype."""

    nbytes: int | None = None

    def __post_init__(self) -> None:
        if self.nbytes is not None:
            freeze(self, nbytes=one_of("nbytes", self.nbytes, (2, 4)))

    def for_dtype(self, dtype: np.dtype) -> Encoding:
        if self.nbytes not in (None, dtype.itemsize):
            raise KVCacheError(
                f"Dense({self.nbytes}) cannot store {dtype}, which is {dtype.itemsize} bytes wide", "nbytes"
            )
        return dataclasses.replace(self, nbytes=dtype.itemsize)

    def code_bits(self, dtype: np.dtype) -> int:
        return 8 * dtype.itemsize

    def num_scales(self, dim: int, dtype: np.dtype) -> int:
        return 0

    def native_dtype(self, dtype: np.dtype) -> np.dtype:
        return dtype

    def encode(self, x: Array, dtype: np.dtype, direction: Array | None, in_kernel: bool) -> Encoded:
        return Encoded(floats.to_bits(x, dtype), [])

    def levels(self, encoded: Encoded, dtype: np.dtype, axis: int) -> Array:
        return floats.from_bits(encoded.codes, dtype)

    def gain(self, scales: list[Array]) -> None:
        return None

import dataclasses
import itertools

import jax.numpy as jnp
import numpy as np
from jax import Array

from jkv.encodings.base import Encoded, Encoding, stored_gain, unit_rms
from jkv.errors import freeze, one_of

# The positive Lloyd-Max centroids of a standard normal variable. Saved caches depend on them.
_CENTROIDS = {
    2: (0.45278, 1.51042),
    3: (0.24509, 0.75601, 1.34391, 2.15195),
    4: (0.12840, 0.38805, 0.65676, 0.94234, 1.25623, 1.61805, 2.06902, 2.73259),
    8: (
        0.00845, 0.02534, 0.04223, 0.05913, 0.07604, 0.09295, 0.10987, 0.12681, 0.14375, 0.16071,
        0.17768, 0.19467, 0.21168, 0.22871, 0.24576, 0.26284, 0.27994, 0.29707, 0.31422, 0.33141,
        0.34863, 0.36589, 0.38318, 0.40051, 0.41788, 0.43529, 0.45275, 0.47025, 0.48780, 0.50540,
        0.52306, 0.54077, 0.55853, 0.57635, 0.59424, 0.61219, 0.63020, 0.64829, 0.66644, 0.68467,
        0.70297, 0.72135, 0.73982, 0.75837, 0.77700, 0.79573, 0.81455, 0.83346, 0.85248, 0.87160,
        0.89083, 0.91016, 0.92961, 0.94918, 0.96887, 0.98869, 1.00864, 1.02872, 1.04894, 1.06930,
        1.08982, 1.11049, 1.13131, 1.15231, 1.17347, 1.19481, 1.21633, 1.23804, 1.25995, 1.28206,
        1.30438, 1.32693, 1.34969, 1.37270, 1.39595, 1.41945, 1.44322, 1.46726, 1.49159, 1.51621,
        1.54115, 1.56641, 1.59201, 1.61796, 1.64428, 1.67098, 1.69809, 1.72562, 1.75359, 1.78203,
        1.81095, 1.84039, 1.87038, 1.90093, 1.93208, 1.96388, 1.99635, 2.02954, 2.06349, 2.09825,
        2.13387, 2.17043, 2.20798, 2.24659, 2.28635, 2.32736, 2.36972, 2.41354, 2.45896, 2.50614,
        2.55526, 2.60652, 2.66017, 2.71651, 2.77587, 2.83869, 2.90547, 2.97688, 3.05374, 3.13713,
        3.22850, 3.32985, 3.44407, 3.57559, 3.73167, 3.92564, 4.18660, 4.60354,
    ),
}  # fmt: skip


@dataclasses.dataclass(frozen=True)
class TurboQuantPolar(Encoding):
    """A fixed rotation, then a Lloyd-Max codebook and the vector's norm (arXiv 2504.19874).

    A code's top bit is its sign; the others index the positive centroids.
    """

    bits: int

    rotated = True

    def __post_init__(self) -> None:
        freeze(self, bits=one_of("bits", self.bits, tuple(_CENTROIDS)))

    @property
    def runs_in_kernels(self) -> bool:
        # Kernels cannot gather, and 128 entries are too many to select among.
        return self.bits < 8

    def code_bits(self, dtype: np.dtype) -> int:
        return self.bits

    def encode(self, x: Array, dtype: np.dtype, direction: Array | None, in_kernel: bool) -> Encoded:
        unit, rms = unit_rms(x)
        edges = [(a + b) / 2 for a, b in itertools.pairwise(_CENTROIDS[self.bits])]
        if self.runs_in_kernels:
            index = sum(jnp.where(jnp.abs(unit) > edge, 1, 0) for edge in edges)
        else:
            index = jnp.searchsorted(jnp.float32(edges), jnp.abs(unit))
        codes = index + jnp.where(unit < 0, 1 << self.bits - 1, 0)
        return Encoded(codes.astype(jnp.int32), stored_gain(rms)[1])

    def levels(self, encoded: Encoded, dtype: np.dtype, axis: int) -> Array:
        codes, sign = encoded.codes, 1 << self.bits - 1
        if self.runs_in_kernels:
            choices: list = [np.float32(centroid) for centroid in _CENTROIDS[self.bits]]
            for bit in range(self.bits - 1):
                is_set = codes & (1 << bit) != 0
                choices = [jnp.where(is_set, odd, even) for even, odd in zip(choices[::2], choices[1::2])]
            magnitude = choices[0]
        else:
            magnitude = jnp.float32(_CENTROIDS[self.bits])[codes & (sign - 1)]
        return jnp.where(codes & sign != 0, -magnitude, magnitude)

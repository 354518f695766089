import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jkv.encodings import floats
from jkv.encodings.base import Encoded, Encoding, spread
from jkv.errors import KVCacheError, freeze, one_of

_GROUP_SIZES = (32, 64, 128)


@dataclasses.dataclass(frozen=True)
class Affine(Encoding):
    """`code * scale + bias`, with a scale and a bias in the logical dtype for each group, as in MLX.

    The 16-bit scales run group by group: the scale, then the bias, each low half first.
    """

    bits: int
    group_size: int = 64

    def __post_init__(self) -> None:
        freeze(self, bits=one_of("bits", self.bits, (2, 3, 4, 5, 6, 8)))
        freeze(self, group_size=one_of("group_size", self.group_size, _GROUP_SIZES))

    def check_dim(self, field: str, dim: int) -> None:
        if dim % self.group_size:
            fitting = ", ".join(str(size) for size in _GROUP_SIZES if dim % size == 0)
            raise KVCacheError(
                f"group_size {self.group_size} does not divide {field} {dim}; "
                f"sizes that fit: {fitting or 'none, so use RotatedInt'}",
                "group_size",
            )

    def code_bits(self, dtype: np.dtype) -> int:
        return self.bits

    def num_scales(self, dim: int, dtype: np.dtype) -> int:
        return dim // self.group_size * dtype.itemsize

    def gain(self, scales: list[Array]) -> None:
        return None

    def encode(self, x: Array, dtype: np.dtype, direction: Array | None, in_kernel: bool) -> Encoded:
        top = 2**self.bits - 1
        element = lax.broadcasted_iota(jnp.int32, x.shape, x.ndim - 1)
        scales = []
        for start in range(0, x.shape[-1], self.group_size):
            inside = (element >= start) & (element < start + self.group_size)
            low = jnp.min(jnp.where(inside, x, jnp.inf), axis=-1)
            high = jnp.max(jnp.where(inside, jnp.where(x == x, x, jnp.inf), -jnp.inf), axis=-1)
            for number in (high * (1 / top) - low * (1 / top), low):
                bits = floats.to_bits(floats.round_to(number, dtype), dtype)
                scales += [bits, bits >> 16][: dtype.itemsize // 2]
        step, bias = self._per_element(scales, x, dtype, x.ndim - 1)
        codes = floats.nearest((x - bias) / jnp.where(step == 0, 1.0, step))
        return Encoded(jnp.clip(codes, 0, top).astype(jnp.int32), scales)

    def levels(self, encoded: Encoded, dtype: np.dtype, axis: int) -> Array:
        step, bias = self._per_element(encoded.scales, encoded.codes, dtype, axis)
        # MLX rounds the product and then the sum.
        product = floats.round_to(floats.from_integers(encoded.codes) * step, dtype)
        return floats.round_to(product + bias, dtype)

    def _per_element(self, scales: list[Array], like: Array, dtype: np.dtype, axis: int) -> tuple[Array, Array]:
        if dtype.itemsize == 4:
            scales = [(low & 0xFFFF) | (high << 16) for low, high in zip(scales[::2], scales[1::2])]
        numbers = [spread(floats.from_bits(bits, dtype), like, axis) for bits in scales]
        element = lax.broadcasted_iota(jnp.int32, like.shape, axis % like.ndim)
        step, bias = numbers[:2]
        for group in range(1, len(numbers) // 2):
            reached = element >= group * self.group_size
            step = jnp.where(reached, numbers[2 * group], step)
            bias = jnp.where(reached, numbers[2 * group + 1], bias)
        return step, bias

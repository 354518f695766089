"""Matrix products inside the kernels, the rotation among them."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jkv.backends.pallas import terms
from jkv.cache.record import Part
from jkv.encodings.rotation import Rotation, by_product, integer_matrix

EXACT = 3  # bfloat16 terms hold a float32


def product(x: Array, factor: Array, axis: int, count: int = EXACT) -> Array:
    """Of float32 rows with a matrix, along that axis of it.

    A float32 matrix takes the MXU six passes. A bfloat16 one takes one, with `count` terms of `x` below each other.
    """
    axes = (((1,), (axis,)), ((), ()))
    if factor.dtype == jnp.float32:
        return lax.dot_general(x, factor, axes, "highest", jnp.float32)
    stacked = x if count == 1 else jnp.concatenate([term.astype(x.dtype) for term in terms(x, count)])
    each = lax.dot_general(stacked.astype(factor.dtype), factor, axes, "default", jnp.float32)
    first, *others = (each[i * len(x) : (i + 1) * len(x)] for i in range(count))
    return sum(others, first)


def rotation_matrix(part: Part) -> np.ndarray | None:
    """The input that `rotation` needs. bfloat16 holds its entries unless the dim has an odd factor above 256."""
    if not part.format.encoding.rotated:
        return None
    matrix = integer_matrix(part.dim)
    return matrix.astype(jnp.bfloat16) if abs(matrix).max() <= 256 else matrix


def rotation(matrix: Any) -> Rotation:
    return by_product(lambda x, transposed: product(x, matrix[...], int(transposed)))

"""The fixed orthogonal matrix of the rotated encodings. Saved caches depend on it: never change it."""

import functools
import hashlib
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array


class Rotation(NamedTuple):
    """A way to multiply vectors by the matrix, and by its inverse. Kernels bring their own."""

    forward: Callable[[Array], Array]
    backward: Callable[[Array], Array]


def signs(dim: int) -> np.ndarray:
    """The first `dim` of one endless stream."""
    stream = np.frombuffer(hashlib.shake_128(b"jkv").digest(dim), np.uint8)
    return np.where(stream & 1, -1, 1).astype(np.float32)


def factors(dim: int) -> tuple[int, float]:
    """The odd factor of `dim`, and the scale that makes `integer_matrix` orthogonal."""
    power = dim & -dim
    return dim // power, 1 / (dim // power * power**0.5)


@functools.cache
def integer_matrix(dim: int) -> np.ndarray:
    """Random signs, then Walsh-Hadamard, with a reflection mixing any odd factor of `dim`.

    The entries are small integers and the scale comes after the product, so sums that cancel do so
    exactly, in any order, and a vector gets the same codes in a call of any size.
    """
    odd, _ = factors(dim)
    matrix = 2 * np.ones((odd, odd), int) - odd * np.eye(odd, dtype=int)
    while len(matrix) < dim:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return (signs(dim)[:, None] * matrix).astype(np.float32)


def by_product(times: Callable[[Array, bool], Array]) -> Rotation:
    """`times(x, transposed)` multiplies vectors by `integer_matrix`."""
    return Rotation(
        lambda x: times(x, False) * factors(x.shape[-1])[1], lambda x: times(x * factors(x.shape[-1])[1], True)
    )


def _times_matrix(x: Array, transposed: bool) -> Array:
    matrix = integer_matrix(x.shape[-1])
    return jnp.matmul(x, matrix.T if transposed else matrix, precision="highest")


IN_XLA = by_product(_times_matrix)

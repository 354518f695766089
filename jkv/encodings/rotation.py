"""The fixed orthogonal matrix of the rotated encodings. Saved caches depend on it: never change it."""

import functools
import hashlib

import jax.numpy as jnp
import numpy as np
from jax import Array


def signs(dim: int) -> np.ndarray:
    """The first `dim` of one endless stream."""
    stream = np.frombuffer(hashlib.shake_128(b"jkv").digest(dim), np.uint8)
    return np.where(stream & 1, -1, 1).astype(np.float32)


@functools.cache
def _integer_matrix(dim: int) -> tuple[np.ndarray, float]:
    """Random signs, then Walsh-Hadamard, with a reflection mixing any odd factor of `dim`.

    The entries are small integers and the scale comes after the product, so sums that cancel do so
    exactly, in any order, and a vector gets the same codes in a call of any size.
    """
    power = dim & -dim
    odd = dim // power
    matrix = 2 * np.ones((odd, odd), int) - odd * np.eye(odd, dtype=int)
    while len(matrix) < dim:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return (signs(dim)[:, None] * matrix).astype(np.float32), 1 / (odd * power**0.5)


def rotation_matrix(dim: int) -> np.ndarray:
    matrix, scale = _integer_matrix(dim)
    return matrix * np.float32(scale)


def rotate(x: Array) -> Array:
    matrix, scale = _integer_matrix(x.shape[-1])
    return jnp.matmul(x, matrix, precision="highest") * scale


def unrotate(x: Array) -> Array:
    matrix, scale = _integer_matrix(x.shape[-1])
    return jnp.matmul(x * scale, matrix.T, precision="highest")

"""Codes as operands of the MXU.

Shifting each code out of its word takes most of a loop's time. So where it can be done, whole words become words of
int4, int8, fp8 or bfloat16, which the hardware takes apart itself. That permutes a vector's elements.
"""

import functools
import operator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.pallas import tpu as pltpu

from jkv.backends.pallas import terms
from jkv.backends.tpu.tiles import SUBLANES, load, planes
from jkv.cache.record import Field, Part
from jkv.encodings.rotation import Rotation, by_product, integer_matrix
from jkv.spec.format import WORD_BITS

EXACT = 3  # bfloat16 terms hold a float32


def operand(part: Part, rows: Any) -> tuple[Array, Array | None]:
    """Levels `[dim, tokens]` in the order of `order_matrix`, and the gains `[1, tokens]`."""
    encoding, dtype, encoded = part.format.encoding, part.format.dtype, load(part, rows)
    if (native := _native(part)) is None:
        levels = encoding.levels(encoded, dtype, 0)
    else:
        words = functools.reduce(operator.or_, (_widened(f, rows(f.rows), _bits(native)) for f in part.fields))
        levels = pltpu.bitcast(_extended(part, words, native), native)
    gain, is_narrow = encoding.gain(encoded.scales), encoding.levels_fit_bfloat16 or dtype == jnp.bfloat16
    return levels.astype(jnp.bfloat16 if is_narrow else jnp.float32), None if gain is None else gain[None]


def order_matrix(part: Part) -> np.ndarray | None:
    """Takes vectors to the order of `operand`, word by word and not plane by plane; None if that is their own."""
    if (native := _native(part)) is None:
        return None
    order = np.arange(part.dim).reshape(WORD_BITS // _bits(native), -1).T.ravel()
    return np.eye(part.dim, dtype=jnp.bfloat16)[:, order]


def _bits(native: np.dtype) -> int:
    return (jnp.iinfo if jnp.issubdtype(native, jnp.integer) else jnp.finfo)(native).bits


def _native(part: Part) -> np.dtype | None:
    """The narrow type for a part's levels, if they fill whole registers of it."""
    encoding = part.format.encoding
    native = encoding.native_dtype(part.format.dtype)
    if native is None or not (encoding.levels_fit_bfloat16 or part.format.dtype == jnp.bfloat16):
        return None
    is_whole = all(field.words * field.planes == part.dim for field in part.fields)
    return native if is_whole and part.dim * _bits(native) % (WORD_BITS * SUBLANES) == 0 else None


def _repeated(pattern: int, width: int) -> np.int32:
    """A word with the pattern in each of its places of that width."""
    return np.uint32(sum(pattern << shift for shift in range(0, WORD_BITS, width))).view(np.int32)


def _widened(field: Field, words: Array, width: int) -> Array:
    """The words of a field that is `width` bits wide and holds this one's bits, where they belong in a code."""
    if field.width == width:
        return words
    mask = _repeated((1 << field.width) - 1, width)
    spread = planes(field, words, width // field.width, lambda words, plane: (words >> plane * field.width) & mask)
    return spread << field.shift if field.shift else spread


def _extended(part: Part, words: Array, native: np.dtype) -> Array:
    """With each code's sign copied into the bits that it leaves free."""
    bits, width = part.format.encoding.code_bits(part.format.dtype), _bits(native)
    signs = words & _repeated(1 << bits - 1, width)
    return functools.reduce(operator.or_, (signs << i for i in range(1, width - bits + 1)), words)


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

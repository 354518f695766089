"""Pads eager calls to a few token counts. Each new count would cost seconds to compile, and memory for good.

The padding and the cutting are NumPy's, since JAX would compile those too.
"""

import jax
import numpy as np
from jax import Array

from jkv.arrays import is_traced

_SMALL = (1, 8, 32)
_LEAST_POWER = 128


def bucket(tokens: int, *arguments: object) -> int:
    """The token count that a call with these arguments runs at. A traced one keeps its own."""
    if is_traced(arguments) or not all(getattr(x, "is_fully_addressable", True) for x in jax.tree.leaves(arguments)):
        return tokens
    return next((size for size in _SMALL if tokens <= size), max(_LEAST_POWER, 1 << (tokens - 1).bit_length()))


def padded(x: Array, size: int, *axes: int) -> Array:
    """With zeros up to `size` along some axes."""
    widths = [(0, size - n if axis in axes else 0) for axis, n in enumerate(x.shape)]
    return jax.device_put(np.pad(np.asarray(x), widths), x.sharding if x.committed and _is_whole(x, axes) else None)


def cut(x: Array, tokens: int, axis: int) -> Array:
    if x.shape[axis] == tokens:
        return x
    return jax.device_put(np.asarray(x).take(range(tokens), axis), x.sharding if x.committed else None)


def _is_whole(x: Array, axes: tuple[int, ...]) -> bool:
    return all(x.sharding.shard_shape(x.shape)[axis] == x.shape[axis] for axis in axes)

"""The key mean of each run of slots: for each part of a key, bfloat16 bits `[owners, runs, heads, 1, dim]`.

They are in the basis of the codes, and are addressed as tiles are.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jkv.arrays import unraveled
from jkv.cache.record import Parts
from jkv.encodings import floats


def bits_at(means: Parts, ids: Array) -> Parts:
    """`[*ids.shape, heads, 1, dim]`; some run's for -1."""
    return tuple(x[*unraveled(jnp.maximum(ids, 0), x.shape[:-3])] for x in means)


def read(means: Parts, ids: Array) -> Parts:
    """In float32 `[*ids.shape, heads, dim]`. A stale one is finite too."""
    found = (floats.from_bits(x[..., 0, :].astype(jnp.int32), jnp.bfloat16) for x in bits_at(means, ids))
    return tuple(jnp.where(jnp.isfinite(x), x, 0) for x in found)


def to_bits(values: Sequence[Array]) -> Parts:
    """The inverse of `read`."""
    return tuple(x.astype(jnp.bfloat16).view(jnp.uint16)[..., None, :] for x in values)


def write(means: Parts, ids: Array, bits: Parts) -> Parts:
    """Leaves out the ids of -1."""
    places = (x.at[*unraveled(ids, x.shape[:-3])] for x in means)
    bits = tuple(x.astype(means[0].dtype) for x in bits)
    return tuple(x.set(y, mode="drop", wrap_negative_indices=False) for x, y in zip(places, bits))

"""A block's products as matrix multiplications, on levels decoded to float32."""

import jax.numpy as jnp
from jax import Array

from jkv.backends.xla.tiles import Block


def scores(keys: Block, vectors: Array) -> Array:
    """`[tiles, heads, queries, tile]`: the vectors `[heads, queries, dim]` times each token's levels."""
    vectors = jnp.broadcast_to(vectors, (len(keys.tiles), *vectors.shape))
    return jnp.einsum("nhqd,nhdt->nhqt", vectors, _levels(keys), precision="highest")


def weighted(values: Block, weights: Array) -> Array:
    """`[heads, dim, queries]`: the sum of the tokens' levels under weights `[tiles, heads, queries, tile]`."""
    return jnp.einsum("nhdt,nhqt->nhdq", _levels(values), weights, precision="highest").sum(0)


def _levels(block: Block) -> Array:
    format = block.part.format
    return format.encoding.levels(block.unpacked(), format.dtype, -2)

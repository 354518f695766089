"""Encodes a call's tokens into tiles of their own, in the order of its list.

A grid step takes up to 128 vectors: a tile of one head, or in a short call all the tokens of several heads.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jkv.arrays import ceil_div, largest_divisor
from jkv.backends.learn import Learned
from jkv.backends.pallas import KERNEL_TILE
from jkv.backends.tpu.grid import vmem_limit
from jkv.backends.tpu.tiles import SUBLANES, pack
from jkv.cache.layout import Layout
from jkv.cache.record import Parts
from jkv.calibration.basis import Basis
from jkv.encodings.base import spread
from jkv.spec import format


class NewTokens(NamedTuple):
    records: Array
    learned: Learned

    def decoded(self, layout: Layout, size: int) -> Parts:
        """In XLA."""
        encoded = [part.unpack_vectors(self.records) for part in layout.record.parts]
        each = jax.tree.map(lambda x: lax.collapse(x, 0, 2)[:size], encoded)
        return tuple(basis.decode(codes) for basis, codes in zip(self.learned.bases, each))


def encode(layout: Layout, bases: list[Basis], tokens: Parts) -> Array:
    """`[tiles, heads, words, 1, 128]`, like a cache's. XLA brings the tokens and the directions to their basis."""
    record, (size, all_heads, _), tiles = layout.record, tokens[0].shape, ceil_div(len(tokens[0]), KERNEL_TILE)
    run = min(ceil_div(size, SUBLANES) * SUBLANES, KERNEL_TILE)  # a head's tokens in a step
    heads = largest_divisor(all_heads, KERNEL_TILE // run)

    def by_step(x: Array) -> Array:
        """From `[tokens, heads, dim]` to `[groups of heads, tiles, vectors, dim]`."""
        x = jnp.pad(x, ((0, tiles * run - len(x)), (0, 0), (0, 0))).reshape(tiles, run, -1, heads, x.shape[-1])
        return x.transpose(2, 0, 3, 1, 4).reshape(-1, tiles, heads * run, x.shape[-1])

    entered = [(basis.enter(x), basis.directions) for basis, x in zip(bases, record.rounded(tokens))]
    vectors = jax.tree.map(by_step, entered)

    def kernel(vectors: list[Any], out: Any, records: Any) -> None:
        _encode(layout, vectors, records)
        for head in range(heads):
            out[head, :, 0, :] = pltpu.roll(records[...], KERNEL_TILE - head * run, 1) if head else records[...]

    shape = (record.words, 1, KERNEL_TILE)
    return pl.pallas_call(
        kernel,
        grid=(all_heads // heads, tiles),
        in_specs=[jax.tree.map(lambda x: pl.BlockSpec((None, None, *x.shape[2:]), lambda *at: (*at, 0, 0)), vectors)],
        out_specs=pl.BlockSpec((None, heads, *shape), lambda group, tile: (tile, group, 0, 0, 0)),
        out_shape=jax.ShapeDtypeStruct((tiles, all_heads, *shape), jnp.int32),
        scratch_shapes=[pltpu.VMEM((record.words, KERNEL_TILE), jnp.int32)],
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",) * 2, vmem_limit_bytes=vmem_limit()),
        name="jkv_encode",
    )(vectors)


def _encode(layout: Layout, vectors: list[Any], records: Any) -> None:
    def transposed(x: Array) -> Array:
        missing = KERNEL_TILE - len(x)
        return (jnp.concatenate([x, jnp.zeros((missing, x.shape[1]), x.dtype)]) if missing else x).T

    loaded = zip(layout.record.parts, jax.tree.map(lambda ref: ref[...], vectors))
    encoded = [format.encode(part.format, x, directions, in_kernel=True) for part, (x, directions) in loaded]
    for field, codes in layout.record.fields(encoded):
        records[field.rows, :] = pack(field, transposed(codes))
    for row, words in layout.record.scale_words(encoded):
        records[row : row + 1, :] = transposed(spread(words, jnp.empty((len(words), KERNEL_TILE))))[:1]

"""Encodes a call's tokens into tiles of their own, in the order of its list.

A grid step takes up to 128 vectors: a tile of one head, or in a short call all the tokens of several heads.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jkv.arrays import ceil_div, largest_divisor
from jkv.backends.interface import Call
from jkv.backends.pallas import KERNEL_TILE
from jkv.backends.tpu.memory import vmem_limit
from jkv.backends.tpu.products import rotation, rotation_matrix
from jkv.backends.tpu.tiles import SUBLANES, pack
from jkv.cache.layout import Layout
from jkv.cache.storage import Storage
from jkv.encodings.base import spread
from jkv.spec import format
from jkv.spec.basis import Basis


def encode(storage: Storage, call: Call) -> Array:
    """`[tiles, heads, words, 1, 128]`, like a cache's."""
    layout, record, tiles = storage.layout, storage.layout.record, ceil_div(call.size, KERNEL_TILE)
    run = min(ceil_div(call.size, SUBLANES) * SUBLANES, KERNEL_TILE)  # a head's tokens in a step
    heads = largest_divisor(storage.heads, KERNEL_TILE // run)

    def by_step(x: Array, each: int) -> Array:
        """From `[tokens, heads, dim]` to `[groups of heads, tiles, vectors, dim]`, with `each` tokens in a tile."""
        x = jnp.pad(x, ((0, tiles * each - len(x)), (0, 0), (0, 0))).reshape(tiles, each, -1, heads, x.shape[-1])
        return x.transpose(2, 0, 3, 1, 4).reshape(-1, tiles, heads * each, x.shape[-1])

    # A tile needs only one calibration if it is all one row's, or a pool's, whose rows share theirs.
    is_shared = heads == 1 and bool(layout.page_size or (call.width and call.width % KERNEL_TILE == 0))
    rows = call.per_token(call.segments.row_numbers)[:: KERNEL_TILE if is_shared else 1]

    def statistics(basis: Basis) -> Any:
        """Those that the encoder reads."""
        read = basis.calibration and dataclasses.replace(basis.calibration, query_axes=basis.harmful[1:])
        return jax.tree.map(lambda x: by_step(x.at[rows].get(mode="clip"), 1 if is_shared else run), read)

    tokens, matrices = record.rounded(call.tokens), list(map(rotation_matrix, record.parts))
    vectors = [(by_step(x, run), statistics(part.basis(storage.calibration))) for part, x in zip(record.parts, tokens)]

    def kernel(vectors: list[Any], matrices: list[Any], out: Any, records: Any) -> None:
        _encode(layout, vectors, matrices, records)
        for head in range(heads):
            out[head, :, 0, :] = pltpu.roll(records[...], KERNEL_TILE - head * run, 1) if head else records[...]

    shape = (record.words, 1, KERNEL_TILE)
    return pl.pallas_call(
        kernel,
        grid=(storage.heads // heads, tiles),
        in_specs=[
            jax.tree.map(lambda x: pl.BlockSpec((None, None, *x.shape[2:]), lambda *at: (*at, 0, 0)), vectors),
            jax.tree.map(lambda x: pl.BlockSpec(x.shape, lambda *_: (0, 0)), matrices),
        ],
        out_specs=pl.BlockSpec((None, heads, *shape), lambda group, tile: (tile, group, 0, 0, 0)),
        out_shape=jax.ShapeDtypeStruct((tiles, storage.heads, *shape), jnp.int32),
        scratch_shapes=[pltpu.VMEM((record.words, KERNEL_TILE), jnp.int32)],
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",) * 2, vmem_limit_bytes=vmem_limit()),
        name="jkv_encode",
    )(vectors, matrices)


def _encode(layout: Layout, vectors: list[Any], matrices: list[Any], records: Any) -> None:
    def transposed(x: Array) -> Array:
        missing = KERNEL_TILE - len(x)
        return (jnp.concatenate([x, jnp.zeros((missing, x.shape[1]), x.dtype)]) if missing else x).T

    encoded = []
    for part, own, matrix in zip(layout.record.parts, vectors, matrices):
        x, calibration = jax.tree.map(lambda ref, shape=own[0].shape: jnp.broadcast_to(ref[...], shape), own)
        basis = Basis(part.format, calibration, rotation(matrix))
        directions = [basis.query(each)[0] for each in basis.harmful]
        encoded.append(format.encode(part.format, basis.enter(x), directions, in_kernel=True))
    for field, codes in layout.record.fields(encoded):
        records[field.rows, :] = pack(field, transposed(codes))
    for row, words in layout.record.scale_words(encoded):
        records[row : row + 1, :] = transposed(spread(words, jnp.empty((len(words), KERNEL_TILE))))[:1]

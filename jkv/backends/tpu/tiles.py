"""Packing and unpacking in vector registers, with vectors along sublanes and tokens along lanes."""

import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jkv.backends.pallas import is_interpreted
from jkv.cache.layout import Layout
from jkv.cache.record import Field, Part, Parts
from jkv.encodings.base import Encoded
from jkv.spec.format import decode

SUBLANES = 8


def as_tiles(codes: Array) -> Array:
    """With one axis of tiles, which their ids index."""
    return codes.reshape(-1, *codes.shape[-4:])


def words_at(tiles: Any, *index: Any) -> Any:
    """A reference to `tiles[*index, 0, :]`. Without the unit axis a load takes eight rows at once, and not one."""
    if is_interpreted():  # the interpreter cannot reshape a reference
        return tiles.at[(*index, 0, slice(None))]
    return tiles.reshape(*tiles.shape[:-2], tiles.shape[-1]).at[(*index, slice(None))]


def planes(field: Field, words: Array, count: int, extract: Any) -> Array:
    """`extract(words, plane)` for the first `count` planes or more, one below the other."""
    # Repeating the words until they fill whole registers keeps the shifts and the joins aligned.
    copies = min(SUBLANES // math.gcd(field.words, SUBLANES), count)
    first_plane: Any = 0
    if copies > 1:
        words = jnp.concatenate([words] * copies)
        row = lax.broadcasted_iota(jnp.int32, words.shape, 0)
        first_plane = sum((row >= i * field.words).astype(jnp.int32) for i in range(1, copies))
    return jnp.concatenate([extract(words, first_plane + plane) for plane in range(0, count, copies)])


def pack(field: Field, codes: Array) -> Array:
    if missing := field.planes * field.words - field.dim:
        codes = jnp.concatenate([codes, jnp.zeros((missing, codes.shape[1]), jnp.int32)])
    deposits = (field.deposit(codes[i * field.words : (i + 1) * field.words], i) for i in range(field.planes))
    return functools.reduce(operator.or_, deposits)


def load(part: Part, rows: Any) -> Encoded:
    """`rows(slice)` gives those words of a tile, or of several side by side."""

    def unpack(field: Field) -> Array:
        return planes(field, rows(field.rows), field.planes, field.extract)[: field.dim]

    return part.load(unpack, lambda i: rows(slice(i, i + 1))[0])


def read(layout: Layout, codes: Array, tiles: Array) -> Parts:
    parts, heads, codes = layout.record.parts, codes.shape[-4], as_tiles(codes)

    def kernel(_: Any, tile: Any, *outputs: Any) -> None:
        for part, out in zip(parts, outputs):
            out[...] = decode(part.format, load(part, lambda rows: tile[rows, 0, :]), 0)

    decoded = pl.pallas_call(
        kernel,
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(len(tiles), heads),
            in_specs=[pl.BlockSpec((None, None, *codes.shape[2:]), lambda i, h, ids: (ids[i], h, 0, 0, 0))],
            out_specs=[
                pl.BlockSpec((None, None, part.dim, layout.tile), lambda i, h, _: (i, h, 0, 0)) for part in parts
            ],
        ),
        out_shape=[jax.ShapeDtypeStruct((len(tiles), heads, part.dim, layout.tile), jnp.float32) for part in parts],
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel")),
        name="jkv_read",
    )(tiles, codes)
    return tuple(x.swapaxes(-1, -2) for x in decoded)

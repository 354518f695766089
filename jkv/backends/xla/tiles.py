"""Moves records into and out of the tiles. Their leading axes stay unmerged: on a CPU, a reshape copies the cache."""

import jax.numpy as jnp
from jax import Array, lax

from jkv.arrays import unraveled
from jkv.encodings.base import Encoded
from jkv.format import decode
from jkv.state.addressing import rows_of
from jkv.state.cache import KVCache
from jkv.state.layout import Layout
from jkv.state.record import Part, Parts

# Slices fuse into the unpacking, as a gather does not, but each is an operation to compile.
_MOST_SLICES = 4


def load(part: Part, codes: Array, tiles: Array, live: Array | None = None) -> Encoded:
    """One part of some tiles, with codes `[tiles, heads, dim, tile]`. Lanes that are not `live` hold zeros."""

    def rows(first: int, count: int) -> Array:
        sizes = (*[1] * (codes.ndim - 4), codes.shape[-4], count, 1, codes.shape[-1])
        corners = _corners(codes, tiles, first, 0)
        if len(tiles) <= _MOST_SLICES:
            words = jnp.stack([lax.dynamic_slice(codes, list(corner), sizes) for corner in corners.view("uint32")])
        else:
            axes = lax.GatherDimensionNumbers(tuple(range(1, codes.ndim + 1)), (), tuple(range(codes.ndim)))
            words = lax.gather(codes, corners, axes, sizes, mode="promise_in_bounds")
        words = words.reshape(len(tiles), -1, count, codes.shape[-1])
        return words if live is None else jnp.where(live, words, 0)

    return part.load(lambda field: field.unpack(rows(field.row, field.words)), lambda row: rows(row, 1)[:, :, 0])


def read(layout: Layout, codes: Array, tiles: Array) -> Parts:
    return tuple(decode(part.format, load(part, codes, tiles), -2).swapaxes(-1, -2) for part in layout.record.parts)


def store(cache: KVCache, encoded: list[Encoded], positions: Array) -> Array:
    """The codes, with a record at each position."""
    codes, records = cache._codes, cache._layout.record.pack(encoded)
    tiles = rows_of(cache).all().target(positions, positions.max(1, keepdims=True))
    lanes = positions % cache._layout.tile
    columns = records.reshape(-1, *[1] * (codes.ndim - 4), *records.shape[2:], 1, 1)
    axes = lax.ScatterDimensionNumbers(tuple(range(1, codes.ndim + 1)), (), tuple(range(codes.ndim)))
    return lax.scatter(codes, _corners(codes, tiles.ravel(), 0, lanes.ravel()), columns, axes, mode="drop")


def _corners(codes: Array, tiles: Array, word: int, lanes: Array | int) -> Array:
    """Every axis is indexed, in order: given less, XLA transposes the whole array around a scatter."""
    zeros = jnp.zeros_like(tiles)
    return jnp.stack([*unraveled(tiles, codes.shape[:-4]), zeros, zeros + word, zeros, zeros + lanes], -1)

"""Moves records into and out of the tiles."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jkv.backends.interface import Writes
from jkv.encodings.base import Encoded
from jkv.format import decode
from jkv.state.cache import Tokens
from jkv.state.layout import Layout
from jkv.state.record import Field, Part

# Slices fuse into the unpacking, as a gather does not, but each is an operation to compile.
_MOST_SLICES = 4


@dataclasses.dataclass(frozen=True)
class Block:
    """The keys or the values of some tiles, with zeros in the lanes that are not `live`."""

    part: Part
    codes: Array
    tiles: Array
    live: Array | None = None

    def words(self, field: Field) -> Array:
        """`[tiles, heads, words, tile]`."""
        return self._rows(field.row, field.words)

    def scales(self) -> list[Array]:
        return self.part.load_scales(self._row)

    def unpacked(self) -> Encoded:
        """With codes `[tiles, heads, dim, tile]`."""
        return self.part.load(lambda field: field.unpack(self.words(field)), self._row)

    def _row(self, index: int) -> Array:
        return self._rows(index, 1)[:, :, 0]

    def _rows(self, first: int, count: int) -> Array:
        codes, tiles, zero = self.codes, self.tiles, np.uint32(0)
        sizes = (1, codes.shape[1], count, 1, codes.shape[-1])
        if len(tiles) <= _MOST_SLICES:
            corners = [(tile, zero, zero + first, zero, zero) for tile in tiles.view("uint32")]
            words = jnp.concatenate([lax.dynamic_slice(codes, corner, sizes) for corner in corners])[:, :, :, 0]
        else:
            starts = jnp.stack([tiles, jnp.zeros_like(tiles), jnp.full_like(tiles, first)], -1)
            axes = lax.GatherDimensionNumbers((1, 2, 3), (0, 3), (0, 1, 2))
            words = lax.gather(codes, starts, axes, sizes, mode="promise_in_bounds")
        return words if self.live is None else jnp.where(self.live, words, 0)


def read(layout: Layout, codes: Array, tiles: Array) -> Tokens:
    parts = (layout.record.keys, layout.record.values)
    return Tokens(*(decode(part.format, Block(part, codes, tiles).unpacked(), -2).swapaxes(-1, -2) for part in parts))


def write(layout: Layout, codes: Array, writes: Writes) -> Array:
    record = layout.record
    records = record.pack(record.keys.encode(writes.keys, writes.direction), record.values.encode(writes.values))
    lanes = (writes.start[:, None] + jnp.arange(writes.tiles.shape[1], dtype=jnp.int32)) % layout.tile
    zeros = jnp.zeros_like(lanes)
    # Every axis is indexed, in order: given less, XLA transposes the whole array around the scatter.
    corners = jnp.stack([writes.tiles, zeros, zeros, zeros, lanes], -1).reshape(-1, 5)
    columns = records.reshape(-1, 1, *records.shape[2:], 1, 1)
    axes = lax.ScatterDimensionNumbers((1, 2, 3, 4, 5), (), (0, 1, 2, 3, 4))
    return lax.scatter(codes, corners, columns, axes, mode="drop")

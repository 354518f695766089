"""Decode-on-read: one thread block for each half tile and head."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jkv.backends.base import one_by_one
from jkv.backends.gpu import chip, compat
from jkv.backends.gpu.matrices import ROWS
from jkv.backends.gpu.tiles import HalfTile, as_rows
from jkv.cache.layout import Layout
from jkv.cache.record import Parts
from jkv.spec.format import decode


@one_by_one
def read(layout: Layout, codes: Array, tiles: Array) -> Parts:
    record, heads = layout.record, codes.shape[-4]

    def body(inputs: Any, outputs: Any, _: tuple) -> None:
        (codes, tiles), (i, head, half) = inputs, map(lax.axis_index, ("tile", "head", "half"))
        tile = HalfTile.of_codes(record, codes, tiles[i] * heads + head, half)
        for part, out in zip(record.parts, outputs):
            compat.store(out.at[i, head, pl.ds(half * ROWS, ROWS)], decode(part.format, tile.load(part)))

    grid = {"half": layout.tile // ROWS, "head": heads, "tile": len(tiles)}
    shapes = (jax.ShapeDtypeStruct((len(tiles), heads, layout.tile, part.dim), jnp.float32) for part in record.parts)
    return chip.launch("jkv_read", grid, body, (as_rows(codes), tiles), tuple(shapes))

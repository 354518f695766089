"""Decode-on-read: one thread block for each half tile and head."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jkv.backends.gpu import chip, compat
from jkv.backends.gpu.matrices import ROWS
from jkv.backends.gpu.tiles import HalfTile, as_rows
from jkv.cache.layout import Layout
from jkv.cache.record import Parts
from jkv.spec.format import decode


def read(layout: Layout, codes: Array, tiles: Array) -> Parts:
    record, heads, (rows, ids) = layout.record, codes.shape[-4], map(jax.new_ref, (as_rows(codes), tiles))

    def body(i: Array, head: Array, half: Array, outputs: Any, _: tuple) -> None:
        tile = HalfTile.of_codes(record, rows, ids[i] * heads + head, half)
        for part, out in zip(record.parts, outputs):
            compat.store(out.at[i, head, pl.ds(half * ROWS, ROWS)], decode(part.format, tile.load(part)))

    shapes = (jax.ShapeDtypeStruct((len(tiles), heads, layout.tile, part.dim), jnp.float32) for part in record.parts)
    return chip.launch("jkv_read", (len(tiles), heads, layout.tile // ROWS), body, tuple(shapes))

"""Decode-on-read: one grid step for each tile and head."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jkv.backends.tpu.tiles import as_tiles, load
from jkv.cache.layout import Layout
from jkv.cache.record import Parts
from jkv.spec.format import decode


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

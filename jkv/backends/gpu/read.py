"""Decode-on-read: one thread block for each half tile and head."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jkv.backends.gpu import compat, tiles
from jkv.backends.gpu.tiles import ROWS, SharedTile
from jkv.backends.interface import one_by_one
from jkv.format import decode
from jkv.state.cache import Tokens
from jkv.state.layout import Layout


@one_by_one
def read(layout: Layout, codes: Array, ids: Array) -> Tokens:
    record, heads = layout.record, codes.shape[1]
    parts = (record.keys, record.values)

    def body(codes: Any, ids: Any, keys: Any, values: Any, buffers: list[Any], barrier: Any) -> None:
        i, head, lane = lax.axis_index("tile"), lax.axis_index("head"), lax.axis_index("half") * ROWS
        shared = SharedTile(record, buffers)
        shared.fetch(codes, ids[i] * heads + head, lane, barrier)
        plgpu.barrier_wait(barrier)
        for part, out in zip(parts, (keys, values)):
            compat.store(out.at[i, head, pl.ds(lane, ROWS)], decode(part.format, shared.load(part)))

    run = tiles.kernel(
        body,
        "jkv_read",
        {"half": layout.tile // ROWS, "head": heads, "tile": len(ids)},
        out_type=[jax.ShapeDtypeStruct((len(ids), heads, layout.tile, part.dim), jnp.float32) for part in parts],
        scratch_types=[tiles.buffers(record, ROWS), tiles.barrier(record)],
    )
    return Tokens(*run(tiles.as_rows(codes), ids))

"""Decode-on-read: one thread block for each half tile and head."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jkv.backends.base import one_by_one
from jkv.backends.gpu import compat, tiles
from jkv.backends.gpu.tiles import ROWS, SharedTile
from jkv.format import decode
from jkv.state.layout import Layout
from jkv.state.record import Parts


@one_by_one
def read(layout: Layout, codes: Array, ids: Array) -> Parts:
    record, heads = layout.record, codes.shape[-4]
    parts = record.parts

    def body(codes: Any, ids: Any, *refs: Any) -> None:
        *outputs, buffers, barrier = refs
        i, head, lane = lax.axis_index("tile"), lax.axis_index("head"), lax.axis_index("half") * ROWS
        shared = SharedTile(record, buffers)
        shared.fetch(codes, ids[i] * heads + head, lane, barrier)
        plgpu.barrier_wait(barrier)
        for part, out in zip(parts, outputs):
            compat.store(out.at[i, head, pl.ds(lane, ROWS)], decode(part.format, shared.load(part)))

    run = tiles.kernel(
        body,
        "jkv_read",
        {"half": layout.tile // ROWS, "head": heads, "tile": len(ids)},
        out_type=[jax.ShapeDtypeStruct((len(ids), heads, layout.tile, part.dim), jnp.float32) for part in parts],
        scratch_types=[tiles.buffers(record, ROWS), tiles.barrier(record)],
    )
    return tuple(run(tiles.as_rows(codes), ids))

"""Encode-and-write in place: a thread block updates the half tiles that one row and head's tokens land in."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jkv.backends.base import one_by_one
from jkv.backends.gpu import tiles
from jkv.backends.gpu.tiles import MATRIX, PER_COLUMN, ROWS, SharedTile
from jkv.backends.interface import Writes
from jkv.backends.pallas import KERNEL_TILE, landings
from jkv.format import encode
from jkv.state.layout import Layout

_SHORT = 8


@one_by_one
def write(layout: Layout, codes: Array, writes: Writes) -> Array:
    (batch, tokens, heads, _), bases = writes.tokens[0].shape, writes.bases(layout)
    # The token for lane i goes in row i % period, and the kernel repeats the rows to fill its lanes.
    period = _SHORT if tokens <= _SHORT else KERNEL_TILE
    source = jnp.minimum((jnp.arange(period) - writes.start[:, None]) % period, tokens - 1)
    inputs = [
        jnp.take_along_axis(basis.enter(x), source[..., None, None], 1).swapaxes(1, 2)
        for basis, x in zip(bases, writes.tokens)
    ]
    copies = ROWS // min(period, ROWS)

    ref = jax.new_ref(tiles.as_rows(codes))
    tiles.kernel(
        functools.partial(_kernel, layout, ref),
        "jkv_write",
        {"head": heads, "row": batch},
        out_type=(),
        scratch_types=[
            [plgpu.SMEM((ROWS, x.shape[-1]), jnp.float32) for x in inputs],
            tiles.buffers(layout.record, ROWS),
            tiles.barrier(layout.record, extra=len(inputs) * copies),
        ],
    )(landings(writes), inputs, [basis.directions for basis in bases])
    return jax.freeze(ref).reshape(codes.shape)


def _kernel(layout: Layout, codes: Any, targets: Any, inputs: list[Any], directions: Any, *scratch: Any) -> None:
    staged, buffers, barrier = scratch
    record, shared = layout.record, SharedTile(layout.record, buffers)
    row, head = lax.axis_index("row"), lax.axis_index("head")
    _, heads, period, _ = inputs[0].shape

    def update(index: Array, lane: Array, low: Array, high: Array) -> None:
        shared.fetch(codes, index, lane, barrier)
        size = min(period, ROWS)
        for source, buffer in zip(inputs, staged):
            for i in range(0, ROWS, size):
                rows = source.at[row, head, pl.ds(lax.rem(lane, period), size)]
                plgpu.copy_gmem_to_smem(rows, buffer.at[pl.ds(i, size)], barrier)
        plgpu.barrier_wait(barrier)

        lanes = tiles.iota((ROWS, tiles.COLUMNS), 0).max(1) + lane
        fresh = ((lanes >= low) & (lanes < high)).astype(jnp.int32)
        encoded = []
        for part, buffer, along in zip(record.parts, staged, directions):
            along = [
                tiles.down(plgpu.load(x.at[row, 0, head], layout=PER_COLUMN, optimized=False), ROWS) for x in along
            ]
            encoded.append(encode(part.format, plgpu.load(buffer, layout=MATRIX), along, in_kernel=True))
            for field in part.fields:
                shared.store(field, encoded[-1].codes, fresh)
        for word, words in record.scale_words(encoded):
            shared.set_row(word, words, fresh != 0)
        shared.flush(codes, index, lane)

    # In order, since both landings may be the same tile of a short ring.
    @pl.loop(0, 4)
    def land(i: Array) -> None:
        tile, low, high = (targets[row, lax.div(i, 2), j] for j in range(3))
        lane = lax.rem(i, 2) * ROWS
        touched = jnp.maximum(low, lane) < jnp.minimum(high, lane + ROWS)
        pl.when(touched)(lambda: update(tile * heads + head, lane, low, high))

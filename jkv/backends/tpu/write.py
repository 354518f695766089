"""Encode-and-write in place.

A grid step encodes 128 vectors at once, whichever rows and heads they belong to, so that a decode
step keeps every lane busy. Each run of tokens of one row and head is then rotated to its lanes and
merged into the one or two tiles that it lands in.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jkv.backends.base import one_by_one
from jkv.backends.interface import Writes
from jkv.backends.pallas import KERNEL_TILE, landings
from jkv.backends.tpu.tiles import as_tiles, pack
from jkv.encodings.base import spread
from jkv.format import encode
from jkv.state.layout import Layout

_BUFFER_BYTES = 4 * 2**20


def prepare(layout: Layout, codes: Array, writes: Writes) -> tuple[Array, list[list[Array]], list[Any]]:
    """For `encode_and_store`: the targets, each part's vectors and its heads' directions, and the scratch memory."""
    tokens = writes.tiles.shape[1]
    run = pl.next_power_of_2(tokens)

    def vectors(x: Array, run: int = 1) -> Array:
        x = jnp.pad(x.swapaxes(1, 2), ((0, 0), (0, 0), (0, run - x.shape[1]), (0, 0))).reshape(-1, x.shape[-1])
        return jnp.pad(x, ((0, -len(x) % KERNEL_TILE), (0, 0)))

    inputs = [
        [vectors(basis.enter(x), run), *map(vectors, basis.directions)]
        for basis, x in zip(writes.bases(layout), writes.tokens)
    ]
    tile_shape = codes.shape[-3:]
    in_flight = max(1, min(KERNEL_TILE // run, _BUFFER_BYTES // (4 * tile_shape[0] * KERNEL_TILE)))
    records, buffers = (tile_shape[0], KERNEL_TILE), (in_flight, *tile_shape)
    scratch = [pltpu.VMEM(records, jnp.int32), pltpu.VMEM(buffers, jnp.int32), pltpu.SemaphoreType.DMA((in_flight,))]
    return landings(writes).ravel(), inputs, scratch


@one_by_one
def write(layout: Layout, codes: Array, writes: Writes) -> Array:
    targets, inputs, scratch = prepare(layout, codes, writes)
    run = pl.next_power_of_2(writes.tiles.shape[1])

    def kernel(targets: Any, _: Any, inputs: list[Any], codes: Any, *scratch: Any) -> None:
        encode_and_store(layout, run, pl.program_id(0), targets, inputs, codes, scratch)

    def block(x: Array, steps: int) -> pl.BlockSpec:
        return pl.BlockSpec((KERNEL_TILE, x.shape[1]), lambda i, _: (lax.div(i, steps), 0))

    return pl.pallas_call(
        kernel,
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(len(inputs[0][0]) // KERNEL_TILE,),
            in_specs=[
                pl.BlockSpec(memory_space=pl.ANY),
                [[block(x, 1), *(block(each, run) for each in directions)] for x, *directions in inputs],
            ],
            out_specs=pl.BlockSpec(memory_space=pl.ANY),
            scratch_shapes=scratch,
        ),
        out_shape=jax.ShapeDtypeStruct(as_tiles(codes).shape, codes.dtype),
        input_output_aliases={1: 0},
        name="jkv_write",
    )(targets, as_tiles(codes), inputs).reshape(codes.shape)


def _for_each_vector(directions: Array, run: int, step: Array) -> Array:
    """One step's share of 128 rows and heads, each repeated for its run. A product does that without a shuffle."""
    if run == 1:
        return directions
    vector, owner = (lax.broadcasted_iota(jnp.int32, (KERNEL_TILE, KERNEL_TILE), axis) for axis in (0, 1))
    owns = owner == (vector + lax.rem(step, run) * KERNEL_TILE) >> run.bit_length() - 1
    return jnp.dot(jnp.where(owns, 1.0, 0.0).astype(jnp.float32), directions, precision="highest")


def _encode(layout: Layout, run: int, step: Array, inputs: list[Any], records: Any) -> None:
    record = layout.record
    encoded = [
        encode(part.format, x[...], [_for_each_vector(ref[...], run, step) for ref in directions], in_kernel=True)
        for part, (x, *directions) in zip(record.parts, inputs)
    ]
    for field, codes in record.fields(encoded):
        records[field.rows, :] = pack(field, codes.T)
    for row, words in record.scale_words(encoded):
        records[row : row + 1, :] = spread(words, jnp.empty((KERNEL_TILE, KERNEL_TILE))).T[:1]


def encode_and_store(
    layout: Layout, run: int, step: Array, targets: Any, inputs: list[Any], codes: Any, scratch: Any
) -> None:
    """Writes the `step`-th 128 vectors, which come in runs of `run` for each row and head."""
    batch = targets.shape[0] // 8
    records, buffers, semaphores = scratch
    _encode(layout, run, step, inputs, records)
    heads, in_flight = codes.shape[1], buffers.shape[0]
    first = step * (KERNEL_TILE // run)
    end = jnp.minimum(first + KERNEL_TILE // run, batch * heads)
    lanes = lax.broadcasted_iota(jnp.int32, records.shape, 1)

    def land(side: int, wave: Array) -> None:
        """Updates, for a wave of runs, the first or the second tile of each."""
        base = first + wave * in_flight

        def each(action: Callable[..., None]) -> None:
            @pl.loop(base, jnp.minimum(base + in_flight, end))
            def _(index: Array) -> None:
                row, slot = lax.div(index, heads), index - base
                tile, low, high, start = (targets[(row * 2 + side) * 4 + i] for i in range(4))
                stored, buffer = codes.at[tile, lax.rem(index, heads)], buffers.at[slot]
                fetch = functools.partial(pltpu.make_async_copy, stored, buffer, semaphores.at[slot])
                store = functools.partial(pltpu.make_async_copy, buffer, stored, semaphores.at[slot])
                shift = (start - (index - first) * run) & (KERNEL_TILE - 1)
                pl.when(low < high)(lambda: action(fetch, store, buffer, (lanes >= low) & (lanes < high), shift))

        def merge(fetch: Any, store: Any, buffer: Any, fresh: Array, shift: Array) -> None:
            fetch().wait()
            buffer[:, 0, :] = jnp.where(fresh, pltpu.roll(records[...], shift, 1), buffer[:, 0, :])
            store().start()

        each(lambda fetch, *_: fetch().start())
        each(merge)
        each(lambda _, store, *__: store().wait())

    for side in range(1 if run == 1 else 2):
        pl.loop(0, pl.cdiv(end - first, in_flight))(functools.partial(land, side))

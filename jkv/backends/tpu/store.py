"""Moves a call's encoded tokens into the cache, in place.

A grid step takes one of the call's tiles. Each segment's piece of tokens in it is rolled to its lanes, and merged into
the one or two tiles of the cache that it lands in. Steps go in order, so a ring ends with its newest tokens.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jkv.arrays import largest_divisor, run_of
from jkv.backends import learn
from jkv.backends.interface import Call
from jkv.backends.pallas import KERNEL_TILE
from jkv.backends.tpu.encode import NewTokens
from jkv.backends.tpu.grid import vmem_limit
from jkv.backends.tpu.tiles import as_tiles, words_at
from jkv.cache import exact
from jkv.cache.storage import Storage

_BUFFER_BYTES = 4 * 2**20
_LEAST_IN_FLIGHT = 4  # pieces


class _Pieces(NamedTuple):
    """In the order of the call's tokens. Some are empty."""

    lane: Any  # of the first token, in the call's tile
    slot: Any
    size: Any
    first_tile: Any  # in the cache; -1 if there is none
    last_tile: Any


def store(storage: Storage, call: Call, new: NewTokens) -> Storage:
    codes = _launch(storage.codes, new.records, *_pieces(storage, call, len(new.records)), may_cross=call.most > 1)
    return storage._replace(codes=codes).on_rows(call.segments.rows, functools.partial(_copy_and_count, call, new))[1]


def _copy_and_count(call: Call, new: NewTokens, storage: Storage) -> tuple[None, Storage]:
    """In XLA. Only a segment's first tokens, and its last, can get exact copies."""
    layout, segments, buffers = storage.layout, call.segments, []
    storage = learn.record(storage, call, new.learned, functools.partial(new.decoded, layout, call.size))
    for buffer in storage.buffers:
        index = jnp.arange(count := min(exact.cell_count(buffer), call.most), dtype=jnp.int32)[None]
        index += 0 if isinstance(buffer, exact.First) else segments.counts[:, None] - count
        tokens = layout.record.rounded(call.at(call.tokens, index))
        buffers.append(exact.write(storage.rows, buffer, tokens, call.slots_at(index)))
    return None, storage.after_write(storage.codes, buffers, storage.rows.counters.after(layout, segments.last))


def _pieces(storage: Storage, call: Call, tiles: int) -> tuple[_Pieces, Array]:
    """Also gives where the pieces of each of the call's tiles begin."""
    starts = call.segments.starts
    # A piece's index is that of its tile plus that of its segment, so none of them collide.
    count, indices = tiles + len(starts), jnp.arange(len(starts), dtype=jnp.int32)
    members = jnp.maximum(run_of(starts // KERNEL_TILE + indices, count), 0)
    tile, segment = jnp.arange(count, dtype=jnp.int32) - members, call.segments.at(members)
    start = jnp.maximum(segment.starts, tile * KERNEL_TILE)
    size = jnp.minimum(segment.starts + segment.counts, (tile + 1) * KERNEL_TILE) - start
    slot, row = segment.first + start - segment.starts, storage.rows.at(segment.rows)
    targets = (jnp.where(size > 0, row.tile(jnp.maximum(x, 0) // KERNEL_TILE), -1) for x in (slot, slot + size - 1))
    return _Pieces(start % KERNEL_TILE, slot, size, *targets), run_of(tile + 1, tiles + 1) + 1


def _launch(codes: Array, records: Array, pieces: _Pieces, bounds: Array, *, may_cross: bool) -> Array:
    tiles, all_heads, *shape = records.shape
    room = _BUFFER_BYTES // (4 * shape[0] * KERNEL_TILE)  # for tiles of one head
    heads = largest_divisor(all_heads, room // _LEAST_IN_FLIGHT)
    in_flight, in_hbm = max(1, min(room // heads, len(pieces.size))), pl.BlockSpec(memory_space=pl.ANY)

    def kernel(pieces: _Pieces, bounds: Any, _: Any, records: Any, codes: Any, buffers: Any, semaphores: Any) -> None:
        step, tile = _Step(pieces, records, codes, buffers, semaphores, pl.program_id(0) * heads), pl.program_id(1)
        # One after the other, since both may be the same tile of a short ring.
        for is_second in (False, True)[: 1 + may_cross]:
            land = functools.partial(step.land, is_second, bounds[tile + 1])
            pl.loop(bounds[tile], bounds[tile + 1], step=in_flight)(land)

    return pl.pallas_call(
        kernel,
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(all_heads // heads, tiles),
            in_specs=[in_hbm, pl.BlockSpec((None, heads, *shape), lambda group, tile, *_: (tile, group, 0, 0, 0))],
            out_specs=in_hbm,
            scratch_shapes=[pltpu.VMEM((in_flight, heads, *shape), jnp.int32), pltpu.SemaphoreType.DMA((in_flight,))],
        ),
        out_shape=jax.ShapeDtypeStruct(as_tiles(codes).shape, codes.dtype),
        input_output_aliases={len(pieces) + 1: 0},
        compiler_params=pltpu.CompilerParams(vmem_limit_bytes=vmem_limit()),
        name="jkv_store",
    )(pieces, bounds, as_tiles(codes), records).reshape(codes.shape)


@dataclasses.dataclass
class _Step:
    pieces: _Pieces
    records: Any
    codes: Any
    buffers: Any
    semaphores: Any
    first_head: Array

    def land(self, is_second: bool, end: Array, wave: Array) -> None:
        """Updates, for a wave of pieces, the first or the second tile of each."""
        in_flight, heads, words, *_ = self.buffers.shape
        lanes = lax.broadcasted_iota(jnp.int32, (words, KERNEL_TILE), 1)

        def each(action: Callable[..., None]) -> None:
            @pl.loop(wave, jnp.minimum(wave + in_flight, end))
            def _(index: Array) -> None:
                piece, seat = _Pieces(*(ref[index] for ref in self.pieces)), index - wave
                low = (piece.slot & (KERNEL_TILE - 1)) - is_second * KERNEL_TILE
                tile, high = piece.last_tile if is_second else piece.first_tile, low + piece.size
                stored = self.codes.at[jnp.maximum(tile, 0), pl.ds(self.first_head, heads)]
                buffer, semaphore = self.buffers.at[seat], self.semaphores.at[seat]
                fetch = functools.partial(pltpu.make_async_copy, stored, buffer, semaphore)
                put = functools.partial(pltpu.make_async_copy, buffer, stored, semaphore)
                shift = (low - piece.lane) & (KERNEL_TILE - 1)
                pl.when((tile >= 0) & (high > 0))(lambda: action(fetch, put, seat, low, high, shift))

        def merge(fetch: Any, put: Any, seat: Array, low: Array, high: Array, shift: Array) -> None:
            fetch().wait()

            @pl.loop(0, heads)
            def _(head: Array) -> None:
                old, new = words_at(self.buffers, seat, head, slice(None)), self.records[head, :, 0, :]
                old[...] = jnp.where((lanes >= low) & (lanes < high), pltpu.roll(new, shift, 1), old[...])

            put().start()

        each(lambda fetch, *_: fetch().start())
        each(merge)
        each(lambda _, put, *__: put().wait())

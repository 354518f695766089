"""Encode-and-write in place.

A grid step encodes up to 128 vectors at once, whichever rows and heads they belong to, so that a decode step keeps
every lane busy. Each run of tokens of one row and head is then rolled to its lanes and merged into the one or two
tiles that it lands in.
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

from jkv.arrays import ceil_div
from jkv.backends.base import one_by_one
from jkv.backends.pallas import KERNEL_TILE
from jkv.backends.tpu.memory import vmem_limit
from jkv.backends.tpu.products import rotation, rotation_matrix
from jkv.backends.tpu.tiles import SUBLANES, as_tiles, pack, words_at
from jkv.cache.layout import Layout
from jkv.cache.record import Parts
from jkv.cache.storage import Storage
from jkv.encodings.base import spread
from jkv.spec.basis import Basis
from jkv.spec.format import encode

_BUFFER_BYTES = 4 * 2**20


class _Landings(NamedTuple):
    """For each row, the slots of its first and last new token, and their tiles or -1."""

    first: Any
    last: Any
    first_tile: Any
    last_tile: Any


class _Scratch(NamedTuple):
    records: Any  # [words, vectors]
    tiles: Any
    semaphores: Any


def write(storage: Storage, tokens: Parts, slots: Array) -> Storage:
    tokens, row = storage.layout.record.rounded(tokens), storage.rows.all()
    ends = slots[:, 0], slots.max(1)
    landings = _Landings(*ends, *(row.target(end[:, None], ends[1][:, None])[:, 0] for end in ends))
    codes = _launch(storage.layout, storage.codes, landings, tokens, storage.calibration)
    return storage.finish_write(codes, tokens, slots)


@one_by_one
def _launch(layout: Layout, codes: Array, landings: _Landings, tokens: Parts, calibration: Any) -> Array:
    parts, run, tile_shape = layout.record.parts, pl.next_power_of_2(tokens[0].shape[1]), codes.shape[-3:]

    def flat(x: Array) -> Array:
        """From `[batch, heads, run, dim]`."""
        x = x.reshape(-1, x.shape[-1])
        return jnp.pad(x, ((0, -len(x) % SUBLANES), (0, 0)))

    def statistics(basis: Basis) -> Any:
        """For each vector, those that its encoder reads."""
        read = basis.calibration and dataclasses.replace(basis.calibration, query_axes=basis.harmful[1:])
        return jax.tree.map(lambda y: flat(y.repeat(run, 1)), read)

    padding = ((0, 0), (0, 0), (0, run - tokens[0].shape[1]), (0, 0))
    vectors = [
        (flat(jnp.pad(x.swapaxes(1, 2), padding)), statistics(part.basis(calibration)))
        for part, x in zip(parts, tokens)
    ]
    count, matrices = len(vectors[0][0]), list(map(rotation_matrix, parts))
    in_flight = max(1, min(KERNEL_TILE // run, _BUFFER_BYTES // (4 * tile_shape[0] * KERNEL_TILE)))

    def kernel(landings: _Landings, _: Any, vectors: list[Any], matrices: list[Any], codes: Any, scratch: Any) -> None:
        _encode(layout, vectors, matrices, scratch.records)
        _Step(landings, codes, scratch, run).store()

    in_hbm = pl.BlockSpec(memory_space=pl.ANY)
    return pl.pallas_call(
        kernel,
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(ceil_div(count, KERNEL_TILE),),
            in_specs=[
                in_hbm,
                jax.tree.map(
                    lambda x: pl.BlockSpec((min(count, KERNEL_TILE), x.shape[1]), lambda i, _: (i, 0)), vectors
                ),
                jax.tree.map(lambda x: pl.BlockSpec(x.shape, lambda *_: (0, 0)), matrices),
            ],
            out_specs=in_hbm,
            scratch_shapes=[
                _Scratch(
                    records=pltpu.VMEM((tile_shape[0], KERNEL_TILE), jnp.int32),
                    tiles=pltpu.VMEM((in_flight, *tile_shape), jnp.int32),
                    semaphores=pltpu.SemaphoreType.DMA((in_flight,)),
                )
            ],
        ),
        out_shape=jax.ShapeDtypeStruct(as_tiles(codes).shape, codes.dtype),
        input_output_aliases={len(landings): 0},
        compiler_params=pltpu.CompilerParams(vmem_limit_bytes=vmem_limit()),
        name="jkv_write",
    )(landings, as_tiles(codes), vectors, matrices).reshape(codes.shape)


def _encode(layout: Layout, vectors: list[Any], matrices: list[Any], records: Any) -> None:
    def transposed(x: Array) -> Array:
        missing = KERNEL_TILE - len(x)
        return (jnp.concatenate([x, jnp.zeros((missing, x.shape[1]), x.dtype)]) if missing else x).T

    encoded = []
    for part, own, matrix in zip(layout.record.parts, vectors, matrices):
        x, calibration = jax.tree.map(lambda ref: ref[...], own)
        basis = Basis(part.format, calibration, rotation(matrix))
        directions = [basis.query(each)[0] for each in basis.harmful]
        encoded.append(encode(part.format, basis.enter(x), directions, in_kernel=True))
    for field, codes in layout.record.fields(encoded):
        records[field.rows, :] = pack(field, transposed(codes))
    for row, words in layout.record.scale_words(encoded):
        records[row : row + 1, :] = transposed(spread(words, jnp.empty((len(words), KERNEL_TILE))))[:1]


@dataclasses.dataclass
class _Step:
    """Stores one grid step's records, which come in runs of `run` for each row and head."""

    landings: _Landings
    codes: Any
    scratch: _Scratch
    run: int

    def store(self) -> None:
        runs = KERNEL_TILE // self.run
        first = pl.program_id(0) * runs
        end = jnp.minimum(first + runs, self.landings.first.shape[0] * self.codes.shape[1])
        # One after the other, since both may be the same tile of a short ring.
        for is_second in (False, True)[: self.run]:
            pl.loop(first, end, step=self.scratch.tiles.shape[0])(functools.partial(self._land, is_second, first, end))

    def _land(self, is_second: bool, first: Array, end: Array, wave: Array) -> None:
        """Updates, for a wave of runs, the first or the second tile of each."""
        (records, tiles, semaphores), heads = self.scratch, self.codes.shape[1]
        lanes = lax.broadcasted_iota(jnp.int32, records.shape, 1)

        def each(action: Callable[..., None]) -> None:
            @pl.loop(wave, jnp.minimum(wave + tiles.shape[0], end))
            def _(index: Array) -> None:
                own, seat = _Landings(*(ref[lax.div(index, heads)] for ref in self.landings)), index - wave
                start, tile = own.first & (KERNEL_TILE - 1), own.last_tile if is_second else own.first_tile
                low = start - is_second * KERNEL_TILE
                high = low + own.last - own.first + 1
                stored, buffer = self.codes.at[jnp.maximum(tile, 0), lax.rem(index, heads)], tiles.at[seat]
                fetch = functools.partial(pltpu.make_async_copy, stored, buffer, semaphores.at[seat])
                store = functools.partial(pltpu.make_async_copy, buffer, stored, semaphores.at[seat])
                shift = (start - (index - first) * self.run) & (KERNEL_TILE - 1)
                pl.when((tile >= 0) & (high > 0))(
                    lambda: action(
                        fetch, store, words_at(tiles, seat, slice(None)), (lanes >= low) & (lanes < high), shift
                    )
                )

        def merge(fetch: Any, store: Any, words: Any, fresh: Array, shift: Array) -> None:
            fetch().wait()
            words[...] = jnp.where(fresh, pltpu.roll(records[...], shift, 1), words[...])
            store().start()

        each(lambda fetch, *_: fetch().start())
        each(merge)
        each(lambda _, store, *__: store().wait())

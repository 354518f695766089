"""Brings half tiles from global memory to registers `[tokens, dim]`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jkv.backends.gpu.matrices import COLUMNS, MATRIX, PER_ROW, ROWS, TRANSPOSED, across, iota, join
from jkv.encodings.base import Encoded
from jkv.state.record import Field, Part, Record


def as_rows(codes: Array) -> Array:
    """Given a record axis, Mosaic tiles its copies by 8 words, whether or not 8 divides the record."""
    return codes.reshape(-1, codes.shape[-1])


def pieces(record: Record) -> list[slice]:
    """The runs of a record's rows that move together: every field, then the scales."""
    fields = [field.rows for part in record.parts for field in part.fields]
    return fields + [slice(fields[-1].stop, record.words)] * (fields[-1].stop < record.words)


@dataclasses.dataclass
class HalfTile:
    """64 tokens of one head, as a reference for each piece, in shared or in global memory."""

    record: Record
    refs: list[Any]

    @classmethod
    def of_codes(cls, record: Record, codes: Any, index: Any, half: Any) -> "HalfTile":
        """`codes` refers to `as_rows`, and `index` is `tile * heads + head`."""
        spans = (pl.ds(index * record.words + rows.start, rows.stop - rows.start) for rows in pieces(record))
        return cls(record, [codes.at[rows, pl.ds(half * ROWS, ROWS)] for rows in spans])

    def load(self, part: Part, live: Array | None = None) -> Encoded:
        """Codes `[tokens, dim]` and scales, zero for the tokens that are not `live`."""

        def row(index: int) -> Array:
            ref, own = self._find(index)
            words = plgpu.load(ref.at[own], layout=PER_ROW, optimized=False)
            return words if live is None else jnp.where(live != 0, words, 0)

        def unpack(field: Field) -> Array:
            if field.words % COLUMNS:
                return _unpack_narrow(field, functools.cache(row))
            ref = self._find(field.row)[0].transpose((1, 0))
            words = plgpu.layout_cast(plgpu.load(ref, layout=TRANSPOSED, optimized=False), MATRIX)
            words = words if live is None else words & across(-live, field.words)
            return join([field.extract(words, plane) for plane in range(field.planes)])[:, : field.dim]

        return part.load(unpack, row)

    def _find(self, row: int) -> tuple[Any, int]:
        return next((ref, row - rows.start) for rows, ref in zip(pieces(self.record), self.refs) if row < rows.stop)


def _unpack_narrow(field: Field, row: Callable[[int], Array]) -> Array:
    """Words that fill no whole block of columns are loaded row by row, and selected into place."""
    column = iota((ROWS, COLUMNS), 1)

    @functools.cache
    def words(first: int) -> Array:
        block = across(row(field.row + first), COLUMNS)
        for i in range(1, min(COLUMNS, field.words)):
            word = across(row(field.row + (first + i) % field.words), COLUMNS)
            block = jnp.where(lax.rem(column, field.words) == i, word, block)
        return block

    starts = (divmod(element, field.words) for element in range(0, field.dim, COLUMNS))
    return join([field.extract(words(word), plane + lax.div(column + word, field.words)) for plane, word in starts])


@dataclasses.dataclass
class Stream:
    """Half tiles in order, which TMA copies some stages ahead. Without stages, they are read where they lie."""

    source: Callable[[Any], HalfTile]
    steps: Array
    buffers: list[Any]  # for each piece, [stages, words, 64]
    barriers: Any

    @staticmethod
    def scratch(record: Record, stages: int) -> tuple[list[Any], Any]:
        """Its `buffers` and `barriers`."""
        buffers = [plgpu.SMEM((stages, rows.stop - rows.start, ROWS), jnp.int32) for rows in pieces(record)]
        return (buffers, plgpu.Barrier(num_arrivals=len(buffers), num_barriers=stages)) if stages else ([], None)

    def start(self) -> None:
        if self.buffers:
            pl.loop(0, jnp.minimum(self.steps, self._stages))(self._fetch)

    def wait(self, step: Array, record: Record) -> HalfTile:
        if not self.buffers:
            return self.source(step)
        plgpu.barrier_wait(self.barriers.at[lax.rem(step, self._stages)])
        return HalfTile(record, [ref.at[lax.rem(step, self._stages)] for ref in self.buffers])

    def release(self, step: Array) -> None:
        if self.buffers:
            pl.when(step + self._stages < self.steps)(lambda: self._fetch(step + self._stages))

    @property
    def _stages(self) -> int:
        return self.buffers[0].shape[0]

    def _fetch(self, step: Array) -> None:
        stage = lax.rem(step, self._stages)
        for window, ref in zip(self.source(step).refs, self.buffers):
            plgpu.copy_gmem_to_smem(window, ref.at[stage], self.barriers.at[stage])

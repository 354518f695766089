"""Brings half tiles from global memory to registers `[tokens, dim]`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jkv.backends.gpu import registers
from jkv.backends.gpu.matrices import COLUMNS, MATRIX, PER_ROW, ROWS, SINGLES, across, iota, join
from jkv.cache.record import Field, Part, Record
from jkv.encodings import Dense, Encoded, RotatedInt

_128 = 0x4300  # in bfloat16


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
        row = functools.cache(functools.partial(self._row, live))

        def unpack(field: Field) -> Array:
            if field.words % COLUMNS:
                return _unpack_narrow(field, row)
            words = self._words(field, live)
            return join([field.extract(words, plane) for plane in range(field.planes)])[:, : field.dim]

        return part.load(unpack, row)

    def levels(self, part: Part, live: Array | None = None) -> tuple[Array, Array | None]:
        """Levels `[tokens, dim]`, and each token's gain. A token that is not `live` adds nothing to a product."""
        encoding, dtype, (field, *more) = part.format.encoding, part.format.dtype, part.fields
        gain = encoding.gain(part.load_scales(functools.partial(self._row, live)))
        is_whole = not more and field.words % COLUMNS == 0
        if type(encoding) is Dense and dtype == jnp.bfloat16 and is_whole:
            return join([_as_bfloat16(half) for half in _halves(self._words(field, live))]), gain
        if type(encoding) is not RotatedInt:
            return encoding.levels(self.load(part, live), dtype, 1), gain
        # Stale integers are finite, so a gain of zero is enough.
        if not is_whole:
            return _from_integers(self.load(part).codes.astype(jnp.int16), 0, encoding.bits), gain
        halves, shifts = _halves(self._words(field, None)), range(0, 16, field.width)
        planes = [_from_integers(half, shift, field.width) for half in halves for shift in shifts]
        return join(planes)[:, : field.dim], gain

    def _row(self, live: Array | None, index: int) -> Array:
        ref, own = self._find(index)
        words = plgpu.load(ref.at[own], layout=PER_ROW, optimized=False)
        return words if live is None else jnp.where(live != 0, words, 0)

    def _words(self, field: Field, live: Array | None) -> Array:
        ref = self._find(field.row)[0].transpose((1, 0))
        words = registers.relabelled(plgpu.load(ref, layout=SINGLES, optimized=False), SINGLES, MATRIX)
        return words if live is None else words & across(-live, field.words)

    def _find(self, row: int) -> tuple[Any, int]:
        return next((ref, row - rows.start) for rows, ref in zip(pieces(self.record), self.refs) if row < rows.stop)


def _halves(words: Array) -> list[Array]:
    """As int16, of which a register holds two. So each later instruction serves two elements."""
    return [words.astype(jnp.int16), (words >> 16).astype(jnp.int16)]


def _as_bfloat16(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.bfloat16)


def _from_integers(halves: Array, shift: int, bits: int) -> Array:
    """The signed numbers at some bits of int16, in bfloat16. Put in the mantissa of 128, a number adds itself to it."""

    def in_128(mask: int, flips: int = 0) -> Array:
        base = plgpu.layout_cast(jnp.full(halves.shape, _128 | flips, jnp.int16), MATRIX)
        return _as_bfloat16(registers.flipped(base, halves, shift, mask, MATRIX))

    sign = 1 << bits - 1
    if bits == 8:  # the sign lands in the exponent, and makes 256
        return in_128(sign - 1) - in_128(sign)
    return in_128(2 * sign - 1, flips=sign) - (128 + sign)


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
            pl.loop(0, jnp.minimum(self.steps, self._stages))(lambda step: self._fetch(step, step))

    def fold(self, record: Record, add: Callable[[Array, HalfTile, Any], Any], total: Any) -> Any:
        """`total = add(step, tile, total)` for each half tile."""
        if not self.buffers:
            return lax.fori_loop(0, self.steps, lambda step, total: add(step, self.source(step), total), total)

        def turn(step: Array, carry: tuple[Array, Any]) -> tuple[Array, Any]:
            stage, total = carry
            plgpu.barrier_wait(self.barriers.at[stage])
            total = add(step, HalfTile(record, [ref.at[stage] for ref in self.buffers]), total)
            pl.when(step + self._stages < self.steps)(lambda: self._fetch(step + self._stages, stage))
            return jnp.where(stage + 1 < self._stages, stage + 1, 0), total

        return lax.fori_loop(0, self.steps, turn, (jnp.int32(0), total))[1]

    @property
    def _stages(self) -> int:
        return self.buffers[0].shape[0]

    def _fetch(self, step: Array, stage: Array) -> None:
        for window, ref in zip(self.source(step).refs, self.buffers):
            plgpu.copy_gmem_to_smem(window, ref.at[stage], self.barriers.at[stage])

"""Brings half tiles from global memory to registers `[tokens, dim]`, to attend to them or to read them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jkv.backends.gpu import chip, registers
from jkv.backends.gpu.matrices import COLUMNS, MATRIX, PER_ROW, ROWS, SINGLES, across, iota, join
from jkv.cache.layout import Layout
from jkv.cache.record import Field, Part, Parts, Record
from jkv.encodings import Dense, Encoded, RotatedInt
from jkv.spec.format import decode

_128 = 0x4300  # in bfloat16


def as_rows(codes: Array) -> Array:
    """Given a record axis, Mosaic tiles its copies by 8 words, whether or not 8 divides the record."""
    return codes.reshape(-1, codes.shape[-1])


@dataclasses.dataclass
class HalfTile:
    """64 tokens of one head, where they lie in global memory."""

    words: Callable[[int, int], Any]  # a reference to so many of a record's rows, from the first
    is_live: Any  # for the tokens' lanes: whether any query sees them

    @classmethod
    def of_codes(cls, record: Record, codes: Any, index: Any, lane: Any, is_live: Any = None) -> "HalfTile":
        """`codes` refers to `as_rows`, `index` is `tile * heads + head`, and the tokens begin at `lane`."""
        return cls(lambda row, count: codes.at[pl.ds(index * record.words + row, count), pl.ds(lane, ROWS)], is_live)

    def load(self, part: Part, is_cleared: bool = False) -> Encoded:
        """Codes `[tokens, dim]` and scales. If they are cleared, those of tokens that are not live are zero."""
        row = functools.cache(functools.partial(self._row, PER_ROW, is_cleared))

        def unpack(field: Field) -> Array:
            if field.words % COLUMNS:
                return _unpack_narrow(field, row)
            words = self._words(field, MATRIX, is_cleared)
            return join([field.extract(words, plane) for plane in range(field.planes)])[:, : field.dim]

        return part.load(unpack, row)

    def gain(self, part: Part, layout: Any) -> Array | None:
        return part.format.encoding.gain(part.load_scales(functools.partial(self._row, layout, False)))

    def levels(self, part: Part, is_cleared: bool) -> Array:
        if type(encoding := part.format.encoding) is RotatedInt:
            return _from_integers(self.load(part).codes.astype(jnp.int16), 0, encoding.bits, MATRIX)
        return encoding.levels(self.load(part, is_cleared), part.format.dtype, 1)

    def bfloat16_levels(self, part: Part, layout: Any, is_cleared: bool) -> Array | None:
        """The same, two to an instruction and in any layout; None if the format has no such way."""
        encoding, (field, *more) = part.format.encoding, part.fields
        if more or field.words % COLUMNS:
            return None
        if type(encoding) is Dense and part.format.dtype == jnp.bfloat16:
            return join([_as_bfloat16(half) for half in _halves(self._words(field, layout, is_cleared))])
        if type(encoding) is not RotatedInt:
            return None
        # Stale integers are finite, so they need no clearing.
        halves, shifts = _halves(self._words(field, layout, False)), range(0, 16, field.width)
        planes = [_from_integers(half, shift, field.width, layout) for half in halves for shift in shifts]
        return join(planes)[:, : field.dim]

    def _row(self, layout: Any, is_cleared: bool, index: int) -> Array:
        words = plgpu.load(self.words(index, 1).at[0], layout=layout, optimized=False)
        return jnp.where(self.is_live(iota((ROWS, COLUMNS), 0).max(1)), words, 0) if is_cleared else words

    def _words(self, field: Field, layout: Any, is_cleared: bool) -> Array:
        ref = self.words(field.row, field.words).transpose((1, 0))
        if layout is MATRIX:
            words = registers.relabelled(plgpu.load(ref, layout=SINGLES, optimized=False), SINGLES, MATRIX)
        else:
            words = plgpu.load(ref, layout=layout, optimized=False)
        return jnp.where(self.is_live(iota(words.shape, 0, layout)), words, 0) if is_cleared else words


def _halves(words: Array) -> list[Array]:
    """As int16, of which a register holds two. So each later instruction serves two elements."""
    return [words.astype(jnp.int16), (words >> 16).astype(jnp.int16)]


def _as_bfloat16(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.bfloat16)


def _from_integers(halves: Array, shift: int, bits: int, layout: Any) -> Array:
    """The signed numbers at some bits of int16, in bfloat16. Put in the mantissa of 128, a number adds itself to it."""

    def in_128(mask: int, flips: int = 0) -> Array:
        base = plgpu.layout_cast(jnp.full(halves.shape, _128 | flips, jnp.int16), layout)
        return _as_bfloat16(registers.flipped(base, halves, shift, mask, layout))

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


def read(layout: Layout, codes: Array, tiles: Array) -> Parts:
    record, heads, (rows, ids) = layout.record, codes.shape[-4], map(jax.new_ref, (as_rows(codes), tiles))

    def body(i: Array, head: Array, half: Array, outputs: Any, _: tuple) -> None:
        tile = HalfTile.of_codes(record, rows, ids[i] * heads + head, half * ROWS)
        for part, out in zip(record.parts, outputs):
            registers.store(out.at[i, head, pl.ds(half * ROWS, ROWS)], decode(part.format, tile.load(part)))

    shapes = (jax.ShapeDtypeStruct((len(tiles), heads, layout.tile, part.dim), jnp.float32) for part in record.parts)
    return chip.launch("jkv_read", (len(tiles), heads, layout.tile // ROWS), body, tuple(shapes))

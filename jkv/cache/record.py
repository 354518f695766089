"""One token of one head as a column of int32 words: the codes of each of its parts, then their 16-bit scales.

The parts are the key and the value. A latent's are the leading elements, which serve as both, and the rest of the key.

A field of `width` bits takes `words` rows, and element `e` lies in row `e % words` at bit
`e // words * width`. One shift of all its rows thus yields consecutive elements, on every back end.
The parts share scale words, so two 16-bit scales cost four bytes and not eight.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jkv.arrays import ceil_div
from jkv.calibration.basis import Basis
from jkv.calibration.given import Calibration
from jkv.encodings.base import Encoded
from jkv.errors import Fault
from jkv.spec.format import WORD_BITS, Format, field_widths, field_words, rounded
from jkv.spec.layer import CacheSpec, value_dim_of

# One array for each part of a record.
Parts = tuple[Array, ...]


class Field(NamedTuple):
    """Bits `shift` to `shift + width` of every code in a vector."""

    row: int
    words: int
    width: int
    shift: int
    signed: bool
    dim: int

    @property
    def rows(self) -> slice:
        return slice(self.row, self.row + self.words)

    @property
    def planes(self) -> int:
        return WORD_BITS // self.width

    def extract(self, words: Array, plane: Any) -> Array:
        """The numbers in one plane of `words`. `plane` is an int, or an array of them."""
        if self.width == WORD_BITS:
            return words
        if self.signed:
            return (words << (WORD_BITS - self.width - plane * self.width)) >> (WORD_BITS - self.width)
        return (words >> plane * self.width) & ((1 << self.width) - 1)

    def deposit(self, codes: Array, plane: Any) -> Array:
        """The bits that `codes` give to words at that plane."""
        if self.width == WORD_BITS:
            return codes
        return ((codes >> self.shift) & ((1 << self.width) - 1)) << plane * self.width

    def unpack(self, words: Array) -> Array:
        """`[..., words, tokens]` to `[..., dim, tokens]`."""
        planes = self.extract(words[..., None, :, :], lax.iota(jnp.int32, self.planes)[:, None, None])
        return planes.reshape(*words.shape[:-2], -1, words.shape[-1])[..., : self.dim, :]

    def pack(self, codes: Array) -> Array:
        """`[..., dim]` to `[..., words]`."""
        padding = [(0, 0)] * (codes.ndim - 1) + [(0, self.planes * self.words - self.dim)]
        planes = jnp.pad(codes, padding).reshape(*codes.shape[:-1], self.planes, self.words)
        return self.deposit(planes, lax.iota(jnp.int32, self.planes)[:, None]).sum(-2, dtype=jnp.int32)


@dataclasses.dataclass(frozen=True)
class Part:
    """A vector that is encoded on its own."""

    name: str
    format: Format
    dim: int
    start: int | None  # where in the key it begins; None for a value that is no part of the key
    fields: tuple[Field, ...]
    scales: range  # in 16-bit halves, from the record's start

    @property
    def range_fault(self) -> Fault:
        return Fault.VALUE_RANGE if self.start is None else Fault.KEY_RANGE

    def of_key(self, x: Array) -> Array:
        """This part's elements of vectors that are as long as a key."""
        assert self.start is not None
        return x[..., self.start : self.start + self.dim]

    @property
    def rows(self) -> slice:
        return slice(self.fields[0].row, self.fields[-1].rows.stop)

    def calibration(self, of_keys: Any, own: Callable[[Any], Any]) -> Any:
        """`own` gives this part's share of each statistic of whole keys. Values have none."""
        return None if self.start is None else jax.tree.map(own, of_keys)

    def basis(self, calibration: Calibration | None) -> Basis:
        """Given the calibration of whole keys."""
        return Basis(self.format, self.calibration(calibration, self.of_key))

    def load_scales(self, row: Callable[[int], Array]) -> list[Array]:
        return [row(half // 2) >> 16 if half % 2 else row(half // 2) for half in self.scales]

    def load(self, unpack: Callable[[Field], Array], row: Callable[[int], Array]) -> Encoded:
        """Assembles codes and scales from a back end's own ways to unpack a field and to load a row."""
        pieces = (unpack(field) << field.shift if field.shift else unpack(field) for field in self.fields)
        return Encoded(functools.reduce(operator.or_, pieces), self.load_scales(row))

    def unpack(self, tiles: Array) -> Encoded:
        """From `[..., record words, tokens]`; the codes are `[..., dim, tokens]`."""
        return self.load(lambda field: field.unpack(tiles[..., field.rows, :]), lambda i: tiles[..., i, :])

    def unpack_vectors(self, tiles: Array) -> Encoded:
        """From one tile a row, with codes `[batch, tokens, heads, dim]`."""
        return jax.tree.map(lambda x: jnp.moveaxis(x, -1, 1), self.unpack(tiles[..., 0, :]))


@dataclasses.dataclass(frozen=True)
class Record:
    parts: tuple[Part, ...]
    values: Part  # one of them

    @property
    def scored(self) -> tuple[Part, ...]:
        """The parts that make up the key, in order. A score is the sum of a query's products with them."""
        return tuple(part for part in self.parts if part.start is not None)

    @property
    def words(self) -> int:
        return ceil_div(self.parts[-1].scales.stop, 2)

    def split(self, k: Any, v: Any) -> Parts:
        return tuple(v if part.start is None else part.of_key(k) for part in self.parts)

    def rounded(self, tokens: Parts) -> Parts:
        """To the logical dtypes, in float32."""
        return tuple(rounded(x, part.format) for part, x in zip(self.parts, tokens))

    def join(self, parts: Sequence[Array]) -> tuple[Array, Array]:
        """Keys and values."""
        keys = parts[0] if len(self.scored) == 1 else jnp.concatenate(parts[: len(self.scored)], -1)
        return keys, parts[self.parts.index(self.values)]

    def fields(self, encoded: Sequence[Encoded]) -> Iterator[tuple[Field, Array]]:
        for part, own in zip(self.parts, encoded):
            yield from ((field, own.codes) for field in part.fields)

    def scale_words(self, encoded: Sequence[Encoded]) -> Iterator[tuple[int, Array]]:
        """Each row of scales, with its index in the record."""
        halves = [half for own in encoded for half in own.scales]
        for i in range(0, len(halves), 2):
            low = halves[i] & 0xFFFF
            yield (self.parts[0].scales.start + i) // 2, low | halves[i + 1] << 16 if i + 1 < len(halves) else low

    def pack(self, encoded: Sequence[Encoded]) -> Array:
        """From each part's codes `[..., dim]` to records `[..., words]`."""
        codes = [field.pack(codes) for field, codes in self.fields(encoded)]
        return jnp.concatenate(codes + [word[..., None] for _, word in self.scale_words(encoded)], -1)

    def as_tiles(self, encoded: Sequence[Encoded]) -> Array:
        """The inverse of `unpack_vectors`, for all the parts."""
        return jnp.moveaxis(self.pack(encoded), 1, -1)[..., None, :]


@functools.cache
def record_of(spec: CacheSpec) -> Record:
    value_dim = value_dim_of(spec)
    vectors = [("keys", spec.key_format, spec.head_dim, 0), ("values", spec.value_format, value_dim, None)]
    if spec.latent:
        vectors = [("latent", spec.key_format, value_dim, 0)]
        if value_dim < spec.head_dim:
            vectors.append(("rest", spec.key_format, spec.head_dim - value_dim, value_dim))
    row, half = 0, 2 * sum(field_words(dim, width) for _, format, dim, _ in vectors for width in field_widths(format))
    parts = []
    for name, format, dim, start in vectors:
        widths, fields = field_widths(format), []
        for i, width in enumerate(widths):
            signed = format.encoding.signed and width == widths[-1]
            fields.append(Field(row, field_words(dim, width), width, sum(widths[:i]), signed, dim))
            row += fields[-1].words
        scales = range(half, half + format.encoding.num_scales(dim, format.dtype))
        parts.append(Part(name, format, dim, start, tuple(fields), scales))
        half = scales.stop
    return Record(tuple(parts), parts[0 if spec.latent else 1])

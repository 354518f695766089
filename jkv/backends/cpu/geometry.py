"""Tells the kernel what the codes are. `native/job.h` declares the same structures."""

import ctypes
import enum
import functools
import math

import jax
import numpy as np

from jkv.cache import record
from jkv.cache.addressing import Row
from jkv.cache.layout import Layout
from jkv.calibration import learning, noise
from jkv.encodings import Affine, Dense, Encoded, Fp8, RotatedInt, TurboQuantPolar
from jkv.encodings.rotated_int import TRIALS
from jkv.spec.format import Format


class Kind(enum.IntEnum):
    FLOAT32 = 0
    BFLOAT16 = enum.auto()
    FLOAT16 = enum.auto()
    FP8 = enum.auto()
    SIGNED = enum.auto()
    TABLE = enum.auto()
    AFFINE = enum.auto()

    @classmethod
    def of(cls, dtype: np.dtype) -> "Kind":
        return cls[dtype.name.upper()]


# By exact class: a subclass may decode in its own way. Dense codes are of the kind of their dtype.
KINDS = {Dense: None, Fp8: Kind.FP8, RotatedInt: Kind.SIGNED, TurboQuantPolar: Kind.TABLE, Affine: Kind.AFFINE}


def _integers(names: str) -> list[tuple[str, type]]:
    return [(name, ctypes.c_int32) for name in names.split()]


class Field(ctypes.Structure):
    _fields_ = _integers("row words width")


class Part(ctypes.Structure):
    _fields_ = (
        *_integers("kind dim start is_rotated"),
        ("low", Field),
        ("high", Field),
        *_integers("first_scale has_gain group_size dtype given"),
        ("offset", ctypes.c_float),
        ("multipliers", ctypes.c_float * TRIALS),
        ("table", ctypes.c_float * 256),
    )


class Addressing(ctypes.Structure):
    _fields_ = _integers("count kept ring per_page")


class Geometry(ctypes.Structure):
    _fields_ = (
        *_integers("owners heads words tile"),
        ("tiles", Addressing),
        ("runs", Addressing),
        *_integers("blocks columns query_tokens group query_dtype tokens writes floats keep span first recent_cells"),
        *_integers("sample hints teaches is_lossy coded_from"),
        ("value_error", ctypes.c_float),
        *_integers("key_dim key_parts part_count value_part"),
        ("parts", Part * 2),
    )


def encodes(layout: Layout) -> bool:
    """Whether the kernel can also encode the formats that it decodes."""
    return all(type(part.format.encoding) in (Dense, Fp8, RotatedInt) for part in layout.record.parts)


def geometry_of(row: Row, codes: tuple[int, ...], tokens: record.Parts) -> Geometry:
    """For codes of that shape, and any new tokens. The other members depend on the job."""
    (*owners, _, heads, words, _, tile), layout, parts = codes, row.layout, row.layout.record.parts
    given = [x.dtype for x in tokens] or [part.format.dtype for part in parts]
    return Geometry(
        *(math.prod(owners), heads, words, tile, _addressing(row), _addressing(row.runs), len(row.index)),
        sample=layout.sample_size,
        hints=learning.hint_count(layout),
        is_lossy=layout.is_lossy,
        coded_from=layout.coded_from,
        value_error=noise.value_error(layout.spec),
        tokens=tokens[0].shape[1] if tokens else 0,
        keep=layout.keep,
        span=layout.span,
        first=layout.exact.first,
        recent_cells=layout.recent_cells,
        key_dim=layout.spec.head_dim,
        key_parts=len(layout.record.scored),
        part_count=len(parts),
        value_part=parts.index(layout.record.values),
        parts=tuple(map(_part, parts, given)),
    )


def _addressing(row: Row) -> Addressing:
    layout = row.layout
    ring = layout.is_ring * layout.ring_cells // layout.tile
    return Addressing(row.tiles, layout.keep_tiles, ring, layout.page_tiles)


@functools.cache
def _multipliers(encoding: RotatedInt) -> tuple[float, ...]:
    with jax.core.eval_context():
        return tuple(jax.jit(encoding.multiplier)(np.arange(TRIALS, dtype=np.float32)).tolist())


def _part(part: record.Part, given: np.dtype) -> Part:
    encoding, dtype = part.format.encoding, Kind.of(part.format.dtype)
    kind = KINDS[type(encoding)] or dtype
    return Part(
        kind=kind,
        dim=part.dim,
        start=-1 if part.start is None else part.start,
        is_rotated=encoding.rotated,
        first_scale=part.scales.start,
        has_gain=kind in (Kind.FP8, Kind.SIGNED, Kind.TABLE),
        group_size=getattr(encoding, "group_size", 0),
        dtype=dtype,
        given=Kind.of(given),
        offset=encoding.offset,
        multipliers=_multipliers(encoding) if isinstance(encoding, RotatedInt) and encoding.bits < 8 else (),
        table=_levels(part.format) if kind in (Kind.SIGNED, Kind.TABLE) else (),
        **{name: Field(field.row, field.words, field.width) for name, field in zip(("low", "high"), part.fields)},
    )


@functools.cache
def _levels(format: Format) -> tuple[float, ...]:
    """Of each code, as the encoding itself decodes it."""
    encoding, count = format.encoding, 2 ** format.encoding.code_bits(format.dtype)
    codes = np.arange(count, dtype=np.int32)
    codes = np.where(codes >= count // 2, codes - count, codes) if encoding.signed else codes
    with jax.core.eval_context():
        return tuple(jax.jit(lambda x: encoding.levels(Encoded(x, []), format.dtype, 0))(codes).tolist())

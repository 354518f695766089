"""Tells the kernel what the codes are. `native/job.h` declares the same structures."""

import ctypes
import enum
import functools
import math

import jax
import numpy as np

from jkv.cache import record
from jkv.cache.layout import Layout
from jkv.encodings import Affine, Dense, Encoded, Fp8, RotatedInt, TurboQuantPolar
from jkv.encodings.rotated_int import ROUNDS, TRIALS
from jkv.spec.format import Format


class Kind(enum.IntEnum):
    FLOAT32 = 0
    BFLOAT16 = enum.auto()
    FLOAT16 = enum.auto()
    FP8 = enum.auto()
    SIGNED = enum.auto()
    TABLE = enum.auto()
    AFFINE = enum.auto()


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
        *_integers("first_scale has_gain group_size dtype"),
        ("offset", ctypes.c_float),
        ("table", ctypes.c_float * 256),
    )


class Geometry(ctypes.Structure):
    _fields_ = (
        *_integers("tiles heads words tile blocks queries visits floats keep first_coded splits key_dim key_parts"),
        ("keys", Part * 2),
        ("values", Part),
    )


class Grid(ctypes.Structure):
    _fields_ = (*_integers("blocks tokens heads dim bits statistics rounds"), ("multipliers", ctypes.c_float * TRIALS))


def geometry(layout: Layout, codes: tuple[int, ...], **sizes: int) -> Geometry:
    """For codes of that shape. `sizes` are the members that depend on the call."""
    (*lead, heads, words, _, tile), keys = codes, tuple(map(_part, layout.record.scored))
    of_layout = {"keep": layout.keep, "first_coded": layout.exact.first, "key_dim": layout.spec.head_dim}
    parts = {"key_parts": len(keys), "keys": keys, "values": _part(layout.record.values)}
    return Geometry(math.prod(lead), heads, words, tile, **sizes, **of_layout, **parts)


def grid(encoding: RotatedInt, shape: tuple[int, ...], statistics: int) -> Grid:
    return Grid(*shape, encoding.bits, statistics, ROUNDS, _multipliers(encoding) if encoding.bits < 8 else ())


@functools.cache
def _multipliers(encoding: RotatedInt) -> tuple[float, ...]:
    with jax.core.eval_context():
        return tuple(jax.jit(encoding.multiplier)(np.arange(TRIALS, dtype=np.float32)).tolist())


def _part(part: record.Part) -> Part:
    encoding, dtype = part.format.encoding, Kind[part.format.dtype.name.upper()]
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
        offset=encoding.offset,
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

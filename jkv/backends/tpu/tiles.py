"""Packing and unpacking in vector registers, with vectors along sublanes and tokens along lanes."""

import functools
import math
import operator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.pallas import tpu as pltpu

from jkv.backends.pallas import is_interpreted
from jkv.encodings.base import Encoded
from jkv.state.record import Field, Part

SUBLANES = 8


def as_tiles(codes: Array) -> Array:
    """With one axis of tiles, which their ids index."""
    return codes.reshape(-1, *codes.shape[-4:])


def words_at(tiles: Any, *index: Any) -> Array:
    """`tiles[*index, 0, :]`. Without the unit axis a load takes eight rows at once, and not one."""
    if is_interpreted():  # the interpreter cannot reshape a reference
        return tiles[(*index, 0, slice(None))]
    return tiles.reshape(*tiles.shape[:-2], tiles.shape[-1])[(*index, slice(None))]


def unpack(field: Field, words: Array) -> Array:
    # Repeating the words until they fill whole registers keeps the shifts and the joins aligned.
    copies = min(SUBLANES // math.gcd(field.words, SUBLANES), field.planes)
    first_plane: Any = 0
    if copies > 1:
        words = jnp.concatenate([words] * copies)
        row = lax.broadcasted_iota(jnp.int32, words.shape, 0)
        first_plane = sum((row >= i * field.words).astype(jnp.int32) for i in range(1, copies))
    planes = [field.extract(words, first_plane + plane) for plane in range(0, field.planes, copies)]
    return jnp.concatenate(planes)[: field.dim]


def pack(field: Field, codes: Array) -> Array:
    if missing := field.planes * field.words - field.dim:
        codes = jnp.concatenate([codes, jnp.zeros((missing, codes.shape[1]), jnp.int32)])
    planes = (field.deposit(codes[i * field.words : (i + 1) * field.words], i) for i in range(field.planes))
    return functools.reduce(operator.or_, planes)


def load(part: Part, rows: Any) -> Encoded:
    """`rows(slice)` gives those words of a tile, or of several side by side."""
    return part.load(lambda field: unpack(field, rows(field.rows)), lambda i: rows(slice(i, i + 1))[0])


def _bitcast_dtype(part: Part) -> np.dtype | None:
    """The type that the hardware widens to bfloat16 itself, faster than shifts do."""
    native, field = part.format.encoding.native_dtype(part.format.dtype), part.fields[0]
    whole = field.words * field.planes == part.dim and field.words % SUBLANES == 0
    return native if whole and part.format.dtype == jnp.bfloat16 else None


def operand(part: Part, rows: Any) -> tuple[Array, Array | None]:
    """Levels `[dim, tokens]` for the MXU, in the order of `to_operand_order`, and the gains `[1, tokens]`."""
    encoding, dtype = part.format.encoding, part.format.dtype
    encoded = load(part, rows)
    if (native := _bitcast_dtype(part)) is not None:
        levels = pltpu.bitcast(rows(part.rows), native)
    else:
        levels = encoding.levels(encoded, dtype, 0)
    gain = encoding.gain(encoded.scales)
    return levels.astype(jnp.bfloat16 if dtype == jnp.bfloat16 else jnp.float32), None if gain is None else gain[None]


def to_operand_order(part: Part, x: Array, *, inverse: bool = False) -> Array:
    """A bitcast yields elements word by word, not plane by plane, so queries and outputs are permuted."""
    if _bitcast_dtype(part) is None:
        return x
    field = part.fields[0]
    return x.reshape(*x.shape[:-1], field.words if inverse else field.planes, -1).swapaxes(-1, -2).reshape(x.shape)

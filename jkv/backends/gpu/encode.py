"""Encodes up to eight tokens of one row and head, and packs their records in shared memory."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jkv.arrays import div
from jkv.backends.gpu import compat
from jkv.backends.gpu.matrices import join
from jkv.backends.gpu.vectors import Vectors
from jkv.backends.gpu.work import Work
from jkv.cache.layout import Layout
from jkv.cache.record import Field, Parts
from jkv.encodings import Encoded, RotatedInt
from jkv.encodings.rotated_int import TRIALS, Cost
from jkv.spec import format
from jkv.spec.basis import Basis


class Shared(NamedTuple):
    """Through these, any one of the vectors reaches every warp."""

    floats: list[Any]  # for each part
    records: Any


def shared_memory(layout: Layout, vectors: Vectors) -> Shared:
    floats = [plgpu.SMEM((vectors.count, part.dim), jnp.float32) for part in layout.record.parts]
    return Shared(floats, plgpu.SMEM((vectors.count, vectors.padded(layout.record.words)), jnp.int32))


def encode(work: Work, tokens: Parts, shared: Shared, *, are_alike: bool = False, keeps: bool = False) -> list[Encoded]:
    """`are_alike` says that all the vectors hold one token. `keeps` leaves them in `shared.floats`, in their basis."""
    record, vectors, encoded = work.layout.record, work.vectors, []
    for part, x, floats in zip(record.parts, tokens, shared.floats):
        basis, encoding = work.basis(part), part.format.encoding
        x, directions = basis.enter(x), _directions(vectors, basis, floats)
        if keeps:
            compat.store(floats, x)
        if are_alike and type(encoding) is RotatedInt and encoding.refines:
            found = encoding.search(x, directions[0] if directions else None, functools.partial(_side_by_side, vectors))
            encoded.append(encoding.refine(x, found, directions, True) if directions else found)
        else:
            encoded.append(format.encode(part.format, x, directions, in_kernel=True))
    pieces = [(field.row, _packed(vectors, field, codes)) for field, codes in record.fields(encoded)]
    pieces += [(word, vectors.across(words, vectors.lanes)) for word, words in record.scale_words(encoded)]
    compat.store(shared.records, _laid_out(vectors, pieces)[:, : shared.records.shape[1]])
    return encoded


def record_of(work: Work, shared: Shared, vector: Any) -> Any:
    """A reference to one of those that `encode` has packed."""
    return shared.records.at[vector, pl.ds(0, work.layout.record.words)]


def _directions(vectors: Vectors, basis: Basis, shared: Any) -> list[Array]:
    """`basis.directions`, turned together as the vectors of one array."""
    if not (harmful := basis.harmful):
        return []
    place = vectors.iota(harmful[0].shape[1], 0)
    stacked = functools.reduce(lambda x, i: jnp.where(place == i, harmful[i], x), range(1, len(harmful)), harmful[0])
    compat.store(shared, basis.query(stacked)[0])
    return [vectors.repeated(shared.at[i]) for i in range(len(harmful))]


def _side_by_side(vectors: Vectors, cost: Cost, zeros: Array) -> Array:
    """The best trial for a lone token. All the vectors hold it, and each makes other trials."""
    trials = [vectors.places().astype(jnp.float32) + first for first in range(0, TRIALS, vectors.count)]
    costs = list(map(cost, trials))
    least = functools.reduce(jnp.minimum, costs).min()
    best = functools.reduce(jnp.minimum, (jnp.where(x > least, TRIALS, trial) for x, trial in zip(costs, trials)))
    return zeros + best.min()


def _packed(vectors: Vectors, field: Field, codes: Array) -> Array:
    """A field's words, perhaps with garbage after them. The upper planes fold onto the lower ones, half at a time."""
    words = field.deposit(codes, div(vectors.iota(field.dim, 1), field.words))
    words = _widened(vectors, words, vectors.padded(field.planes * field.words))
    for halving in range(1, field.planes.bit_length()):
        size = field.words * field.planes >> halving
        words = (words | vectors.rolled(words, size))[:, : vectors.padded(size)]
    return words


def _laid_out(vectors: Vectors, pieces: list[tuple[int, Array]]) -> Array:
    """Each piece from its place on, over the garbage at the end of the one before."""
    (_, record), *others = pieces
    for place, piece in others:
        start, rest = place - place % vectors.lanes, place % vectors.lanes
        if rest:
            piece = vectors.rolled(_widened(vectors, piece, piece.shape[1] + vectors.lanes), -rest)
            first = jnp.where(
                vectors.iota(vectors.lanes, 1) < rest,
                record[:, start : start + vectors.lanes],
                piece[:, : vectors.lanes],
            )
            piece = join([first, piece[:, vectors.lanes :]])
        record = join([record[:, :start], piece]) if start else piece
    return record


def _widened(vectors: Vectors, words: Array, width: int) -> Array:
    missing = width - words.shape[1]
    return join([words, vectors.zeros(missing, dtype=jnp.int32)]) if missing else words

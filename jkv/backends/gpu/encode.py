"""Learns from and encodes up to eight tokens of one row and head, rates the noise, and moves tokens into the cache."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jkv.arrays import ceil_div, div
from jkv.backends.gpu import registers
from jkv.backends.gpu.matrices import join
from jkv.backends.gpu.vectors import Vectors, copy_line, either
from jkv.backends.gpu.work import Work, as_stored, from_bfloat16, to_bfloat16
from jkv.cache import exact
from jkv.cache.layout import Layout
from jkv.cache.record import Field, Part
from jkv.calibration import learning, noise
from jkv.calibration.basis import Basis
from jkv.encodings import Encoded, RotatedInt, floats
from jkv.encodings.rotated_int import TRIALS, Cost
from jkv.spec import format


class Shared(NamedTuple):
    """Through these, any one of the vectors reaches every warp."""

    floats: list[Any]  # for each part
    errors: list[Any]  # for each part of a key, as are the next two
    hints: list[Any]
    means: list[Any]  # bits
    records: Any
    key: Any  # of a latent, whose parts are shorter


def shared_memory(layout: Layout, vectors: Vectors) -> Shared:
    def buffer(dim: int, more: int = 0) -> Any:
        return plgpu.SMEM((vectors.count + more, dim), jnp.float32)

    record, dim, learns = layout.record, layout.spec.head_dim, layout.sample_size > 0
    return Shared(
        [buffer(part.dim) for part in record.parts],
        [buffer(part.dim) for part in record.scored],
        [buffer(part.dim, vectors.count) for part in record.scored if learns],
        [plgpu.SMEM((vectors.count, part.dim), jnp.int32) for part in record.scored if learns],
        plgpu.SMEM((vectors.count, vectors.padded(record.words)), jnp.int32),
        buffer(dim) if layout.spec.latent else None,
    )


def encode(work: Work, base: Array, shared: Shared, *, is_lone: bool = False) -> list[tuple[Basis, Array, Encoded]]:
    """The tokens from the slot `base` on, which lie in one run, or with `is_lone` that one in every vector.

    Gives each part's basis, the tokens in that basis, and their codes. `shared` gets the records, errors and means.
    """
    layout, record, vectors, segment = work.layout, work.layout.record, work.vectors, work.segment
    oldest, count = segment.first - resumed(work), 1 if is_lone else vectors.count
    start, earlier = base & -learning.RUN, learning.hint_count(layout) - 1

    def load(ref: Any, first: int = 0) -> Array:
        return vectors.repeated(ref.at[first]) if is_lone else vectors.load(ref.at[pl.ds(first, count)])

    def basis_of(index: int, part: Part) -> Basis:
        if index >= len(shared.means):
            return work.basis(part)
        mean = from_bfloat16(vectors.repeated(shared.means[index].at[0]))
        hints = tuple(load(shared.hints[index], earlier - age) for age in range(earlier + 1))
        return dataclasses.replace(work.basis(part), mean=mean, hints=hints)

    def stage_tokens(i: Array) -> None:
        for index, staged in enumerate(shared.floats):
            work.copy_token(index, jnp.clip(base + i, oldest, segment.last), staged.at[i])

    def stage_hint(i: Array) -> None:
        held = jnp.maximum(start, jnp.minimum(work.row.oldest_exact, segment.first))
        for part, hints in zip(record.scored, shared.hints):
            work.copy_query(jnp.minimum(base - earlier + i, segment.last), held, hints.at[i], part.start or 0)

    def stage_mean(index: int) -> None:
        mean = run_mean(work, index, start, shared.floats[index].at[0])
        registers.store(shared.means[index], to_bfloat16(mean))

    for index, stored in enumerate(work.stored_means(base)):
        pl.when(start < oldest)(functools.partial(copy_line, stored, shared.means[index].at[0]))
        pl.when(start >= oldest)(functools.partial(stage_mean, index))
    if layout.sample_size:
        pl.loop(0, earlier + count)(stage_hint)
    pl.loop(0, count)(stage_tokens)

    results = []
    for index, (part, staged) in enumerate(zip(record.parts, shared.floats)):
        basis = basis_of(index, part)
        x, encoding, directions = basis.enter(load(staged)), part.format.encoding, basis.directions
        if is_lone and type(encoding) is RotatedInt and encoding.bits < 8:
            codes = encoding.search(x, directions[0] if directions else None, functools.partial(_side_by_side, vectors))
            codes = encoding.refine(x, codes, directions, True) if directions else codes
        else:
            codes = format.encode(part.format, x, directions, in_kernel=True)
        results.append((basis, x, codes))
        if layout.is_lossy and part.start is not None:
            registers.store(shared.errors[index], basis.decode(codes) - load(staged))
    encoded = [codes for *_, codes in results]
    pieces = [(field.row, _packed(vectors, field, codes)) for field, codes in record.fields(encoded)]
    pieces += [(word, vectors.across(words, vectors.lanes)) for word, words in record.scale_words(encoded)]
    registers.store(shared.records, _laid_out(vectors, pieces)[:, : shared.records.shape[1]])
    return results


def record_of(work: Work, shared: Shared, vector: Any) -> Any:
    """A reference to one of those that `encode` has packed."""
    return shared.records.at[vector, pl.ds(0, work.layout.record.words)]


def storer(work: Work, shared: Shared) -> Callable[[Array, Any], None]:
    """Stores a vector that is as long as a key or a value, by way of `shared`."""
    buffers = {ref.shape[1]: ref for ref in jax.tree.leaves((shared.floats, shared.key))}
    return lambda x, target: work.vectors.store_one(x, buffers[x.shape[1]], target)


def keep_means(shared: Shared, targets: list[Any]) -> None:
    for bits, target in zip(shared.means, targets):
        copy_line(bits.at[0], target)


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
            is_earlier = vectors.iota(vectors.lanes, 1) < rest
            first = jnp.where(is_earlier, record[:, start : start + vectors.lanes], piece[:, : vectors.lanes])
            piece = join([first, piece[:, vectors.lanes :]])
        record = join([record[:, :start], piece]) if start else piece
    return record


def _widened(vectors: Vectors, words: Array, width: int) -> Array:
    missing = width - words.shape[1]
    return join([words, vectors.zeros(missing, dtype=jnp.int32)]) if missing else words


def store(work: Work, start: Any, stop: Any, record: Callable[[Array], Any]) -> None:
    """For some of a segment's tokens. `record` gives a reference to that of a slot."""
    segment, last = work.segment, work.segment.last

    @pl.loop(start, stop)
    def _(index: Array) -> None:
        token, slot = segment.starts + index, segment.first + index
        store_record(work, record(slot), slot, last)
        if work.refs.storage.calibration.queries is not None:
            is_recent = slot >= work.layout.oldest_exact_held(last + 1)
            pl.when(is_recent)(lambda: work.copy_query(slot, slot, work.held_query(slot), 0, to_bfloat16))
        for buffer in work.refs.storage.buffers:
            _store_copy(work, buffer, token, buffer.cell(work.row, slot, last))

    @pl.when((work.head == 0) & (start == 0))
    def count() -> None:
        """Every thread does this. One that reads another's result writes the same again."""
        refs, row = work.refs.storage.rows.counters, work.row.index
        after = jax.tree.map(lambda ref: ref[row], refs).after(work.layout, last)
        refs.lengths[row], refs.oldest[row], refs.oldest_exact[row] = after.lengths, after.oldest, after.oldest_exact


def store_record(work: Work, record: Any, slot: Array, last: Array) -> None:
    tile, words = work.row.target(slot, last), work.layout.record.words
    rows = pl.ds((tile * work.refs.heads + work.head) * words, words)
    pl.when(tile >= 0)(lambda: copy_line(record, work.refs.storage.codes.at[rows, slot % work.layout.tile]))


def _store_copy(work: Work, buffer: exact.Buffer, token: Array, cell: Array) -> None:
    @pl.when(cell >= 0)
    def _() -> None:
        for i, (part, ref) in enumerate(zip(work.layout.record.parts, work.refs.call.tokens)):
            to_bits = lambda x, part=part: floats.to_bits(as_stored(part, x), part.format.dtype)  # noqa: E731
            copy_line(ref.at[token, work.head], work.copy_of(buffer, i, cell), to_bits)


def resumed(work: Work) -> Any:
    """How many stored tokens are encoded again."""
    size, segment = work.layout.sample_size, work.segment
    return learning.resumed(size, segment.first, segment.counts, work.row.oldest_exact) if size > 1 else 0


def run_mean(work: Work, index: int, start: Array, stage: Any) -> Array:
    """Of one part of the keys from the slot `start` on, which pass through `stage`."""
    basis, vectors = work.basis(work.layout.record.parts[index]), work.vectors
    low, high = learning.sampled(work.layout.sample_size, start, work.segment.last + 1)

    def add(slot: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        work.copy_token(index, slot, stage)
        key = basis.calibrated(vectors.repeated(stage))
        return sums[0] + key, sums[1] + key * key

    zeros = vectors.zeros(stage.shape[0])
    total, squares = lax.fori_loop(low, high, add, (zeros, zeros))
    return basis.run_mean(total, squares, zeros + (high - low).astype(jnp.float32))


def observe(work: Work, error: Callable[[Any], Array], store: Callable[[Array, Any], None]) -> None:
    """As in XLA. It mostly finds nothing to do. `error` gives that of the key that `noise.pick` takes at some age."""
    if (estimate := work.refs.storage.calibration.noise) is None:
        return
    layout, segment, vectors, own = work.layout, work.segment, work.vectors, work.own(estimate)
    places, count = noise.Noise.places(layout.spec), jnp.minimum(segment.sizes, noise.KEYS)
    numbers = jax.tree.map(lambda x: own[x.start], places._replace(keys=None, errors=None, value_squares=None))
    samples = numbers.samples_from(segment.last, segment.sizes)
    rates = numbers.rates(layout, segment.last, segment.sizes) & (work.refs.call.q is not None)

    def rated(state: noise.Noise, is_due: Array) -> noise.Noise:
        def add(age: Array, total: Array) -> Array:
            def worst(i: Array, so_far: Array) -> Array:
                q = vectors.load_from(work.token_queries(noise.pick(segment.sizes, age)), i * vectors.count)
                return jnp.maximum(so_far, state.share(layout.spec, q.astype(jnp.float32) * work.scale))

            return total + lax.fori_loop(0, ceil_div(work.refs.group, vectors.count), worst, vectors.zeros()).max()

        share = lax.fori_loop(0, jnp.where(is_due, count, 0), add, jnp.float32(0)) / count.astype(jnp.float32)
        return state.rated(jnp.where(is_due, segment.sizes, 0).astype(jnp.float32), share)

    def include(i: Array, state: noise.Noise) -> noise.Noise:
        index = noise.pick(segment.sizes, age := count - 1 - i)
        key, value = work.joined(work.new_token(index))
        is_counted = noise.can_sample(layout.sample_size, segment.first + index)
        return jax.tree.map(lambda x, y: either(is_counted, x, y), state.including(key, error(age), value), state)

    def turn(i: Array, state: noise.Noise) -> noise.Noise:
        state = state if work.refs.call.q is None else rated(state, rates)
        return lax.fori_loop(0, jnp.where(samples & (i == 0), count, 0), include, state)

    @pl.when(samples | rates)
    def _() -> None:
        refs = jax.tree.map(lambda x: own.at[pl.ds(x.start, x.stop - x.start)], places[:3])
        state = noise.Noise(*jax.tree.map(vectors.repeated, refs), *numbers[3:])
        state = lax.fori_loop(0, jnp.minimum(segment.sizes, 2), turn, state)
        jax.tree.map(store, state[:3], refs)
        for place, number in zip(places[3:], state[3:]):
            own[place.start] = number

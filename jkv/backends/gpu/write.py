"""Encode-and-write in place. A thread block takes up to eight new tokens of one row and head, and touches no other."""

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
from jkv.backends.base import loadable, one_by_one
from jkv.backends.gpu import chip, compat
from jkv.backends.gpu.matrices import join
from jkv.backends.gpu.tiles import as_rows
from jkv.backends.gpu.vectors import Vectors, copy_line, signs_for
from jkv.cache import exact
from jkv.cache.addressing import Row, Rows
from jkv.cache.kvcache import Counters
from jkv.cache.layout import Layout
from jkv.cache.record import Field, Part, Parts
from jkv.cache.storage import Storage
from jkv.encodings import Encoded, RotatedInt, floats
from jkv.encodings.rotated_int import TRIALS, Cost
from jkv.spec.basis import Basis
from jkv.spec.format import encode, rounded


class Inputs(NamedTuple):
    rows: Rows
    tokens: Parts  # [batch, heads, tokens, dim]
    slots: Any
    last: Any  # of each row's slots
    calibration: Any
    signs: Any
    dropped: Any = None  # the one counter that a write leaves alone


class Targets(NamedTuple):
    """What is written in place. For a batch of one, XLA would take a launch for each counter."""

    codes: Any
    buffers: list[exact.Buffer]
    counters: Any


class Shared(NamedTuple):
    """Through these, any one of the vectors reaches every warp."""

    bits: list[Any]  # for each part
    directions: list[Any]
    records: Any


def shared_for(layout: Layout, vectors: Vectors) -> Shared:
    return Shared(
        bits=[plgpu.SMEM((vectors.count, part.dim), jnp.int32) for part in layout.record.parts],
        directions=[plgpu.SMEM((vectors.count, part.dim), jnp.float32) for part in layout.record.parts],
        records=plgpu.SMEM((vectors.count, vectors.padded(layout.record.words)), jnp.int32),
    )


def write(storage: Storage, tokens: Parts, slots: Array) -> Storage:
    inputs = Inputs(
        rows=dataclasses.replace(storage.rows, counters=None),
        tokens=tuple(loadable(x.swapaxes(1, 2)) for x in tokens),
        slots=slots,
        last=slots.max(1),
        calibration=storage.calibration,
        signs=signs_for(storage.layout.record),
        dropped=storage.rows.counters.dropped,
    )
    old = Targets(storage.codes, storage.buffers, storage.rows.counters._replace(dropped=None))
    new = _launch(storage.layout, inputs, old)
    return storage.after_write(new.codes, new.buffers, new.counters._replace(dropped=inputs.dropped))


@one_by_one
def _launch(layout: Layout, inputs: Inputs, old: Targets) -> Targets:
    batch, heads, tokens, _ = inputs.tokens[0].shape
    vectors = Vectors.for_record(layout.record, tokens)
    targets = jax.tree.map(jax.new_ref, Targets(as_rows(old.codes), exact.by_owner(old.buffers), old.counters))

    def body(inputs: Inputs, _: tuple, shared: Shared) -> None:
        row, head, offset = lax.axis_index("row"), lax.axis_index("head"), lax.axis_index("run") * vectors.count
        slot, last = inputs.slots[row, offset], inputs.last[row]
        run = Run(inputs, targets, shared, vectors, inputs.rows.at(row), head, slot, last)
        pl.when(slot >= 0)(lambda: run.write(lambda i: vectors.load_from(inputs.tokens[i].at[row, head], offset)))

        @pl.when((head == 0) & (offset == 0))
        def count() -> None:
            """Every thread does this. One that reads another's result writes the same again."""
            before = Counters(*(ref[row] for ref in targets.counters._replace(dropped=inputs.dropped)))
            for ref, x in zip(targets.counters, before.after(layout, last)):
                if ref is not None:
                    ref[row] = x

    grid = {"run": ceil_div(tokens, vectors.count), "head": heads, "row": batch}
    chip.launch("jkv_write", grid, body, inputs, (), shared_for(layout, vectors))
    return jax.tree.map(lambda ref, x: jax.freeze(ref).reshape(x.shape), targets, old)


@dataclasses.dataclass
class Run:
    inputs: Inputs
    targets: Targets
    shared: Shared
    vectors: Vectors
    row: Row
    head: Array
    slot: Array  # of its first token
    last: Array

    def write(self, load: Callable[[int], Array]) -> None:
        """`load` gives the vectors of a part, by its index."""
        inputs, record, vectors, encoded = self.inputs, self.row.layout.record, self.vectors, []
        for i, part in enumerate(record.parts):
            x = load(i)
            x = x.astype(jnp.float32) if x.dtype == part.format.dtype else rounded(x, part.format)
            if self.targets.buffers:
                self._write_exact(i, floats.to_bits(x, part.format.dtype))
            basis = vectors.basis(part, inputs.calibration, inputs.signs, self.row.index, self.head)
            directions = _directions(vectors, basis, self.shared.directions[i])
            encoded.append(self._encoded(part, basis.enter(x), directions))
        self._write_records(encoded)

    def _encoded(self, part: Part, x: Array, directions: list[Array]) -> Encoded:
        encoding, is_lone = part.format.encoding, self.inputs.tokens[0].shape[2] == 1
        if not (is_lone and type(encoding) is RotatedInt and encoding.refines):
            return encode(part.format, x, directions, in_kernel=True)
        encoded = encoding.search(
            x, directions[0] if directions else None, functools.partial(_side_by_side, self.vectors)
        )
        return encoding.refine(x, encoded, directions, True) if directions else encoded

    def _for_each_token(self, action: Callable[[Array, Array], None]) -> None:
        count = min(self.vectors.count, self.inputs.tokens[0].shape[2])
        pl.loop(0, 1 if count == 1 else jnp.minimum(self.last + 1 - self.slot, count))(
            lambda i: action(i, self.slot + i)
        )

    def _write_exact(self, part: int, bits: Array) -> None:
        shared, own = self.shared.bits[part], pl.ds(self.head * bits.shape[1], bits.shape[1])
        compat.store(shared, bits)

        @self._for_each_token
        def _(i: Array, slot: Array) -> None:
            for buffer in self.targets.buffers:
                cell = buffer.cell(self.row, slot, self.last)
                _copy_if(cell >= 0, shared.at[i], buffer.bits[part].at[buffer.owner(self.row), cell, own])

    def _write_records(self, encoded: list[Encoded]) -> None:
        layout, vectors, records = self.row.layout, self.vectors, self.shared.records
        pieces = [(field.row, _packed(vectors, field, codes)) for field, codes in layout.record.fields(encoded)]
        pieces += [(word, vectors.across(words, vectors.lanes)) for word, words in layout.record.scale_words(encoded)]
        compat.store(records, _laid_out(vectors, pieces)[:, : records.shape[1]])

        @self._for_each_token
        def _(i: Array, slot: Array) -> None:
            tile, words, heads = (self.row.target(slot, self.last), layout.record.words, self.inputs.tokens[0].shape[1])
            column = self.targets.codes.at[pl.ds((tile * heads + self.head) * words, words), slot % layout.tile]
            _copy_if(tile >= 0, records.at[i, pl.ds(0, words)], column)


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


def _copy_if(condition: Array, source: Any, target: Any) -> None:
    pl.when(condition)(lambda: copy_line(source, target))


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

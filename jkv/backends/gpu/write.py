"""Encode-and-write in place. A thread block takes up to eight new tokens of one row and head, and touches no other."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jkv.arrays import ceil_div
from jkv.backends.base import one_by_one
from jkv.backends.gpu import chip, compat, vectors
from jkv.backends.gpu.tiles import as_rows
from jkv.backends.gpu.vectors import COUNT, LANES
from jkv.basis import Basis
from jkv.encodings import Encoded, floats
from jkv.format import encode, rounded
from jkv.state import exact
from jkv.state.addressing import Row, Rows, rows_of, with_codes
from jkv.state.cache import KVCache
from jkv.state.counters import Counters, counters_of, with_counters
from jkv.state.layout import Layout
from jkv.state.record import Field, Parts


class _Inputs(NamedTuple):
    rows: Rows
    tokens: Parts  # [batch, heads, tokens, dim]
    positions: Any
    last: Any  # of each row's positions
    calibration: Any
    signs: Any


class _Targets(NamedTuple):
    """What is written in place. For a batch of one, XLA would take a launch for each counter."""

    codes: Any
    stores: list[exact.Store]
    counters: Counters


def write(cache: KVCache, tokens: Parts, positions: Array) -> KVCache:
    inputs = _Inputs(
        rows=dataclasses.replace(rows_of(cache), lengths=None, oldest_exact=None),
        tokens=tuple(vectors.loadable(x.swapaxes(1, 2)) for x in tokens),
        positions=positions,
        last=positions.max(1),
        calibration=cache._calibration,
        signs=vectors.signs_for(cache._layout.record),
    )
    new = _launch(cache._layout, inputs, _Targets(cache._codes, exact.stores(cache), counters_of(cache)))
    return with_counters(exact.with_stores(with_codes(cache, new.codes), new.stores), new.counters)


@one_by_one
def _launch(layout: Layout, inputs: _Inputs, old: _Targets) -> _Targets:
    batch, heads, tokens, _ = inputs.tokens[0].shape
    targets = jax.tree.map(jax.new_ref, _Targets(as_rows(old.codes), exact.by_owner(old.stores), old.counters))

    def body(inputs: _Inputs, _: tuple) -> None:
        row, head, offset = lax.axis_index("row"), lax.axis_index("head"), lax.axis_index("run") * COUNT
        position, last = inputs.positions[row, offset], inputs.last[row]
        pl.when(position >= 0)(_Run(inputs, targets, inputs.rows.at(row), head, offset, position, last).write)

        @pl.when((head == 0) & (offset == 0))
        def count() -> None:
            """Every thread does this. One that reads another's result writes the same again."""
            for ref, x in zip(targets.counters, Counters(*(ref[row] for ref in targets.counters)).after(layout, last)):
                ref[row] = x

    chip.launch("jkv_write", {"run": ceil_div(tokens, COUNT), "head": heads, "row": batch}, body, inputs)
    return jax.tree.map(lambda ref, x: jax.freeze(ref).reshape(x.shape), targets, old)


@dataclasses.dataclass
class _Run:
    inputs: _Inputs
    targets: _Targets
    row: Row
    head: Array
    offset: Array  # of its first token, in the call
    position: Array  # of that token
    last: Array

    def write(self) -> None:
        inputs, record, encoded = self.inputs, self.row.layout.record, []
        for i, (part, ref) in enumerate(zip(record.parts, inputs.tokens)):
            x = rounded(vectors.load_from(ref.at[self.row.index, self.head], self.offset), part.format)
            basis = vectors.basis(part, inputs.calibration, inputs.signs, self.row.index, self.head)
            encoded.append(encode(part.format, basis.enter(x), _directions(basis), in_kernel=True))
            if self.targets.stores:
                copy = functools.partial(self._store_exact, i, floats.to_bits(x, part.format.dtype))
                chip.with_shared(copy, x.shape, jnp.int32)
        width = ceil_div(record.words, LANES) * LANES + LANES
        chip.with_shared(functools.partial(self._store_records, encoded), (COUNT, width), jnp.int32)

    def _for_each_token(self, action: Callable[[Array, Array], None]) -> None:
        pl.loop(0, jnp.minimum(self.last + 1 - self.position, COUNT))(lambda i: action(i, self.position + i))

    def _store_exact(self, part: int, bits: Array, shared: Any) -> None:
        compat.store(shared, bits)
        own = pl.ds(self.head * bits.shape[1], bits.shape[1])

        @self._for_each_token
        def _(i: Array, position: Array) -> None:
            for store in self.targets.stores:
                slot = store.slot(self.row, position, self.last)
                _copy_if(slot >= 0, shared.at[i], store.bits[part].at[store.owner(self.row), slot, own])

    def _store_records(self, encoded: list[Encoded], records: Any) -> None:
        """They come together in shared memory, where a piece overwrites the garbage at the end of the one before."""
        layout, heads = self.row.layout, self.inputs.tokens[0].shape[1]
        pieces = [piece for field, codes in layout.record.fields(encoded) for piece in _packed(field, codes)]
        pieces += [(word, vectors.across(words, LANES)) for word, words in layout.record.scale_words(encoded)]
        for word, words in pieces:
            compat.store(records.at[:, pl.ds(word, LANES)], words)

        @self._for_each_token
        def _(i: Array, position: Array) -> None:
            tile, words = self.row.target(position, self.last), layout.record.words
            column = self.targets.codes.at[pl.ds((tile * heads + self.head) * words, words), position % layout.tile]
            _copy_if(tile >= 0, records.at[i, pl.ds(0, words)], column)


def _directions(basis: Basis) -> list[Array]:
    """`basis.directions`, turned together as the vectors of one array."""
    if not (harmful := basis.harmful):
        return []
    place = vectors.iota(harmful[0].shape[1], 0)
    stacked = functools.reduce(lambda x, i: jnp.where(place == i, harmful[i], x), range(1, len(harmful)), harmful[0])
    turned, _ = basis.query(stacked)

    def apart(shared: Any) -> list[Array]:
        compat.store(shared, turned)
        return [vectors.repeated(shared.at[i]) for i in range(len(harmful))]

    return chip.with_shared(apart, turned.shape, turned.dtype)


def _copy_if(condition: Array, source: Any, target: Any) -> None:
    pl.when(condition)(lambda: vectors.copy_line(source, target))


def _packed(field: Field, codes: Array) -> list[tuple[int, Array]]:
    """A field's words in pieces of 16, with their places in the record. Codes change lanes through shared memory."""
    column = vectors.iota(LANES, 1)

    def pack(shared: Any) -> list[Array]:
        def plane(start: int) -> Array:
            own = jnp.where(column < field.dim - start, vectors.load(shared.at[:, pl.ds(start, LANES)]), 0)
            return field.deposit(own, start // field.words)

        compat.store(shared.at[:, pl.ds(0, field.dim)], codes)
        return [functools.reduce(operator.or_, map(plane, range(word, field.dim, field.words))) for word in words]

    words = range(0, field.words, LANES)
    return list(zip((field.row + word for word in words), chip.with_shared(pack, (COUNT, 2 * field.dim), jnp.int32)))

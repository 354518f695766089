"""The last kernel of a decode step: it merges the splits, and adds the exact tokens and the sinks.

A thread block takes up to eight queries of one row and head.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jkv.arrays import ceil_div
from jkv.backends.base import loadable, one_by_one
from jkv.backends.gpu import chip, compat
from jkv.backends.gpu.splits import Run, Splits
from jkv.backends.gpu.vectors import Vectors, signs_for
from jkv.backends.interface import Partial, Queries, Sight
from jkv.backends.scores import MASKED, final_scores, weights_of
from jkv.cache import exact
from jkv.cache.addressing import Row, Rows
from jkv.cache.layout import Layout
from jkv.cache.storage import Storage
from jkv.encodings import floats
from jkv.encodings.base import spread

_UNROLL = 4  # so that a loop's loads overlap


class _Inputs(NamedTuple):
    rows: Rows
    coded: Partial  # of each split
    queries: Queries
    buffers: list[exact.Buffer]
    calibration: Any
    signs: Any


def finish(storage: Storage, queries: Queries, splits: Splits, coded: Partial) -> Partial:
    queries = queries._replace(vectors=loadable(queries.vectors), sight=queries.of_rows._replace(end=None))
    buffers, signs = exact.by_owner(storage.buffers), signs_for(storage.layout.record)
    inputs = _Inputs(storage.rows, coded, jax.tree.map(jnp.atleast_1d, queries), buffers, storage.calibration, signs)
    return _launch((storage.layout, splits), inputs)


@one_by_one
def _launch(static: tuple[Layout, Splits], inputs: _Inputs) -> Partial:
    (layout, splits), (batch, heads, count, _) = static, inputs.queries.vectors.shape
    vectors = Vectors.for_record(layout.record, count)
    groups = ceil_div(count, vectors.count)

    def body(inputs: _Inputs, outputs: Partial, _: tuple) -> None:
        index, head, offset = lax.axis_index("row"), lax.axis_index("head"), lax.axis_index("group") * vectors.count
        row = inputs.rows.at(index)  # its end is that of the newest token's sight, and saves XLA a launch
        sight = Sight(inputs.queries.sight.low[index], inputs.queries.sight.high[index], row.end)
        q = vectors.load_from(inputs.queries.vectors.at[index, head], offset).astype(jnp.float32)
        block = _Block(inputs, vectors, row, head, offset, q * inputs.queries.scale[0])
        products = [block.products(buffer) for buffer in inputs.buffers]
        whole = block.coded(splits.of_row(layout, inputs.queries.sight, index))
        for buffer, own in zip(inputs.buffers, products):
            whole = block.with_exact(whole, buffer, own, sight)
        for ref, x in zip(outputs, block.with_sinks(whole)):
            compat.store(ref.at[index, head, pl.ds(offset, vectors.count)], x)

    shapes = ((batch, heads, groups * vectors.count, *rest) for rest in ([layout.record.values.dim], [], []))
    outputs = Partial(*(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes))
    return chip.launch("jkv_finish", {"group": groups, "head": heads, "row": batch}, body, inputs, outputs)


@dataclasses.dataclass
class _Block:
    """A buffer's cells lie along the elements of a vector, so that one softmax serves them all."""

    inputs: _Inputs
    vectors: Vectors
    row: Row
    head: Array
    offset: Array  # of its first query
    q: Array

    def coded(self, run: Run) -> Partial:
        """The row's splits, merged and in the true basis."""
        inputs, values = self.inputs, self.row.layout.record.values

        def add(i: Array, so_far: Partial) -> Partial:
            weighted, *rest = (
                ref.at[run.first + i, self.head, pl.ds(self.offset, self.vectors.count)] for ref in inputs.coded
            )
            return _merged(so_far, Partial(*map(self.vectors.load, (weighted.at[:, : values.dim], *rest))))

        whole = lax.fori_loop(
            0,
            run.size,
            add,
            Partial(self.vectors.zeros(values.dim), self.vectors.zeros(), self.vectors.zeros() + MASKED),
        )
        basis = self.vectors.basis(values, inputs.calibration, inputs.signs, self.row.index, self.head)
        return whole._replace(weighted=basis.leave(whole.weighted, spread(whole.total, whole.weighted)))

    def products(self, buffer: exact.Buffer) -> Array:
        """Of the queries with the key in each cell."""
        cells = self._cells(buffer)

        def add(cell: Array, products: Array) -> Array:
            key, _ = self._tokens(buffer, lambda ref: self.vectors.repeated(ref.at[cell]))
            return jnp.where(cells == cell, spread((self.q * key).sum(1), cells), products)

        return _over_cells(buffer, add, self.vectors.zeros(cells.shape[1]))

    def with_exact(self, so_far: Partial, buffer: exact.Buffer, products: Array, sight: Sight) -> Partial:
        softcap, cells = self.inputs.queries.softcap, self._cells(buffer)
        seen = sight.sees_copy(self.row.layout, self._slots(buffer, cells))
        scores = final_scores(products, None if softcap is None else softcap[0], seen)
        peak = jnp.maximum(so_far.peak, scores.max(1))
        decay, weights = jnp.exp(so_far.peak - peak), weights_of(scores, spread(peak, cells), seen)

        def add(cell: Array, weighted: Array) -> Array:
            _, value = self._tokens(buffer, lambda ref: self.vectors.repeated(ref.at[cell]))
            weight = spread(jnp.where(cells == cell, weights, 0.0).sum(1), value)
            # A stale NaN would survive a weight of zero.
            return jnp.where(weight == 0, weighted, weighted + weight * value)

        weighted = _over_cells(buffer, add, so_far.weighted * spread(decay, so_far.weighted))
        return Partial(weighted, so_far.total * decay + weights.sum(1), peak)

    def with_sinks(self, so_far: Partial) -> Partial:
        if (sinks := self.inputs.queries.sinks) is None:
            return so_far
        logits = self.vectors.gathered(
            lambda i: self.vectors.zeros() + sinks[self.head, i], self.vectors.places(), self.offset, sinks.shape[1]
        )
        return _merged(so_far, Partial(self.vectors.zeros(so_far.weighted.shape[1]), self.vectors.zeros() + 1, logits))

    def _cells(self, buffer: exact.Buffer) -> Array:
        return self.vectors.iota(self.vectors.padded(exact.cell_count(buffer)), 1)

    def _slots(self, buffer: exact.Buffer, cells: Array) -> Array:
        return jnp.where(cells < exact.cell_count(buffer), buffer.slot(self.row, cells), -1)

    def _tokens(self, buffer: exact.Buffer, load: Callable[[Any], Array]) -> tuple[Array, Array]:
        """Keys and values, which `load` takes from a reference to this head's `[cells, dim]`."""
        record, parts = self.row.layout.record, []
        for part, ref in zip(record.parts, buffer.bits):
            bits = load(ref.at[buffer.owner(self.row), :, pl.ds(self.head * part.dim, part.dim)])
            parts.append(floats.from_bits(bits.astype(jnp.int32), part.format.dtype))
        return record.join(parts)


def _over_cells(buffer: exact.Buffer, add: Callable[[Array, Array], Array], total: Array) -> Array:
    count = exact.cell_count(buffer)
    unrolled = count - count % _UNROLL  # Mosaic unrolls only by a divisor of the loop's length
    for start, stop, unroll in ((0, unrolled, _UNROLL), (unrolled, count, 1)):
        if start < stop:
            total = lax.fori_loop(start, stop, add, total, unroll=unroll)
    return total


def _merged(a: Partial, b: Partial) -> Partial:
    peak = jnp.maximum(a.peak, b.peak)
    x, y = jnp.exp(a.peak - peak), jnp.exp(b.peak - peak)
    return Partial(
        a.weighted * spread(x, a.weighted) + b.weighted * spread(y, b.weighted), a.total * x + b.total * y, peak
    )

"""The last kernel of a decode step: it merges the splits, adds the exact tokens and the sinks, and samples the noise.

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
from jkv.backends.base import one_by_one
from jkv.backends.gpu import chip, compat
from jkv.backends.gpu.splits import Run, Splits
from jkv.backends.gpu.vectors import Vectors, loadable, signs_for
from jkv.backends.interface import Partial, Queries, Sight
from jkv.backends.scores import MASKED, final_scores, weights_of
from jkv.cache import exact, noise
from jkv.cache.addressing import Row, Rows
from jkv.cache.layout import Layout
from jkv.cache.storage import Storage
from jkv.encodings import floats
from jkv.encodings.base import spread
from jkv.spec.basis import Basis

_UNROLL = 4  # so that a loop's loads overlap


class _Inputs(NamedTuple):
    rows: Rows
    coded: Partial  # of each split
    queries: Queries
    buffers: list[exact.Buffer]
    calibration: Any
    signs: Any


def finish(storage: Storage, queries: Queries, splits: Splits, coded: Partial) -> tuple[Partial, Storage]:
    queries = queries._replace(vectors=loadable(queries.vectors), sight=queries.of_rows)
    buffers, signs = exact.by_owner(storage.buffers), signs_for(storage.layout.record)
    inputs = _Inputs(storage.rows, coded, jax.tree.map(jnp.atleast_1d, queries), buffers, storage.calibration, signs)
    whole, estimate = _launch(
        (storage.layout, splits), inputs, storage.noise if noise.samples_the_ring(storage) else None
    )
    return whole, storage if estimate is None else storage._replace(noise=estimate)


@one_by_one
def _launch(static: tuple[Layout, Splits], inputs: _Inputs, estimate: Array | None) -> tuple[Partial, Array | None]:
    (layout, splits), (batch, heads, count, _) = static, inputs.queries.vectors.shape
    vectors = Vectors.for_record(layout.record, count)
    groups, estimate_ref = ceil_div(count, vectors.count), jax.tree.map(jax.new_ref, estimate)

    def body(inputs: _Inputs, outputs: Partial, _: tuple) -> None:
        index, head, offset = lax.axis_index("row"), lax.axis_index("head"), lax.axis_index("group") * vectors.count
        row, sight = inputs.rows.at(index), Sight(*(ref[index] for ref in inputs.queries.sight))
        q = vectors.load_from(inputs.queries.vectors.at[index, head], offset).astype(jnp.float32)
        block = _Block(inputs, vectors, row, head, offset, q * inputs.queries.scale[0])
        products = [block.products(buffer) for buffer in inputs.buffers]
        whole = block.coded(splits.of_row(layout, inputs.queries.sight, index))
        for buffer, own in zip(inputs.buffers, products):
            whole = block.with_exact(whole, buffer, own, sight)
        for ref, x in zip(outputs, block.with_sinks(whole)):
            compat.store(ref.at[index, head, pl.ds(offset, vectors.count)], x)
        if estimate_ref is not None:
            is_due = (offset == 0) & noise.is_due(row, jnp.where(sight.end > 0, 1, 0))
            pl.when(is_due)(lambda: block.sample_noise(estimate_ref, inputs.buffers[0], products[0]))

    shapes = ((batch, heads, groups * vectors.count, *rest) for rest in ([layout.record.values.dim], [], []))
    outputs = Partial(*(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes))
    whole = chip.launch("jkv_finish", {"group": groups, "head": heads, "row": batch}, body, inputs, outputs)
    return whole, jax.tree.map(jax.freeze, estimate_ref)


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

    def sample_noise(self, estimate: Any, ring: exact.Buffer, products: Array) -> None:
        layout, index, cells = self.row.layout, self.row.index, exact.cell_count(ring)
        count = min(self.inputs.queries.vectors.shape[2], noise.QUERY_HEADS)
        before = estimate[index, self.head]  # the sums over the queries keep every warp from writing it too early
        calibration = jax.tree.map(lambda ref: self.vectors.repeated(ref.at[index, self.head]), self.inputs.calibration)
        basis = Basis(layout.spec.key_format, calibration)

        def if_sampled(cell: Array, x: Array) -> Array:
            is_new = exact.newest_in_cell(layout, self.row.end, cell) >= self.row.end - noise.RUN
            return jnp.where(is_new & (cell < cells), x * (1 / noise.RUN), 0.0)

        def add_sizes(i: Array, total: Array) -> Array:
            """Of a few keys, which take the queries' places."""
            keys, _ = self._tokens(ring, lambda ref: self.vectors.load_from(ref, i * self.vectors.count))
            return total + if_sampled(
                self.vectors.places() + i * self.vectors.count, jnp.square(basis.calibrated(keys)).sum(1)
            )

        key_size = lax.fori_loop(0, ceil_div(cells, self.vectors.count), add_sizes, self.vectors.zeros()).sum() * (
            1 / layout.spec.head_dim
        )
        mean = spread(if_sampled(self._cells(ring), products).sum(1), products)
        variance = if_sampled(self._cells(ring), jnp.square(products - mean)).sum(1)
        found = noise.sample(
            basis, self.q, variance, key_size, lambda x: jnp.where(self.vectors.places() < count, x, 0.0).sum() / count
        )
        estimate[index, self.head] = noise.blend(before, found, 1)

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

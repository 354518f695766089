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
from jkv.backends.interface import Partial, Queries
from jkv.backends.scores import MASKED, final_scores, weights_of
from jkv.basis import Basis
from jkv.encodings import floats
from jkv.encodings.base import spread
from jkv.state import exact, noise
from jkv.state.addressing import Row, Rows, rows_of
from jkv.state.cache import KVCache
from jkv.state.layout import Layout

_UNROLL = 4  # so that a loop's loads overlap


class _Inputs(NamedTuple):
    rows: Rows
    coded: Partial  # of each split
    queries: Queries
    stores: list[exact.Store]
    calibration: Any
    signs: Any


def finish(cache: KVCache, queries: Queries, splits: Splits, coded: Partial) -> tuple[Partial, KVCache]:
    queries = queries._replace(vectors=loadable(queries.vectors), positions=queries.positions[:, 0])
    stores, signs = exact.by_owner(exact.stores(cache)), signs_for(cache._layout.record)
    inputs = _Inputs(rows_of(cache), coded, jax.tree.map(jnp.atleast_1d, queries), stores, cache._calibration, signs)
    whole, estimate = _launch((cache._layout, splits), inputs, cache._noise if noise.samples_the_ring(cache) else None)
    return whole, cache if estimate is None else noise.with_noise(cache, estimate)


@one_by_one
def _launch(static: tuple[Layout, Splits], inputs: _Inputs, estimate: Array | None) -> tuple[Partial, Array | None]:
    (layout, splits), (batch, heads, count, _) = static, inputs.queries.vectors.shape
    vectors = Vectors.for_record(layout.record, count)
    groups, estimate_ref = ceil_div(count, vectors.count), jax.tree.map(jax.new_ref, estimate)

    def body(inputs: _Inputs, outputs: Partial, _: tuple) -> None:
        index, head, offset = lax.axis_index("row"), lax.axis_index("head"), lax.axis_index("group") * vectors.count
        row, position = inputs.rows.at(index), inputs.queries.positions[index]
        q = vectors.load_from(inputs.queries.vectors.at[index, head], offset).astype(jnp.float32)
        block = _Block(inputs, vectors, row, head, offset, q * inputs.queries.scale[0])
        products = [block.products(store) for store in inputs.stores]
        whole = block.coded(splits.of_row(layout, inputs.queries.positions, index))
        for store, own in zip(inputs.stores, products):
            whole = block.with_exact(whole, store, own, position)
        for ref, x in zip(outputs, block.with_sinks(whole)):
            compat.store(ref.at[index, head, pl.ds(offset, vectors.count)], x)
        if estimate_ref is not None:
            is_due = (offset == 0) & noise.is_due(row, jnp.where(position >= 0, 1, 0))
            pl.when(is_due)(lambda: block.sample_noise(estimate_ref, inputs.stores[0], products[0]))

    shapes = ((batch, heads, groups * vectors.count, *rest) for rest in ([layout.record.values.dim], [], []))
    outputs = Partial(*(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes))
    whole = chip.launch("jkv_finish", {"group": groups, "head": heads, "row": batch}, body, inputs, outputs)
    return whole, jax.tree.map(jax.freeze, estimate_ref)


@dataclasses.dataclass
class _Block:
    """A store's slots lie along the elements of a vector, so that one softmax serves them all."""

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
            run.count,
            add,
            Partial(self.vectors.zeros(values.dim), self.vectors.zeros(), self.vectors.zeros() + MASKED),
        )
        basis = self.vectors.basis(values, inputs.calibration, inputs.signs, self.row.index, self.head)
        return whole._replace(weighted=basis.leave(whole.weighted, spread(whole.total, whole.weighted)))

    def products(self, store: exact.Store) -> Array:
        """Of the queries with the key in each slot."""
        slots = self._slots(store)

        def add(slot: Array, products: Array) -> Array:
            key, _ = self._tokens(store, lambda ref: self.vectors.repeated(ref.at[slot]))
            return jnp.where(slots == slot, spread((self.q * key).sum(1), slots), products)

        return _over_slots(store, add, self.vectors.zeros(slots.shape[1]))

    def with_exact(self, so_far: Partial, store: exact.Store, products: Array, position: Array) -> Partial:
        softcap, slots = self.inputs.queries.softcap, self._slots(store)
        seen = self.row.layout.sees_exact(position, self._positions(store, slots))
        scores = final_scores(products, None if softcap is None else softcap[0], seen)
        peak = jnp.maximum(so_far.peak, scores.max(1))
        decay, weights = jnp.exp(so_far.peak - peak), weights_of(scores, spread(peak, slots), seen)

        def add(slot: Array, weighted: Array) -> Array:
            _, value = self._tokens(store, lambda ref: self.vectors.repeated(ref.at[slot]))
            weight = spread(jnp.where(slots == slot, weights, 0.0).sum(1), value)
            # A stale NaN would survive a weight of zero.
            return jnp.where(weight == 0, weighted, weighted + weight * value)

        weighted = _over_slots(store, add, so_far.weighted * spread(decay, so_far.weighted))
        return Partial(weighted, so_far.total * decay + weights.sum(1), peak)

    def with_sinks(self, so_far: Partial) -> Partial:
        if (sinks := self.inputs.queries.sinks) is None:
            return so_far
        logits = self.vectors.gathered(
            lambda i: self.vectors.zeros() + sinks[self.head, i], self.vectors.places(), self.offset, sinks.shape[1]
        )
        return _merged(so_far, Partial(self.vectors.zeros(so_far.weighted.shape[1]), self.vectors.zeros() + 1, logits))

    def sample_noise(self, estimate: Any, ring: exact.Store, products: Array) -> None:
        layout, index, slots = self.row.layout, self.row.index, exact.slot_count(ring)
        count = min(self.inputs.queries.vectors.shape[2], noise.QUERY_HEADS)
        before = estimate[index, self.head]  # the sums over the queries keep every warp from writing it too early
        calibration = jax.tree.map(lambda ref: self.vectors.repeated(ref.at[index, self.head]), self.inputs.calibration)
        basis = Basis(layout.spec.key_format, calibration)

        def if_sampled(slot: Array, x: Array) -> Array:
            is_new = exact.newest_in_slot(layout, self.row.length, slot) >= self.row.length - noise.RUN
            return jnp.where(is_new & (slot < slots), x * (1 / noise.RUN), 0.0)

        def add_sizes(i: Array, total: Array) -> Array:
            """Of a few keys, which take the queries' places."""
            keys, _ = self._tokens(ring, lambda ref: self.vectors.load_from(ref, i * self.vectors.count))
            return total + if_sampled(
                self.vectors.places() + i * self.vectors.count, jnp.square(basis.calibrated(keys)).sum(1)
            )

        key_size = lax.fori_loop(0, ceil_div(slots, self.vectors.count), add_sizes, self.vectors.zeros()).sum() * (
            1 / layout.spec.head_dim
        )
        mean = spread(if_sampled(self._slots(ring), products).sum(1), products)
        variance = if_sampled(self._slots(ring), jnp.square(products - mean)).sum(1)
        found = noise.sample(
            basis, self.q, variance, key_size, lambda x: jnp.where(self.vectors.places() < count, x, 0.0).sum() / count
        )
        estimate[index, self.head] = noise.blended(before, found, 1)

    def _slots(self, store: exact.Store) -> Array:
        return self.vectors.iota(self.vectors.padded(exact.slot_count(store)), 1)

    def _positions(self, store: exact.Store, slots: Array) -> Array:
        return jnp.where(slots < exact.slot_count(store), store.position(self.row, slots), -1)

    def _tokens(self, store: exact.Store, load: Callable[[Any], Array]) -> tuple[Array, Array]:
        """Keys and values, which `load` takes from a reference to this head's `[slots, dim]`."""
        record, parts = self.row.layout.record, []
        for part, ref in zip(record.parts, store.bits):
            bits = load(ref.at[store.owner(self.row), :, pl.ds(self.head * part.dim, part.dim)])
            parts.append(floats.from_bits(bits.astype(jnp.int32), part.format.dtype))
        return record.join(parts)


def _over_slots(store: exact.Store, add: Callable[[Array, Array], Array], total: Array) -> Array:
    count = exact.slot_count(store)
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

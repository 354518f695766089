"""The last kernel of a decode step: it merges the splits, adds the exact tokens and the sinks, and samples the noise.

A thread block takes up to eight queries of one row and head.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jkv.arrays import ceil_div
from jkv.backends.base import one_by_one
from jkv.backends.gpu import chip, compat, vectors
from jkv.backends.gpu.vectors import COUNT, LANES, across
from jkv.backends.interface import Partial, Queries
from jkv.backends.scores import MASKED, final_scores, weights_of
from jkv.basis import Basis
from jkv.encodings import floats
from jkv.state import exact, noise
from jkv.state.addressing import Row, Rows, rows_of
from jkv.state.cache import KVCache
from jkv.state.layout import Layout
from jkv.state.record import Parts

_UNROLL = 4  # so that a loop's loads overlap


class _Inputs(NamedTuple):
    rows: Rows
    splits: Partial
    queries: Queries
    stores: list[exact.Store]
    calibration: Any
    signs: Any


def finish(cache: KVCache, queries: Queries, splits: Partial) -> tuple[Partial, KVCache]:
    queries = jax.tree.map(jnp.atleast_1d, queries._replace(vectors=vectors.loadable(queries.vectors)))
    stores, signs = exact.by_owner(exact.stores(cache)), vectors.signs_for(cache._layout.record)
    inputs = _Inputs(rows_of(cache), splits, queries, stores, cache._calibration, signs)
    whole, estimate = _launch(cache._layout, inputs, cache._noise if noise.samples_the_ring(cache) else None)
    return whole, cache if estimate is None else noise.with_noise(cache, estimate)


@one_by_one
def _launch(layout: Layout, inputs: _Inputs, estimate: Array | None) -> tuple[Partial, Array | None]:
    (batch, heads, count, _), estimate_ref = inputs.queries.vectors.shape, jax.tree.map(jax.new_ref, estimate)
    groups = ceil_div(count, COUNT)

    def body(inputs: _Inputs, outputs: Partial) -> None:
        index, head, offset = lax.axis_index("row"), lax.axis_index("head"), lax.axis_index("group") * COUNT
        row, position = inputs.rows.at(index), inputs.queries.positions[index, 0]
        q = vectors.load_from(inputs.queries.vectors.at[index, head], offset) * inputs.queries.scale[0]
        block = _Block(inputs, row, head, offset, q)
        for ref, x in zip(outputs, block.attend(position)):
            compat.store(ref.at[index, head, pl.ds(offset, COUNT)], x)
        if estimate_ref is not None:
            is_due = (offset == 0) & noise.is_due(row, jnp.where(position >= 0, 1, 0))
            pl.when(is_due)(lambda: block.sample_noise(estimate_ref))

    shapes = ((batch, heads, groups * COUNT, *rest) for rest in ([layout.record.values.dim], [], []))
    outputs = Partial(*(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes))
    whole = chip.launch("jkv_finish", {"group": groups, "head": heads, "row": batch}, body, inputs, outputs)
    return whole, jax.tree.map(jax.freeze, estimate_ref)


@dataclasses.dataclass
class _Block:
    inputs: _Inputs
    row: Row
    head: Array
    offset: Array  # of its first query
    q: Array

    def attend(self, position: Array) -> Partial:
        inputs, values, sinks = self.inputs, self.row.layout.record.values, self.inputs.queries.sinks
        zeros = _zeros()
        whole = _fold(
            Partial(vectors.zeros(values.dim), zeros, zeros + MASKED), self._split, inputs.splits.total.shape[2]
        )
        basis = vectors.basis(values, inputs.calibration, inputs.signs, self.row.index, self.head)
        whole = whole._replace(weighted=basis.leave(whole.weighted, across(whole.total, values.dim)))
        for store in inputs.stores:
            whole = _fold(whole, functools.partial(self._exact, store, position), exact.slot_count(store))
        if sinks is None:
            return whole
        logits = vectors.gathered(lambda i: zeros + sinks[self.head, i], _places(), self.offset, sinks.shape[1])
        return _merged(whole, Partial(vectors.zeros(values.dim), zeros + 1, logits))

    def _split(self, i: Array) -> Partial:
        weighted, *rest = (
            ref.at[self.row.index, self.head, i, pl.ds(self.offset, COUNT)] for ref in self.inputs.splits
        )
        return Partial(*map(vectors.load, (weighted.at[:, : self.row.layout.record.values.dim], *rest)))

    def _exact(self, store: exact.Store, position: Array, slot: Array) -> Partial:
        layout, softcap = self.row.layout, self.inputs.queries.softcap
        seen = layout.sees_exact(position, store.position(self.row, slot) + _zeros(jnp.int32))
        key, value = layout.record.join(self._token(store, slot))
        score = final_scores((self.q * key).sum(1), None if softcap is None else softcap[0], seen)
        weight = weights_of(score, score, seen)
        # A stale NaN would survive a weight of zero.
        return Partial(jnp.where(across(weight, value.shape[1]) == 0, 0.0, value), weight, score)

    def _token(self, store: exact.Store, slot: Array) -> Parts:
        bits = (
            (part, vectors.repeated(ref.at[store.owner(self.row), slot, pl.ds(self.head * part.dim, part.dim)]))
            for part, ref in zip(self.row.layout.record.parts, store.bits)
        )
        return tuple(floats.from_bits(x.astype(jnp.int32), part.format.dtype) for part, x in bits)

    def sample_noise(self, estimate: Any) -> None:
        layout, index, (ring, *_) = self.row.layout, self.row.index, self.inputs.stores
        count = min(self.inputs.queries.vectors.shape[2], noise.QUERY_HEADS)
        before = estimate[index, self.head]  # the sums over the queries keep every warp from writing it too early

        def over_keys(function: Callable[[Array], Array]) -> Array:
            def add(i: Array, total: Array) -> Array:
                key, _ = layout.record.join(self._token(ring, layout.recent_slot(self.row.length - 1 - i)))
                return total + function(key)

            return lax.fori_loop(0, noise.RUN, add, _zeros()) * (1 / noise.RUN)

        calibration = jax.tree.map(lambda ref: vectors.repeated(ref.at[index, self.head]), self.inputs.calibration)
        basis = Basis(layout.spec.key_format, calibration)
        found = noise.sample(basis, self.q, over_keys, lambda x: jnp.where(_places() < count, x, 0.0).sum() / count)
        estimate[index, self.head] = noise.blended(before, found, 1)


def _zeros(dtype: Any = jnp.float32) -> Array:
    return plgpu.layout_cast(jnp.zeros(COUNT, dtype), vectors.PER_VECTOR)


def _places() -> Array:
    return vectors.iota(LANES, 0).max(1)


def _fold(so_far: Partial, get: Callable[[Array], Partial], count: int) -> Partial:
    unrolled = count - count % _UNROLL  # Mosaic unrolls only by a divisor of the loop's length
    for start, stop, unroll in ((0, unrolled, _UNROLL), (unrolled, count, 1)):
        if start < stop:
            so_far = lax.fori_loop(start, stop, lambda i, so_far: _merged(so_far, get(i)), so_far, unroll=unroll)
    return so_far


def _merged(a: Partial, b: Partial) -> Partial:
    peak, dim = jnp.maximum(a.peak, b.peak), a.weighted.shape[1]
    x, y = jnp.exp(a.peak - peak), jnp.exp(b.peak - peak)
    return Partial(a.weighted * across(x, dim) + b.weighted * across(y, dim), a.total * x + b.total * y, peak)

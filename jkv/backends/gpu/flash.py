"""The body of the attention kernel: flash attention on packed codes, for decoding and prefill alike.

Tokens lie along the tensor cores' M axis and a few queries along N, so that a decode step wastes no tensor work:
`scores[tokens, queries] = K Q'`, then `out[dim, queries] = V' P`.
"""

import dataclasses
import functools
import operator
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jkv.arrays import ceil_div
from jkv.backends.gpu import compat
from jkv.backends.gpu.matrices import (
    COLUMNS,
    PER_COLUMN,
    ROWS,
    TRANSPOSED,
    across,
    commit,
    down,
    filled,
    iota,
    join,
    matmul,
)
from jkv.backends.gpu.splits import Splits
from jkv.backends.gpu.tiles import HalfTile, Stream
from jkv.backends.gpu.vectors import Vectors
from jkv.backends.interface import Partial, Sight
from jkv.backends.pallas import KERNEL_TILE, terms
from jkv.backends.scores import MASKED, Product, coded_scores, is_coded, weights_of, with_gain, with_offset
from jkv.cache.addressing import Row, Rows, Visits
from jkv.cache.record import Part, Record


class Inputs(NamedTuple):
    rows: Rows
    codes: Any
    vectors: Any
    sight: Sight  # of each row
    ranges: tuple[Any, Any] | None  # of each query; None if a row's queries share theirs
    scale: Any
    softcap: Any
    calibration: Any
    signs: Any


class _Shared(NamedTuple):
    """Operands are lists of bfloat16 terms."""

    queries: list[list[Any]]  # for each part of a key
    sums: list[Any]  # of those
    bias: Any
    values: list[Any]
    weights: list[Any]
    stream: tuple[list[Any], Any]


class _PerQuery(NamedTuple):
    low: Array
    high: Array
    bias: Array
    sums: list[Array]


class _Sums(NamedTuple):
    """The sums of the weights, plain and times the values' gains, stay per token until the end."""

    weighted: Array
    total: Array
    scaled: Array
    peak: Array


def padded(part: Part) -> int:
    return ceil_div(part.dim, ROWS) * ROWS


def _factor_terms(part: Part) -> int:
    """The bfloat16 terms of a query or a weight: one for a bfloat16 cache, and two, or 16 bits, for wider ones."""
    return 1 if part.format.dtype == jnp.bfloat16 else 2


def _level_terms(part: Part) -> int:
    return 1 if part.format.encoding.levels_fit_bfloat16 else _factor_terms(part)


def shared_memory(record: Record, width: int, stages: int) -> _Shared:
    return _Shared(
        queries=[[plgpu.SMEM((width, padded(part)), jnp.bfloat16)] * _factor_terms(part) for part in record.scored],
        sums=[plgpu.SMEM((width,), jnp.float32)] * len(record.scored),
        bias=plgpu.SMEM((width,), jnp.float32),
        values=[plgpu.SMEM((ROWS, padded(record.values)), jnp.bfloat16)] * _level_terms(record.values),
        weights=[plgpu.SMEM((width, ROWS), jnp.bfloat16)] * _factor_terms(record.values),
        stream=Stream.scratch(record, stages),
    )


@dataclasses.dataclass
class Split:
    """One thread block: some queries of one row and head, over one run of half tiles."""

    inputs: Inputs
    shared: _Shared
    row: Row
    head: Array
    first_query: Array

    @classmethod
    def run(cls, splits: Splits, inputs: Inputs, outputs: Partial, shared: _Shared) -> None:
        head, group, split = map(lax.axis_index, ("head", "group", "split"))
        layout, width = inputs.rows.layout, shared.bias.shape[0]
        run = splits.around(layout, inputs.sight, split)

        @pl.when(split < run.first + run.size)
        def _() -> None:
            row = inputs.rows.at(run.row)
            visits = row.visits(inputs.sight.low[run.row], inputs.sight.high[run.row])
            sums = cls(inputs, shared, row, head, group * width).sweep(visits, split - run.first, run.size)
            weighted = with_offset(layout.record.values, sums.weighted, down(sums.scaled.sum(0), len(sums.weighted)))
            own = Partial(*(ref.at[split, head, pl.ds(group * width, width)] for ref in outputs))
            compat.store(own.weighted.transpose((1, 0)), plgpu.layout_cast(weighted, TRANSPOSED))
            compat.store(own.total, sums.total.sum(0))
            compat.store(own.peak, sums.peak)

    def sweep(self, visits: Visits, split: Array, splits: Any) -> _Sums:
        layout, heads, (width, _) = self.row.layout, self.inputs.vectors.shape[1], self.shared.weights[0].shape
        halves = ceil_div(visits.high - visits.skip * KERNEL_TILE, ROWS)
        share = ceil_div(halves, splits)
        first = split * share

        def source(step: Array) -> HalfTile:
            tile = jnp.maximum(self.row.visited(lax.div(first + step, 2), visits.skip), 0)
            return HalfTile.of_codes(layout.record, self.inputs.codes, tile * heads + self.head, (first + step) & 1)

        stream = Stream(source, jnp.clip(halves - first, 0, share), *self.shared.stream)
        stream.start()
        pl.when(stream.steps > 0)(lambda: pl.loop(0, width, step=COLUMNS)(self._stage_queries))
        commit()
        per_query, lanes = self._per_query(visits), iota((ROWS, COLUMNS), 0).max(1)

        def step(i: Array, tile: HalfTile, so_far: _Sums) -> _Sums:
            slots = layout.visited_slots(lanes + (first + i) * ROWS, visits.skip)
            live = layout.in_range(slots, visits.low, visits.high).astype(jnp.int32)
            return self._accumulate(tile, slots, live, per_query, so_far)

        zeros, weighted = filled((ROWS, width), 0), filled((padded(layout.record.values), width), 0)
        return stream.fold(layout.record, step, _Sums(weighted, zeros, zeros, filled((width,), MASKED, PER_COLUMN)))

    def _stage_queries(self, first: Array) -> None:
        """Takes eight of them to the basis of the codes, and to shared memory."""
        inputs, shared, own, vectors, biases = self.inputs, self.shared, pl.ds(first, COLUMNS), Vectors(COLUMNS), []
        for part, staged, sums in zip(self.row.layout.record.scored, shared.queries, shared.sums):
            given = inputs.vectors.at[self.row.index, self.head, :, pl.ds(part.start, part.dim)]
            basis = vectors.basis(part, inputs.calibration, inputs.signs, self.row.index, self.head)
            x, bias = basis.query(
                vectors.load_from(given, self.first_query + first).astype(jnp.float32) * inputs.scale[0]
            )
            missing = padded(part) - part.dim
            factors = terms(join([x, vectors.zeros(missing)]) if missing else x, len(staged))
            for ref, term in zip(staged, factors):
                compat.store(ref.at[own], term)
            compat.store(sums.at[own], _sum_of(factors).sum(1))
            biases.append(bias)
        compat.store(shared.bias.at[own], sum(biases, vectors.zeros()))

    def _per_query(self, visits: Visits) -> _PerQuery:
        def load(ref: Any) -> Array:
            return down(plgpu.load(ref, layout=PER_COLUMN, optimized=False), ROWS)

        own, low, high = pl.ds(self.first_query, self.shared.bias.shape[0]), visits.low, visits.high
        if self.inputs.ranges is not None:
            low, high = (load(ref.at[self.row.index, own]) for ref in self.inputs.ranges)
        return _PerQuery(low, high, load(self.shared.bias), list(map(load, self.shared.sums)))

    def _accumulate(self, tile: HalfTile, slots: Array, live: Array, per_query: _PerQuery, so_far: _Sums) -> _Sums:
        layout, shared, softcap, width = self.row.layout, self.shared, self.inputs.softcap, len(so_far.peak)
        values, products = layout.record.values, []
        for part, queries, sums in zip(layout.record.scored, shared.queries, per_query.sums):
            levels, gain = _operand(tile, part, width)
            products.append(Product(_scores(levels, queries), sums, gain))
        seen = is_coded(layout, across(slots, width), per_query.low, per_query.high)
        scores = coded_scores(layout, products, per_query.bias, None if softcap is None else softcap[0], seen)
        peak = jnp.maximum(so_far.peak, scores.max(0))
        decay, weights = jnp.exp(so_far.peak - peak), weights_of(scores, down(peak, ROWS), seen)

        # A stale NaN would survive a weight of zero.
        levels, gain = _operand(tile, values, width, live)
        factors, scaled = terms(with_gain(weights, gain), _factor_terms(values)), so_far.scaled
        if values.format.encoding.offset:
            scaled = scaled * down(decay, ROWS) + _sum_of(factors)
        for ref, term in zip(shared.values, levels):
            ref[...] = term
        for ref, term in zip(shared.weights, factors):
            ref.transpose((1, 0))[...] = plgpu.layout_cast(term, TRANSPOSED)
        commit()
        added = matmul(_pairs(*([ref.transpose((1, 0)) for ref in each] for each in (shared.values, shared.weights))))
        weighted = so_far.weighted * down(decay, len(added)) + added
        return _Sums(weighted, so_far.total * down(decay, ROWS) + weights, scaled, peak)


def _sum_of(factors: list[Array]) -> Array:
    return functools.reduce(operator.add, (term.astype(jnp.float32) for term in factors))


def _pairs(left: list[Any], right: list[Any]) -> list[tuple[Any, Any]]:
    """The products of terms that matter."""
    return [(a, b) for i, a in enumerate(left) for j, b in enumerate(right) if i + j < 2]


def _scores(levels: list[Array], queries: list[Any]) -> Array:
    """Two terms of the levels would not fit the registers whole, so they go in runs of the dim."""
    dim = levels[0].shape[1]
    size = dim if len(levels) == 1 else ROWS

    def product(start: int) -> Array:
        left = [x[:, start : start + size] for x in levels]
        return matmul(_pairs(left, [ref.at[:, start : start + size].transpose((1, 0)) for ref in queries]))

    first, *others = map(product, range(0, dim, size))
    return sum(others, first)


def _operand(tile: HalfTile, part: Part, width: int, live: Array | None = None) -> tuple[list[Array], Array | None]:
    """Levels `[tokens, padded dim]` in bfloat16 terms, and the gains `[tokens, width]`."""
    levels, gain = tile.levels(part, live)
    if missing := padded(part) - part.dim:
        levels = join([levels, filled((ROWS, missing), 0).astype(levels.dtype)])
    return terms(levels, _level_terms(part)), None if gain is None else across(gain, width)

"""Flash decoding on packed codes, split over the KV length.

Tokens lie along wgmma's M axis and a few queries along N, so that a decode step wastes no tensor work:
`scores[tokens, queries] = K Q'` with K in registers, then `out[dim, queries] = V' P` from shared memory.
"""

import dataclasses
import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jkv.arrays import ceil_div
from jkv.backends.base import one_by_one
from jkv.backends.gpu import compat, tiles
from jkv.backends.gpu.tiles import COLUMNS, MATRIX, PER_COLUMN, ROWS, SharedTile, across, down
from jkv.backends.interface import Partial, Queries, Visits
from jkv.backends.pallas import KERNEL_TILE
from jkv.backends.partial import merged
from jkv.backends.scores import MASKED, Product, coded_scores, is_coded, weights_of, with_gain, with_offset
from jkv.encodings import RotatedInt
from jkv.state.layout import Layout
from jkv.state.record import Part, Record

MOST_TOKENS = 8  # query tokens in a row; longer chunks take the XLA path
_THREAD_BLOCKS = 132 * 4  # enough to fill an H100
_SPLIT_TILES = 4  # the least that is worth a thread block
_STAGE_BYTES = 48 * 2**10  # of tiles in flight


class _Refs(NamedTuple):
    codes: Any
    vectors: list[list[Any]]  # for each part of a key, its terms
    sums: list[Any]  # of those
    bias: Any
    low: Any
    high: Any
    softcap: Any
    visits: Visits
    weighted: Any
    total: Any
    peak: Any
    buffers: list[Any]
    staged_vectors: list[list[Any]]
    staged_values: list[Any]
    staged_weights: list[Any]
    barriers: Any
    vectors_barrier: Any


def _factor_terms(part: Part) -> int:
    """The bfloat16 terms of a query or a weight: one for a bfloat16 cache, and two, or 16 bits, for wider ones."""
    return 1 if part.format.dtype == jnp.bfloat16 else 2


def _level_terms(part: Part) -> int:
    return 1 if part.format.encoding.levels_fit_bfloat16 else _factor_terms(part)


def _terms(x: Array, count: int) -> list[Array]:
    high = x.astype(jnp.bfloat16)
    return [high] if count == 1 else [high, (x - high.astype(x.dtype)).astype(high.dtype)]


def _products(left: list[Any], right: list[Any]) -> list[tuple[Any, Any]]:
    return [(a, b) for i, a in enumerate(left) for j, b in enumerate(right) if i + j < 2]


def _padded(part: Part) -> int:
    return ceil_div(part.dim, ROWS) * ROWS


def _stages(record: Record) -> int:
    """One would leave copies no time to arrive, but a dense latent has no room for more."""
    least = 1 if record.values.dim > 256 and record.words > 256 else 2
    return max(least, min(6, _STAGE_BYTES // (4 * record.words * ROWS)))


def _staged(record: Record, width: int) -> list[Any]:
    """Shared memory for each term of the queries, of the values' levels and of the weights."""
    values = record.values
    return [
        [[plgpu.SMEM((width, _padded(part)), jnp.bfloat16)] * _factor_terms(part) for part in record.scored],
        [plgpu.SMEM((ROWS, _padded(values)), jnp.bfloat16)] * _level_terms(values),
        [plgpu.SMEM((width, ROWS), jnp.bfloat16)] * _factor_terms(values),
    ]


def shared_bytes(record: Record) -> int:
    """The most shared memory that a thread block asks for."""
    vectors, *others = _staged(record, 2 * COLUMNS)
    buffers = itertools.chain(tiles.buffers(record, ROWS, _stages(record)), *vectors, *others)
    return sum(math.prod(each.shape) * jnp.dtype(each.dtype).itemsize for each in buffers)


@one_by_one
def attend(layout: Layout, codes: Array, queries: Queries, visits: Visits) -> Partial:
    record, values, (batch, heads, count) = layout.record, layout.record.values, queries.bias.shape
    width = COLUMNS if count <= COLUMNS else 2 * COLUMNS
    groups = ceil_div(count, width)
    splits = max(1, min(ceil_div(_THREAD_BLOCKS, batch * heads * groups), visits.tiles.shape[1] // _SPLIT_TILES))

    def pad(x: Array, *more: int) -> Array:
        return jnp.pad(x, [(0, 0)] * (x.ndim - len(more) - 1) + [(0, n) for n in (-count % width, *more)])

    def terms(part: Part, x: Array) -> list[Array]:
        # reduce_precision, unlike a cast down and up, is a rounding that XLA may not skip.
        high = lax.reduce_precision(x := pad(x, _padded(part) - part.dim), 8, 7)
        return [high, x - high][: _factor_terms(part)]

    vectors = list(map(terms, record.scored, queries.vectors))
    lead = (batch, heads, groups, splits)
    weighted, total, peak = tiles.kernel(
        lambda *refs: _Split(layout, splits, _Refs(*refs)).run(),
        "jkv_attend",
        {"group": groups, "split": splits, "head": heads, "row": batch},
        out_type=[jax.ShapeDtypeStruct((*lead, *shape, width), jnp.float32) for shape in ([_padded(values)], [], [])],
        scratch_types=[
            tiles.buffers(record, ROWS, _stages(record)),
            *_staged(record, width),
            tiles.barrier(record, _stages(record)),
            plgpu.Barrier(num_arrivals=sum(map(len, vectors))),
        ],
    )(
        tiles.as_rows(codes),
        jax.tree.map(lambda x: x.astype(jnp.bfloat16), vectors),
        [jnp.stack(terms).sum((0, -1)) for terms in vectors],
        *map(pad, (queries.bias, queries.low, queries.high)),
        None if queries.softcap is None else queries.softcap.reshape(1),
        visits,
    )
    whole = merged(Partial(weighted[..., : values.dim, :].swapaxes(-1, -2), total, peak), 3)
    return Partial(*(x.reshape(batch, heads, -1, *x.shape[4:])[:, :, :count] for x in whole))


@dataclasses.dataclass
class _Split:
    """One thread block: some queries of one row and head, over one run of half tiles."""

    layout: Layout
    splits: int
    refs: _Refs

    def run(self) -> None:
        refs, stages = self.refs, self.refs.buffers[0].shape[0]
        row, head, group, split = (lax.axis_index(name) for name in ("row", "head", "group", "split"))
        width, dim = refs.staged_weights[0].shape[0], refs.staged_values[0].shape[1]
        own = pl.ds(group * width, width)
        skip, low, high = refs.visits.skip[row], refs.visits.low[row], refs.visits.high[row]
        halves = lax.div(high - skip * KERNEL_TILE + (ROWS - 1), ROWS)
        share = lax.div(halves + (self.splits - 1), self.splits)
        first = split * share
        steps = jnp.clip(halves - first, 0, share)

        def shared(step: Any) -> SharedTile:
            return SharedTile(self.layout.record, [ref.at[lax.rem(step, stages)] for ref in refs.buffers])

        def fetch(step: Any) -> None:
            index = refs.visits.tiles[row, lax.div(first + step, 2)] * refs.total.shape[1] + head
            shared(step).fetch(
                refs.codes, index, lax.rem(first + step, 2) * ROWS, refs.barriers.at[lax.rem(step, stages)]
            )

        for source, buffer in zip(itertools.chain(*refs.vectors), itertools.chain(*refs.staged_vectors)):
            plgpu.copy_gmem_to_smem(source.at[row, head, own], buffer, refs.vectors_barrier)
        pl.loop(0, jnp.minimum(steps, stages))(fetch)
        sources = [ref.at[row, own] for ref in (refs.low, refs.high)]
        sources += [ref.at[row, head, own] for ref in (refs.bias, *refs.sums)]
        per_query = [down(plgpu.load(ref, layout=PER_COLUMN, optimized=False), ROWS) for ref in sources]
        lanes = tiles.iota((ROWS, COLUMNS), 0).max(1)
        plgpu.barrier_wait(refs.vectors_barrier)

        def step(i: Array, so_far: tuple[Array, ...]) -> tuple[Array, ...]:
            plgpu.barrier_wait(refs.barriers.at[lax.rem(i, stages)])
            positions = self.layout.visited_positions(lanes + (first + i) * ROWS, skip)
            live = self.layout.in_range(positions, low, high).astype(jnp.int32)
            so_far = self.accumulate(shared(i), positions, live, per_query, *so_far)
            pl.when(i + stages < steps)(functools.partial(fetch, i + stages))
            return so_far

        def filled(shape: tuple[int, ...], value: float, layout: Any = MATRIX) -> Array:
            return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)

        sums = filled((ROWS, width), 0)
        nothing = (filled((dim, width), 0), sums, sums, filled((width,), MASKED, PER_COLUMN))
        weighted, total, scaled, peak = lax.fori_loop(0, steps, step, nothing)
        weighted = with_offset(self.layout.record.values, weighted, down(scaled.sum(0), dim))
        for ref, result in ((refs.weighted, weighted), (refs.total, total.sum(0)), (refs.peak, peak)):
            compat.store(ref.at[row, head, group, split], result)

    def accumulate(
        self, shared: SharedTile, positions: Array, live: Array, per_query: list[Array], *so_far: Array
    ) -> tuple[Array, ...]:
        """The sums of the weights, plain and times the values' gains, stay per token until the end."""
        weighted, total, scaled, peak = so_far
        refs, (low, high, bias, *sums) = self.refs, per_query
        values, width = self.layout.record.values, len(peak)

        products = []
        for part, vectors, own_sums in zip(self.layout.record.scored, refs.staged_vectors, sums):
            levels, gain = _operand(shared, part, width)
            products.append(Product(_scores(levels, vectors), own_sums, gain))
        seen = is_coded(self.layout, across(positions, width), low, high)
        scores = coded_scores(self.layout, products, bias, None if refs.softcap is None else refs.softcap[0], seen)
        new_peak = jnp.maximum(peak, scores.max(0))
        decay, weights = jnp.exp(peak - new_peak), weights_of(scores, down(new_peak, ROWS), seen)
        total = total * down(decay, ROWS) + weights

        # A stale NaN would survive a weight of zero.
        levels, gain = _operand(shared, values, width, live)
        terms = _terms(with_gain(weights, gain), _factor_terms(values))
        if values.format.encoding.offset:
            scaled = scaled * down(decay, ROWS) + sum(term.astype(jnp.float32) for term in terms)
        for ref, term in zip(refs.staged_values, levels):
            ref[...] = term
        for ref, term in zip(refs.staged_weights, terms):
            ref.transpose((1, 0))[...] = plgpu.layout_cast(term, plgpu.Layout.WGMMA_TRANSPOSED)
        plgpu.commit_smem()
        operands = ([ref.transpose((1, 0)) for ref in each] for each in (refs.staged_values, refs.staged_weights))
        weighted = weighted * down(decay, len(weighted)) + compat.matmul(_products(*operands))
        return weighted, total, scaled, new_peak


def _scores(levels: list[Array], vectors: list[Any]) -> Array:
    """In runs of the dim if there are two terms, which would not fit the registers whole."""
    dim = levels[0].shape[1]
    size, partials = dim if len(levels) == 1 else ROWS, []
    for start in range(0, dim, size):
        run = slice(start, start + size)
        pairs = _products([x[:, run] for x in levels], [ref.at[:, run].transpose((1, 0)) for ref in vectors])
        partials.append(compat.matmul(pairs))
    return sum(partials[1:], partials[0])


def _as_floats(small: Array) -> Array:
    """A GPU converts integers slowly. Added to the bits of 1.5 * 2**23, they are a float already."""
    return lax.bitcast_convert_type(small + 0x4B400000, jnp.float32) - 1.5 * 2**23


def _operand(shared: SharedTile, part: Part, width: int, live: Array | None = None) -> tuple[list[Array], Array | None]:
    """Levels `[tokens, padded dim]` in bfloat16 terms, and the gains `[tokens, width]`."""
    encoding, encoded = part.format.encoding, shared.load(part, live)
    is_integer = type(encoding) is RotatedInt
    levels = _as_floats(encoded.codes) if is_integer else encoding.levels(encoded, part.format.dtype, 1)
    if missing := _padded(part) - part.dim:
        levels = tiles.join([levels, plgpu.layout_cast(jnp.zeros((ROWS, missing), jnp.float32), MATRIX)])
    gain = encoding.gain(encoded.scales)
    return _terms(levels, _level_terms(part)), None if gain is None else across(gain, width)

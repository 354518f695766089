"""A decode step's attention over the codes. Each warp takes its own 16 of every 64 tokens, and they meet at the end.

Tokens lie along the tensor cores' M axis and eight queries along N, so that little tensor work is wasted:
`scores[tokens, queries] = K Q'`, then `out[dim, queries] = V' P`. The loop has no barrier and no shared memory.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jkv.backends.gpu import matrices, operands, registers
from jkv.backends.gpu.matrices import COLUMNS, PER_COLUMN, PER_ROW, ROWS, across, down, filled, iota, mma
from jkv.backends.gpu.tiles import HalfTile
from jkv.backends.gpu.vectors import WARPS
from jkv.backends.gpu.work import Work
from jkv.backends.interface import Partial
from jkv.backends.pallas import KERNEL_TILE, Blocks, terms
from jkv.backends.scores import MASKED, Product, coded_scores, is_coded, with_gain, with_offset
from jkv.cache.record import Record
from jkv.encodings import Dense, RotatedInt

_BLOCK = ROWS // WARPS  # a warp's tokens, and the dims of one of its products
_MEETING_BLOCKS = 8  # of the dim, that the warps add up at once


class Shared(NamedTuple):
    queries: operands.Queries
    meeting: Any  # [blocks of the dim * queries, warps * dims of a block]


class _Sums(NamedTuple):
    """All are `[64, 8]`, and each warp has its own 16 rows. The sums of the weights stay per token until the end."""

    weighted: list[Array]  # for each block of the dim
    total: Array
    scaled: Array  # the weights times the values' gains
    peak: Array


def shared_memory(record: Record) -> Shared:
    meeting = plgpu.SMEM((min(record.values.dim // _BLOCK, _MEETING_BLOCKS) * COLUMNS, ROWS), jnp.float32)
    return Shared(operands.Queries.buffers(record, COLUMNS, lambda part: part.dim), meeting)


def halves_a_turn(record: Record) -> int:
    """Two share a turn's rescaling, if the registers have room for the codes of both."""
    return 2 if _is_light(record) and record.words <= 33 else 1


def blocks_together(record: Record) -> int:
    """How many a multiprocessor has registers for. `benchmarks.compilers` compares it with ptxas."""
    return 3 if _is_light(record) else 2


def _is_light(record: Record) -> bool:
    is_plain = all(type(x.format.encoding) in (Dense, RotatedInt) and len(x.fields) == 1 for x in record.parts)
    return is_plain and all(part.dim <= 128 and part.format.dtype == jnp.bfloat16 for part in record.parts)


def attend(work: Work, first: Any, split: Array, splits: Any, outputs: Partial, shared: Shared) -> None:
    """For eight queries from `first` on, over one of some splits of the row."""
    layout, halves = work.layout, halves_a_turn(work.layout.record)
    visible = work.widest_visible(0, 1)[0].before(work.row.end)
    visits = Blocks.of_codes(layout, halves * ROWS, 0, visible.low, visible.high)
    start, stop = visits.share(split, splits)
    zeros = filled((ROWS, COLUMNS), 0)
    nothing = _Sums([zeros] * (layout.record.values.dim // _BLOCK), zeros, zeros, zeros + MASKED)

    pl.when(start < stop)(lambda: shared.queries.stage(work, first, 0, operands.newest_means(work, visible)))
    queries = shared.queries.load(lambda ref: down(plgpu.load(ref, layout=PER_COLUMN, optimized=False), ROWS))
    queries = queries._replace(terms=[[matrices.as_right(ref) for ref in refs] for refs in queries.terms])

    def turn(visit: Array, so_far: _Sums) -> _Sums:
        slot = visits.at(visit) * (halves * ROWS)
        tile = jnp.maximum(work.row.tile(lax.div(slot, KERNEL_TILE)), 0) * work.refs.heads + work.head
        half = 0 if halves == 2 else lax.div(slot, ROWS) & 1

        def half_tile(i: int) -> HalfTile:
            def is_live(lanes: Array) -> Array:
                return is_coded(layout, lanes + (slot + i * ROWS), visible.low, visible.high)

            return HalfTile.of_codes(layout.record, work.refs.storage.codes, tile, (half + i) * ROWS, is_live)

        bits = (plgpu.load(ref, layout=PER_COLUMN, optimized=False) for ref in work.stored_means(slot))
        means = [down(lax.bitcast_convert_type(x, jnp.bfloat16), ROWS) for x in bits]
        return _accumulate(work, queries, [half_tile(i) for i in range(halves)], means, so_far)

    _meet(work, lax.fori_loop(start, stop, turn, nothing), outputs, shared.meeting)


def _accumulate(
    work: Work, queries: operands.Queries, tiles: list[HalfTile], means: list[Array], so_far: _Sums
) -> _Sums:
    """`means` has each part of the keys' mean, once for each token."""
    layout, values, zeros = work.layout, work.layout.record.values, filled((ROWS, COLUMNS), 0)
    with_means = [(x, term) for x, own in zip(means, queries.terms) for term in own]
    bias = mma(with_means, queries.bias) if means else queries.bias

    def gain(tile: HalfTile, part: Any) -> Array | None:
        return None if (own := tile.gain(part, PER_ROW)) is None else across(own, COLUMNS)

    def scores_of(tile: HalfTile, seen: Array) -> Array:
        products = [
            Product(mma(operands.pairs(operands.levels(tile, part), own), zeros), sums, gain(tile, part))
            for part, own, sums in zip(layout.record.scored, queries.terms, queries.sums)
        ]
        return coded_scores(layout, products, bias, work.softcap, seen)

    seen = [tile.is_live(iota((ROWS, COLUMNS), 0)) for tile in tiles]
    scores = list(map(scores_of, tiles, seen))
    peak = jnp.maximum(so_far.peak, registers.warp_max(functools.reduce(jnp.maximum, scores)))
    decay = registers.exp(so_far.peak - peak)
    weighted, total, scaled = [x * decay for x in so_far.weighted], so_far.total * decay, so_far.scaled * decay
    for tile, own, is_seen in zip(tiles, scores, seen):
        weights = registers.exp(own - peak)
        total += (plain := jnp.where(is_seen, weights, 0.0))
        factors = terms(jnp.where(is_seen, with_gain(weights, gain(tile, values)), 0.0), operands.factor_terms(values))
        if values.format.encoding.offset:
            scaled += operands.sum_of(factors)
        levels = operands.levels(tile, values, registers.PAIRS, is_cleared=True)
        pairs = operands.pairs(levels, list(map(registers.in_pairs, factors)))
        if means and layout.spec.latent:
            pairs += operands.pairs([registers.in_pairs(means[0])], list(map(registers.in_pairs, terms(plain, 2))))
        for left, right in pairs[::-1]:  # small terms first
            weighted = [
                registers.add_by_warp(x, left[:, i * _BLOCK : (i + 1) * _BLOCK], right) for i, x in enumerate(weighted)
            ]
    return _Sums(weighted, total, scaled, peak)


def _meet(work: Work, sums: _Sums, outputs: Partial, meeting: Any) -> None:
    peak, vectors = sums.peak.max(0), work.vectors
    share = registers.exp(sums.peak - down(peak, ROWS))
    # Each warp's rows get a quarter of the offset's term.
    scaled = down((sums.scaled * share).sum(0), ROWS) * (1 / WARPS)
    blocks = [with_offset(work.layout.record.values, x * share, scaled) for x in sums.weighted]
    registers.store(outputs.total, (sums.total * share).sum(0))
    registers.store(outputs.peak, peak)

    def add_up(first: int, block: Array) -> None:
        own = (meeting.at[pl.ds(block * COLUMNS, COLUMNS), pl.ds(i * _BLOCK, _BLOCK)] for i in range(WARPS))
        total = functools.reduce(jnp.add, map(vectors.load, own))
        registers.store(outputs.weighted.at[:, pl.ds((first + block) * _BLOCK, _BLOCK)], total)

    for first in range(0, len(blocks), _MEETING_BLOCKS):
        own = matrices.join(blocks[first : first + _MEETING_BLOCKS])
        registers.store(meeting.at[: own.shape[1]].transpose((1, 0)), plgpu.layout_cast(own, matrices.TRANSPOSED))
        pl.loop(0, own.shape[1] // COLUMNS)(functools.partial(add_up, first))

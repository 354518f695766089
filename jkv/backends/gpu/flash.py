"""Flash attention for 64 queries, which share each half tile that is decoded.

The queries lie along the tensor cores' M axis: `scores[queries, tokens] = Q K'`, then `out[queries, dim] = P V`.
They meet the cache's codes, then the codes of the call's own tokens, and then the band of those that they see exactly.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jkv.arrays import ceil_div, div
from jkv.backends.gpu import matrices, operands, registers
from jkv.backends.gpu.matrices import COLUMNS, MATRIX, PER_COLUMN, PER_ROW, ROWS, across, down, filled, iota, join
from jkv.backends.gpu.tiles import HalfTile
from jkv.backends.gpu.work import Work, from_bfloat16
from jkv.backends.interface import Partial, Visible
from jkv.backends.pallas import Blocks, terms
from jkv.backends.scores import MASKED, Product, coded_scores, is_coded, with_gain, with_offset
from jkv.cache.record import Part, Record
from jkv.calibration.learning import RUN

BLOCKS_TOGETHER = 2  # on a multiprocessor, as its registers allow
_MOST_DIMS = 256  # of the values, whose sums fit the registers


class NewTokens(NamedTuple):
    """A call's own, in the order of its list. There is room before and after them for a block that begins outside."""

    codes: Any  # [heads * words, cells]
    floats: tuple[Any, ...]  # each part [heads, cells, dim] in the basis of the codes, if any is seen exactly
    means: tuple[Any, ...]  # each part of a key [runs, heads, dim], of all the runs that they lie in

    @staticmethod
    def shift(work: Work) -> Array:
        """From a slot to its cell. It is even, since a thread loads two scales at once."""
        return ROWS + 2 * work.index + (work.segment.starts - work.segment.first + 1 & -2)

    def record(self, work: Work, slot: Array) -> Any:
        words = work.layout.record.words
        return self.codes.at[pl.ds(work.head * words, words), slot + self.shift(work)]

    def means_at(self, work: Work, slot: Array) -> list[Any]:
        run = div(work.segment.starts, RUN) + 2 * work.index + div(slot, RUN) - div(work.segment.first, RUN)
        return [ref.at[run, work.head] for ref in self.means]


class Shared(NamedTuple):
    queries: operands.Queries
    run: list[Any]  # the terms of some dims of 64 keys or values
    means: list[Any]  # each part of their keys' mean, eight times


class _Sums(NamedTuple):
    weighted: list[Array]  # for each run of the dims
    total: Array
    scaled: Array  # the sum of the weights times the values' gains
    peak: Array


class _Tokens(NamedTuple):
    """64 of them."""

    levels: Callable[[Part, bool], list[Array]]  # of keys, or with true of values
    gain: Callable[[Part], Array | None]
    seen: Array
    are_coded: bool
    means: list[Any]


def padded(part: Part) -> int:
    return ceil_div(part.dim, ROWS) * ROWS


def float_dtype(part: Part) -> Any:
    return jnp.bfloat16 if operands.factor_terms(part) == 1 else jnp.float32


def shared_memory(record: Record) -> Shared:
    count = max(map(operands.factor_terms, record.parts))
    dims = ROWS if count > 1 or any(padded(part) % (2 * ROWS) for part in record.parts) else 2 * ROWS
    run = [plgpu.SMEM((ROWS, dims), jnp.bfloat16)] * count
    means = [plgpu.SMEM((COLUMNS, padded(part)), jnp.bfloat16) for part in record.scored]
    return Shared(operands.Queries.buffers(record, ROWS, padded), run, means)


def attend(
    work: Work, first: Array, new: NewTokens | None, split: Array, splits: int, outputs: Partial, shared: Shared
) -> None:
    """For the queries from `first` on, over one of some splits of each source of tokens."""
    values, count = work.layout.record.values, work.vectors.count
    live = jnp.minimum(work.segment.counts * work.refs.group - first, ROWS)
    earliest, latest = work.widest_visible(first, ROWS)
    visible = earliest._replace(high=latest.high)
    near = operands.newest_means(work, visible) if new is None else new.means_at(work, earliest.end - 1)
    pl.loop(0, live, step=count)(lambda place: shared.queries.stage(work, first + place, place, near))
    matrices.commit()

    def load(ref: Any) -> Array:
        return plgpu.load(ref, layout=PER_ROW, optimized=False)

    visible = Visible(*(across(x, ROWS) for x in work.visible(first, iota((ROWS, 8), 0).max(1), load)))
    queries = shared.queries.load(lambda ref: across(load(ref), ROWS))
    for start in range(0, padded(values), _MOST_DIMS):  # a latent takes two passes
        dims = range(start, min(start + _MOST_DIMS, padded(values)), shared.run[0].shape[1])
        sums = _Pass(work, queries, shared, visible, dims).over(first, new, split, splits)
        for dim, x in zip(dims, sums.weighted):
            weighted = with_offset(values, x, across(sums.scaled, dims.step))
            registers.store(outputs.weighted.at[:, pl.ds(dim, dims.step)], weighted)
    registers.store(outputs.total, sums.total)
    registers.store(outputs.peak, sums.peak)


@dataclasses.dataclass
class _Pass:
    work: Work
    queries: operands.Queries
    shared: Shared
    visible: Visible  # [queries, tokens]
    dims: range  # of the values: where each run begins

    def over(self, first: Array, new: NewTokens | None, split: Array, splits: int) -> _Sums:
        work, layout, segment = self.work, self.work.layout, self.work.segment
        earliest, latest = work.widest_visible(first, ROWS)
        zeros = filled((ROWS,), 0, PER_ROW)
        sums = _Sums([filled((ROWS, self.dims.step), 0)] * len(self.dims), zeros, zeros, zeros + MASKED)

        def sweep(visits: Blocks, tokens: Callable[[Array], _Tokens], sums: _Sums) -> _Sums:
            return lax.fori_loop(*visits.share(split, splits), lambda i, x: self._add(tokens(visits.at(i)), x), sums)

        def coded(
            half_tile: Callable[[Array, Any], HalfTile], means: Any, start: Any, stop: Array, sums: _Sums
        ) -> _Sums:
            """The slots from `start` to `stop`."""

            def tokens(half: Array) -> _Tokens:
                def is_in(lanes: Array, low: Array, high: Array) -> Array:
                    return is_coded(layout, lanes + half * ROWS, low, jnp.minimum(high, stop), start)

                own = half_tile(half, functools.partial(is_in, low=earliest.low, high=stop))
                return _Tokens(
                    lambda part, is_cleared: operands.levels(own, part, is_cleared=is_cleared),
                    lambda part: None if (gain := own.gain(part, PER_COLUMN)) is None else down(gain, ROWS),
                    is_in(iota((ROWS, ROWS), 1), self.visible.low, self.visible.high),
                    True,
                    means(half * ROWS),
                )

            return sweep(Blocks.of_codes(layout, ROWS, start, earliest.low, stop), tokens, sums)

        def stored(half: Array, is_live: Any) -> HalfTile:
            index = jnp.maximum(work.row.tile(div(half, 2)), 0) * work.refs.heads + work.head
            return HalfTile.of_codes(layout.record, work.refs.storage.codes, index, (half & 1) * ROWS, is_live)

        sums = coded(stored, work.stored_means, 0, jnp.minimum(latest.high, work.row.end), sums)
        if new is None:
            return sums
        shift, new_means = new.shift(work), functools.partial(new.means_at, work)

        def fresh(half: Array, is_live: Any) -> HalfTile:
            return HalfTile.of_codes(layout.record, new.codes, work.head, half * ROWS + shift, is_live)

        def band(half: Array) -> _Tokens:
            def slots(shape: tuple[int, ...], axis: int) -> Array:
                """-1 before the segment."""
                own = iota(shape, axis) + half * ROWS
                return jnp.where(own >= segment.first, own, -1)

            def levels(part: Part, is_cleared: bool) -> list[Array]:
                ref = new.floats[layout.record.parts.index(part)].at[work.head, pl.ds(half * ROWS + shift, ROWS)]
                x = plgpu.load(ref, layout=MATRIX, optimized=False).astype(jnp.float32)
                if is_cleared:
                    is_live = Visible(earliest.low, earliest.high, latest.end).sees_copy(layout, slots(x.shape, 0))
                    x = jnp.where(is_live, x, 0.0)
                return terms(x, operands.factor_terms(part))

            seen = self.visible.sees_copy(layout, slots((ROWS, ROWS), 1))
            return _Tokens(levels, lambda _: None, seen, False, new_means(half * ROWS))

        sums = coded(fresh, new_means, segment.first, latest.high, sums)
        visits = Blocks.of_copies(layout, ROWS, segment.first, earliest.high, latest.end)
        return sweep(visits, band, sums) if new.floats else sums

    def _add(self, tokens: _Tokens, so_far: _Sums) -> _Sums:
        layout, values, queries, size = self.work.layout, self.work.layout.record.values, self.queries, self.dims.step
        for bits, ref in zip(tokens.means, self.shared.means):  # the first run of keys commits them
            mean = from_bfloat16(self.work.vectors.repeated(bits))
            missing = ref.shape[1] - mean.shape[1]
            mean = join([mean, self.work.vectors.zeros(missing)]) if missing else mean
            registers.store(ref, mean.astype(ref.dtype))
        products = []
        for part, own, sums in zip(layout.record.scored, queries.terms, queries.sums):
            levels, found = tokens.levels(part, False), filled((ROWS, ROWS), 0)
            for dim in range(0, padded(part), size):
                keys = [ref.transpose((1, 0)) for ref in self._staged(levels, dim)]
                found = matrices.matmul(operands.pairs([ref.at[:, dim : dim + size] for ref in own], keys), found)
            products.append(Product(found, sums if tokens.are_coded else 0.0, tokens.gain(part)))
        bias, staged = queries.bias, zip(queries.terms, self.shared.means[: len(tokens.means)])
        if pairs := [(term, ref.transpose((1, 0))) for own, ref in staged for term in own]:
            bias += across(matrices.matmul(pairs, filled((ROWS, COLUMNS), 0)).max(1), ROWS)
        scores = coded_scores(layout, products, bias, self.work.softcap, tokens.seen)
        peak = jnp.maximum(so_far.peak, scores.max(1))
        decay, weights = jnp.exp(so_far.peak - peak), registers.exp(scores - across(peak, ROWS))
        added = jnp.where(tokens.seen, weights, 0.0).sum(1)
        total, scaled = so_far.total * decay + added, so_far.scaled * decay

        weights = jnp.where(tokens.seen, with_gain(weights, tokens.gain(values)), 0.0)
        factors, levels = terms(weights, operands.factor_terms(values)), tokens.levels(values, True)
        if values.format.encoding.offset and tokens.are_coded:
            scaled += operands.sum_of(factors).sum(1)
        weighted = [
            matrices.matmul(operands.pairs(factors, self._staged(levels, dim)), x * across(decay, size))
            for dim, x in zip(self.dims, so_far.weighted)
        ]
        if tokens.means and layout.spec.latent:
            means = (self.shared.means[0].at[0, pl.ds(dim, size)] for dim in self.dims)
            means = (plgpu.load(ref, layout=PER_COLUMN, optimized=False).astype(jnp.float32) for ref in means)
            weighted = [x + across(added, size) * down(mean, ROWS) for x, mean in zip(weighted, means)]
        return _Sums(weighted, total, scaled, peak)

    def _staged(self, levels: list[Array], dim: int) -> list[Any]:
        """A run of them in shared memory, with zeros past their end."""
        for ref, x in zip(self.shared.run, levels):
            own = x[:, dim : min(dim + ref.shape[1], x.shape[1])]
            missing = ref.shape[1] - own.shape[1]
            ref[...] = join([own, filled((ROWS, missing), 0).astype(own.dtype)]) if missing else own
        matrices.commit()
        return self.shared.run[: len(levels)]

"""Queries and levels as the tensor cores take them: in bfloat16, and for a wider cache as sums of two such terms."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jkv.backends.gpu import registers
from jkv.backends.gpu.matrices import MATRIX, join
from jkv.backends.gpu.tiles import HalfTile
from jkv.backends.gpu.work import Work, from_bfloat16
from jkv.backends.interface import Visible
from jkv.backends.pallas import terms
from jkv.cache.record import Part, Record


def factor_terms(part: Part) -> int:
    """Of a query or a weight."""
    return 1 if part.format.dtype == jnp.bfloat16 else 2


def sum_of(factors: list[Array]) -> Array:
    """An offset must meet the same rounded factors as the levels, or a large one would not cancel against them."""
    return functools.reduce(jnp.add, (term.astype(jnp.float32) for term in factors))


def pairs(left: list[Any], right: list[Any]) -> list[tuple[Any, Any]]:
    """The products of terms that matter."""
    return [(a, b) for i, a in enumerate(left) for j, b in enumerate(right) if i + j < 2]


def levels(tile: HalfTile, part: Part, layout: Any = MATRIX, *, is_cleared: bool = False) -> list[Array]:
    """The terms of `[tokens, dim]`. Values must be cleared, since a stale NaN would survive a weight of zero."""
    if (found := tile.bfloat16_levels(part, layout, is_cleared)) is not None:
        return [found]
    encoding = part.format.encoding
    own = terms(tile.levels(part, is_cleared), 1 if encoding.levels_fit_bfloat16 else factor_terms(part))
    return list(map(registers.in_pairs, own)) if layout is registers.PAIRS else own


def newest_means(work: Work, visible: Visible) -> list[Any]:
    """Of a run that the row has, if its queries see any code."""
    high = jnp.minimum(visible.high, work.row.end)
    return work.stored_means(jnp.where(high > visible.low, high - 1, 0))


class Queries(NamedTuple):
    """In shared memory, in the basis of the codes."""

    terms: list[list[Any]]  # for each part of a key
    sums: list[Any]  # of those
    bias: Any

    @classmethod
    def buffers(cls, record: Record, count: int, width: Callable[[Part], int]) -> "Queries":
        numbers = plgpu.SMEM((count,), jnp.float32)
        own = [[plgpu.SMEM((count, width(part)), jnp.bfloat16)] * factor_terms(part) for part in record.scored]
        return cls(own, [numbers] * len(own), numbers)

    def stage(self, work: Work, first: Any, place: Any, near: list[Any]) -> None:
        """As many as the work has vectors, from the query `first` on.

        The runs' means meet rounded queries. The bias makes up for that as far as they agree with one that is `near`.
        """
        vectors, own, biases = work.vectors, pl.ds(place, work.vectors.count), []
        for i, (part, staged, sums) in enumerate(zip(work.layout.record.scored, self.terms, self.sums)):
            x, bias = work.basis(part).query(work.queries(first, part))
            missing = staged[0].shape[1] - part.dim
            factors = terms(join([x, vectors.zeros(missing)]) if missing else x, len(staged))
            for ref, term in zip(staged, factors):
                registers.store(ref.at[own], term)
            registers.store(sums.at[own], sum_of(factors).sum(1))
            biases.append(bias)
            if near:
                biases.append(((x - sum_of(factors)[:, : part.dim]) * from_bfloat16(vectors.repeated(near[i]))).sum(1))
        registers.store(self.bias.at[own], sum(biases, vectors.zeros()))

    def load(self, numbers: Callable[[Any], Array]) -> "Queries":
        """With the sums and the bias in registers."""
        return Queries(self.terms, list(map(numbers, self.sums)), numbers(self.bias))

"""An engine's steps as jkv's. The engine allocates the pages; this stamps them, so that the device can check it.

A batch has as many lines for each data-parallel rank, one rank after another. So do its tokens.
"""

import itertools
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jkv.arrays import replicated
from jkv.cache.kvcache import KVCache
from jkv.cache.table import SERIALS, STAMPS, Table, Terms
from jkv.cache.trees import Caches
from jkv.errors import MAX_LENGTH, NOISE_REMEDY, Fault
from jkv.paging.tables import ByRetention, set_pages
from jkv.spec.retention import Full, Retention
from jkv.step.packed import attend_packed

_EVERYTHING = Full(MAX_LENGTH)


class Step(NamedTuple):
    table: ByRetention | None  # None once the caches have it
    rows: Any  # [ranks, lines]
    starts: Any

    def assign(self, caches: Caches) -> Caches:
        return caches if self.table is None else set_pages(caches, self.table, rows=self.rows)

    def attend(self, cache: KVCache, q: Array, k: Array, v: Array | None, **options: Any) -> tuple[Array, KVCache]:
        return attend_packed(self.assign(cache), q, k, v, self.starts, rows=self.rows, **options)


class Rows:
    """The engine numbers requests across its ranks, and each needs a row of its own rank."""

    def __init__(self, rows: int, ranks: int) -> None:
        self._owners, self._used = np.full((2, ranks, rows // ranks), -1)
        self._clock = itertools.count()

    def of(self, requests: np.ndarray, finished: Collection[int]) -> np.ndarray:
        """An idle line has the request -1, and gets the row -1. No request now has a number in `finished`."""
        (count, size), now = self._owners.shape, next(self._clock)
        ranks = np.arange(count).repeat(len(requests) // count)
        is_own = (self._owners[ranks] == requests[:, None]) & (requests[:, None] >= 0)
        rows = np.where(is_own.any(1), ranks * size + is_own.argmax(1), -1)
        self._used.flat[rows[rows >= 0]] = now
        if (arrivals := np.flatnonzero((rows < 0) & (requests >= 0))).size:
            is_free = np.isin(self._owners, [*finished, *requests[arrivals]]) & (self._used < now)
            self._owners[is_free] = self._used[is_free] = -1
        for line in arrivals:
            rows[line] = row = ranks[line] * size + self._used[ranks[line]].argmin()
            self._owners.flat[row], self._used.flat[row] = requests[line], now
        return rows


class Stamper:
    """For the layers of one retention, with `num_pages` in each rank. It must see every step, in their order."""

    def __init__(
        self, rows: int, num_pages: int, page_size: int, ranks: int = 1, retention: Retention = _EVERYTHING
    ) -> None:
        self._page_size, self._retention, self._stamps = page_size, retention, np.zeros((ranks, num_pages), np.int32)
        self._texts, self._ends = np.full((2, rows), -1)

    def step(self, rows: np.ndarray, pages: np.ndarray, ends: np.ndarray, counts: np.ndarray, *, decodes: bool) -> Step:
        """Each line's `counts` tokens take its row to `ends`. Pages that it does not need may be anything."""
        (count, num_pages), lengths = self._stamps.shape, ends - counts
        ranks, is_live, is_new = np.arange(count).repeat(len(rows) // count), rows >= 0, lengths != self._ends[rows]
        # A prefill may be another request's, even where it begins at the row's length.
        for row in rows[is_live & (is_new | (not decodes))]:
            self._texts[row] = next(STAMPS)
        self._ends[rows[is_live]] = ends[is_live]
        firsts, oldest = np.arange(pages.shape[1]) * self._page_size, self._retention.first_visible(lengths)[:, None]
        is_needed = is_live[:, None] & (firsts < ends[:, None]) & (firsts + self._page_size > oldest)
        ids, begun = (
            np.where(is_needed, pages, -1).astype(np.int32),
            np.nonzero(is_needed & (firsts >= lengths[:, None])),
        )
        self._stamps[ranks[begun[0]], ids[begun]] = next(STAMPS)
        terms = Terms(next(SERIALS), ranks, self._texts[rows], lengths, ends, is_new)
        lines = np.stack(np.broadcast_arrays(*terms), 1).astype(np.int32)
        table = Table(ids, self._stamps[ranks[:, None], ids], lines, self._page_size, num_pages)
        starts = np.pad(counts.reshape(count, -1), ((0, 0), (1, 0))).cumsum(1, np.int32)
        return Step(table, rows.reshape(count, -1).astype(np.int32), starts)


@jax.jit
def outcomes(faults: list[Array], rows: Array, logits: Array) -> Array:
    """For each line, on every host, 0 if its step is sound. `faults` are the layers'."""
    worst, is_nan = replicated(jnp.stack(faults).max(0))[replicated(rows).ravel()], jnp.isnan(logits).any(-1)
    return jnp.maximum(worst, Fault.NOT_FINITE.where(replicated(is_nan)))


def complaint(outcome: int) -> str:
    if outcome == Fault.NOT_FINITE:  # a noisy layer has no flag, and hands the next one NaN
        return f"jkv: the logits are NaN, as they are when the cache's formats wreck attention; {NOISE_REMEDY}"
    return str(Fault(outcome).error("jkv"))

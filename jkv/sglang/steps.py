"""An engine's steps as jkv's. The engine allocates the pages; this stamps them, so that the device can check it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jkv.cache.kvcache import KVCache
from jkv.cache.table import SERIALS, STAMPS, Table, Terms
from jkv.cache.trees import Caches
from jkv.errors import NOISE_REMEDY, Fault
from jkv.paging.tables import set_pages
from jkv.step.packed import attend_packed

_NOT_FINITE = -1


class Step(NamedTuple):
    table: Table | None  # None once the caches have it
    rows: Any
    starts: Any

    def assign(self, caches: Caches) -> Caches:
        return caches if self.table is None else set_pages(caches, self.table, rows=self.rows)

    def attend(self, cache: KVCache, q: Array, k: Array, v: Array, **options: Any) -> tuple[Array, KVCache]:
        return attend_packed(self.assign(cache), q, k, v, self.starts, rows=self.rows, **options)


class Stamper:
    """It must see every step, in the order in which they run."""

    def __init__(self, rows: int, num_pages: int, page_size: int) -> None:
        self._page_size, self._stamps = page_size, np.zeros(num_pages, np.int32)
        self._texts, self._ends = np.zeros((2, rows), np.int32)

    def step(self, rows: np.ndarray, pages: np.ndarray, ends: np.ndarray, counts: np.ndarray, *, decodes: bool) -> Step:
        """Each line's `counts` tokens take its row to `ends`. A line with none is idle. Later `pages` are ignored."""
        is_live, lengths = counts > 0, ends - counts
        firsts, live = np.arange(pages.shape[1]) * self._page_size, rows[is_live]
        ids = np.where(is_live[:, None] & (firsts < ends[:, None]), pages, -1).astype(np.int32)
        self._stamps[ids[(ids >= 0) & (firsts >= lengths[:, None])]] = next(STAMPS)
        is_new = lengths != self._ends[rows]
        # A prefill may be another request's, even where it begins at the row's length.
        for row in rows[is_live & (is_new | (not decodes))]:
            self._texts[row] = next(STAMPS)
        self._ends[live] = ends[is_live]
        terms = Terms(next(SERIALS), 0, self._texts[rows], lengths, ends, is_new)
        lines = np.stack(np.broadcast_arrays(*terms), 1).astype(np.int32)
        table = Table(ids, self._stamps[ids], lines, self._page_size, len(self._stamps))
        return Step(table, np.where(is_live, rows, -1).astype(np.int32), np.cumsum([0, *counts], dtype=np.int32))


@jax.jit
def outcomes(faults: list[Array], rows: Array, logits: Array) -> Array:
    """For each row of the caches, 0 if its step is sound. `faults` are the layers', and `logits` the lines'."""
    worst = jnp.stack(faults).max(0)
    is_nan = ((rows[:, None] == jnp.arange(len(worst))) & jnp.isnan(logits).any(-1, keepdims=True)).any(0)
    return jnp.where((worst == 0) & is_nan, _NOT_FINITE, worst)


def complaint(outcome: int) -> str:
    if outcome == _NOT_FINITE:
        return f"jkv: the logits are NaN, as they are when the cache's formats wreck attention; {NOISE_REMEDY}"
    return str(Fault(outcome).error("jkv"))

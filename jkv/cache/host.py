"""A cache in NumPy arrays, whose tokens a file's tensors are copied from and to. Nothing here is compiled."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jkv.arrays import ceil_div, on_host
from jkv.cache import exact, pages
from jkv.cache.addressing import rows_of
from jkv.cache.kvcache import Counters, KVCache, Pages, counters_of, means_of
from jkv.cache.layout import Layout
from jkv.cache.leaves import Leaf, abstract_cache, page_counts
from jkv.calibration.given import statistics
from jkv.calibration.state import saved_noise
from jkv.errors import MAX_LENGTH, Fault
from jkv.spec.placement import batch_shards


class Cells:
    """Views of the memory that holds a row's tokens, found by the same rules as on a device.

    The cache may be one device's shard, with fewer heads than the spec has. Its page ids then count in its own pool.
    """

    def __init__(self, cache: KVCache, *, is_shard: bool = False) -> None:
        self._cache, self._rows = cache, rows_of(cache)
        if self._rows.table is not None and not is_shard:
            self._rows = dataclasses.replace(self._rows, table=_pool_ids(cache, self._rows.table))

    def records(self, row: int, slots: range) -> Iterator[np.ndarray]:
        """uint32 `[heads, words, tokens]`, tile by tile."""
        codes: Any = self._cache._codes
        size, tiles = codes.shape[-1], codes.reshape(-1, *codes.shape[-4:])[:, :, :, 0].view(np.uint32)
        starts = np.arange(slots.start // size, ceil_div(slots.stop, size)) * size
        for start, tile in zip(starts.tolist(), self._rows.at(np.int64(row)).tile(starts // size).tolist()):
            yield tiles[tile, :, :, max(slots.start - start, 0) : slots.stop - start]

    def exact_copies(self, row: int, slots: range, part: int) -> Iterator[np.ndarray]:
        """The bits `[heads * dim]` of one part of each token. The slots are all among the first, or all recent."""
        own, kind = self._rows.at(np.int64(row)), exact.First if slots.start < self._first else exact.Recent
        for buffer in exact.by_owner(exact.buffers_of(self._cache)):
            if isinstance(buffer, kind):
                bits, cells = buffer.bits[part][buffer.owner(own)], buffer.cell(own, np.array(slots, int), own.end - 1)  # type: ignore[arg-type]
                yield from (bits[cell] for cell in cells.tolist())

    def means(self, row: int, runs: Sequence[int], part: int) -> Iterator[np.ndarray]:
        """The bits `[heads, dim]` of one part of each run's mean."""
        bits: Any = means_of(self._cache)[part]
        ids = self._rows.at(np.int64(row)).runs.tile(np.array(runs, int))  # type: ignore[arg-type]
        return (bits.reshape(-1, *bits.shape[-3:])[i, :, 0] for i in ids.tolist())

    def queries(self, row: int, slots: range) -> Iterator[np.ndarray]:
        """The bits `[heads, dim]` of each recent token's, if the cache remembers any."""
        layout, ring = self._rows.layout, self._cache._calibration.queries
        cells = () if ring is None else map(layout.recent_cell, slots)
        return (ring[row, cell].reshape(-1, layout.spec.head_dim) for cell in cells)

    def statistic(self, name: str, *, to_save: bool = False) -> np.ndarray:
        """Of the given calibration, or the noise, `[rows, heads, ...]`."""
        state = self._cache._calibration
        if name != "noise":
            return statistics(state.given)[name]
        return saved_noise(state.noise, self._rows.counters.oldest) if to_save else state.noise

    @property
    def _first(self) -> int:
        return self._rows.layout.exact.first


def held_by(cache: KVCache, place: tuple[int, ...], name: str) -> Counters:
    """The counters of the layer at some place in a stack, claiming nothing of a page that a row has given up."""
    own = Counters(*(on_host(x)[place] for x in counters_of(cache)))
    if cache._pages is None:
        return own
    return own._replace(oldest=oldest_with_pages(name, cache._layout, usable_table(cache)[place], own.ends, own.oldest))


def gaps_of(cache: KVCache, place: tuple[int, ...]) -> np.ndarray:
    """`[rows, 2]`: how many tokens each row has dropped, and its first slot from which none is missing."""
    return np.stack([on_host(x)[place] for x in (cache._dropped, cache._gapless)], 1)


def usable_table(cache: KVCache) -> np.ndarray:
    """A paged cache's table, without the pages that its rows have lost."""
    own = jax.tree.map(on_host, pages.pages_of(cache))
    generations, ids = pages.Facts(*np.moveaxis(own.facts, -2, 0)).generation, _pool_ids(cache, own.table)
    return pages.usable(cache._layout, own, on_host(cache.lengths), np.take_along_axis(generations, ids, -1))


def oldest_with_pages(name: str, layout: Layout, table: np.ndarray, ends: np.ndarray, oldest: Any) -> np.ndarray:
    """A row may have given up the pages of its rollback slack, but none that its next query needs."""
    oldest = pages.oldest_listed(layout, table, ends, oldest)
    kept = np.arange(table.shape[1]) * layout.page_size < np.minimum(ends, layout.keep)[:, None]
    lacking = (oldest > layout.oldest_needed(ends)) | (kept & (table < 0)).any(1)
    if (lacking := lacking | (ends > table.shape[1] * layout.page_size)).any():
        raise Fault.NO_PAGE.error(f"layer {name}, row {lacking.argmax()}")
    return oldest


def blank(
    layout: Layout, counters: Sequence[Sequence[int]], heads: int = 0, pool: tuple[np.ndarray, int] | None = None
) -> KVCache:
    """A cache with counters but no tokens yet, for a restore to fill through `Cells`.

    `counters` are the rows' next, oldest and oldest exact slots, whether each owns its calibration, and their two
    `gaps_of`. With `heads`, it is a shard with that many. A paged one needs a `pool`: its table, and how many pages.
    """
    own = dataclasses.replace(layout, spec=dataclasses.replace(layout.spec, num_kv_heads=heads)) if heads else layout
    ends, oldest, oldest_exact, is_own, dropped, gapless = np.array(counters, np.int32)
    if pool is not None and dropped.any():
        raise Fault.HAS_GAPS.error()
    sizes = () if pool is None else (pool[1], pool[0].shape[1])
    cache = jax.tree.map(_aligned_zeros, abstract_cache(own, len(ends), *sizes))
    cache = dataclasses.replace(cache, _layout=layout, lengths=ends + dropped, _dropped=dropped, _gapless=gapless)
    cache = dataclasses.replace(cache, _oldest=oldest, _oldest_exact=oldest_exact)
    if cache._calibration.is_own is not None:
        cache._calibration.is_own[:] = is_own
    return cache if pool is None else _on_pages(cache, pool[0])


def _aligned_zeros(leaf: Leaf) -> np.ndarray:
    """Aligned to 64 bytes, so that a CPU device takes the memory over rather than copy it."""
    nbytes = int(np.prod(leaf.shape)) * leaf.dtype.itemsize
    memory = np.zeros(nbytes + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:nbytes].view(leaf.dtype).reshape(leaf.shape)


def _pool_ids(cache: KVCache, table: np.ndarray) -> np.ndarray:
    """The table with each page's index in the whole pool, where its ids count within a batch shard."""
    split = batch_shards(cache.placement)
    shard = np.arange(table.shape[-2])[:, None] // (table.shape[-2] // split)
    return np.where(table < 0, -1, table + shard * (page_counts(cache)[0] // split))


def _on_pages(cache: KVCache, table: np.ndarray) -> KVCache:
    ids, count = _pool_ids(cache, table), page_counts(cache)[0]
    low, high, is_held = pages.held_runs(cache._layout, table, cache.lengths, cache._oldest)
    facts, zeros = np.zeros((len(pages.Facts._fields), count), np.int32), np.zeros_like(cache.lengths)
    own = pages.Facts(*facts)
    np.maximum.at(own.high, ids[is_held], high[is_held])
    own.low[:] = own.high
    np.minimum.at(own.low, ids[is_held], low[is_held])
    np.add.at(own.uses, ids[is_held], 1)
    generations, exact_owner = is_held.astype(np.int32) - 1, np.full_like(pages.pages_of(cache).exact_owner, -1)
    missing = pages.missing_at(cache._layout, pages.starts_of(cache._layout, table), cache.lengths[:, None], is_held)
    terms = zeros + MAX_LENGTH, zeros, zeros.copy()
    leaves = table, generations, missing.max(1).astype(np.int32), facts[None], *terms, exact_owner
    return dataclasses.replace(cache, _pages=Pages._make(leaves))

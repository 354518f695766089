"""A cache in NumPy arrays with counters but no tokens yet, for a restore to fill."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jkv.placement import batch_shards
from jkv.state import pages
from jkv.state.cache import KVCache, Pages
from jkv.state.description import Leaf, describe, page_counts
from jkv.state.layout import Layout


def blank(layout: Layout, counters: Sequence[Sequence[int]], heads: int = 0, pool: tuple[int, int] = (0, 0)) -> KVCache:
    """`counters` are the rows' lengths, oldest and oldest exact tokens. With `heads`, it is a shard with that many."""
    own = dataclasses.replace(layout, spec=dataclasses.replace(layout.spec, num_kv_heads=heads)) if heads else layout
    arrays: Any = np.array(counters, np.int32)
    cache = jax.tree.map(_aligned_zeros, describe(own, arrays.shape[1], *pool))
    return dataclasses.replace(cache, _layout=layout, lengths=arrays[0], _oldest=arrays[1], _oldest_exact=arrays[2])


def _aligned_zeros(leaf: Leaf) -> np.ndarray:
    """Aligned to 64 bytes, so that a CPU device takes the memory over rather than copy it."""
    nbytes = int(np.prod(leaf.shape)) * leaf.dtype.itemsize
    memory = np.zeros(nbytes + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:nbytes].view(leaf.dtype).reshape(leaf.shape)


def pool_ids(cache: KVCache, table: np.ndarray) -> np.ndarray:
    """The table with each page's index in the whole pool, where its ids count within a batch shard."""
    split = batch_shards(cache.placement)
    shard = np.arange(len(table))[:, None] // (len(table) // split)
    return np.where(table < 0, -1, table + shard * (page_counts(cache)[0] // split))


def with_rows_on(cache: KVCache, table: np.ndarray) -> KVCache:
    """A blank paged cache whose rows lie on these pages."""
    ids, count = pool_ids(cache, table), page_counts(cache)[0]
    low, high, is_held = pages.held_runs(cache._layout, table, cache.lengths, cache._oldest)
    written = np.zeros((2, count), np.int32)
    np.maximum.at(written[1], ids[is_held], high[is_held])
    written[0] = written[1]
    np.minimum.at(written[0], ids[is_held], low[is_held])
    counts = pages.running_counts(table, np.bincount(ids[ids >= 0], minlength=count)[ids])
    record: Any = {"table": table, "written": written[None], "settled": cache.lengths.copy()}
    return dataclasses.replace(cache, _pages=Pages(**record, **counts))

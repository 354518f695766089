"""One page's contents, out of a pool and into one. Each function works on one batch shard, and ignores a page of -1."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jkv.state import pages
from jkv.state.cache import KVCache
from jkv.state.record import Parts
from jkv.state.transfer import get_runs, put_runs


class Contents(NamedTuple):
    records: Array  # int32 [heads, record words, page_size]
    first: Parts | None  # the bits of the exact first tokens, [tokens, heads * dim]
    written: Array  # int32 [2]: from which position the page holds tokens, and up to which


def of_page(cache: KVCache, page: Array) -> Contents:
    """Zeros for -1, and for what the page has left of earlier texts."""
    record = pages.settled(cache)._pages
    assert record is not None
    tiles = get_runs(cache._codes, page[None], cache._layout.page_tiles)[0]
    low, high = written = jnp.where(page >= 0, record.written[0, :, page], 0)
    size = cache._layout.page_size
    positions = (high - 1) // size * size + jnp.arange(size, dtype=jnp.int32)
    is_held = cache._layout.in_range(positions, low, high) & (positions >= 0)
    is_first = (is_held & (positions < cache._layout.exact.first))[: cache._layout.exact.first, None]
    return Contents(
        jnp.where(is_held, jnp.moveaxis(tiles, 0, -2).reshape(*tiles.shape[1:3], -1), 0),
        jax.tree.map(lambda x: jnp.where(is_first, get_runs(x, page[None])[0, 0], 0), cache._first),
        written,
    )


def with_page(cache: KVCache, page: Array, contents: Contents) -> KVCache:
    """A row that still lists the page now lacks it, rather than read another text's tokens."""
    cache, layout = pages.settled(cache), cache._layout
    record = cache._pages
    assert record is not None
    tiles = jnp.moveaxis(contents.records.reshape(*contents.records.shape[:2], 1, -1, layout.tile), -2, 0)
    written = record.written.at[0, :, page].set(contents.written, mode="drop", wrap_negative_indices=False)
    cache = dataclasses.replace(
        cache,
        _codes=put_runs(cache._codes, page[None], tiles[None]),
        _first=jax.tree.map(lambda x, new: put_runs(x, page[None], new[None, None]), cache._first, contents.first),
        _pages=record._replace(written=written),
    )
    return pages.with_table(cache, jnp.where(record.table == page, -1, record.table))

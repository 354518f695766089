"""Finds the tiles that hold a row's positions, in contiguous rows and pages alike."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jkv.state.cache import KVCache
from jkv.state.pages import entries
from jkv.state.views import owners


def with_codes(cache: KVCache, codes: Array) -> KVCache:
    return dataclasses.replace(cache, _codes=codes)


def tile_ids(cache: KVCache, logical: Array) -> Array:
    """The flat index in the codes of each row's logical tiles `[batch, n]`; -1 where the row has none."""
    layout = cache._layout
    if cache._pages is None:
        own = layout.tile_in_row(logical)
    else:
        own = (
            entries(cache._pages.table, logical // layout.page_tiles) * layout.page_tiles + logical % layout.page_tiles
        )
    run = cache._codes.shape[-5]
    return jnp.where((own >= 0) & (own < run), owners(cache)[:, None] * run + own, -1)


def visited_tiles(cache: KVCache, low: Array, count: int) -> tuple[Array, Array]:
    """`count` tile ids for each row: its kept tiles, then a run from that of position `low` on.

    Also gives how many logical tiles each row skips between the two.
    """
    layout, visit = cache._layout, jnp.arange(count, dtype=jnp.int32)
    skip = layout.skipped_tiles(low)
    return tile_ids(cache, visit + jnp.where(visit < layout.keep_tiles, 0, skip[:, None])), skip


def write_targets(cache: KVCache, tokens: int, count: Array) -> Array:
    """`[batch, tokens]`: the tile for each of a row's next `count` tokens, and -1 for the others."""
    layout, end = cache._layout, (cache.lengths + count)[:, None]
    positions = cache.lengths[:, None] + jnp.arange(tokens, dtype=jnp.int32)
    stored = positions < end
    if layout.is_ring and cache._pages is None:
        # Of tokens that would share a slot, only the last is written.
        stored &= (positions < layout.keep_tiles * layout.tile) | (positions >= end - layout.ring_slots)
    return jnp.where(stored, tile_ids(cache, positions // layout.tile), -1)

"""Copies rows, still encoded, between caches that differ in capacity, retention, tile or paging."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from jkv.operations import exact
from jkv.state.addressing import tile_ids, visited_tiles
from jkv.state.cache import KVCache
from jkv.state.layout import Layout, ceil_div


def get_pages(pool: Array, ids: Array, size: int = 1) -> Array:
    """Runs of `size` entries. In slices: around a gather or a scatter, the TPU compiler copies the whole pool."""
    return lax.map(lambda i: lax.dynamic_slice_in_dim(pool, i * size, size), jnp.maximum(ids, 0))


def put_pages(pool: Array, ids: Array, pages: Array) -> Array:
    """The inverse of `get_pages`, leaving out those whose id is negative."""
    order = jnp.argsort(ids < 0)

    def put(i: Array, pool: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(pool, pages[order[i]], ids[order[i]] * pages.shape[1], 0)

    return lax.fori_loop(0, (ids >= 0).sum(), put, pool)


def gather_rows(cache: KVCache, rows: Array) -> KVCache:
    """The given rows, which are in range. Pages stay where they are."""
    if cache._table is not None:
        pooled = dataclasses.replace(cache, _codes=None, _first=None, _calibration=None)  # type: ignore[arg-type]
        gathered = jax.tree.map(lambda x: x[rows], pooled)
        return dataclasses.replace(gathered, _codes=cache._codes, _first=cache._first, _calibration=cache._calibration)
    codes = cache._codes.reshape(len(cache.lengths), -1, *cache._codes.shape[1:])
    gathered = jax.tree.map(lambda x: x[rows], dataclasses.replace(cache, _codes=codes, _calibration=None))
    codes = gathered._codes.reshape(-1, *codes.shape[2:])
    return dataclasses.replace(gathered, _codes=codes, _calibration=cache._calibration)


def tiles_at(cache: KVCache, positions: Array, tile: int) -> Array:
    """New tiles of width `tile` that hold each row's records at `positions`, `[batch, slots]`."""
    layout, batch = cache._layout, len(cache.lengths)
    # Whole tiles are gathered first: a gather of single records would make XLA transpose a whole pool.
    tiles, skip = visited_tiles(cache, cache._oldest, layout.most_visits)
    own = get_pages(cache._codes, tiles.ravel()).reshape(*tiles.shape, *cache._codes.shape[1:])
    records = jnp.moveaxis(own, -1, 2).reshape(batch, -1, *own.shape[2:-1])
    index = layout.visited_positions(positions, -skip[:, None])
    return jnp.moveaxis(exact.pick(records, index).reshape(-1, tile, *records.shape[2:]), 1, -1)


def relayout(cache: KVCache, layout: Layout) -> KVCache:
    """The same tokens in contiguous rows of another layout, which has room for them."""
    return dataclasses.replace(
        cache,
        _layout=layout,
        _codes=tiles_at(cache, layout.slot_positions(cache.lengths), layout.tile),
        _first=exact.first_of_rows(cache),
        _table=None,
        _writable=None,
    )


def put_row(cache: KVCache, chosen: Array, other: KVCache) -> KVCache:
    """Replaces the row where `chosen` is true, if there is one, by the only row of `other`."""
    layout, row = cache._layout, jnp.argmax(chosen)
    if layout.page_size is None and layout.is_ring:
        positions = layout.slot_positions(other.lengths)
    else:
        count = layout.most_visits if layout.is_ring else ceil_div(other._layout.span, layout.tile)
        skip = jnp.maximum(other._oldest // layout.tile - layout.keep_tiles, 0)
        positions = layout.visited_positions(jnp.arange(count * layout.tile, dtype=jnp.int32), skip)[None]
    starts = positions[0, :: layout.tile]
    logical = jnp.broadcast_to(starts // layout.tile, (len(chosen), len(starts)))
    tiles = jnp.where(chosen.any() & (starts < other.lengths), tile_ids(cache, logical)[row], -1)
    fresh = tiles_at(other, positions, layout.tile)

    def choose(old: Array, new: Array) -> Array:
        return jnp.where(chosen.reshape(-1, *[1] * (old.ndim - 1)), new, old)

    first = None
    if cache._first is not None:
        rows = jax.tree.map(choose, exact.first_of_rows(cache), exact.first_of_rows(other))
        holds_first = (other.lengths > 0) & ((other._oldest < layout.exact.first) | (layout.keep > 0))
        first = exact.set_first(cache, rows, chosen & holds_first)
    per_row = ("lengths", "_oldest", "_oldest_exact", "_faults", "_recent")
    return dataclasses.replace(
        cache,
        _codes=put_pages(cache._codes, tiles, fresh[:, None]),
        _first=first,
        **{name: jax.tree.map(choose, getattr(cache, name), getattr(other, name)) for name in per_row},
    )

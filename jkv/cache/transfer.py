"""Copies rows, still encoded, between caches that differ in capacity, retention, tile or paging."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from jkv.arrays import ceil_div, pick, unraveled, where_rows
from jkv.cache import exact, means, pages
from jkv.cache.addressing import rows_of, visited_tiles
from jkv.cache.counters import oldest_of
from jkv.cache.kvcache import KVCache, ends_of, means_of
from jkv.cache.layout import Layout
from jkv.cache.record import Parts
from jkv.cache.views import rows_view


def get_slices(pool: Array, ids: Array, size: int = 1, owner_axes: int = 1) -> Array:
    """`[ids, size, ...]`: slices of `[owners, entries, ...]`, by their flat index in units of `size`.

    One by one: around a gather or a scatter, the TPU compiler copies the whole pool.
    """
    shape = (size, *pool.shape[owner_axes + 1 :])

    def get(i: Array) -> Array:
        return lax.dynamic_slice(pool, _corner(pool, i * size, owner_axes), (1,) * owner_axes + shape).reshape(shape)

    return get(jnp.maximum(ids[0], 0))[None] if len(ids) == 1 else lax.map(get, jnp.maximum(ids, 0))


def put_slice(pool: Array, index: Array, piece: Array) -> Array:
    """The inverse of `get_slices`, for one."""
    owner_axes = pool.ndim - piece.ndim
    corner = _corner(pool, index * len(piece), owner_axes)
    return lax.dynamic_update_slice(pool, lax.expand_dims(piece, range(owner_axes)), corner)


def put_slices(pool: Array, ids: Array, pieces: Array) -> Array:
    """The same for many, leaving out those whose id is negative."""
    order = jnp.argsort(ids < 0)
    return lax.fori_loop(0, (ids >= 0).sum(), lambda i, pool: put_slice(pool, ids[order[i]], pieces[order[i]]), pool)


def _corner(pool: Array, index: Array, owner_axes: int) -> list[Array]:
    return [*unraveled(index, pool.shape[: owner_axes + 1]), *[jnp.int32(0)] * (pool.ndim - owner_axes - 1)]


def tiles_at(cache: KVCache, slots: Array, tile: int) -> Array:
    """`[batch, tiles, ...]`: new tiles of that width, with each row's records at `slots`, `[batch, cells]`."""
    layout, batch, codes = cache._layout, len(cache.lengths), cache._codes
    # Whole tiles are gathered first: a gather of single records would make XLA transpose a whole pool.
    tiles, skip = visited_tiles(rows_of(cache), cache._oldest, layout.most_visits)
    own = get_slices(codes, tiles.ravel()).reshape(*tiles.shape, *codes.shape[2:])
    records = jnp.moveaxis(own, -1, 2).reshape(batch, -1, *own.shape[2:-1])
    index = layout.visited_slots(slots, -skip[:, None])
    return jnp.moveaxis(pick(records, index).reshape(batch, -1, tile, *records.shape[2:]), 2, -1)


def copy_rows(cache: KVCache, rows: Array, layout: Layout) -> KVCache:
    """Some rows as a contiguous cache of `layout`, which differs from their own in paging and placement at most."""
    if cache._pages is None:
        return dataclasses.replace(jax.tree.map(lambda x: x[rows], cache), _layout=layout)
    view = _without_lost_pages(rows_view(cache, rows))
    return dataclasses.replace(
        view,
        _layout=layout,
        _codes=tiles_at(view, layout.slots_in_cells(ends_of(view)), layout.tile),
        _first=view._first and _first_of_rows(view),
        _means=means_in(view, layout) if view._means and layout.sample_size else None,
        _pages=None,
        _owners=None,
    )


def means_in(cache: KVCache, layout: Layout) -> Parts:
    """The rows' means, each where a contiguous row of `layout` has it."""
    starts = layout.runs.slots_in_cells(ends_of(cache))[:, :: layout.runs.tile]
    return means.bits_at(means_of(cache), rows_of(cache).all().run(starts))


def fork_rows(cache: KVCache, rows: Array) -> KVCache:
    """The given rows of a paged cache, on the same pages."""
    forked = dataclasses.replace(rows_view(cache, rows), _owners=None)
    return pages.recount(forked)


def put_row(cache: KVCache, chosen: Array, other: KVCache) -> KVCache:
    """Replaces the row where `chosen` is true, if there is one, by the only row of `other`."""
    layout, other = cache._layout, _without_lost_pages(other)
    if cache._pages is None and layout.is_ring:
        slots = layout.slots_in_cells(ends_of(other))
    else:
        count = layout.most_visits if layout.is_ring else ceil_div(other._layout.span, layout.tile)
        cells = jnp.arange(count * layout.tile, dtype=jnp.int32)
        slots = layout.visited_slots(cells, layout.skipped_tiles(other._oldest))[None]
    starts = slots[0, :: layout.tile]
    logical = jnp.broadcast_to(starts // layout.tile, (len(chosen), len(starts)))
    tiles = rows_of(cache).all().tile(logical)[jnp.argmax(chosen)]
    targets = jnp.where(chosen.any() & (starts < ends_of(other)), tiles, -1)
    codes = put_slices(cache._codes, targets, tiles_at(other, slots, layout.tile)[0, :, None])
    cache = dataclasses.replace(cache, _codes=codes)

    if cache._first is not None:
        holds_first = (ends_of(other) > 0) & ((other._oldest < layout.exact.first) | (layout.keep > 0))
        cache = _put_first(cache, _first_of_rows(other), chosen & holds_first)
    if cache._means is not None and other._means is not None:
        runs = other._layout.runs
        cells = jnp.arange(runs.row_tiles, dtype=jnp.int32) * runs.tile
        starts = runs.visited_slots(cells, runs.skipped_tiles(other._oldest))
        own = rows_of(cache).at(jnp.argmax(chosen)).run(starts)
        bits = means.bits_at(other._means, rows_of(other).at(jnp.int32(0)).run(starts))
        new = means.write(cache._means, jnp.where(chosen.any() & (starts < ends_of(other)), own, -1), bits)
        cache = dataclasses.replace(cache, _means=new)
    per_row = {
        name: jax.tree.map(lambda new, old: where_rows(chosen, new, old), getattr(other, name), getattr(cache, name))
        for name in ("lengths", "_dropped", "_gapless", "_oldest", "_oldest_exact", "_faults", "_recent")
    }
    cache = dataclasses.replace(cache, **per_row, _calibration=cache._calibration.adopting(chosen, other._calibration))
    return pages.record_refill(cache, chosen)


def _without_lost_pages(cache: KVCache) -> KVCache:
    return dataclasses.replace(pages.without_lost(cache), _oldest=oldest_of(cache))


def _first_of_rows(cache: KVCache) -> Parts:
    return exact.by_row(rows_of(cache), exact.First(cache._first)).bits


def _put_first(cache: KVCache, first: Parts, rows: Array) -> KVCache:
    """Replaces the first tokens of the rows where `rows` is true."""

    def put(old: Array, new: Array) -> Array:
        if cache._pages is None:
            return where_rows(rows, new, old)
        owners = jnp.zeros(len(rows), jnp.int32), jnp.where(rows, cache._pages.table[:, 0], -1)
        return old.at[owners].set(new, mode="drop", wrap_negative_indices=False)

    assert cache._first is not None
    return dataclasses.replace(cache, _first=tuple(map(put, cache._first, first)))

"""Copies rows, still encoded, between caches that differ in capacity, retention, tile or paging."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jkv.arrays import ceil_div, pick, unraveled, where_rows
from jkv.cache import exact, pages, watch
from jkv.cache.addressing import rows_of, visited_tiles
from jkv.cache.counters import oldest_of
from jkv.cache.kvcache import KVCache, Policy, ends_of
from jkv.cache.layout import Layout
from jkv.cache.record import Parts
from jkv.cache.views import rows_view


def get_runs(pool: Array, ids: Array, size: int = 1, owner_axes: int = 1) -> Array:
    """`[ids, size, ...]`: runs of entries of `[owners, entries, ...]`, by their flat index in units of `size`.

    In slices: around a gather or a scatter, the TPU compiler copies the whole pool.
    """
    run = (size, *pool.shape[owner_axes + 1 :])

    def get(i: Array) -> Array:
        return lax.dynamic_slice(pool, _corner(pool, i * size, owner_axes), (1,) * owner_axes + run).reshape(run)

    return get(jnp.maximum(ids[0], 0))[None] if len(ids) == 1 else lax.map(get, jnp.maximum(ids, 0))


def put_run(pool: Array, index: Array, run: Array) -> Array:
    """The inverse of `get_runs`, for one."""
    owner_axes = pool.ndim - run.ndim
    corner = _corner(pool, index * len(run), owner_axes)
    return lax.dynamic_update_slice(pool, lax.expand_dims(run, range(owner_axes)), corner)


def put_runs(pool: Array, ids: Array, runs: Array) -> Array:
    """The same for many, leaving out those whose id is negative."""
    order = jnp.argsort(ids < 0)
    return lax.fori_loop(0, (ids >= 0).sum(), lambda i, pool: put_run(pool, ids[order[i]], runs[order[i]]), pool)


def _corner(pool: Array, index: Array, owner_axes: int) -> list[Array]:
    return [*unraveled(index, pool.shape[: owner_axes + 1]), *[jnp.int32(0)] * (pool.ndim - owner_axes - 1)]


def tiles_at(cache: KVCache, slots: Array, tile: int) -> Array:
    """`[batch, tiles, ...]`: new tiles of that width, with each row's records at `slots`, `[batch, cells]`."""
    layout, batch, codes = cache._layout, len(cache.lengths), cache._codes
    # Whole tiles are gathered first: a gather of single records would make XLA transpose a whole pool.
    tiles, skip = visited_tiles(rows_of(cache), cache._oldest, layout.most_visits)
    own = get_runs(codes, tiles.ravel()).reshape(*tiles.shape, *codes.shape[2:])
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
        _watch=view._watch and view._watch._replace(queries=_no_queries(view, layout)),
        _pages=None,
        _owners=None,
    )


def _no_queries(cache: KVCache, layout: Layout) -> Array | None:
    """Those that these rows would have in another layout, before they have met any."""
    shape = (len(cache.lengths), cache._codes.shape[-4], (layout.sample_size - 1) * layout.spec.head_dim)
    return jnp.zeros(shape, jnp.uint16) if layout.sample_size > 1 else None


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
    targets = jnp.where(
        chosen.any() & (starts < ends_of(other)), rows_of(cache).all().tile(logical)[jnp.argmax(chosen)], -1
    )
    codes = put_runs(cache._codes, targets, tiles_at(other, slots, layout.tile)[0, :, None])
    cache = dataclasses.replace(cache, _codes=codes)

    if cache._first is not None:
        holds_first = (ends_of(other) > 0) & ((other._oldest < layout.exact.first) | (layout.keep > 0))
        cache = _put_first(cache, _first_of_rows(other), chosen & holds_first)
    per_row = {
        name: jax.tree.map(lambda new, old: where_rows(chosen, new, old), getattr(other, name), getattr(cache, name))
        for name in ("lengths", "_dropped", "_gapless", "_oldest", "_oldest_exact", "_faults", "_recent")
    }
    if cache._watch is not None:
        per_row |= _adopted(cache, chosen, other)
    cache = watch.let_go(dataclasses.replace(cache, **per_row), chosen & watch.follows(other, Policy.HAS_LET_GO))
    return pages.record_refill(cache, chosen)


def _adopted(cache: KVCache, chosen: Array, other: KVCache) -> dict[str, Any]:
    """A row keeps its policy. It takes over the other's noise and, if it would learn one, its calibration."""
    assert cache._watch is not None and other._watch is not None
    own, theirs = cache._watch, other._watch
    is_alike = other._layout.sample_size == cache._layout.sample_size
    new = (theirs.noise, theirs.queries if is_alike else _no_queries(other, cache._layout))
    noise, queries = jax.tree.map(functools.partial(where_rows, chosen), new, (own.noise, own.queries))
    put = functools.partial(where_rows, chosen & watch.owns_calibration(cache))
    calibration = jax.tree.map(put, other._calibration, cache._calibration)
    return {"_watch": own._replace(noise=noise, queries=queries), "_calibration": calibration}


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

"""Paged caches on the device. Column `i` of a table is the page for positions from `i * page_size`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jkv.arrays import integers
from jkv.calibration import Calibration
from jkv.errors import Fault, KVCacheError, integer
from jkv.operations.create import checked_layout, create, divisible
from jkv.operations.faults import flag, flatten, raise_if_concrete
from jkv.operations.sharded import axes_of, per_shard
from jkv.operations.transfer import get_pages, put_pages
from jkv.placement import Placement, batch_shards
from jkv.spec import CacheSpec
from jkv.state.addressing import page_entries, when, with_table
from jkv.state.cache import KVCache, describe, num_pages
from jkv.state.layout import ceil_div


def init_paged(
    spec: CacheSpec,
    batch_size: int,
    *,
    num_pages: int,
    page_size: int = 128,
    max_length: int | None = None,
    backend: str = "auto",
    calibration: Calibration | None = None,
    placement: Placement | None = None,
) -> KVCache:
    """An empty cache whose rows share `num_pages` pages. No row has one until `set_pages`.

    Each batch shard has an equal share of the pages, numbered from 0. `max_length` sizes the table
    of a `Window` or `Chunked` cache; by default it covers a text as long as the shard's pages.
    """
    page_size = integer("page_size", page_size, 1)
    layout = checked_layout(spec, backend, placement, page_size)
    pages = divisible("num_pages", num_pages, placement)
    longest = (
        pages // batch_shards(placement) * page_size if max_length is None else integer("max_length", max_length, 1)
    )
    row_pages = ceil_div(longest if layout.is_ring else layout.span, page_size)
    return create(describe(layout, divisible("batch_size", batch_size, placement), pages, row_pages), calibration)


def _per_layer(field: str, value: Any, layers: list[KVCache], shape: tuple[int | str, ...]) -> list[Array]:
    """One array for each layer, from one for all or from a mapping by retention."""
    arrays = []
    for cache in layers:
        if cache._table is None:
            raise KVCacheError("this cache has no pages; make it with init_paged", "caches")
        retention = cache.spec.retention
        if isinstance(value, Mapping) and retention not in value:
            raise KVCacheError(f"{field} has no entry for {retention}", field)
        arrays.append(integers(field, value[retention] if isinstance(value, Mapping) else value, shape))
    return arrays


def set_pages(caches: Any, table: Any, lengths: Any = None) -> Any:
    """Gives the rows their pages: `table` is `[batch, pages per row]`, with -1 where there is none.

    Layers of different retentions may get different tables, as a mapping from retention to table.
    `lengths` starts rows on pages that are already filled; a row whose length or newest page changes
    drops its recent exact tokens, which belonged to another text.
    """
    layers, structure, batch = flatten(caches)
    tables = _per_layer("table", table, layers, (batch, "pages per row"))
    lengths = None if lengths is None else integers("lengths", lengths, (batch,))
    updated, faults = zip(*(_set_pages(cache, own, lengths) for cache, own in zip(layers, tables)))
    raise_if_concrete(caches, faults)
    return jax.tree.unflatten(structure, updated)


@jax.jit
def _set_pages(cache: KVCache, table: Array, lengths: Array | None) -> tuple[KVCache, Array]:
    def local(cache: KVCache, table: Array, lengths: Array | None) -> tuple[KVCache, Array]:
        layout, old = cache._layout, cache._table
        assert old is not None and layout.page_size is not None
        # A ring's text may be of any length, so its table grows to fit.
        width = max(old.shape[1], table.shape[1]) if layout.is_ring else old.shape[1]
        old, table = (jnp.pad(x, ((0, 0), (0, width)), constant_values=-1)[:, :width] for x in (old, table))
        lengths = cache.lengths if lengths is None else lengths
        limit = min(layout.max_length, width * layout.page_size)
        faults = when((lengths < 0) | (lengths > limit), Fault.BAD_LENGTH)
        faults = when(((table < -1) | (table >= num_pages(cache))).any(1), Fault.BAD_PAGE, faults)
        table = jnp.where(faults[:, None] == 0, table, old)
        lengths = jnp.where(faults == 0, lengths, cache.lengths)

        newest = (lengths[:, None] - 1) // layout.page_size
        same = (lengths == cache.lengths) & (page_entries(old, newest, -1) == page_entries(table, newest, -1))[:, 0]
        cache = dataclasses.replace(
            with_table(cache, table),
            lengths=lengths,
            _oldest=jnp.where(same, cache._oldest, jnp.maximum(lengths - layout.span, 0)),
            _oldest_exact=jnp.where(same, cache._oldest_exact, lengths),
        )
        return flag(cache, faults), faults

    axes = axes_of(cache)
    return per_shard(cache._layout, local, (axes, "b", "b"), (axes, "b"))(cache, table, lengths)


def copy_pages(caches: Any, pages: Any) -> Any:
    """Copy-on-write: moves the page that each row's next token goes in to `pages[row]`, unless that is -1.

    Call it before `set_pages`. Like a table, `pages` may be a mapping by retention.
    """
    layers, structure, batch = flatten(caches)
    targets = _per_layer("pages", pages, layers, (batch,))
    updated, faults = zip(*map(_copy_pages, layers, targets))
    raise_if_concrete(caches, faults)
    return jax.tree.unflatten(structure, updated)


@jax.jit
def _copy_pages(cache: KVCache, targets: Array) -> tuple[KVCache, Array]:
    def local(cache: KVCache, targets: Array) -> tuple[KVCache, Array]:
        layout, table = cache._layout, cache._table
        assert table is not None and layout.page_size is not None
        column = cache.lengths[:, None] // layout.page_size
        sources = page_entries(table, column, -1)[:, 0]
        faults = when((targets >= 0) & (sources < 0), Fault.NO_PAGE)
        twice = (targets >= 0) & ((targets[:, None] == targets).sum(1) > 1)
        faults = when((targets < -1) | (targets >= num_pages(cache)) | twice, Fault.BAD_PAGE, faults)
        targets = jnp.where(faults == 0, targets, -1)

        def copy(pool: Array) -> Array:
            return put_pages(pool, targets, get_pages(pool, sources, len(pool) // num_pages(cache)))

        # A row that still lists an overwritten page now lacks it, rather than read another row's tokens.
        table = jnp.where(jnp.isin(table, targets), -1, table)
        moved = (jnp.arange(table.shape[1]) == column) & (targets[:, None] >= 0)
        cache = dataclasses.replace(cache, _codes=copy(cache._codes), _first=jax.tree.map(copy, cache._first))
        return flag(with_table(cache, jnp.where(moved, targets[:, None], table)), faults), faults

    axes = axes_of(cache)
    return per_shard(cache._layout, local, (axes, "b"), (axes, "b"))(cache, targets)

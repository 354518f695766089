"""Finds the tiles that hold a row's positions, in contiguous rows and pages alike, in XLA and inside kernels."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jkv.arrays import ceil_div, div
from jkv.state.cache import KVCache
from jkv.state.layout import Layout
from jkv.state.pages import entries


class Visits(NamedTuple):
    """The tiles that some queries need: the row's kept tiles, then those from `skip` tiles further on."""

    tiles: Array  # how many
    skip: Array
    low: Array  # the range that any of the queries sees as codes
    high: Array


@dataclasses.dataclass(frozen=True)
class Row:
    """One row, as scalars in a kernel, or all rows, as columns `[batch, 1]`. Its rules are elementwise."""

    layout: Layout
    run: int  # the tiles of an owner
    index: Any
    owner: Any  # its flat index in the axes before the tiles
    length: Array
    oldest_exact: Array
    page: Callable[[Array], Array]  # at a column of the table

    def tile(self, logical: Array) -> Array:
        """The flat index in the codes of a logical tile; -1 if the row has none."""
        layout = self.layout
        if layout.page_size:
            own = self.page(div(logical, layout.page_tiles)) * layout.page_tiles + logical % layout.page_tiles
        else:
            own = layout.tile_in_row(logical)
        return jnp.where((own >= 0) & (own < self.run), self.owner * self.run + own, -1)

    def target(self, position: Array, last: Array) -> Array:
        """The tile for one of some new tokens that end at `last`; -1 if it is padding, or has no room."""
        layout, is_stored = self.layout, position >= 0
        if layout.is_ring and not layout.page_size:
            # Of tokens that would share a slot, only the last is written.
            is_stored &= (position < layout.keep_tiles * layout.tile) | (position > last - layout.ring_slots)
        return jnp.where(is_stored, self.tile(div(position, layout.tile)), -1)

    def coded_range(self, query: Array) -> tuple[Array, Array]:
        """The positions `[low, high)` that a query sees as codes. It sees the later ones as floats."""
        end = jnp.maximum(self.layout.first_recent(query), self.oldest_exact)
        return self.layout.first_visible(query), jnp.minimum(end, jnp.minimum(query + 1, self.length))

    def visits(self, earliest: Array, latest: Array) -> Visits:
        """For the queries between two positions."""
        (low, _), (_, high) = self.coded_range(earliest), self.coded_range(latest)
        skip = self.layout.skipped_tiles(jnp.minimum(low, high))
        return Visits(ceil_div(high, self.layout.tile) - skip, skip, low, high)

    def visited(self, visit: Any, skip: Array) -> Array:
        """The tile of a visit; -1 if the row has none."""
        return self.tile(visit + jnp.where(visit < self.layout.keep_tiles, 0, skip))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    """The few leaves of a cache that say where its tokens are. Inside a kernel they are references."""

    layout: Layout = dataclasses.field(metadata={"static": True})
    run: int = dataclasses.field(metadata={"static": True})
    lengths: Any  # a write needs neither counter
    oldest_exact: Any
    owners: Any  # None unless the cache is a view
    table: Any

    def at(self, index: Any) -> Row:
        """Columns past the table's end give its last page. Only rows with a fault would need them."""

        def page(column: Any) -> Array:
            return self.table[index, jnp.clip(column, 0, self.table.shape[1] - 1)]

        return self._row(index, lambda x: x[index], page)

    def all(self) -> Row:
        index = jnp.arange(len(self.lengths), dtype=jnp.int32)[:, None]
        return self._row(index, lambda x: x[:, None], functools.partial(entries, self.table))

    def _row(self, index: Any, own: Callable[[Any], Array], page: Callable[[Any], Array]) -> Row:
        owner = own(self.owners) if self.owners is not None else 0 * index if self.layout.page_size else index
        length, oldest_exact = jax.tree.map(own, (self.lengths, self.oldest_exact))
        return Row(self.layout, self.run, index, owner, length, oldest_exact, page)


def rows_of(cache: KVCache) -> Rows:
    table = cache._pages and cache._pages.table
    return Rows(cache._layout, cache._codes.shape[-5], cache.lengths, cache._oldest_exact, cache._owners, table)


def visited_tiles(cache: KVCache, low: Array, count: int) -> tuple[Array, Array]:
    """`count` tile ids for each row: its kept tiles, then a run from that of position `low` on.

    Also gives how many logical tiles each row skips between the two.
    """
    skip = cache._layout.skipped_tiles(low)
    return rows_of(cache).all().visited(jnp.arange(count, dtype=jnp.int32), skip[:, None]), skip


def with_codes(cache: KVCache, codes: Array) -> KVCache:
    return dataclasses.replace(cache, _codes=codes)

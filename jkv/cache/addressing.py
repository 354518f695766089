"""Finds the tiles that hold a row's slots, in contiguous rows and pages alike, in XLA, kernels and NumPy."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jkv.arrays import ceil_div, div, where
from jkv.cache.kvcache import KVCache, counters_of, table_of
from jkv.cache.layout import Layout
from jkv.cache.pages import entries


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
    end: Any  # the next slot
    oldest_exact: Any
    page: Callable[[Array], Array]  # at a column of the table

    def tile(self, logical: Array) -> Array:
        """The flat index in the codes of a logical tile; -1 if the row has none."""
        layout = self.layout
        if layout.page_size:
            own = self.page(div(logical, layout.page_tiles)) * layout.page_tiles + logical % layout.page_tiles
        else:
            own = layout.tile_in_row(logical)
        return where((own >= 0) & (own < self.run), self.owner * self.run + own, -1)

    def target(self, slot: Array, last: Array) -> Array:
        """The tile for one of some new tokens that end at `last`; -1 if it is padding, or has no room."""
        layout, has_cell = self.layout, slot >= 0
        if layout.is_ring and not layout.page_size:
            # Of tokens that would share a cell, only the last is written.
            has_cell &= (slot < layout.keep_tiles * layout.tile) | (slot > last - layout.ring_cells)
        return jnp.where(has_cell, self.tile(div(slot, layout.tile)), -1)

    def visits(self, low: Array, high: Array) -> Visits:
        """For the slots below `high` that are kept or at least `low`."""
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
    counters: Any  # a kernel that writes gets them apart
    owners: Any  # None unless the cache is a view
    table: Any

    def at(self, index: Any) -> Row:
        """Columns past the table's end give its last page. Only rows with a fault would need them."""

        def page(column: Any) -> Array:
            return self.table[index, column.clip(0, self.table.shape[1] - 1)]

        return self._row(index, lambda x: x[index], page)

    def all(self) -> Row:
        index = jnp.arange(len(self.counters.lengths), dtype=jnp.int32)[:, None]
        return self._row(index, lambda x: x[:, None], functools.partial(entries, self.table))

    def _row(self, index: Any, own: Callable[[Any], Array], page: Callable[[Any], Array]) -> Row:
        owner = own(self.owners) if self.owners is not None else 0 * index if self.layout.page_size else index
        counters = jax.tree.map(own, self.counters)
        end, oldest_exact = (counters.ends, counters.oldest_exact) if counters else (None, None)
        return Row(self.layout, self.run, index, owner, end, oldest_exact, page)


def rows_of(cache: KVCache) -> Rows:
    return Rows(cache._layout, cache._codes.shape[-5], counters_of(cache), cache._owners, table_of(cache))


def visited_tiles(rows: Rows, low: Array, count: int) -> tuple[Array, Array]:
    """`count` tile ids for each row: its kept tiles, then a run from that of slot `low` on.

    Also gives how many logical tiles each row skips between the two.
    """
    skip = rows.layout.skipped_tiles(low)
    return rows.all().visited(jnp.arange(count, dtype=jnp.int32), skip[:, None]), skip

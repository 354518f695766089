"""Finds the tiles that hold a row's slots, in contiguous rows and pages alike, in XLA, kernels and NumPy."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jkv.arrays import div, where
from jkv.cache.kvcache import KVCache, counters_of, table_of
from jkv.cache.layout import Layout
from jkv.cache.pages import entries


@dataclasses.dataclass(frozen=True)
class Row:
    """One row, as scalars in a kernel, or all rows, as columns `[batch, 1]`. Its rules are elementwise."""

    layout: Layout
    tiles: int  # of an owner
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
        return where((own >= 0) & (own < self.tiles), self.owner * self.tiles + own, -1)

    @property
    def runs(self) -> "Row":
        """With runs for tiles."""
        runs = self.layout.runs
        count = self.tiles * self.layout.tile // runs.tile if runs.page_size else runs.row_tiles
        return dataclasses.replace(self, layout=runs, tiles=count)

    def run(self, slot: Array) -> Array:
        """The flat index in the means of a slot's run; -1 if the row has none."""
        return self.runs.tile(div(slot, self.runs.layout.tile))

    def target(self, slot: Array, last: Array) -> Array:
        """The tile for one of some new tokens that end at `last`; -1 if it is padding, or has no room."""
        layout, has_cell = self.layout, slot >= 0
        if layout.is_ring and not layout.page_size:
            # Of tokens that would share a cell, only the last is written.
            has_cell &= (slot < layout.keep_tiles * layout.tile) | (slot > last - layout.ring_cells)
        return jnp.where(has_cell, self.tile(div(slot, layout.tile)), -1)

    def visited(self, visit: Any, skip: Array) -> Array:
        """The row's kept tiles, and then those from `skip` tiles further on; -1 if the row has none."""
        return self.tile(visit + jnp.where(visit < self.layout.keep_tiles, 0, skip))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    """The few leaves of a cache that say where its tokens are. Inside a kernel they are references."""

    layout: Layout = dataclasses.field(metadata={"static": True})
    tiles: int = dataclasses.field(metadata={"static": True})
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
        return Row(self.layout, self.tiles, index, owner, end, oldest_exact, page)


def rows_of(cache: KVCache) -> Rows:
    return Rows(cache._layout, cache._codes.shape[-5], counters_of(cache), cache._owners, table_of(cache))


def visited_tiles(rows: Rows, low: Array, count: int) -> tuple[Array, Array]:
    """`count` tile ids for each row: its kept tiles, then a run from that of slot `low` on.

    Also gives how many logical tiles each row skips between the two.
    """
    skip = rows.layout.skipped_tiles(low)
    return rows.all().visited(jnp.arange(count, dtype=jnp.int32), skip[:, None]), skip

"""The static geometry of a cache: how positions map to tiles of records.

All codes live in one int32 array `[tiles, heads, record words, 1, tile]`, tokens last. Position `t`
is lane `t % tile` of its row's logical tile `t // tile`. A contiguous row owns a run of tiles, which
a ring reuses; a paged row finds them in its table. Back ends see only lists of tile ids.

Tokens come last because a TPU needs a last axis of 128 whatever the head dim and bit width. The unit
axis makes its compiler keep the array in plain row-major order, where it would otherwise pad or
reorder a record whose word count is no multiple of 8, and copy the cache for every kernel.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from jkv.errors import MAX_LENGTH
from jkv.placement import Placement
from jkv.retention import Full
from jkv.spec import CacheSpec, Exact
from jkv.state.record import Record, record_of

KERNEL_TILE = 128
_XLA_TILE = 256


def ceil_div(a: Any, b: int) -> Any:
    return (a + b - 1) // b


@dataclasses.dataclass(frozen=True)
class Layout:
    """Everything static about a cache. `page_size` is None for contiguous rows."""

    spec: CacheSpec
    backend: str
    placement: Placement | None = None
    page_size: int | None = None

    @property
    def record(self) -> Record:
        return record_of(self.spec)

    @property
    def is_ring(self) -> bool:
        return not isinstance(self.spec.retention, Full)

    @property
    def keep(self) -> int:
        return self.spec.retention.keep

    @property
    def span(self) -> int:
        """The most tokens that a row holds beyond the kept ones."""
        return self.spec.retention.span + (self.spec.rollback if self.is_ring else 0)

    @property
    def max_length(self) -> int:
        return MAX_LENGTH if self.is_ring else self.span

    @property
    def exact(self) -> Exact:
        return self.spec.exact or Exact(0, 0)

    @property
    def recent_slots(self) -> int:
        return self.exact.recent and self.exact.recent + self.spec.rollback

    @property
    def tile(self) -> int:
        if self.backend != "xla":
            return KERNEL_TILE
        if self.page_size:
            return self.page_size
        # Kept tokens take tiles of their own, so those had better be small.
        largest = min(_XLA_TILE, max(8, (self.span + self.keep) // 16)) if self.keep else _XLA_TILE
        even = ceil_div(self.span, ceil_div(self.span, largest))
        return min(ceil_div(even, 8) * 8, self.span)

    @property
    def keep_tiles(self) -> int:
        return ceil_div(self.keep, self.tile)

    @property
    def row_tiles(self) -> int:
        """Tiles in a contiguous row."""
        return self.keep_tiles + ceil_div(self.span, self.tile)

    @property
    def page_tiles(self) -> int:
        return (self.page_size or self.tile) // self.tile

    def tile_in_row(self, logical: Any) -> Any:
        """Where a logical tile lies in a contiguous row. Takes NumPy and JAX integers."""
        if not self.is_ring:
            return logical
        ring = self.row_tiles - self.keep_tiles
        return logical - (logical - self.keep_tiles) // ring * ring * (logical >= self.keep_tiles)

    def slot_positions(self, lengths: Array) -> Array:
        """`[batch, slots]`: the newest position that each slot of a contiguous row was given."""
        slots = jnp.arange(self.row_tiles * self.tile, dtype=jnp.int32)[None]
        ring = (self.row_tiles - self.keep_tiles) * self.tile
        laps = jnp.maximum(lengths[:, None] - 1 - slots, 0) // ring
        return slots + jnp.where(slots < self.keep_tiles * self.tile, 0, laps * ring)

    @property
    def most_visits(self) -> int:
        """The most logical tiles that hold a row's tokens: a ring's may begin and end mid-tile."""
        return self.row_tiles + self.is_ring

    def visited_positions(self, slots: Any, skip: Any) -> Any:
        """The position of each slot, counted through visited tiles. `-skip` maps positions to slots."""
        moved = slots + skip * self.tile
        return jnp.where(slots < self.keep_tiles * self.tile, slots, moved) if self.keep else moved

    def in_range(self, positions: Any, low: Any, high: Any) -> Any:
        """Whether each position is below `high`, and either kept or at least `low`."""
        after = (positions >= low) | (positions < self.keep) if self.keep else positions >= low
        return after & (positions < high)

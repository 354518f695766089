"""The static geometry of a cache: how slots map to tiles of records.

All codes live in one int32 array `[owners, tiles, heads, record words, 1, tile]`, tokens last. Slot `t` is lane
`t % tile` of its row's logical tile `t // tile`. A contiguous row is the owner of its own run of tiles, which a ring
reuses. A paged cache has one owner, the pool, in which rows find their tiles through a table. A tile's id is its flat
index in the axes before the heads.

Tokens come last because a TPU needs a last axis of 128 whatever the head dim and bit width. The unit
axis makes its compiler keep the array in plain row-major order, where it would otherwise pad or
reorder a record whose word count is no multiple of 8, and copy the cache for every kernel.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from jkv.arrays import ceil_div, div
from jkv.cache.record import Record, record_of
from jkv.calibration import learning
from jkv.spec.placement import Placement
from jkv.spec.reach import Reach
from jkv.spec.retention import Integers, at_least


@dataclasses.dataclass(frozen=True)
class Layout(Reach):
    """Everything static about a cache. Its back end chose `tile`. `page_size` is 0 for contiguous rows."""

    backend: str
    tile: int
    placement: Placement | None = None
    page_size: int = 0
    is_auto: bool = False  # whether "auto" chose Pallas kernels for it, which XLA may then stand in for
    calibrates: bool = True  # false for a quantized cache with `calibration=False`
    is_strict: bool = True  # whether noise that wrecks attention is a fault, or only a warning

    @property
    def asked_for(self) -> str:
        """The `backend` argument that gives another cache like this one."""
        return "auto" if self.is_auto else self.backend

    @property
    def record(self) -> Record:
        return record_of(self.spec)

    @property
    def sample_size(self) -> int:
        """0 if it learns nothing. A page must hold whole runs, so that it can be read alone."""
        return learning.sample_size(self) if self.calibrates and self.page_size % learning.RUN == 0 else 0

    @property
    def can_be_too_noisy(self) -> bool:
        return self.is_lossy and self.is_strict

    @property
    def runs(self) -> "Layout":
        """With runs for tiles, which finds their means."""
        return _Runs(self.spec, self.backend, learning.RUN, page_size=self.page_size)

    def calibrating(self, calibrates: bool) -> "Layout":
        calibrates = calibrates or not self.is_lossy
        return dataclasses.replace(self, calibrates=calibrates, is_strict=calibrates)

    @property
    def keep_tiles(self) -> int:
        return ceil_div(self.keep, self.tile)

    @property
    def row_tiles(self) -> int:
        """Tiles in a contiguous row."""
        return self.keep_tiles + ceil_div(self.span, self.tile)

    @property
    def ring_cells(self) -> int:
        """Cells in a contiguous row, after the tiles of its kept tokens."""
        return (self.row_tiles - self.keep_tiles) * self.tile

    @property
    def page_tiles(self) -> int:
        return self.page_size // self.tile

    def tile_in_row(self, logical: Integers) -> Integers:
        """Where a logical tile lies in a contiguous row."""
        if not self.is_ring:
            return logical
        ring = self.row_tiles - self.keep_tiles
        laps = div(at_least(logical - self.keep_tiles, 0), ring)
        return logical - laps * ring

    def slots_in_cells(self, ends: Array) -> Array:
        """`[batch, cells]`: the newest slot that each cell of a contiguous row was given."""
        cells = jnp.arange(self.row_tiles * self.tile, dtype=jnp.int32)[None]
        laps = jnp.maximum(ends[:, None] - 1 - cells, 0) // self.ring_cells
        return cells + jnp.where(cells < self.keep_tiles * self.tile, 0, laps * self.ring_cells)

    @property
    def most_visits(self) -> int:
        """The most logical tiles that hold a row's tokens: a ring's may begin and end mid-tile."""
        return self.row_tiles + self.is_ring

    def skipped_tiles(self, low: Array) -> Array:
        """How many logical tiles lie between the kept ones and that of slot `low`."""
        return jnp.maximum(div(low, self.tile) - self.keep_tiles, 0)

    def visited_slots(self, cells: Any, skip: Any) -> Any:
        """The slot of each cell, counted through visited tiles. `-skip` maps slots to cells."""
        moved = cells + skip * self.tile
        return jnp.where(cells < self.keep_tiles * self.tile, cells, moved) if self.keep else moved


class _Runs(Layout):
    @property
    def span(self) -> int:
        """A ring's tokens may begin mid-run, and two runs cannot share a mean as they share a tile."""
        return super().span + (self.tile - 1) * self.is_ring

"""The back end in plain JAX, for any device and any encoding."""

from typing import Any

from jax import Array

from jkv.arrays import ceil_div
from jkv.backends.base import Backend
from jkv.backends.interface import Writes
from jkv.backends.xla import attend, tiles
from jkv.state.layout import Layout
from jkv.state.reach import Reach

_LARGEST_TILE = 256


class Xla(Backend):
    read = staticmethod(tiles.read)
    attend = staticmethod(attend.attend)

    def tile(self, reach: Reach, page_size: int) -> int:
        """Tiles divide a row evenly, so that little of it is padding."""
        if page_size:
            return page_size
        # Kept tokens have tiles of their own, which must be small beside the row.
        largest = min(_LARGEST_TILE, max(8, (reach.span + reach.keep) // 16)) if reach.keep else _LARGEST_TILE
        even = ceil_div(reach.span, ceil_div(reach.span, largest))
        return min(ceil_div(even, 8) * 8, reach.span)

    def write(self, layout: Layout, codes: Array, writes: Writes) -> Array:
        encoded = [self.encode(part, x, writes.calibration) for part, x in zip(layout.record.parts, writes.tokens)]
        return tiles.store(layout, codes, writes, encoded)

    def unsupported(self, layout: Layout, device: Any) -> str | None:
        return None


BACKEND = Xla()

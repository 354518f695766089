"""The back end in plain JAX, for any device and any encoding."""

from collections.abc import Sequence

from jax import Array

from jkv.arrays import ceil_div
from jkv.backends.base import Backend, written
from jkv.backends.floats import completed
from jkv.backends.interface import Partial, Queries, Unquantized
from jkv.backends.xla import attend, tiles
from jkv.state import noise
from jkv.state.cache import KVCache, row_calibration
from jkv.state.layout import Layout
from jkv.state.reach import Reach
from jkv.state.record import Parts

_LARGEST_TILE = 256


class Xla(Backend):
    read = staticmethod(tiles.read)

    def tile(self, reach: Reach, page_size: int) -> int:
        """Tiles divide a row evenly, so that little of it is padding."""
        if page_size:
            return page_size
        # Kept tokens have tiles of their own, which must be small beside the row.
        largest = min(_LARGEST_TILE, max(8, (reach.span + reach.keep) // 16)) if reach.keep else _LARGEST_TILE
        even = ceil_div(reach.span, ceil_div(reach.span, largest))
        return min(ceil_div(even, 8) * 8, reach.span)

    def write(self, cache: KVCache, tokens: Parts, positions: Array) -> KVCache:
        record, calibration = cache._layout.record, row_calibration(cache)
        tokens = record.rounded(tokens)
        encoded = [self.encode(part, x, calibration) for part, x in zip(record.parts, tokens)]
        return written(cache, tiles.store(cache, encoded, positions), tokens, positions)

    def attend(self, cache: KVCache, queries: Queries, own: Sequence[Unquantized]) -> Partial:
        return completed(cache, attend.attend(cache, queries), queries, own)

    def attend_newest(self, cache: KVCache, queries: Queries) -> tuple[Partial, KVCache]:
        """For a step in which XLA stands in for kernels that write first."""
        whole = self.attend(cache, queries, [])
        return whole, noise.observed(cache, queries.vectors, None, queries.positions, queries.scale)

    def unsupported(self, layout: Layout) -> str | None:
        return None


BACKEND = Xla()

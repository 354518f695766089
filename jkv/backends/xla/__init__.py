"""The back end in plain JAX, for any device and any encoding."""

from collections.abc import Sequence

from jax import Array

from jkv.arrays import ceil_div
from jkv.backends.base import Backend
from jkv.backends.floats import complete
from jkv.backends.interface import Partial, Queries, Unquantized
from jkv.backends.xla import attend, tiles
from jkv.cache.layout import Layout
from jkv.cache.record import Parts
from jkv.cache.storage import Storage
from jkv.spec.reach import Reach

_LARGEST_TILE = 256


class Xla(Backend):
    read = staticmethod(tiles.read)

    def tile(self, reach: Reach, page_size: int) -> int:
        """Of the large sizes that the CPU's vectors fill, that which leaves a row the least padding."""
        if page_size:
            return page_size
        # Kept tokens have tiles of their own, which must be small beside the row.
        largest = min(_LARGEST_TILE, max(8, (reach.span + reach.keep) // 16)) if reach.keep else _LARGEST_TILE
        lanes = 16 if largest >= 16 else 8
        sizes = range(largest // lanes * lanes, largest // 2, -lanes)
        return min(min(sizes, key=lambda size: ceil_div(reach.span, size) * size), reach.span)

    def write(self, storage: Storage, tokens: Parts, slots: Array) -> Storage:
        tokens = storage.layout.record.rounded(tokens)
        return storage.finish_write(tiles.write(storage, self.encode(storage, tokens), slots), tokens, slots)

    def attend(self, storage: Storage, queries: Queries, own: Sequence[Unquantized]) -> Partial:
        return complete(storage, attend.attend(storage, queries), queries, own)

    def unsupported(self, layout: Layout) -> str | None:
        return None


BACKEND = Xla()

"""The back end in plain JAX, for any device and any encoding. It works a chunk at a time."""

from collections.abc import Sequence
from typing import Any

from jax import Array, lax

from jkv.arrays import ceil_div, zero_after
from jkv.backends.base import Backend, Target, marked
from jkv.backends.floats import CHUNK, Own, Queries, Unquantized, normalized
from jkv.backends.interface import Attended, Call, Partial, Sight, flat
from jkv.backends.masks import as_seen
from jkv.backends.xla import attend, tiles
from jkv.backends.xla.chunks import in_chunks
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

    def unsupported(self, layout: Layout, target: Target | None = None) -> str | None:
        return None

    def write(self, storage: Storage, call: Call) -> Storage:
        def run(storage: Storage, _: Any, tokens: Parts, slots: Array) -> tuple[None, Storage]:
            return None, self.write_chunk(storage, tokens, slots)

        return in_chunks(storage, call.without_queries(), run)[1]

    def attend(self, storage: Storage, call: Call) -> Attended:
        def run(storage: Storage, q: Array, _: Any, slots: Array) -> tuple[Attended, Storage]:
            queries = _queries(storage, call, q, slots).before(storage.ends)
            return normalized(self.attend_chunk(storage, queries, []), q), storage

        return in_chunks(storage, call, run)[0]

    def attend_with_own(self, storage: Storage, call: Call, own: Own, early: Own | None) -> Attended:
        """A single chunk needs no second pass, and so gives the very numbers of the usual step."""
        if call.width > CHUNK:
            return super().attend_with_own(storage, call, own, early)
        q, floats = call.by_segment(call.q), [] if early is None else as_seen(storage.layout, own.slots, early, None)
        floats += as_seen(storage.layout, own.slots, own, call.mask)
        queries = _queries(storage, call, q, own.slots).before(storage.ends)
        return flat(normalized(self.attend_chunk(storage, queries, floats), q))

    def attend_and_write(self, storage: Storage, call: Call) -> tuple[Attended, Storage]:
        def run(storage: Storage, q: Array, tokens: Parts, slots: Array) -> tuple[Attended, Storage]:
            whole, storage = self.step_chunk(storage, _queries(storage, call, q, slots), tokens, slots)
            return normalized(whole, q), storage

        attended, storage = in_chunks(self.watch(storage, call), call, run)
        return marked(attended, storage, call), storage

    def write_chunk(self, storage: Storage, tokens: Parts, slots: Array) -> Storage:
        """The tokens are `[batch, tokens, heads, dim]`. A row's slots are consecutive, and then -1 for padding."""
        tokens = storage.layout.record.rounded(tokens)
        return storage.finish_write(tiles.write(storage, self.encode(storage, tokens), slots), tokens, slots)

    def attend_chunk(self, storage: Storage, queries: Queries, own: Sequence[Unquantized]) -> Partial:
        """Attention over the codes, the exact tokens, the chunk's `own` tokens and the sinks."""
        return attend.attend(storage, queries, own)

    def step_chunk(self, storage: Storage, queries: Queries, tokens: Parts, slots: Array) -> tuple[Partial, Storage]:
        """Both together. The queries meet the new tokens as floats, and the write comes last."""
        layout, sight, new = storage.layout, Sight(*(x[..., None] for x in queries.sight)), slots[:, None]
        seen = (new >= 0) & layout.in_range(new, sight.low, sight.end)
        own = Own.of(storage, tokens, slots, self.decoded).as_seen(layout, seen, sight.sees_copy(layout, new))
        whole = self.attend_chunk(storage, queries.before(storage.ends), own)
        # Unless XLA knows that the reads come first, the write goes into a copy of the cache.
        whole, storage = lax.optimization_barrier((whole, storage))
        return whole, self.write_chunk(storage, tokens, slots + zero_after(whole.total)[:, None])


def _queries(storage: Storage, call: Call, q: Array, slots: Array) -> Queries:
    sight = Sight.of(storage.layout, slots, storage.rows.counters.oldest_exact[:, None])
    return Queries.of(q, storage.heads, sight, call.options)


BACKEND = Xla()

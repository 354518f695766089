"""The back end in plain JAX, for any device and any encoding. It works a chunk at a time."""

from collections.abc import Sequence

from jax import lax

from jkv.arrays import ceil_div, zero_after
from jkv.backends.base import Backend, Target, marked
from jkv.backends.floats import CHUNK, Own, Queries, Unquantized, as_seen, normalized
from jkv.backends.interface import Attended, Call, Partial, Visible, flat
from jkv.backends.xla import attend, tiles
from jkv.backends.xla.chunks import Chunk, in_chunks
from jkv.cache.layout import Layout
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
        return in_chunks(storage, call, lambda *given: (None, self.write_chunk(*given)), attends=False)[1]

    def attend(self, storage: Storage, call: Call) -> Attended:
        def run(storage: Storage, chunk: Chunk) -> tuple[Attended, Storage]:
            queries = _queries(storage, chunk).before(storage.ends)
            return normalized(self.attend_chunk(storage, queries, []), chunk.q), storage

        return in_chunks(storage, call, run)[0]

    def attend_with_own(self, storage: Storage, call: Call, own: Own, early: Own | None) -> Attended:
        """A single chunk needs no second pass, and so gives the very numbers of the usual step."""
        if call.width > CHUNK:
            return super().attend_with_own(storage, call, own, early)
        q, floats = call.by_segment(call.q), [] if early is None else as_seen(storage.layout, own.slots, early, None)
        floats += as_seen(storage.layout, own.slots, own, call.mask)
        queries = _queries(storage, Chunk(q, None, own.slots, call.options)).before(storage.ends)
        return flat(normalized(self.attend_chunk(storage, queries, floats), q))

    def attend_and_write(self, storage: Storage, call: Call) -> tuple[Attended, Storage]:
        def run(storage: Storage, chunk: Chunk) -> tuple[Attended, Storage]:
            whole, storage = self.step_chunk(storage, _queries(storage, chunk), chunk)
            return normalized(whole, chunk.q), storage

        attended, storage = in_chunks(storage, call, run)
        return marked(attended, storage, call), storage

    def write_chunk(self, storage: Storage, chunk: Chunk) -> Storage:
        storage = tiles.complete_samples(storage, chunk.as_call())
        return tiles.Encoder(storage, chunk.as_call()).write(storage)

    def attend_chunk(self, storage: Storage, queries: Queries, own: Sequence[Unquantized]) -> Partial:
        """Attention over the codes, the exact tokens, the chunk's `own` tokens and the sinks."""
        return attend.attend(storage, queries, own)

    def step_chunk(self, storage: Storage, queries: Queries, chunk: Chunk) -> tuple[Partial, Storage]:
        """Both together. The queries meet the new tokens as floats, and the write comes last."""
        layout, visible, new = storage.layout, Visible(*(x[..., None] for x in queries.visible)), chunk.slots[:, None]
        storage = tiles.complete_samples(storage, call := chunk.as_call())
        encoder, seen = tiles.Encoder(storage, call), (new >= 0) & layout.in_range(new, visible.low, visible.end)
        decoded = encoder.decoded() if Own.shows_codes(layout, call.width) else None
        own = Own(call.by_segment(encoder.tokens), call.by_segment(decoded), chunk.slots)
        own_floats = own.as_seen(layout, seen, visible.sees_copy(layout, new))
        whole = self.attend_chunk(storage, queries.before(storage.ends), own_floats)
        # Unless XLA knows that the reads come first, the write goes into a copy of the cache.
        whole, storage = lax.optimization_barrier((whole, storage))
        return whole, encoder.write(storage, zero_after(whole.total))


def _queries(storage: Storage, chunk: Chunk) -> Queries:
    visible = Visible.of(storage.layout, chunk.slots, storage.rows.counters.oldest_exact[:, None])
    return Queries.of(chunk.q, storage.heads, visible, chunk.options)


BACKEND = Xla()

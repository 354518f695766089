"""The launches for rows with several tokens. A thread block takes a piece of one segment, for one head."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jkv.arrays import ceil_div, div
from jkv.backends.gpu import chip, finish, flash
from jkv.backends.gpu import encode as encoding
from jkv.backends.gpu import store as storing
from jkv.backends.gpu import watch as watching
from jkv.backends.gpu.matrices import ROWS
from jkv.backends.gpu.splits import most_splits
from jkv.backends.gpu.vectors import Vectors, copy_line
from jkv.backends.gpu.work import Refs, Work, as_stored
from jkv.backends.interface import Attended, Partial
from jkv.backends.pallas import KERNEL_TILE

_STORED_AT_ONCE = 16  # tokens


class _Pieces(NamedTuple):
    """Each segment's items, of which a token has `per_token`, cut into runs of `size`. Some pieces are empty."""

    refs: Refs
    size: int
    per_token: int = 1

    @property
    def total(self) -> int:
        call = self.refs.call
        if call.width:
            return self.refs.segments * ceil_div(call.width * self.per_token, self.size)
        return call.size * self.per_token // self.size + self.refs.segments

    def work(self, piece: Array, head: Array, vectors: Vectors) -> tuple[Work, Array]:
        """Also gives its first item, which lies past the segment's end if it is empty."""
        if self.refs.call.width:
            index = div(piece, each := self.total // self.refs.segments)
            return self.refs.work(index, head, vectors), (piece - index * each) * self.size

        def first(index: Array) -> Array:
            """This leaves room for each segment's pieces, and needs no sum over the earlier ones."""
            return div(self.refs.call.segments.starts[index] * self.per_token, self.size) + index

        index = chip.last_where(lambda index: first(index) <= piece, self.refs.segments)
        own = piece - first(index)
        return self.refs.work(index, head, vectors), jnp.where(own < 0, self.total, own) * self.size


def step(refs: Refs, outputs: Attended) -> None:
    if refs.call.tokens is None:
        _attend(refs, None, outputs)
        return
    watch(refs)
    _attend(refs, new := encode(refs), outputs)
    store(refs, new, after=outputs.out)


def watch(refs: Refs) -> None:
    layout, vectors = refs.layout, Vectors.for_record(refs.layout.record, 1)

    def body(index: Array, head: Array, _: tuple, shared: Any) -> None:
        work = refs.work(index, head, vectors)
        pl.when(work.segment.counts > 0)(lambda: watching.watch(work, *shared))

    if refs.storage.watch is not None:
        shared = encoding.shared_memory(layout, vectors), watching.shared_memory(layout, vectors)
        chip.launch("jkv_watch", (refs.segments, refs.heads), body, (), shared)


def encode(refs: Refs) -> flash.NewTokens:
    record, size, vectors = refs.layout.record, refs.call.size, Vectors.for_record(refs.layout.record, refs.call.most)
    pieces, tiles = _Pieces(refs, vectors.count), ceil_div(size, KERNEL_TILE)

    def body(piece: Array, head: Array, new: flash.NewTokens, shared: encoding.Shared) -> None:
        work, first = pieces.work(piece, head, vectors)

        @pl.when(first < work.segment.counts)
        def _() -> None:
            start, count = work.segment.starts + first, jnp.minimum(work.segment.counts - first, vectors.count)
            base = jnp.minimum(start, max(size - vectors.count, 0))  # so that the load stays inside the call
            loaded = (vectors.load_from(ref.at[:, head], base, is_inside=True) for ref in refs.call.tokens)
            encoding.encode(work, tuple(map(as_stored, record.parts, loaded)), shared, keeps=bool(new.floats))

            @pl.loop(start, start + count)
            def _(token: Array) -> None:
                copy_line(encoding.record_of(work, shared, token - base), new.record(work, token))
                for source, target in zip(shared.floats, new.floats):
                    copy_line(source.at[token - base], target.at[head, token])

    floats = tuple(
        jax.ShapeDtypeStruct((refs.heads, tiles * KERNEL_TILE, part.dim), flash.float_dtype(part))
        for part in record.parts
        if refs.call.is_usual and refs.layout.exact_cells
    )
    new = flash.NewTokens(jax.ShapeDtypeStruct((tiles * refs.heads * record.words, KERNEL_TILE), jnp.int32), floats)
    shared = encoding.shared_memory(refs.layout, vectors)
    return jax.tree.map(jax.new_ref, chip.launch("jkv_encode", (pieces.total, refs.heads), body, new, shared))


def store(refs: Refs, new: flash.NewTokens, after: Any = None) -> None:
    """It reads from `after`. Unless XLA so knows that attention comes first, it stores into a copy of the cache."""
    pieces = _Pieces(refs, _STORED_AT_ONCE)

    def body(piece: Array, head: Array, *_: tuple) -> None:
        work, first = pieces.work(piece, head, Vectors(8))
        stop = jnp.minimum(first + pieces.size, work.segment.counts)
        if after is not None:
            stop += (after[0, 0, 0, 0].astype(jnp.float32) < -jnp.inf).astype(jnp.int32)
        pl.when(first < stop)(lambda: storing.store(work, first, stop, lambda token: new.record(work, token)))

    chip.launch("jkv_store", (pieces.total, refs.heads), body)


def _attend(refs: Refs, new: flash.NewTokens | None, outputs: Attended) -> None:
    """A call with few queries is also split over the KV length, so that it fills the GPU."""
    record, pieces = refs.layout.record, _Pieces(refs, ROWS, refs.group)
    vectors = Vectors.for_record(record, 4 if refs.group % 8 == 4 else 8)  # if they can be one token's, and so one load
    room = chip.current().multiprocessors * flash.BLOCKS_TOGETHER // (pieces.total * refs.heads)
    splits = max(1, min(room, most_splits(refs.layout)))

    def attend(turn: Array, head: Array, split: Array, coded: Partial, shared: Any) -> None:
        piece = pieces.total - 1 - turn  # the later queries see more, so they start first
        work, first = pieces.work(piece, head, Vectors(8))  # wgmma's operands are tiled by eight rows
        own = Partial(*(ref.at[piece * splits + split, head] for ref in coded))
        pl.when(first < work.segment.counts * refs.group)(
            lambda: flash.attend(work, first, new, split, splits, own, shared)
        )

    shapes = finish.partial_shapes(pieces.total * splits, refs.heads, ROWS, flash.padded(record.values))
    coded = chip.launch("jkv_flash", (pieces.total, refs.heads, splits), attend, shapes, flash.shared_memory(record))
    coded = jax.tree.map(jax.new_ref, coded)

    def merge(piece: Array, head: Array, turn: Array, _: tuple, shared: Any) -> None:
        (work, first), offset = pieces.work(piece, head, vectors), turn * vectors.count

        def attended() -> Partial:
            found = finish.merged_splits(work, coded, piece * splits, splits, offset, at_once=min(splits, 4))
            return finish.merged([found, finish.exact_tokens(work, first + offset)]) if refs.storage.buffers else found

        finish.finish(work, first + offset, attended, outputs, shared)

    grid = (pieces.total, refs.heads, ceil_div(min(ROWS, refs.call.most * refs.group), vectors.count))
    chip.launch("jkv_finish", grid, merge, (), finish.shared_memory(record, vectors))

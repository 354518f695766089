"""The launches for rows with several tokens. A thread block takes a piece of one segment, for one head."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jkv.arrays import ceil_div, div
from jkv.backends.gpu import chip, finish, flash, registers
from jkv.backends.gpu import encode as encoding
from jkv.backends.gpu.decode import most_splits
from jkv.backends.gpu.matrices import ROWS, join
from jkv.backends.gpu.vectors import Vectors, copy_line
from jkv.backends.gpu.work import Refs, Work
from jkv.backends.interface import Attended, Partial
from jkv.calibration import learning, noise
from jkv.calibration.learning import RUN

_STORED_AT_ONCE = 16  # tokens


class _Pieces(NamedTuple):
    """Each segment's items, of which a token has `per_token`, cut into runs of `size`. Some pieces are empty."""

    refs: Refs
    size: int
    per_token: int = 1
    more: int = 0  # items that a segment may have besides

    @property
    def total(self) -> int:
        call = self.refs.call
        if call.width:
            return self.refs.segments * ceil_div(call.width * self.per_token + self.more, self.size)
        return call.size * self.per_token // self.size + self.refs.segments * self._spare

    @property
    def _spare(self) -> int:
        return 1 + ceil_div(self.more, self.size)

    def work(self, piece: Array, head: Array, vectors: Vectors) -> tuple[Work, Array]:
        """Also gives its first item, which lies past the segment's end if it is empty."""
        if self.refs.call.width:
            index = div(piece, each := self.total // self.refs.segments)
            return self.refs.work(index, head, vectors), (piece - index * each) * self.size

        def first(index: Array) -> Array:
            """This leaves room for each segment's pieces, and needs no sum over the earlier ones."""
            return div(self.refs.call.segments.starts[index] * self.per_token, self.size) + index * self._spare

        index = chip.last_where(lambda index: first(index) <= piece, self.refs.segments)
        own = piece - first(index)
        return self.refs.work(index, head, vectors), jnp.where(own < 0, self.total, own) * self.size


def step(refs: Refs, outputs: Attended) -> None:
    if refs.call.tokens is None:
        _attend(refs, None, outputs)
        return
    _attend(refs, new := encode(refs, keeps_floats=refs.layout.exact_cells > 0), outputs)
    store(refs, new, after=outputs.out)


def encode(refs: Refs, *, keeps_floats: bool) -> flash.NewTokens:
    """Then it rates the noise. A block's slots begin at a multiple of their count, and so lie in one run."""
    layout, record, size = refs.layout, refs.layout.record, refs.call.size
    vectors = Vectors.for_record(record, refs.call.most)
    pieces = _Pieces(refs, vectors.count, more=learning.SAMPLE - 1)

    def body(piece: Array, head: Array, outputs: tuple[flash.NewTokens, Any], shared: encoding.Shared) -> None:
        (work, first), (new, errors) = pieces.work(piece, head, vectors), outputs
        segment, oldest = work.segment, work.segment.first - encoding.resumed(work)
        base = (oldest & -vectors.count) + first

        @pl.when(base <= segment.last)
        def encode_piece() -> None:
            for (_, x, _), ref in zip(encoding.encode(work, base, shared), shared.floats[: len(new.floats)]):
                registers.store(ref, x)
            if new.means:
                begins_run = (base & RUN - 1 == 0) | (first == 0)
                pl.when(begins_run)(lambda: encoding.keep_means(shared, new.means_at(work, base)))

            if layout.sample_size > 1:  # no query of this launch is looking at the cache

                @pl.loop(jnp.maximum(base, oldest), jnp.minimum(base + vectors.count, segment.first))
                def store_again(slot: Array) -> None:
                    encoding.store_record(work, encoding.record_of(work, shared, slot - base), slot, slot)
                    pl.when(slot == oldest)(lambda: encoding.keep_means(shared, work.stored_means(slot)))

            @pl.loop(jnp.maximum(base, segment.first), jnp.minimum(base + vectors.count, segment.last + 1))
            def keep(slot: Array) -> None:
                own = slot - base
                copy_line(encoding.record_of(work, shared, own), new.record(work, slot))
                for source, target in zip(shared.floats, new.floats):
                    copy_line(source.at[own], target.at[head, slot + new.shift(work)])
                for age in range(noise.KEYS * layout.is_lossy):
                    for source, target in zip(shared.errors, errors):
                        copy = functools.partial(copy_line, source.at[own], target.at[work.index, head, age])
                        pl.when(slot - segment.first == noise.pick(segment.sizes, age))(copy)

    def observe(index: Array, head: Array, _: tuple, shared: encoding.Shared) -> None:
        work = refs.work(index, head, lone)

        def error(age: Array) -> Array:
            return join([lone.repeated(each.at[index, head, age]) for each in errors])

        pl.when(work.segment.counts > 0)(lambda: encoding.observe(work, error, encoding.storer(work, shared)))

    shape, lone = jax.ShapeDtypeStruct, Vectors.for_record(record, 1)
    cells, runs = size + size % 2 + 2 * (ROWS + refs.segments), size // RUN + 2 * refs.segments
    new = flash.NewTokens(
        shape((refs.heads * record.words, cells), jnp.int32),
        tuple(shape((refs.heads, cells, x.dim), flash.float_dtype(x)) for x in record.parts if keeps_floats),
        tuple(shape((runs, refs.heads, x.dim), jnp.uint16) for x in record.scored if layout.sample_size),
    )
    outputs = new, [shape((refs.segments, refs.heads, noise.KEYS, x.dim), jnp.float32) for x in record.scored]
    grid, shared = (pieces.total, refs.heads), encoding.shared_memory(layout, vectors)
    new, errors = jax.tree.map(jax.new_ref, chip.launch("jkv_encode", grid, body, outputs, shared))
    if layout.is_lossy:
        chip.launch("jkv_noise", (refs.segments, refs.heads), observe, (), encoding.shared_memory(layout, lone))
    return new


def store(refs: Refs, new: flash.NewTokens, after: Any = None) -> None:
    """It reads from `after`. Unless XLA so knows that attention comes first, it stores into a copy of the cache."""
    pieces = _Pieces(refs, _STORED_AT_ONCE)

    def body(piece: Array, head: Array, *_: tuple) -> None:
        work, first = pieces.work(piece, head, Vectors(8))
        stop = jnp.minimum(first + pieces.size, work.segment.counts)
        if after is not None:
            stop += (after[0, 0, 0, 0].astype(jnp.float32) < -jnp.inf).astype(jnp.int32)
        pl.when(first < stop)(lambda: encoding.store(work, first, stop, functools.partial(new.record, work)))
        # At most one run begins in the piece.
        start = (work.segment.first + stop - 1) & -RUN
        for source, target in zip(new.means_at(work, start), refs.storage.means or ()):
            run = work.row.runs.target(start, work.segment.last & -RUN)
            is_due = (first < stop) & (start >= work.segment.first + first) & (run >= 0)
            pl.when(is_due)(functools.partial(copy_line, source, target.at[run, head]))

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
        has_queries = first < work.segment.counts * refs.group
        pl.when(has_queries)(lambda: flash.attend(work, first, new, split, splits, own, shared))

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

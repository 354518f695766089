"""Moves encoded tokens into the cache, keeps their exact copies, and counts them."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.experimental import pallas as pl

from jkv.backends.gpu.vectors import copy_line
from jkv.backends.gpu.work import Work, as_stored
from jkv.cache import exact
from jkv.encodings import floats


def store(work: Work, start: Any, stop: Any, record: Callable[[Array], Any]) -> None:
    """For some of a segment's tokens. `record` gives a reference to that of a token, by its index in the call."""
    segment, last = work.segment, work.segment.last

    @pl.loop(start, stop)
    def _(index: Array) -> None:
        token, slot = segment.starts + index, segment.first + index
        store_record(work, record(token), slot, last)
        for buffer in work.refs.storage.buffers:
            _store_copy(work, buffer, token, buffer.cell(work.row, slot, last))

    @pl.when((work.head == 0) & (start == 0))
    def count() -> None:
        """Every thread does this. One that reads another's result writes the same again."""
        refs, row = work.refs.storage.rows.counters, work.row.index
        after = jax.tree.map(lambda ref: ref[row], refs).after(work.layout, last)
        refs.lengths[row], refs.oldest[row], refs.oldest_exact[row] = after.lengths, after.oldest, after.oldest_exact


def store_record(work: Work, record: Any, slot: Array, last: Array) -> None:
    tile, words = work.row.target(slot, last), work.layout.record.words
    column = work.refs.storage.codes.at[
        pl.ds((tile * work.refs.heads + work.head) * words, words), slot % work.layout.tile
    ]
    pl.when(tile >= 0)(lambda: copy_line(record, column))


def _store_copy(work: Work, buffer: exact.Buffer, token: Array, cell: Array) -> None:
    @pl.when(cell >= 0)
    def _() -> None:
        for i, (part, ref) in enumerate(zip(work.layout.record.parts, work.refs.call.tokens)):
            to_bits = lambda x, part=part: floats.to_bits(as_stored(part, x), part.format.dtype)  # noqa: E731
            copy_line(ref.at[token, work.head], work.copy_of(buffer, i, cell), to_bits)

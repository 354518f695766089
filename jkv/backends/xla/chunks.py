"""Cuts a call into chunks, of up to 128 tokens of each of some rows.

The rows of a packed call take turns in rounds of a few fixed shapes: many rows of one token, a few of several, or a
chunk of one long row. So the work follows the tokens.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jkv.arrays import ceil_div, run_of
from jkv.backends.floats import CHUNK, chunk_at, each_chunk, with_chunk
from jkv.backends.interface import Attended, Call, Segments, flat
from jkv.cache.storage import Storage

# A round's rows, and the tokens of each. A row joins the narrowest round that holds it, or takes several of the last.
_DECODES, _DRAFTS, _PREFILLS = (32, 1), (8, 8), (1, CHUNK)


class Chunk(NamedTuple):
    """Its arrays are `[batch, tokens, ...]`. A row's slots are consecutive, and then -1 for padding."""

    q: Any
    tokens: Any
    slots: Array
    options: Any

    def as_call(self) -> Call:
        (batch, width), sizes = self.slots.shape, (self.slots >= 0).sum(1, jnp.int32)
        segments = Segments(None, jnp.arange(batch, dtype=jnp.int32) * width, sizes, self.slots[:, 0], 0 * sizes)
        return Call(segments, flat(self.q), flat(self.tokens), self.options, width=width)


# Gives a chunk's attention, unless it only writes.
Run = Callable[[Storage, Chunk], tuple[Any, Storage]]


def in_chunks(storage: Storage, call: Call, run: Run, *, attends: bool = True) -> tuple[Any, Storage]:
    """Each of a row's chunks is written before the next attends."""
    blank = Attended.blank(storage.layout, call.q) if attends else None
    if not call.width:
        return _in_rounds(storage, call, run, blank)
    given = (*call.by_segment((call.q, call.tokens)), call.slots)

    def run_chunk(carry: tuple[Any, Storage], offset: Array) -> tuple[Any, Storage]:
        attended, storage = run(carry[1], Chunk._make([*chunk_at(given, offset), call.options]))
        return with_chunk(carry[0], attended, offset), storage

    attended, storage = each_chunk(run_chunk, (call.by_segment(blank), storage), call.slots)
    return flat(attended), storage


def _in_rounds(storage: Storage, call: Call, run: Run, blank: Attended | None) -> tuple[Any, Storage]:
    counts, size = call.segments.counts, call.size

    def run_round(width: int, members: Array, offsets: Array, i: Array, carry: tuple[Any, Storage]) -> Any:
        own, index = call.only(members[i]), offsets[i][:, None] + jnp.arange(width, dtype=jnp.int32)
        (q, tokens), slots = own.at((call.q, call.tokens), index), own.slots_at(index)
        chunk = Chunk(q, tokens, slots, call.options)
        attended, storage = carry[1].on_rows(own.segments.rows, lambda view: run(view, chunk))
        places = jnp.where(slots >= 0, own.segments.starts[:, None] + index, size)
        return jax.tree.map(lambda whole, part: whole.at[places].set(part, mode="drop"), carry[0], attended), storage

    carry, narrower = (blank, storage), 0
    # Each shape takes time to compile. A call with room for many tokens a row is no step of drafts.
    has_drafts = size <= 2 * _DRAFTS[1] * len(counts)
    for rows, width in (_DECODES, *[_DRAFTS] * has_drafts, _PREFILLS):
        if most := size // (narrower + 1):
            joins = (counts > narrower) & ((counts <= width) | (width == CHUNK))
            rows, pieces = min(rows, len(counts), most), jnp.where(joins, ceil_div(counts, width), 0)
            firsts = jnp.pad(jnp.cumsum(pieces), (1, 0))
            members = run_of(firsts, ceil_div(most, rows) * rows)
            offsets = (jnp.arange(len(members), dtype=jnp.int32) - firsts[members]) * width
            step = functools.partial(run_round, min(width, size), members.reshape(-1, rows), offsets.reshape(-1, rows))
            carry = lax.fori_loop(0, ceil_div(firsts[-1], rows), step, carry)
        narrower = width
    return carry

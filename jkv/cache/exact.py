"""The unquantized copies of a row's first and recent tokens.

Each of the two buffers has `bits`, for each part of a record `[..., cells, heads * dim]`. Its rules are elementwise,
so kernels and the host use them too.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jkv.arrays import pick, unraveled, where, where_rows
from jkv.cache.addressing import Row, Rows
from jkv.cache.kvcache import KVCache
from jkv.cache.layout import Layout
from jkv.cache.record import Part, Parts


class First(NamedTuple):
    bits: Any

    def owner(self, row: Row) -> Array:
        """The row's flat index in the leading axes. A row without its first page neither sees nor writes these."""
        if not row.layout.page_size:
            return row.index
        return row.owner * (row.tiles // row.layout.page_tiles) + row.page(0 * row.index).clip(0)

    def cell(self, row: Row, slot: Array, last: Array) -> Array:
        """For one of some slots that end at `last`; -1 if it has none here."""
        return where(slot < row.layout.exact.first, slot, -1)

    def slot(self, row: Row, cell: Any) -> Array:
        """Of the token in a cell; -1 if there is none."""
        return jnp.where(cell < row.end, cell, -1)


class Recent(NamedTuple):
    bits: Any

    def owner(self, row: Row) -> Array:
        return row.index

    def cell(self, row: Row, slot: Array, last: Array) -> Array:
        return where(slot >= row.layout.oldest_exact_held(last + 1), row.layout.recent_cell(slot), -1)

    def slot(self, row: Row, cell: Any) -> Array:
        """-1 also for one of the first tokens, so that no token comes twice."""
        slot = newest_in_cell(row.layout, row.end, cell)
        return jnp.where(slot >= jnp.maximum(row.oldest_exact, row.layout.exact.first), slot, -1)


Buffer = First | Recent


def buffers_of(cache: KVCache) -> list[Buffer]:
    return [buffer for buffer in (Recent(cache._recent), First(cache._first)) if buffer.bits is not None]


def by_owner(buffers: Sequence[Buffer]) -> list[Buffer]:
    """With one leading axis, which `owner` indexes."""
    return [type(buffer)(tuple(x.reshape(-1, *x.shape[-2:]) for x in buffer.bits)) for buffer in buffers]


def is_pooled(rows: Rows, buffer: Buffer) -> bool:
    """Whether it belongs to the pages, and not to the rows."""
    return rows.table is not None and isinstance(buffer, First)


def by_row(rows: Rows, buffer: Buffer) -> Buffer:
    """With bits `[batch, cells, heads * dim]`, also where pages hold them."""
    if not is_pooled(rows, buffer):
        return buffer
    return First(tuple(x[*unraveled(buffer.owner(rows.all())[:, 0], x.shape[:-2])] for x in buffer.bits))


def cell_count(buffer: Buffer) -> int:
    return buffer.bits[0].shape[-2]


def newest_in_cell(layout: Layout, end: Array, cell: Any) -> Array:
    """The newest slot that a cell of the recent ring was given."""
    age = layout.recent_cell(end - 1) - cell
    return end - 1 - jnp.where(age < 0, age + layout.recent_cells, age)


def to_bits(layout: Layout, tokens: Parts) -> Parts:
    """Rounded tokens `[batch, tokens, heads, dim]` as the buffers hold them."""
    narrow = (x.astype(part.format.dtype) for x, part in zip(tokens, layout.record.parts))
    return tuple(x.view(f"uint{8 * x.dtype.itemsize}").reshape(*x.shape[:2], -1) for x in narrow)


def from_bits(part: Part, bits: Array) -> Array:
    return bits.view(part.format.dtype).reshape(*bits.shape[:2], -1, part.dim).astype(jnp.float32)


def write(rows: Rows, buffer: Buffer, tokens: Parts, slots: Array) -> Buffer:
    """Copies what must stay exact of some rounded new tokens. Each touches its own cell and no other."""
    row, last = rows.all(), slots.max(1, keepdims=True)
    index = (*unraveled(buffer.owner(row), buffer.bits[0].shape[:-2]), buffer.cell(row, slots, last))
    pairs = zip(buffer.bits, to_bits(rows.layout, tokens))
    return type(buffer)(tuple(old.at[*index].set(new, mode="drop", wrap_negative_indices=False) for old, new in pairs))


def read(rows: Rows, buffer: Buffer) -> tuple[Parts, Array]:
    """The tokens in float32 `[batch, cells, heads, dim]`, the stale ones too, and their slots or -1."""
    bits = zip(by_row(rows, buffer).bits, rows.layout.record.parts)
    slots = buffer.slot(rows.all(), jnp.arange(cell_count(buffer), dtype=jnp.int32))
    return tuple(from_bits(part, x) for x, part in bits), slots


def overlay(rows: Rows, buffers: Sequence[Buffer], decoded: Parts, slots: Array, *, slack: bool = False) -> Parts:
    """`decoded` with the exact copies that the newest token sees, and with `slack` those kept for a trim too."""
    wanted = rows.layout.is_exact(rows.counters.ends[:, None] - 1, slots) | slack
    for tokens, held in (read(rows, buffer) for buffer in buffers):
        cells = slots % held.shape[1]
        found = wanted & (pick(held, cells) == slots)
        decoded = tuple(where_rows(found, pick(x, cells), y) for x, y in zip(tokens, decoded))
    return decoded

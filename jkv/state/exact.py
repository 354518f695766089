"""The unquantized copies of a row's first and recent tokens.

Each of the two stores has `bits`, for each part of a record `[..., slots, heads * dim]`. Its rules are elementwise,
so kernels use them too.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jkv.arrays import pick, unraveled, where_rows
from jkv.state.addressing import Row, rows_of
from jkv.state.cache import KVCache
from jkv.state.layout import Layout
from jkv.state.record import Parts


class First(NamedTuple):
    bits: Any

    def owner(self, row: Row) -> Array:
        """The row's flat index in the leading axes. A row without its first page neither sees nor stores these."""
        if not row.layout.page_size:
            return row.index
        return row.owner * (row.run // row.layout.page_tiles) + jnp.maximum(row.page(jnp.zeros_like(row.index)), 0)

    def slot(self, row: Row, position: Array, last: Array) -> Array:
        """For one of some new tokens that end at `last`; -1 if it is not stored here."""
        return jnp.where(position < row.layout.exact.first, position, -1)

    def position(self, row: Row, slot: Any) -> Array:
        """Of the token in a slot; -1 if there is none."""
        return jnp.where(slot < row.length, slot, -1)


class Recent(NamedTuple):
    bits: Any

    def owner(self, row: Row) -> Array:
        return row.index

    def slot(self, row: Row, position: Array, last: Array) -> Array:
        return jnp.where(position >= row.layout.oldest_exact_held(last + 1), row.layout.recent_slot(position), -1)

    def position(self, row: Row, slot: Any) -> Array:
        """-1 also for one of the first tokens, so that no token comes twice."""
        position = newest_in_slot(row.layout, row.length, slot)
        return jnp.where(position >= jnp.maximum(row.oldest_exact, row.layout.exact.first), position, -1)


Store = First | Recent


def stores(cache: KVCache) -> list[Store]:
    return [store for store in (Recent(cache._recent), First(cache._first)) if store.bits is not None]


def with_stores(cache: KVCache, new: Sequence[Store]) -> KVCache:
    bits = {type(store): store.bits for store in new}
    return dataclasses.replace(cache, _first=bits.get(First), _recent=bits.get(Recent))


def by_owner(given: Sequence[Store]) -> list[Store]:
    """With one leading axis, which `owner` indexes."""
    return [type(store)(tuple(x.reshape(-1, *x.shape[-2:]) for x in store.bits)) for store in given]


def slot_count(store: Store) -> int:
    return store.bits[0].shape[-2]


def newest_in_slot(layout: Layout, length: Array, slot: Any) -> Array:
    """The newest position that a slot of the recent ring was given."""
    age = layout.recent_slot(length - 1) - slot
    return length - 1 - jnp.where(age < 0, age + layout.recent_slots, age)


def to_bits(layout: Layout, tokens: Parts) -> Parts:
    """Rounded tokens `[batch, tokens, heads, dim]` as the stores hold them."""
    narrow = (x.astype(part.format.dtype) for x, part in zip(tokens, layout.record.parts))
    return tuple(x.view(f"uint{8 * x.dtype.itemsize}").reshape(*x.shape[:2], -1) for x in narrow)


def with_tokens(cache: KVCache, tokens: Parts, positions: Array) -> KVCache:
    """Copies what must stay exact of some rounded new tokens. Each touches its own slots and no other."""
    row, bits, last = rows_of(cache).all(), to_bits(cache._layout, tokens), positions.max(1, keepdims=True)

    def stored(store: Store) -> Store:
        index = (*unraveled(store.owner(row), store.bits[0].shape[:-2]), store.slot(row, positions, last))
        return type(store)(tuple(_set(old, index, new) for old, new in zip(store.bits, bits)))

    return with_stores(cache, [stored(store) for store in stores(cache)])


def _set(old: Array, index: Sequence[Array], new: Array) -> Array:
    return old.at[*index].set(new, mode="drop", wrap_negative_indices=False)


def of_rows(cache: KVCache, store: Store) -> Store:
    """With bits `[batch, slots, heads * dim]`, also where pages hold them."""
    if cache._pages is None or isinstance(store, Recent):
        return store
    return First(tuple(x[*unraveled(store.owner(rows_of(cache).all())[:, 0], x.shape[:-2])] for x in store.bits))


def first_of_rows(cache: KVCache) -> Parts:
    return of_rows(cache, First(cache._first)).bits


def with_first(cache: KVCache, first: Parts, rows: Array) -> KVCache:
    """With the first tokens replaced in the rows where `rows` is true."""

    def replace(old: Array, new: Array) -> Array:
        if cache._pages is None:
            return where_rows(rows, new, old)
        return _set(old, (jnp.zeros(len(rows), jnp.int32), jnp.where(rows, cache._pages.table[:, 0], -1)), new)

    assert cache._first is not None
    return dataclasses.replace(cache, _first=tuple(map(replace, cache._first, first)))


def tokens_of(cache: KVCache, store: Store) -> Parts:
    """In float32 `[batch, slots, heads, dim]`, the stale ones too."""
    bits = zip(of_rows(cache, store).bits, cache._layout.record.parts)
    return tuple(x.view(part.format.dtype).reshape(*x.shape[:2], -1, part.dim).astype(jnp.float32) for x, part in bits)


def held(cache: KVCache) -> list[tuple[Parts, Array]]:
    """Each store's tokens, with their positions or -1."""
    row = rows_of(cache).all()
    return [
        (tokens_of(cache, store), store.position(row, jnp.arange(slot_count(store), dtype=jnp.int32)))
        for store in stores(cache)
    ]


def overlay(cache: KVCache, decoded: Parts, positions: Array, *, slack: bool = False) -> Parts:
    """`decoded` with the exact copies that the newest token sees, and with `slack` those kept for a trim too."""
    wanted = cache._layout.is_exact(cache.lengths[:, None] - 1, positions) | slack
    for tokens, exact_positions in held(cache):
        index = positions % exact_positions.shape[1]
        found = wanted & (pick(exact_positions, index) == positions)
        decoded = tuple(where_rows(found, pick(x, index), y) for x, y in zip(tokens, decoded))
    return decoded

"""The unquantized copies of a row's first and recent tokens."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jkv.arrays import pick, unraveled, where_rows
from jkv.state.cache import KVCache
from jkv.state.layout import Layout
from jkv.state.record import Parts
from jkv.state.views import owners


def recent_positions(slots: int, lengths: Array) -> Array:
    """`[batch, slots]`: the newest position that each slot of the recent ring was given."""
    newest = lengths[:, None] - 1
    return newest - (newest - jnp.arange(slots, dtype=jnp.int32)) % slots


def to_bits(layout: Layout, tokens: Parts) -> Parts:
    """`[batch, tokens, heads, dim]` as the exact stores hold them."""
    narrow = (x.astype(part.format.dtype) for x, part in zip(tokens, layout.record.parts))
    return tuple(x.view(f"uint{8 * x.dtype.itemsize}").reshape(*x.shape[:2], -1) for x in narrow)


def _from_bits(layout: Layout, bits: Parts) -> Parts:
    floats = (
        x.view(part.format.dtype).reshape(*x.shape[:2], -1, part.dim) for x, part in zip(bits, layout.record.parts)
    )
    return tuple(x.astype(jnp.float32) for x in floats)


def store(cache: KVCache, tokens: Parts, count: Array) -> KVCache:
    """Copies what must stay exact of each row's next `count` tokens."""
    layout, start, end = cache._layout, cache.lengths, cache.lengths + count
    bits = to_bits(layout, tokens)

    def refreshed(stores: Parts, positions: Array) -> Parts:
        fresh = (positions >= start[:, None]) & (positions < end[:, None])
        return tuple(where_rows(fresh, pick(new, positions - start[:, None]), old) for new, old in zip(bits, stores))

    if cache._recent is not None:
        cache = dataclasses.replace(cache, _recent=refreshed(cache._recent, recent_positions(layout.recent_slots, end)))
    if cache._first is not None:
        first = refreshed(first_of_rows(cache), jnp.arange(layout.exact.first, dtype=jnp.int32)[None])
        cache = with_first(cache, first, (start < layout.exact.first) & (start < end))
    return cache


def first_of_rows(cache: KVCache) -> Parts:
    """The bits of each row's first tokens."""
    assert cache._first is not None
    if cache._pages is None:
        return cache._first
    return tuple(x[*unraveled(owners(cache), x.shape[:-3]), cache._pages.table[:, 0]] for x in cache._first)


def with_first(cache: KVCache, first: Parts, rows: Array) -> KVCache:
    """With the first tokens replaced in the rows where `rows` is true."""

    def replace(old: Array, new: Array) -> Array:
        if cache._pages is None:
            return where_rows(rows, new, old)
        pages = jnp.where(rows, cache._pages.table[:, 0], -1)
        return old.at[*unraveled(owners(cache), old.shape[:-3]), pages].set(
            new, mode="drop", wrap_negative_indices=False
        )

    assert cache._first is not None
    return dataclasses.replace(cache, _first=tuple(map(replace, cache._first, first)))


def held(cache: KVCache) -> list[tuple[Parts, Array]]:
    """The exact tokens in float32 `[batch, slots, heads, dim]`, each once, with positions or -1."""
    layout, groups = cache._layout, []
    if cache._first is not None:
        positions = jnp.arange(layout.exact.first, dtype=jnp.int32)
        groups.append((first_of_rows(cache), jnp.where(positions < cache.lengths[:, None], positions, -1)))
    if cache._recent is not None:
        positions = recent_positions(layout.recent_slots, cache.lengths)
        oldest = jnp.maximum(cache._oldest_exact, layout.exact.first)[:, None]
        groups.append((cache._recent, jnp.where(positions >= oldest, positions, -1)))
    return [(_from_bits(layout, bits), positions) for bits, positions in groups]


def coded_end(cache: KVCache, queries: Array) -> Array:
    """`[batch, queries]`: a query sees the row's tokens as codes up to here, and the later ones as floats."""
    end = jnp.maximum(cache._layout.first_recent(queries), cache._oldest_exact[:, None])
    return jnp.clip(end, 0, jnp.minimum(queries + 1, cache.lengths[:, None]))


def overlay(cache: KVCache, decoded: Parts, positions: Array, *, slack: bool = False) -> Parts:
    """`decoded` with the exact copies that the newest token sees, and with `slack` those kept for a trim too."""
    wanted = cache._layout.is_exact(cache.lengths[:, None] - 1, positions) | slack
    for tokens, exact_positions in held(cache):
        index = positions % exact_positions.shape[1]
        found = wanted & (pick(exact_positions, index) == positions)
        decoded = tuple(where_rows(found, pick(x, index), y) for x, y in zip(tokens, decoded))
    return decoded

"""The unquantized copies of a row's first and recent tokens."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jkv.state.addressing import first_owners
from jkv.state.cache import KVCache, Tokens


def pick(x: Array, index: Array) -> Array:
    """`x[b, index[b]]` for each row `b`; an index out of range picks some token."""
    return jax.vmap(lambda row, i: row.at[i].get(mode="clip", wrap_negative_indices=False))(x, index)


def recent_positions(slots: int, lengths: Array) -> Array:
    """`[batch, slots]`: the newest position that each slot of the recent ring was given."""
    newest = lengths[:, None] - 1
    return newest - (newest - jnp.arange(slots, dtype=jnp.int32)) % slots


def to_bits(cache: KVCache, tokens: Tokens) -> Tokens:
    """`[batch, tokens, heads, dim]` as the exact stores hold them."""
    narrow = tokens.keys.astype(cache.key_format.dtype), tokens.values.astype(cache.value_format.dtype)
    return Tokens(*(x.view(f"uint{8 * x.dtype.itemsize}").reshape(*x.shape[:2], -1) for x in narrow))


def _from_bits(cache: KVCache, bits: Tokens) -> Tokens:
    parts = (cache._layout.record.keys, cache._layout.record.values)
    floats = (x.view(part.format.dtype).reshape(*x.shape[:2], -1, part.dim) for x, part in zip(bits, parts))
    return Tokens(*(x.astype(jnp.float32) for x in floats))


def store(cache: KVCache, tokens: Tokens, start: Array, end: Array) -> KVCache:
    """Copies what must stay exact of `tokens`, which stand at `[start, end)`."""
    layout, first, recent = cache._layout, cache._first, cache._recent
    bits = to_bits(cache, tokens)

    def refresh(old: Tokens, positions: Array) -> Tokens:
        fresh = ((positions >= start[:, None]) & (positions < end[:, None]))[..., None]
        index = positions - start[:, None]
        return jax.tree.map(lambda new, old: jnp.where(fresh, pick(new, index), old), bits, old)

    if recent is not None:
        recent = refresh(recent, recent_positions(layout.recent_slots, end))
    if first is not None:
        first = refresh(first_of_rows(cache), jnp.arange(layout.exact.first, dtype=jnp.int32)[None])
        first = set_first(cache, first, (start < layout.exact.first) & (start < end))
    return dataclasses.replace(cache, _first=first, _recent=recent)


def first_of_rows(cache: KVCache) -> Tokens:
    """The bits of each row's first tokens."""
    owners = first_owners(cache)
    return jax.tree.map(lambda x: x if cache._table is None else x[owners], cache._first)


def set_first(cache: KVCache, first: Tokens, rows: Array) -> Tokens:
    """The store of first tokens, with those of the rows where `rows` is true replaced."""
    if cache._table is None:
        return jax.tree.map(lambda old, new: jnp.where(rows[:, None, None], new, old), cache._first, first)
    owners = jnp.where(rows, first_owners(cache), -1)
    return jax.tree.map(
        lambda old, new: old.at[owners].set(new, mode="drop", wrap_negative_indices=False), cache._first, first
    )


def held(cache: KVCache) -> list[tuple[Tokens, Array]]:
    """The exact tokens in float32 `[batch, slots, heads, dim]`, each once, with positions or -1."""
    layout, groups = cache._layout, []
    if cache._first is not None:
        positions = jnp.arange(layout.exact.first, dtype=jnp.int32)
        groups.append((first_of_rows(cache), jnp.where(positions < cache.lengths[:, None], positions, -1)))
    if cache._recent is not None:
        positions = recent_positions(layout.recent_slots, cache.lengths)
        oldest = jnp.maximum(cache._oldest_exact, layout.exact.first)[:, None]
        groups.append((cache._recent, jnp.where(positions >= oldest, positions, -1)))
    return [(_from_bits(cache, bits), positions) for bits, positions in groups]


def overlay(cache: KVCache, decoded: Tokens, positions: Array, recent: int) -> Tokens:
    """`decoded` with its exact copies in place of the first tokens and of up to `recent` of the newest."""
    for tokens, exact_positions in held(cache):
        index = positions % exact_positions.shape[1]
        wanted = (positions < cache._layout.exact.first) | (positions >= cache.lengths[:, None] - recent)
        mask = (wanted & (pick(exact_positions, index) == positions))[..., None, None]
        decoded = Tokens(*(jnp.where(mask, pick(x, index), y) for x, y in zip(tokens, decoded)))
    return decoded

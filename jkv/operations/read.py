"""Decoding what a row's newest token sees."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jkv.arrays import ceil_div, pick, standard_promotion, where_rows
from jkv.backends import backend_of
from jkv.errors import integer
from jkv.format import saturated
from jkv.inputs import integers
from jkv.operations.sharded import per_shard
from jkv.operations.trees import batch_size
from jkv.state import exact
from jkv.state.addressing import visited_tiles
from jkv.state.cache import KVCache, bases
from jkv.state.description import axes_of


@standard_promotion
def read(cache: KVCache, *, start: int | Array = 0, size: int | None = None) -> tuple[Array, Array, Array]:
    """Decodes the tokens that each row's newest token sees, oldest first.

    Args:
        cache: One layer's cache.
        start: The first slot to decode. With a `size` it may be traced; slots out of range are then empty.
        size: How many slots to decode; by default all from `start` on.

    Returns:
        Keys and values `[batch, slots, kv_heads, dim]` in their logical dtypes, and int32 positions `[batch, slots]`.
        Empty slots come last, with position -1 and zeros.
    """
    batch_size(cache)
    slots = cache._layout.keep + cache.spec.retention.span
    if size is None or not isinstance(start, Array):
        start = integer("start", start, 0, slots)
        size = slots - start if size is None else integer("size", size, 0, slots - start)
    return _read(cache, integers("start", start, ()), integer("size", size, 0, slots))


@functools.partial(jax.jit, static_argnames="size")
def _read(cache: KVCache, start: Array, size: int) -> tuple[Array, Array, Array]:
    local = functools.partial(_read_shard, size=size)
    return per_shard(cache._layout, local, (axes_of(cache), ""), ("b.h", "b.h", "b"))(cache, start)


def _read_shard(cache: KVCache, start: Array, size: int) -> tuple[Array, Array, Array]:
    layout, lengths = cache._layout, cache.lengths[:, None]
    kept = jnp.minimum(lengths, layout.keep)
    gap = jnp.maximum(jnp.maximum(layout.first_visible(lengths - 1), cache._oldest[:, None]) - kept, 0)
    slots = start + jnp.arange(size, dtype=jnp.int32)
    positions = jnp.where(slots < kept, slots, slots + gap)
    positions = jnp.where((slots >= 0) & (positions < lengths), positions, -1)

    count = layout.keep_tiles + ceil_div(max(size - 1, 0), layout.tile) + 1
    tiles, skip = visited_tiles(cache, (jnp.maximum(start, kept) + gap)[:, 0], count)
    index = layout.visited_positions(positions, -skip[:, None])

    def select(decoded: Array) -> Array:
        tokens = decoded.swapaxes(1, 2)
        return pick(tokens.reshape(len(tiles), -1, *tokens.shape[2:]), index)

    decoded = backend_of(layout).read(layout, cache._codes, jnp.maximum(tiles, 0).ravel())
    parts = exact.overlay(cache, tuple(basis.leave(select(x)) for basis, x in zip(bases(cache), decoded)), positions)
    has_page = pick(tiles, index // layout.tile) >= 0
    keys, values = layout.record.join(
        [
            where_rows(positions < 0, 0, where_rows(~has_page, jnp.nan, saturated(x, part.format))).astype(
                part.format.dtype
            )
            for part, x in zip(layout.record.parts, parts)
        ]
    )
    return keys, values, positions

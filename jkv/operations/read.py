"""Decoding what a row's newest token sees."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jkv.arrays import integers
from jkv.backends import backend_of
from jkv.calibration import to_logical
from jkv.errors import integer
from jkv.operations import exact
from jkv.operations.faults import batch_size
from jkv.operations.sharded import axes_of, per_shard
from jkv.state.addressing import visited_tiles
from jkv.state.cache import KVCache, Tokens, bases
from jkv.state.layout import ceil_div


def read(cache: KVCache, *, start: Any = 0, size: int | None = None) -> tuple[Array, Array, Array]:
    """Keys, values and positions `[batch, slots, ...]` that the newest token sees, oldest first.

    Empty slots come last, with position -1 and zeros. Only `size` slots from `start` are decoded.
    With a `size`, `start` may be traced; slots out of range are then empty.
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
    low = jnp.maximum(layout.spec.retention.first_visible(lengths - 1), cache._oldest[:, None])
    gap = jnp.maximum(low - kept, 0)
    slots = start + jnp.arange(size, dtype=jnp.int32)
    positions = jnp.where(slots < kept, slots, slots + gap)
    positions = jnp.where((slots >= 0) & (positions < lengths), positions, -1)

    count = layout.keep_tiles + ceil_div(max(size - 1, 0), layout.tile) + 1
    tiles, skip = visited_tiles(cache, (jnp.maximum(start, kept) + gap)[:, 0], count)
    index = layout.visited_positions(positions, -skip[:, None])

    def select(decoded: Array) -> Array:
        tokens = decoded.swapaxes(1, 2)
        return exact.pick(tokens.reshape(len(tiles), -1, *tokens.shape[2:]), index)

    decoded = backend_of(layout).read(layout, cache._codes, jnp.maximum(tiles, 0).ravel())
    tokens = Tokens(*(basis.leave(select(x)) for basis, x in zip(bases(cache), decoded)))
    tokens = exact.overlay(cache, tokens, positions, layout.exact.recent)
    present = (positions >= 0)[..., None, None]
    has_page = (exact.pick(tiles, index // layout.tile) >= 0)[..., None, None]
    keys, values = (
        to_logical(jnp.where(present, jnp.where(has_page, x, jnp.nan), 0), basis.format)
        for basis, x in zip(bases(cache), tokens)
    )
    return keys, values, positions

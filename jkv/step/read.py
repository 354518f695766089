"""Decoding what a row's newest token sees."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jkv.arrays import ceil_div, pick, standard_promotion, where_rows
from jkv.backends import dispatch
from jkv.cache import exact, pages
from jkv.cache.addressing import visited_tiles
from jkv.cache.kvcache import KVCache, layout_of
from jkv.cache.leaves import axes_of
from jkv.cache.record import Part
from jkv.cache.sharding import per_shard
from jkv.cache.storage import storage_of
from jkv.cache.trees import batch_size
from jkv.errors import integer
from jkv.inputs import integers
from jkv.spec.format import saturated


@standard_promotion
def read(cache: KVCache, *, start: int | Array = 0, size: int | None = None) -> tuple[Array, Array, Array]:
    """Decodes the tokens that each row's newest token sees, oldest first.

    Args:
        cache: One layer's cache.
        start: The first slot to decode. With a `size` it may be traced; slots out of range are then empty.
        size: How many slots to decode; by default all from `start` on.

    Returns:
        Keys and values `[batch, slots, kv_heads, dim]` in their logical dtypes, and int32 positions `[batch, slots]`.
        Empty slots come last, with position -1 and zeros. Before the newest token that `evict` has dropped, a position
        is only an upper bound; `evict(..., return_slots=True)` tells each head's own.
    """
    batch_size(cache)
    slots = layout_of(cache).keep + cache.spec.retention.span
    if size is None or not isinstance(start, Array):
        start = integer("start", start, 0, slots)
        size = slots - start if size is None else integer("size", size, 0, slots - start)
    return _read(cache, integers("start", start, ()), integer("size", size, 0, slots))


@functools.partial(jax.jit, static_argnames="size")
def _read(cache: KVCache, start: Array, size: int) -> tuple[Array, Array, Array]:
    local = functools.partial(read_shard, size=size)
    return per_shard(layout_of(cache), local, (axes_of(cache), ""), ("b.h", "b.h", "b"))(cache, start)


def read_shard(cache: KVCache, start: Array, size: int) -> tuple[Array, Array, Array]:
    storage, layout = storage_of(pages.without_lost(cache)), layout_of(cache)
    own = jax.tree.map(lambda x: x[:, None], storage.rows.counters)
    kept = jnp.minimum(own.ends, layout.keep)
    gap = jnp.maximum(jnp.maximum(layout.first_visible(own.ends - 1), own.oldest) - kept, 0)
    wanted = start + jnp.arange(size, dtype=jnp.int32)
    slots = jnp.where(wanted < kept, wanted, wanted + gap)
    slots = jnp.where((wanted >= 0) & (slots < own.ends), slots, -1)

    count = layout.keep_tiles + ceil_div(max(size - 1, 0), layout.tile) + 1
    tiles, skip = visited_tiles(storage.rows, (jnp.maximum(start, kept) + gap)[:, 0], count)
    cells = layout.visited_slots(slots, -skip[:, None])

    def select(decoded: Array) -> Array:
        tokens = decoded.swapaxes(1, 2)
        return pick(tokens.reshape(len(tiles), -1, *tokens.shape[2:]), cells)

    def finish(part: Part, x: Array) -> Array:
        x = where_rows(pick(tiles, cells // layout.tile) < 0, jnp.nan, saturated(x, part.format))  # without its page
        return where_rows(slots < 0, 0, x).astype(part.format.dtype)

    listed = jnp.maximum(tiles, 0).ravel()
    decoded = dispatch(layout, lambda backend, *given: backend.read(layout, *given), storage.codes, listed)
    decoded = tuple(basis.leave(select(x)) for basis, x in zip(storage.bases(storage.runs_at(slots)), decoded))
    parts = exact.overlay(storage.rows, storage.buffers, decoded, slots)
    keys, values = layout.record.join(list(map(finish, layout.record.parts, parts)))
    return keys, values, jnp.where(slots < layout.exact.first, slots, slots + own.dropped)

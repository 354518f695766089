"""Drops some of a contiguous row's tokens, and moves the others up. Each head chooses its own, and keeps as many."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from jkv.arrays import ceil_div, pick
from jkv.cache import counters, watch
from jkv.cache.kvcache import KVCache, ends_of
from jkv.cache.layout import Layout
from jkv.cache.sharding import on_any_head
from jkv.errors import Fault


def least_kept(layout: Layout) -> int:
    return max(layout.exact_cells, 1)


def thin(cache: KVCache, scores: Array, keep: Array, layout: Layout) -> tuple[KVCache, Array, Array]:
    """The cache in `layout`, the old slot of each head's new ones or -1, and the faults. Those rows drop nothing."""
    ends, slots = ends_of(cache), jnp.arange(scores.shape[-1], dtype=jnp.int32)
    is_held = slots < ends[:, None, None]
    faults = on_any_head(layout, Fault.BAD_SCORES.where((jnp.isnan(scores) & is_held).any((1, 2))))
    faults = Fault.BAD_KEEP.where((keep < least_kept(layout)) | (jnp.minimum(keep, ends) > layout.span), faults)
    faults *= ~counters.is_flagged(cache)
    cache = counters.flag(cache, faults)
    kept = jnp.where(counters.is_flagged(cache), ends, jnp.minimum(keep, ends))

    is_exact = (slots < layout.exact.first) | (slots >= ends[:, None, None] - layout.recent_cells)
    ranks = jnp.broadcast_arrays(jnp.where(is_held, 1 + is_exact, 0), jnp.where(is_held, scores, 0), slots)
    best_last = lax.sort(ranks, num_keys=3)[2]  # of equal scores, the newer token wins
    stays = slots >= len(slots) - kept[:, None, None]
    sources = jnp.sort(jnp.where(stays, best_last, len(slots)))
    sources = jnp.where(sources < len(slots), sources, -1)
    sources = jnp.pad(sources, ((0, 0), (0, 0), (0, layout.row_tiles * layout.tile)), constant_values=-1)

    newest_gone = on_any_head(layout, jnp.where(~stays & (best_last < ends[:, None, None]), best_last, -1).max((1, 2)))
    gone, cells = ends - kept, jnp.arange(layout.recent_cells, dtype=jnp.int32)
    cache = dataclasses.replace(
        watch.let_go(cache, gone > 0),
        _layout=layout,
        _dropped=cache._dropped + gone,
        _gapless=jnp.maximum(jnp.maximum(cache._gapless, newest_gone + 1) - gone, 0),
        _oldest_exact=jnp.maximum(cache._oldest_exact - gone, 0),
        _codes=_moved(cache._codes, sources, kept.max(), layout),
        _recent=jax.tree.map(lambda x: pick(x, layout.recent_cell(cells + gone[:, None])), cache._recent),
    )
    # A flagged row must still be consistent, so one that does not fit ends at the capacity.
    return counters.trim(cache, jnp.maximum(kept - layout.span, 0)), sources[..., : layout.span], faults


def _moved(codes: Array, sources: Array, count: Array, layout: Layout) -> Array:
    """A tile at a time. No token moves to a later slot, so where the shape stays this works in place."""
    (batch, _, heads, words, _, old_tile), tile = codes.shape, layout.tile
    shape = (batch, layout.row_tiles, heads, words, 1, tile)
    rows, own_heads, _ = jnp.indices((batch, heads, tile), jnp.int32)
    # Every axis is indexed, in order: given less, XLA transposes the whole array.
    axes = lax.GatherDimensionNumbers((2, 3), (0, 1, 2, 5), tuple(range(6)))

    def move(i: Array, moved: Array) -> Array:
        slots = jnp.maximum(lax.dynamic_slice_in_dim(sources, i * tile, tile, 2), 0)
        corners = jnp.stack([rows, slots // old_tile, own_heads, 0 * slots, 0 * slots, slots % old_tile], -1)
        records = lax.gather(moved if shape == codes.shape else codes, corners, axes, (1, 1, 1, words, 1, 1))
        return moved.at[jnp.arange(batch), i].set(records)

    empty = codes if shape == codes.shape else jnp.zeros(shape, codes.dtype)
    return lax.fori_loop(0, jnp.minimum(ceil_div(count, tile), layout.row_tiles), move, empty)

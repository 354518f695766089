"""Drops some of a contiguous row's tokens, and moves the others up. Each head chooses its own, and keeps as many."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jkv.arrays import ceil_div, pick, where_rows
from jkv.cache import counters, means
from jkv.cache.kvcache import KVCache, ends_of, means_of
from jkv.cache.layout import Layout
from jkv.cache.recode import hinted_bases
from jkv.cache.record import Parts
from jkv.cache.sharding import on_any_head
from jkv.calibration import learning
from jkv.calibration.learning import RUN
from jkv.encodings import floats
from jkv.errors import Fault
from jkv.spec.format import decode, encode

# Every axis is indexed, in order: given less, XLA transposes the whole array.
_GATHER = lax.GatherDimensionNumbers((2, 3), (0, 1, 2, 5), tuple(range(6)))
_SCATTER = lax.ScatterDimensionNumbers((2, 3), (0, 1, 2, 5), tuple(range(6)))
# On the losses to the mean of the run before, to that which the middle key had, and to a new one.
_HANDICAPS = np.array([1, 1.3, 1.7], np.float32)


def least_kept(layout: Layout) -> int:
    return max(layout.exact_cells, 1)


def drop_tokens(cache: KVCache, scores: Array, keep: Array, layout: Layout) -> tuple[KVCache, Array, Array]:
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
    sources = jnp.pad(sources, ((0, 0), (0, 0), (0, layout.row_tiles * layout.tile + RUN)), constant_values=-1)

    newest_gone = on_any_head(layout, jnp.where(~stays & (best_last < ends[:, None, None]), best_last, -1).max((1, 2)))
    gone, cells = ends - kept, jnp.arange(layout.recent_cells, dtype=jnp.int32)
    rings = cache._recent, cache._calibration.queries
    recent, queries = jax.tree.map(lambda x: pick(x, layout.recent_cell(cells + gone[:, None])), rings)
    cache = dataclasses.replace(
        cache,
        _layout=layout,
        _dropped=cache._dropped + gone,
        _gapless=jnp.maximum(jnp.maximum(cache._gapless, newest_gone + 1) - gone, 0),
        _oldest_exact=jnp.maximum(cache._oldest_exact - gone, 0),
        _codes=_moved(cache._codes, sources, kept.max(), layout),
        _recent=recent,
        _calibration=cache._calibration.after_removal(gone > 0, gone < 0)._replace(queries=queries),
    )
    cache = cache if cache._means is None else _rebased(cache, sources, gone > 0)
    # A flagged row must still be consistent, so one that does not fit ends at the capacity.
    return counters.trim(cache, jnp.maximum(kept - layout.span, 0)), sources[..., : layout.span], faults


def _corners(codes: Array, slots: Array) -> Array:
    """Of each head's records at its own slots `[batch, heads, tokens]`."""
    (rows, heads, _), tile = jnp.indices(slots.shape, jnp.int32), codes.shape[-1]
    return jnp.stack([rows, slots // tile, heads, 0 * slots, 0 * slots, slots % tile], -1)


def _records_at(codes: Array, slots: Array) -> Array:
    return lax.gather(codes, _corners(codes, slots), _GATHER, (1, 1, 1, codes.shape[3], 1, 1), mode="clip")


def _moved(codes: Array, sources: Array, count: Array, layout: Layout) -> Array:
    """A tile at a time. No token moves to a later slot, so where the shape stays this works in place."""
    shape = (len(codes), layout.row_tiles, *codes.shape[2:-1], tile := layout.tile)

    def move(i: Array, moved: Array) -> Array:
        slots = jnp.maximum(lax.dynamic_slice_in_dim(sources, i * tile, tile, 2), 0)
        return moved.at[jnp.arange(len(codes)), i].set(_records_at(moved if shape == codes.shape else codes, slots))

    empty = codes if shape == codes.shape else jnp.zeros(shape, codes.dtype)
    return lax.fori_loop(0, jnp.minimum(ceil_div(count, tile), layout.row_tiles), move, empty)


def _rebased(cache: KVCache, sources: Array, has_dropped: Array) -> KVCache:
    """A key that has moved into a run with another mean is encoded again.

    Runs share a mean for as long as it serves them, so that later moves change nothing, and errors do not pile up.
    """
    layout, old, batch = cache._layout, means_of(cache), len(sources)
    rows, record, bases = jnp.arange(batch, dtype=jnp.int32), layout.record, hinted_bases(cache, None)
    old_means = means.read(old, rows[:, None] * old[0].shape[1] + np.arange(old[0].shape[1], dtype=np.int32))

    def rebase(i: Array, state: tuple[Array, Parts, list[Array]]) -> tuple[Array, Parts, list[Array]]:
        (codes, bits, chosen), own = state, lax.dynamic_slice_in_dim(sources, i * RUN, RUN, 2).swapaxes(1, 2)[..., None]
        slots = jnp.broadcast_to(i * RUN + jnp.arange(RUN, dtype=jnp.int32), (*sources.shape[:2], RUN))
        tiles, is_held = _records_at(codes, slots), (own >= 0) & has_dropped[:, None, None, None]
        encoded = [part.unpack_vectors(tiles) for part in record.parts]
        for k, (part, basis) in enumerate(zip(record.scored, bases)):
            before = jnp.take_along_axis(old_means[k], jnp.maximum(own, 0) // RUN, 1)
            chosen[k] = _best_mean(keys := decode(part.format, encoded[k]) + before, is_held, chosen[k], before)
            new, changes = encode(part.format, keys - chosen[k], basis.directions), (before != chosen[k]) & is_held
            encoded[k] = jax.tree.map(functools.partial(where_rows, changes.any(-1)), new, encoded[k])
        codes = lax.scatter(codes, _corners(codes, slots), record.as_tiles(encoded), _SCATTER, mode="drop")
        ids = jnp.where(has_dropped, rows * layout.runs.row_tiles + i, -1)[:, None]
        return codes, means.write(bits, ids, means.to_bits(chosen)), chosen

    count = jnp.minimum(ceil_div((ends_of(cache) * has_dropped).max(), RUN), layout.runs.row_tiles)
    state = cache._codes, tuple(x[:, : layout.runs.row_tiles] for x in old), [x[:, :1] for x in old_means]
    codes, bits, _ = lax.fori_loop(0, count, rebase, state)
    return dataclasses.replace(cache, _codes=codes, _means=bits)


def _best_mean(keys: Array, is_held: Array, previous: Array, before: Array) -> Array:
    """For a run's keys `[batch, tokens, heads, dim]`, which had the means `before`."""
    keys, count = jnp.where(is_held & jnp.isfinite(keys), keys, 0), is_held.sum(1, jnp.int32, keepdims=True)
    new = learning.run_mean(keys.sum(1, keepdims=True), (keys * keys).sum(1, keepdims=True), jnp.maximum(count, 1))
    choices = jnp.stack([previous, jnp.take_along_axis(before, count // 2, 1), floats.round_to(new, jnp.bfloat16)], -1)
    losses = jnp.where(is_held[..., None], jnp.square(keys[..., None] - choices), 0).sum((1, 3), keepdims=True)
    return jnp.take_along_axis(choices, (losses * _HANDICAPS).argmin(-1, keepdims=True), -1)[..., 0]

"""The same tokens in another layout: other formats, capacity or retention."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jkv.arrays import ceil_div, where_rows
from jkv.cache import counters, exact, noise, pages, watch
from jkv.cache.kvcache import KVCache, Policy, ends_of
from jkv.cache.layout import Layout
from jkv.cache.leaves import allocate, blueprint, page_counts
from jkv.cache.record import Parts
from jkv.cache.storage import storage_of
from jkv.cache.transfer import tiles_at
from jkv.cache.views import rows_view
from jkv.errors import MAX_LENGTH, Fault
from jkv.spec.calibration import Calibration
from jkv.spec.format import decode, overflows, rounded
from jkv.spec.learning import from_first_tokens


def recode(source: KVCache, layout: Layout, calibration: Calibration | None, policy: Any) -> tuple[KVCache, Array]:
    """The converted cache, and why each row could not be. A part whose format and calibration stay keeps its codes.

    With a `policy`, the rows get that and the `calibration`, or a neutral one. With None they keep their own.
    """
    source, ends = pages.without_lost(source), ends_of(source)
    oldest = jnp.where(source._oldest > source._layout.keep, source._oldest, 0)
    watched, is_rebased = _watched(source, layout, calibration, policy)
    target = dataclasses.replace(
        watched,
        _layout=layout,
        _oldest=jnp.maximum(oldest, layout.oldest_held(jnp.minimum(ends, layout.max_length))),
        _oldest_exact=layout.oldest_exact_held(ends),
    )
    target, rows, slots = _moved(source, target)
    faults = jnp.zeros_like(ends)
    if not _has_formats_of(source, layout) or is_rebased is not None:
        recode_tile = functools.partial(_recode_tile, source, target, is_rebased)
        tiles, too_large = lax.map(lambda tile: recode_tile(*tile), (lax.collapse(target._codes, 0, 2), rows, slots))
        codes = tiles.reshape(len(target._codes), -1, *tiles.shape[1:])
        target, faults = dataclasses.replace(target, _codes=codes), faults.at[rows].max(too_large)
    target = _with_exact_tokens(target, source)

    keeps_more = jnp.minimum(ends, layout.keep) > source._layout.keep
    # Under a new retention the newest token's view must be whole too, and not only the next query's.
    newest = ends - 1 if layout.spec.retention != source.spec.retention else ends
    faults = jnp.maximum(faults, counters.read_fault(target, newest))
    faults = Fault.TOKENS_LOST.where(keeps_more & (oldest > 0), faults)
    faults = jnp.maximum(Fault.OVERFLOW.where(ends > layout.max_length, faults), counters.misfit(source, layout))
    # A flagged row must still be consistent, so one that does not fit ends at the capacity.
    return counters.trim(target, jnp.maximum(ends - layout.max_length, 0)), faults


def _has_formats_of(cache: KVCache, layout: Layout) -> bool:
    return (cache.key_format, cache.value_format) == (layout.spec.key_format, layout.spec.value_format)


def _watched(source: KVCache, layout: Layout, given: Calibration | None, policy: Any) -> tuple[KVCache, Array | None]:
    """With the calibration and the `Watch` that the new layout needs, and the rows whose keys then have another basis.

    What a row cannot carry over it makes anew, from the tokens that it holds.
    """
    old, batch, heads = source._layout, len(source.lengths), source._codes.shape[2]
    empty = allocate(blueprint(layout, batch), None, 0)
    calibration, new = jax.tree.map(lambda x: x[:, :heads] if x.ndim > 1 else x, (empty._calibration, empty._watch))
    if new is None:
        return dataclasses.replace(source, _calibration=None, _watch=None), None
    is_rebased = None if policy is None or calibration is None else jnp.ones(batch, bool)
    if calibration is not None and (own := source._calibration if policy is None else given) is not None:
        calibration = jax.tree.map(lambda x, like: jnp.broadcast_to(x, like.shape), own, calibration)
    kept = watch.policy_of(source)
    new = new._replace(policy=kept if policy is None else kept & Policy.HAS_LET_GO.value | policy)
    if policy is None and source._watch is not None and old.sample_size == layout.sample_size:
        new = new._replace(queries=source._watch.queries)

    ends, oldest = ends_of(source), jnp.where(source._oldest > old.keep, source._oldest, 0)[:, None]
    if (size := layout.sample_size) and (policy is not None or not 0 < old.sample_size <= size):
        is_unlearned = new.policy & Policy.LEARNS.value != 0
        if policy is None and old.sample_size:
            is_unlearned &= watch.is_learning(old, new.policy, ends, source._oldest_exact)
        keys, values = layout.record.join(_tokens_at(source, oldest + jnp.arange(size, dtype=jnp.int32), layout))
        learned = from_first_tokens(keys, values, jnp.zeros_like(keys[:, size > 1 :]), ends - oldest[:, 0])
        calibration = jax.tree.map(functools.partial(where_rows, is_unlearned & (ends >= size)), learned, calibration)
        is_rebased = is_unlearned if is_rebased is None else is_rebased
    if source._watch is not None:  # the samples hold for any format, and the level does not
        is_same = _has_formats_of(source, layout) and is_rebased is None
        new = new._replace(noise=source._watch.noise if is_same else source._watch.noise.at[..., -1].set(0))
    else:
        slots = oldest + noise.sampled(ends - oldest[:, 0])
        new = new._replace(
            noise=noise.with_tokens(layout, new.noise, _tokens_at(source, slots, layout), slots > oldest)
        )
    return dataclasses.replace(source, _calibration=calibration, _watch=new), is_rebased


def _tokens_at(source: KVCache, slots: Array, layout: Layout) -> Parts:
    return layout.record.rounded(_best_known(source, tiles_at(source, slots, slots.shape[1])[:, 0], slots))


def _moved(source: KVCache, target: KVCache) -> tuple[KVCache, Array, Array]:
    """The target with the source's records in its own places, and for each of its tiles a row and the slots."""
    layout = target._layout
    if source._pages is None:
        slots = layout.slots_in_cells(ends_of(source))
        target = dataclasses.replace(target, _codes=tiles_at(source, slots, layout.tile))
        return target, jnp.arange(len(slots)).repeat(layout.row_tiles), slots.reshape(-1, layout.tile)
    table, (num_pages, width) = pages.held(source), page_counts(source)
    if layout.tile != source._layout.tile:  # from the kernels' tiles to XLA's, which are whole pages
        target = dataclasses.replace(target, _codes=_whole_pages(source)[None])
    entries = jnp.arange(table.size, dtype=jnp.int32).reshape(table.shape)
    listed_at = jnp.full(num_pages, -1, jnp.int32).at[table].set(entries, mode="drop", wrap_negative_indices=False)
    rows, columns = jnp.divmod(jnp.maximum(listed_at, 0), width)
    slots = columns[:, None] * layout.page_size + jnp.arange(layout.page_size, dtype=jnp.int32)
    # A page that no row lists may hold a prefix, and must not get any row's exact tokens.
    slots = jnp.where(listed_at[:, None] >= 0, slots, MAX_LENGTH)
    target = pages.with_width(target, width if layout.is_ring else ceil_div(layout.span, layout.page_size))
    target = pages.unpark(pages.recount(target), jnp.ones(len(table), bool))
    return target, rows.repeat(layout.page_tiles), slots.reshape(-1, layout.tile)


def _whole_pages(cache: KVCache) -> Array:
    """Each page's tiles, joined into one."""
    codes = cache._codes[0]
    return jnp.concatenate(list(codes.reshape(page_counts(cache)[0], -1, *codes.shape[1:]).swapaxes(0, 1)), -1)


def _best_known(source: KVCache, tiles: Array, slots: Array, *, slack: bool = False) -> Parts:
    """One tile a row as floats `[batch, tile, heads, dim]`, exact where the source has that."""
    storage, decoded = storage_of(source), []
    for part, basis in zip(source._layout.record.parts, storage.bases):
        vectors = jnp.moveaxis(decode(part.format, part.unpack(tiles[..., 0, :]), -2), -1, 1)
        decoded.append(rounded(basis.leave(vectors), part.format))
    return exact.overlay(storage.rows, storage.buffers, tuple(decoded), slots, slack=slack)


def _recode_tile(
    source: KVCache, target: KVCache, is_rebased: Array | None, tile: Array, row: Array, slots: Array
) -> tuple[Array, Array]:
    """The tile in the target's formats, and a fault if a token that the row holds overflows them."""
    source, new_bases = rows_view(source, row[None]), storage_of(rows_view(target, row[None])).bases
    tokens = _best_known(source, tile[None], slots[None])
    held = source._layout.in_range(slots, source._oldest, ends_of(source))[:, None, None]
    encoded, fault = [], jnp.int32(0)
    parts = zip(source._layout.record.parts, target._layout.record.parts, new_bases, tokens)
    for old, new, basis, x in parts:
        kept = jax.tree.map(lambda y: jnp.moveaxis(y, -1, 0), old.unpack(tile[:, :, 0]))
        if old.format == new.format and (is_rebased is None or new.start is None):
            encoded.append(kept)
            continue
        if (too_large := overflows(x, new.format)) is not None:
            fault = new.range_fault.where((too_large & held).any(), fault)
        encoded.append(jax.tree.map(lambda y: y[0], basis.encode(rounded(x, new.format))))
        if old.format == new.format and is_rebased is not None:
            encoded[-1] = jax.tree.map(functools.partial(jnp.where, is_rebased[row]), encoded[-1], kept)
    return jnp.moveaxis(target._layout.record.pack(encoded), 0, -1)[:, :, None], fault


def _with_exact_tokens(target: KVCache, source: KVCache) -> KVCache:
    layout, batch = target._layout, len(target.lengths)

    def bits(source: KVCache, tiles: Array, slots: Array) -> Parts:
        tokens = _best_known(source, tiles, slots, slack=True)
        return exact.to_bits(layout, layout.record.rounded(tokens))

    first = recent = None
    if layout.recent_cells:
        slots = exact.newest_in_cell(layout, ends_of(target)[:, None], jnp.arange(layout.recent_cells, dtype=jnp.int32))
        recent = bits(source, tiles_at(source, slots, layout.recent_cells)[:, 0], slots)
    if count := layout.exact.first:
        slots = jnp.arange(count, dtype=jnp.int32)[None]
        if source._pages is None:
            first = bits(source, tiles_at(source, slots.repeat(batch, 0), count)[:, 0], slots.repeat(batch, 0))
        else:
            each_page, tiles = _pages_as_rows(source, count)
            first = tuple(x[None] for x in bits(each_page, tiles, slots.repeat(len(tiles), 0)))
    return dataclasses.replace(target, _first=first, _recent=recent)


def _pages_as_rows(cache: KVCache, length: int) -> tuple[KVCache, Array]:
    """Each page as a row of `length` tokens, and its tile. Any may be some prefix's first, listed now or not."""
    num_pages, tiles = page_counts(cache)[0], _whole_pages(cache)[..., :length]
    rows = dataclasses.replace(
        cache,
        lengths=jnp.full(num_pages, length, jnp.int32),
        _dropped=jnp.zeros(num_pages, jnp.int32),
        _first=jax.tree.map(lambda x: x[0], cache._first),
        _recent=None,
        _calibration=jax.tree.map(lambda x: x[:1], cache._calibration),
        _pages=None,
    )
    return rows, tiles

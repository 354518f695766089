"""The same tokens in another layout: other formats, capacity or retention."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jkv.arrays import ceil_div
from jkv.calibration import Calibration
from jkv.errors import MAX_LENGTH, Fault
from jkv.format import decode, overflows, rounded
from jkv.state import counters, exact, pages
from jkv.state.cache import KVCache, bases
from jkv.state.description import allocate, describe, page_counts
from jkv.state.layout import Layout
from jkv.state.record import Parts
from jkv.state.transfer import tiles_at
from jkv.state.views import rows_view


def recoded(source: KVCache, layout: Layout, calibration: Calibration | None) -> tuple[KVCache, Array]:
    """The converted cache, and why each row could not be. A part whose format and calibration stay keeps its codes."""
    source, lengths = pages.settled(source), source.lengths
    oldest = jnp.where(source._oldest > source._layout.keep, source._oldest, 0)
    target = dataclasses.replace(
        _with_statistics_for(source, layout, calibration),
        _layout=layout,
        _oldest=jnp.maximum(oldest, layout.oldest_held(jnp.minimum(lengths, layout.max_length))),
        _oldest_exact=layout.oldest_exact_held(lengths),
    )
    target, rows, positions = _moved(source, target)
    unchanged = [
        old.format == new.format and (calibration is None or new.start is None)
        for old, new in zip(source._layout.record.parts, layout.record.parts)
    ]
    faults = jnp.zeros_like(lengths)
    if not all(unchanged):
        recode = functools.partial(_recode_tile, source, target, unchanged)
        tiles, too_large = lax.map(lambda tile: recode(*tile), (lax.collapse(target._codes, 0, 2), rows, positions))
        codes = tiles.reshape(len(target._codes), -1, *tiles.shape[1:])
        target, faults = dataclasses.replace(target, _codes=codes), faults.at[rows].max(too_large)
    target = _with_exact_tokens(target, source)

    keeps_more = jnp.minimum(lengths, layout.keep) > source._layout.keep
    # Under a new retention the newest token's view must be whole too, and not only the next query's.
    newest = lengths - 1 if layout.spec.retention != source.spec.retention else lengths
    faults = jnp.maximum(faults, counters.view_fault(target, newest, lengths))
    faults = Fault.TOKENS_LOST.where(keeps_more & (oldest > 0), faults)
    faults = Fault.OVERFLOW.where(lengths > layout.max_length, faults)
    # A flagged row must still be consistent, so one that does not fit ends at the capacity.
    return counters.rewound(target, jnp.minimum(lengths, layout.max_length)), faults


def _with_statistics_for(source: KVCache, layout: Layout, calibration: Calibration | None) -> KVCache:
    """With the calibration and the estimate of noise that the new keys need."""
    fresh = allocate(describe(layout, len(source.lengths)))
    noise, neutral = jax.tree.map(lambda x: x[:, : source._codes.shape[2]], (fresh._noise, fresh._calibration))
    is_same = calibration is None and source.key_format == layout.spec.key_format
    target = dataclasses.replace(source, _noise=source._noise if is_same else noise, _calibration=None)
    return counters.with_calibration(target, calibration or source._calibration or neutral) if neutral else target


def _moved(source: KVCache, target: KVCache) -> tuple[KVCache, Array, Array]:
    """The target with the source's records in its own places, and for each of its tiles a row and the positions."""
    layout = target._layout
    if source._pages is None:
        positions = layout.slot_positions(source.lengths)
        target = dataclasses.replace(target, _codes=tiles_at(source, positions, layout.tile))
        return target, jnp.arange(len(positions)).repeat(layout.row_tiles), positions.reshape(-1, layout.tile)
    table, (num_pages, width) = source._pages.table, page_counts(source)
    if layout.tile != source._layout.tile:  # from the kernels' tiles to XLA's, which are whole pages
        target = dataclasses.replace(target, _codes=_whole_pages(source)[None])
    entries = jnp.arange(table.size, dtype=jnp.int32).reshape(table.shape)
    listed_at = jnp.full(num_pages, -1, jnp.int32).at[table].set(entries, mode="drop", wrap_negative_indices=False)
    rows, columns = jnp.divmod(jnp.maximum(listed_at, 0), width)
    positions = columns[:, None] * layout.page_size + jnp.arange(layout.page_size, dtype=jnp.int32)
    # A page that no row lists may hold a prefix, and must not get any row's exact tokens.
    positions = jnp.where(listed_at[:, None] >= 0, positions, MAX_LENGTH)
    table = pages.widened(table, width if layout.is_ring else ceil_div(layout.span, layout.page_size))
    return pages.with_table(target, table), rows.repeat(layout.page_tiles), positions.reshape(-1, layout.tile)


def _whole_pages(cache: KVCache) -> Array:
    """Each page's tiles, joined into one."""
    codes = cache._codes[0]
    return jnp.concatenate(list(codes.reshape(page_counts(cache)[0], -1, *codes.shape[1:]).swapaxes(0, 1)), -1)


def _best_known(source: KVCache, tiles: Array, positions: Array, *, slack: bool = False) -> Parts:
    """One tile a row as floats `[batch, tile, heads, dim]`, exact where the source has that."""
    decoded = []
    for part, basis in zip(source._layout.record.parts, bases(source)):
        vectors = jnp.moveaxis(decode(part.format, part.unpack(tiles[..., 0, :]), -2), -1, 1)
        decoded.append(rounded(basis.leave(vectors), part.format))
    return exact.overlay(source, tuple(decoded), positions, slack=slack)


def _recode_tile(
    source: KVCache, target: KVCache, unchanged: list[bool], tile: Array, row: Array, positions: Array
) -> tuple[Array, Array]:
    """The tile in the target's formats, and a fault if a token that the row holds overflows them."""
    source, new_bases = rows_view(source, row[None]), bases(rows_view(target, row[None]))
    tokens = _best_known(source, tile[None], positions[None])
    held = source._layout.in_range(positions, source._oldest, source.lengths)[:, None, None]
    encoded, fault = [], jnp.int32(0)
    parts = zip(source._layout.record.parts, target._layout.record.parts, new_bases, tokens, unchanged)
    for old, new, basis, x, is_unchanged in parts:
        if is_unchanged:
            encoded.append(jax.tree.map(lambda y: jnp.moveaxis(y, -1, 0), old.unpack(tile[:, :, 0])))
            continue
        if (too_large := overflows(x, new.format)) is not None:
            fault = new.range_fault.where((too_large & held).any(), fault)
        encoded.append(jax.tree.map(lambda y: y[0], basis.encode(rounded(x, new.format))))
    return jnp.moveaxis(target._layout.record.pack(encoded), 0, -1)[:, :, None], fault


def _with_exact_tokens(target: KVCache, source: KVCache) -> KVCache:
    layout, batch = target._layout, len(target.lengths)

    def bits(source: KVCache, tiles: Array, positions: Array) -> Parts:
        tokens = _best_known(source, tiles, positions, slack=True)
        return exact.to_bits(layout, layout.record.rounded(tokens))

    first = recent = None
    if layout.recent_slots:
        positions = exact.newest_in_slot(
            layout, target.lengths[:, None], jnp.arange(layout.recent_slots, dtype=jnp.int32)
        )
        recent = bits(source, tiles_at(source, positions, layout.recent_slots)[:, 0], positions)
    if count := layout.exact.first:
        positions = jnp.arange(count, dtype=jnp.int32)[None]
        if source._pages is None:
            first = bits(source, tiles_at(source, positions.repeat(batch, 0), count)[:, 0], positions.repeat(batch, 0))
        else:
            each_page, tiles = _pages_as_rows(source, count)
            first = tuple(x[None] for x in bits(each_page, tiles, positions.repeat(len(tiles), 0)))
    return dataclasses.replace(target, _first=first, _recent=recent)


def _pages_as_rows(cache: KVCache, length: int) -> tuple[KVCache, Array]:
    """Each page as a row of `length` tokens, and its tile. Any may be some prefix's first, listed now or not."""
    num_pages, tiles = page_counts(cache)[0], _whole_pages(cache)[..., :length]
    rows = dataclasses.replace(
        cache,
        lengths=jnp.full(num_pages, length, jnp.int32),
        _first=jax.tree.map(lambda x: x[0], cache._first),
        _recent=None,
        _calibration=jax.tree.map(lambda x: x[:1], cache._calibration),
        _pages=None,
    )
    return rows, tiles

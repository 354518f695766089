"""The same tokens in another layout: other formats, capacity or retention."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jkv.arrays import ceil_div, pick, where_rows
from jkv.cache import counters, exact, means, pages
from jkv.cache.kvcache import KVCache, ends_of, means_of
from jkv.cache.layout import Layout
from jkv.cache.leaves import abstract_cache, allocate, page_counts
from jkv.cache.record import Parts
from jkv.cache.storage import storage_of
from jkv.cache.transfer import means_in, tiles_at
from jkv.cache.views import rows_view
from jkv.calibration import learning, noise
from jkv.calibration.basis import Basis
from jkv.calibration.given import Calibration
from jkv.calibration.learning import RUN
from jkv.errors import MAX_LENGTH, Fault
from jkv.spec.format import overflows, rounded


def recode(
    source: KVCache, layout: Layout, rebased: Array | None = None, given: Calibration | None = None
) -> tuple[KVCache, Array]:
    """The converted cache, and why each row could not be. A part whose format stays keeps its codes.

    The keys of the `rebased` rows are encoded again all the same. With `given`, all rows get that calibration.
    """
    source, ends = pages.without_lost(source), ends_of(source)
    oldest = jnp.where(source._oldest > source._layout.keep, source._oldest, 0)
    target = dataclasses.replace(
        relabelled(source, layout, given),
        _oldest=jnp.maximum(oldest, layout.oldest_held(jnp.minimum(ends, layout.max_length))),
        _oldest_exact=layout.oldest_exact_held(ends),
    )
    target, rows, slots = _moved(source, target)
    faults = jnp.zeros_like(ends)
    if source.key_format != layout.spec.key_format:
        rebased = jnp.ones_like(ends, bool)
    if rebased is not None and target._means is not None:
        target = dataclasses.replace(target, _means=_new_means(source, target, rebased))
    if rebased is not None or source.value_format != layout.spec.value_format:
        recode_tile = functools.partial(_recode_tile, source, target, rebased)
        each = (jnp.arange(len(rows), dtype=jnp.int32), lax.collapse(target._codes, 0, 2), rows, slots)
        tiles, too_large = lax.map(lambda tile: recode_tile(*tile), each)
        codes = tiles.reshape(len(target._codes), -1, *tiles.shape[1:])
        target = _with_samples(dataclasses.replace(target, _codes=codes), source)
        faults = faults.at[rows].max(too_large)
    target = _with_exact_tokens(target, source)

    keeps_more = jnp.minimum(ends, layout.keep) > source._layout.keep
    # Under a new retention the newest token's view must be whole too, and not only the next query's.
    newest = ends - 1 if layout.spec.retention != source.spec.retention else ends
    faults = jnp.maximum(faults, counters.read_fault(target, newest))
    faults = Fault.TOKENS_LOST.where(keeps_more & (oldest > 0), faults)
    faults = jnp.maximum(Fault.OVERFLOW.where(ends > layout.max_length, faults), counters.misfit(source, layout))
    # A flagged row must still be consistent, so one that does not fit ends at the capacity.
    return counters.trim(target, jnp.maximum(ends - layout.max_length, 0)), faults


def relabelled(source: KVCache, layout: Layout, given: Calibration | None = None) -> KVCache:
    """With the means and the state of calibration that `layout` has, as far as they carry over. The codes stay."""
    old, own, ends, heads = source._layout, source._calibration, ends_of(source), source._codes.shape[2]
    local = dataclasses.replace(layout, spec=dataclasses.replace(layout.spec, num_kv_heads=heads))
    empty = allocate(abstract_cache(local, len(ends), *page_counts(source)), given)
    state, bits = empty._calibration, empty._means
    if state.given is not None and own.given is not None and given is None:
        state = state._replace(given=own.given, is_own=own.is_own)
    if state.noise is not None and own.noise is not None:
        state = state._replace(noise=own.noise)
    if state.queries is not None and own.queries is not None:
        slots = exact.newest_in_cell(layout, ends[:, None], jnp.arange(layout.recent_cells, dtype=jnp.int32))
        queries = pick(own.queries, old.recent_cell(slots))
        state = state._replace(queries=where_rows(slots < source._oldest_exact[:, None], 0, queries))
    if bits is not None and source._means is not None:
        kept = source._means if layout.page_size else means_in(source, layout)
        bits = tuple(x.astype(like.dtype) for x, like in zip(kept, bits))
    return dataclasses.replace(source, _layout=layout, _calibration=state, _means=bits)


def _new_means(source: KVCache, target: KVCache, rebased: Array) -> Parts:
    """From the first keys that each run still has, as a step learns them."""
    layout, ends, size = target._layout, ends_of(source)[:, None, None], target._layout.sample_size
    steps, given = jnp.arange(size, dtype=jnp.int32), target._calibration.given
    if layout.page_size:  # as one row, since a page may be listed by none
        facts = pages.facts_of(source, jnp.arange(page_counts(source)[0], dtype=jnp.int32)[:, None])
        firsts = (facts.high - 1) // layout.page_size * layout.page_size + np.arange(0, layout.page_size, RUN)
        firsts, oldest, ends = (jnp.broadcast_to(x, firsts.shape).reshape(1, -1, 1) for x in (firsts, *facts[:2]))
        whole, source = _whole_pages(source), rows_view(source, jnp.zeros(1, jnp.int32))
        tiles = lax.collapse(jnp.moveaxis(whole.reshape(*whole.shape[:-1], -1, RUN)[..., :size], 0, -3), 3)[None]
        runs = np.arange(firsts.size).repeat(size)[None]
        tokens = _decoded(source, tiles[..., None, :], None if source._means is None else runs)
        given, rebased = jax.tree.map(lambda x: x[:1], (given, rebased))
    else:
        oldest, starts = source._oldest[:, None, None], layout.runs.slots_in_cells(ends_of(source))[:, ::RUN, None]
        firsts = jnp.where(starts < layout.keep, starts, jnp.maximum(starts, oldest))
        tokens = _tokens_at(source, lax.collapse(firsts + steps, 1))
    (low, high), slots = learning.sampled(size, firsts, ends), firsts + steps
    is_sampled = jnp.moveaxis((slots >= low) & source._layout.in_range(slots, oldest, jnp.minimum(high, ends)), 2, 0)
    keys = (jnp.moveaxis(x.reshape(*slots.shape, *x.shape[2:]), 2, 0) for x in layout.record.rounded(tokens))
    given = jax.tree.map(lambda x: x[:, None], given)
    new = means.to_bits([part.basis(given).mean_of(x, is_sampled) for part, x in zip(layout.record.scored, keys)])
    return tuple(where_rows(rebased, x.astype(old.dtype), old) for x, old in zip(new, means_of(target)))


def _with_samples(target: KVCache, source: KVCache) -> KVCache:
    """New codes have new errors, so the estimate of noise starts again, from a few tokens of each row."""
    if (estimate := target._calibration.noise) is None:
        return target
    layout, oldest = target._layout, jnp.where(target._oldest > target._layout.keep, target._oldest, 0)[:, None]
    slots = oldest + noise.pick(ends_of(source)[:, None] - oldest, jnp.arange(noise.KEYS, dtype=jnp.int32))
    keys, values = layout.record.join(layout.record.rounded(_tokens_at(source, slots)))
    decoded = _decoded(target, tiles_at(target, slots, noise.KEYS)[:, 0], storage_of(target).runs_at(slots))
    errors = layout.record.join(decoded)[0] - keys
    estimate = noise.with_samples(layout.spec, jnp.zeros_like(estimate), slots > oldest, keys, errors, values)
    return dataclasses.replace(target, _calibration=target._calibration._replace(noise=estimate))


def hinted_bases(cache: KVCache, runs: Array | None) -> list[Basis]:
    """`Storage.bases` with each row's newest queries for hints, to encode its older keys again."""
    storage, layout = storage_of(cache), cache._layout
    if (bits := cache._calibration.queries) is None or layout.page_size:  # a page belongs to no row
        return storage.bases(runs)
    slots = storage.ends[:, None] - 1 - np.arange(learning.hint_count(layout), dtype=np.int32)
    bits = where_rows(slots < cache._oldest_exact[:, None], 0, pick(bits, layout.recent_cell(slots)))
    queries = bits.view(jnp.bfloat16).astype(jnp.float32).reshape(len(bits), -1, 1, storage.heads, layout.spec.head_dim)
    return [
        basis if part.start is None else dataclasses.replace(basis, hints=tuple(part.of_key(queries).swapaxes(0, 1)))
        for part, basis in zip(layout.record.parts, storage.bases(runs))
    ]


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
    target = pages.clear_exact_owner(pages.recount(target), jnp.ones(len(table), bool))
    return target, rows.repeat(layout.page_tiles), slots.reshape(-1, layout.tile)


def _whole_pages(cache: KVCache) -> Array:
    """Each page's tiles, joined into one."""
    codes = cache._codes[0]
    return jnp.concatenate(list(codes.reshape(page_counts(cache)[0], -1, *codes.shape[1:]).swapaxes(0, 1)), -1)


def _decoded(cache: KVCache, tiles: Array, runs: Any) -> Parts:
    """One tile a row as floats `[batch, tile, heads, dim]`."""
    each = zip(cache._layout.record.parts, storage_of(cache).bases(runs))
    return tuple(rounded(basis.decode(part.unpack_vectors(tiles)), part.format) for part, basis in each)


def _best_known(source: KVCache, tiles: Array, slots: Array, runs: Any, *, slack: bool = False) -> Parts:
    """The same, but exact where the source has that."""
    storage = storage_of(source)
    return exact.overlay(storage.rows, storage.buffers, _decoded(source, tiles, runs), slots, slack=slack)


def _tokens_at(source: KVCache, slots: Array, *, slack: bool = False) -> Parts:
    tiles = tiles_at(source, slots, slots.shape[1])[:, 0]
    return _best_known(source, tiles, slots, storage_of(source).runs_at(slots), slack=slack)


def _recode_tile(
    source: KVCache, target: KVCache, rebased: Array | None, index: Array, tile: Array, row: Array, slots: Array
) -> tuple[Array, Array]:
    """The tile in the target's formats, and a fault if a token that the row holds overflows them."""

    def runs(cache: KVCache) -> Array | None:
        if cache._means is None or not cache._layout.page_size:
            return storage_of(cache).runs_at(slots[None])
        return (index * len(slots) + jnp.arange(len(slots), dtype=jnp.int32)[None]) // RUN

    source, target = (rows_view(cache, row[None]) for cache in (source, target))
    tokens = _best_known(source, tile[None], slots[None], runs(source))
    held = source._layout.in_range(slots, source._oldest, ends_of(source))[:, None, None]
    encoded, fault = [], jnp.int32(0)
    parts = zip(source._layout.record.parts, target._layout.record.parts, hinted_bases(target, runs(target)), tokens)
    for old, new, basis, x in parts:
        encoded.append(kept := old.unpack_vectors(tile[None]))
        if old.format == new.format and (rebased is None or new.start is None):
            continue
        if (too_large := overflows(x, new.format)) is not None:
            fault = new.range_fault.where((too_large & held).any(), fault)
        encoded[-1] = basis.encode(rounded(x, new.format))
        if old.format == new.format and rebased is not None:
            encoded[-1] = jax.tree.map(functools.partial(jnp.where, rebased[row]), encoded[-1], kept)
    return target._layout.record.as_tiles(encoded)[0], fault


def _with_exact_tokens(target: KVCache, source: KVCache) -> KVCache:
    layout, batch = target._layout, len(target.lengths)

    def bits(tokens: Parts) -> Parts:
        return exact.to_bits(layout, layout.record.rounded(tokens))

    first = recent = None
    if layout.recent_cells:
        slots = exact.newest_in_cell(layout, ends_of(target)[:, None], jnp.arange(layout.recent_cells, dtype=jnp.int32))
        recent = bits(_tokens_at(source, slots, slack=True))
    if (count := layout.exact.first) and source._pages is None:
        first = bits(_tokens_at(source, jnp.arange(count, dtype=jnp.int32)[None].repeat(batch, 0), slack=True))
    elif count:
        first = tuple(x[None] for x in bits(_first_of_pages(source, count)))
    return dataclasses.replace(target, _first=first, _recent=recent)


def _first_of_pages(cache: KVCache, count: int) -> Parts:
    """The first tokens of each page. Any may be some prefix's first, listed now or not."""
    cells = np.arange(page_counts(cache)[0])[:, None] * cache._layout.page_size + np.arange(count)
    one_row, runs = rows_view(cache, jnp.zeros(1, jnp.int32)), None if cache._means is None else cells // RUN
    tokens = _decoded(one_row, _whole_pages(cache)[..., :count], runs)
    copies = zip(tokens, cache._first or (), cache._layout.record.parts)
    exact_ones = [x.at[:, : bits.shape[2]].set(exact.from_bits(part, bits[0, :, :count])) for x, bits, part in copies]
    return tuple(exact_ones) or tokens

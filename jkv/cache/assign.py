"""Gives the rows of a paged cache the lines of a table, on one batch shard. A line is applied whole, or refused."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jkv.arrays import only_if, settled, where_rows
from jkv.cache import pages, watch
from jkv.cache.contents import copy_contents
from jkv.cache.counters import flag
from jkv.cache.kvcache import KVCache
from jkv.cache.layout import Layout
from jkv.cache.leaves import page_counts
from jkv.cache.pages import Facts, entries, facts_of, pages_of
from jkv.cache.sharding import first_row
from jkv.cache.table import Table, Terms
from jkv.cache.views import each_layer, named_rows, on_rows
from jkv.errors import MAX_LENGTH, Fault


class _Lines(NamedTuple):
    """What is asked, and what the pages have."""

    ids: Array  # [lines, width]
    stamps: Array | None  # None in a plain table
    terms: Terms
    facts: Facts  # of each entry, as after the copies; with no tokens if the page has another text's
    newest: Array  # [lines]: the page that has the newest token now, before any copy
    is_cut: Array  # [lines]: whether the page of the next token has yet to get its stamp, and so its tokens


def assign_pages(
    cache: KVCache, table: Table | Array, lengths: Array | None = None, rows: Array | None = None
) -> tuple[KVCache, Array]:
    """A cache or a stack with its new pages and lengths, and the faults. A row with a fault stays as it was."""
    anchor = cache.lengths.ravel()[0]  # one for all the layers of a stack
    cache, faults, copies = each_layer(cache, lambda one: _assign(one, table, lengths, rows, anchor))
    return copy_contents(cache, *copies) if isinstance(table, Table) else cache, faults


def _assign(
    cache: KVCache, table: Any, lengths: Array | None, rows: Array | None, anchor: Array
) -> tuple[KVCache, Array, Any]:
    batch, faults = len(cache.lengths), jnp.zeros_like(cache.lengths)
    if cache._layout.is_ring:  # its text may be of any length, so its table grows to fit
        cache = pages.with_width(cache, max(page_counts(cache)[1], table.shape[1]))
    cache, named = _parked(cache), jnp.arange(batch, dtype=jnp.int32)
    if rows is not None:
        named, faults = named_rows(cache, rows)
        named = jnp.where(faults.at[named].get(mode="clip") == 0, named, batch)

    def inspect(view: KVCache) -> tuple:
        lines = _lines(view, table, lengths)
        oldest, is_whole = _oldest_written(view._layout, lines)
        is_repeat = (lines.terms.serial == pages_of(view).serial) & (lines.stamps is not None)
        found = _refusal(view, lines, is_whole, lengths, first_row(cache) // batch, is_repeat)
        is_own = _is_own(view, lines)
        applies = (named < batch) & (found == 0) & ~is_repeat
        return (
            lines,
            found,
            applies,
            is_own,
            oldest,
            *_exact_tokens(cache, view, lines, named, is_own),
            pages.held(view),
        )

    def assign(view: KVCache) -> tuple[Any, KVCache]:
        lines, found, applies, is_own, oldest, donors, oldest_exact, held = settled(lambda: inspect(view), anchor)
        source = jnp.where(applies & lines.is_cut, lines.newest, -1)
        target = _at(lines.ids, lines.terms.length // view._layout.page_size)
        copies = source, jnp.where((source < 0) | (source == target), -1, target)
        view = _started(_holding(view, held, lines, applies), lines.terms, applies, is_own, oldest, oldest_exact)
        return (found, jnp.where(applies, donors, named), copies), view

    (found, donors, copies), cache = assign(cache) if rows is None else on_rows(cache, named, assign)
    faults = faults.at[named].max(found, mode="drop")
    return flag(_with_exact_tokens(cache, named, donors), faults), faults, copies


def _at(table: Array, columns: Array) -> Array:
    return entries(table, columns[:, None])[:, 0]


def _lines(view: KVCache, table: Any, lengths: Array | None) -> _Lines:
    size, width = view._layout.page_size, page_counts(view)[1]
    ids, starts = pages.widened(jnp.asarray(table), width), pages.starts_of(view._layout, pages_of(view).table)
    if isinstance(table, Table):
        stamps, terms = pages.widened(table.stamps, width), Terms(*table.terms.T)
        is_next = terms.length[:, None] // size == np.arange(width)
        # `copy_pages` hands the source's stamp on. Then the page has its tokens, and lacks only its own stamp.
        found = facts_of(view, _at(ids, terms.length // size)).stamp
        is_cut = (terms.source >= 0) & (found != _at(stamps, terms.length // size))
        origins = jnp.where(is_next & (is_cut & (found != terms.source_stamp))[:, None], terms.source[:, None], ids)
        expected = jnp.where(is_next & is_cut[:, None], terms.source_stamp[:, None], stamps)
    else:
        length, no = view.lengths if lengths is None else lengths, jnp.zeros(len(ids), bool)
        stamps, terms, is_cut, origins = None, Terms(0, 0, 0, length, MAX_LENGTH, no), no, ids
    facts = facts_of(view, origins)
    has_tokens = (origins >= 0) & (facts.low < facts.high) & (facts.high > starts) & (facts.high <= starts + size)
    if stamps is not None:
        has_tokens &= (facts.stamp == expected) | (facts.stamp == 0)
    low, high = (jnp.where(has_tokens, x, starts) for x in (facts.low, facts.high))
    if stamps is not None:  # a row may not write over tokens that its pool was never told of
        is_ahead = (is_next & (high > terms.length[:, None]) & (facts.stamp != 0)).any(1) & ~is_cut
        terms = terms._replace(limit=jnp.where(is_ahead, 0, terms.limit))
    facts = facts._replace(low=low, high=high, edition=facts_of(view, ids).edition)
    return _Lines(ids, stamps, terms, facts, _at(origins, (terms.length - 1) // size), is_cut)


def _oldest_written(layout: Layout, lines: _Lines) -> tuple[Array, Array]:
    """From where on the listed pages have each line's tokens without a gap, and whether that is all that it needs."""
    starts, (low, high, *_) = pages.starts_of(layout, lines.ids), lines.facts
    ends = jnp.minimum(lines.terms.length[:, None], starts + layout.page_size)
    listed = (lines.ids >= 0) & (starts < ends)
    good_from = jnp.where(high >= ends, jnp.minimum(low, ends), ends)
    oldest = jnp.where(listed & (good_from > np.maximum(starts, layout.keep)), good_from, 0).max(1)
    has_kept = ~(listed & (high < jnp.minimum(ends, layout.keep))).any(1)
    return oldest, has_kept & (oldest <= layout.oldest_needed(lines.terms.length))


def _refusal(view: KVCache, lines: _Lines, is_whole: Array, lengths: Any, shard: Any, is_repeat: Array) -> Array:
    layout, own, terms, (num_pages, width) = view._layout, pages_of(view), lines.terms, page_counts(view)
    length, column = terms.length, terms.length // layout.page_size
    if lines.stamps is None:
        faults = Fault.UNWRITTEN_PAGE.where(~is_whole | _skips_a_copy(view, lines))
        faults = Fault.NO_LENGTHS.where((length > 0) & (lengths is None), faults)
    else:
        was_trimmed = (length > 0) & (facts_of(view, lines.newest).trimmed == terms.text)
        faults = Fault.UNWRITTEN_PAGE.where(~is_whole)
        faults = Fault.UNHEARD.where(was_trimmed, faults)
        faults = Fault.BAD_PAGE.where((terms.shard != shard) & (terms.text != 0), faults)
        faults = Fault.STALE_TABLE.where((own.serial != 0) & (terms.serial - own.serial < 0), faults) * ~is_repeat
        if lengths is not None:
            faults = Fault.OTHER_LENGTHS.where(lengths != jnp.where(is_repeat, view.lengths, length), faults)
    is_wrong = ((lines.ids < -1) | (lines.ids >= num_pages)) & (column[:, None] >= np.arange(width))
    faults = Fault.BAD_LENGTH.where((length < 0) | (length > min(layout.max_length, width * layout.page_size)), faults)
    return Fault.BAD_PAGE.where(is_wrong.any(1), faults)


def _skips_a_copy(view: KVCache, lines: _Lines) -> Array:
    """Whether a fork leaves its shared, partly filled page for one that no row holds.

    That page may be full of a closed sibling's tokens, and a plain table has no stamp to tell them from its own.
    """
    length, size = lines.terms.length, view._layout.page_size
    columns = length[:, None] // size - np.array([1, 0], np.int32)
    (before, was), (still, now) = pages.held(view, columns).T, entries(lines.ids, columns).T
    leaves = (was >= 0) & (facts_of(view, was).uses > 1) & (now >= 0) & (facts_of(view, now).uses == 0)
    return leaves & (length == view.lengths) & (length % size != 0) & (before == still)


def _holds_newest(view: KVCache, lines: _Lines) -> Array:
    held = pages.held(view, (lines.terms.length[:, None] - 1) // view._layout.page_size)[:, 0]
    return (held >= 0) & (held == lines.newest)


def _is_own(view: KVCache, lines: _Lines) -> Array:
    """Whether the line goes on with the text that the row has, or with a pool's trim of it."""
    terms, is_as_long = lines.terms, lines.terms.length == view.lengths
    if lines.stamps is None:
        return is_as_long & _holds_newest(view, lines)
    is_named = is_as_long & (terms.text == pages_of(view).text)  # an engine may swap its pages for equal ones
    return (terms.is_new == 0) & (is_named | ((terms.length <= view.lengths) & _holds_newest(view, lines)))


def _holding(view: KVCache, held: Array, lines: _Lines, applies: Array) -> KVCache:
    """The rows let go of their pages and hold the new ones. What a pool has reserved is taken from any other row."""
    old, ids, facts, applies = pages_of(view), lines.ids, lines.facts, applies[:, None]
    starts, length = pages.starts_of(view._layout, ids), lines.terms.length[:, None]
    ids = jnp.where((ids >= 0) & (ids < page_counts(view)[0]), ids, -1)
    holds, editions = (starts < length) & (facts.high > starts), facts.edition
    view = pages.add_uses(view, jnp.where(applies, held, -1), -1)
    if lines.stamps is not None:
        limit = jnp.maximum(lines.terms.limit[:, None], length + lines.is_cut[:, None])
        is_taken = (jnp.maximum(starts, length) < jnp.minimum(starts + view._layout.page_size, limit)) & (ids >= 0)
        holds, editions = holds | is_taken, editions + is_taken
        low, high = (jnp.minimum(x, jnp.maximum(starts, length)) for x in (facts.low, facts.high))
        view = pages.record(view, jnp.where(applies & is_taken, ids, -1), low=low, high=high, uses=0, edition=editions)
        view = pages.record(view, jnp.where(applies & holds, ids, -1), stamp=lines.stamps)
    view = pages.add_uses(view, jnp.where(applies & holds, ids, -1), 1)
    table, editions = (
        jnp.where(applies, ids, old.table),
        jnp.where(applies, jnp.where(holds, editions, -1), old.editions),
    )
    return dataclasses.replace(view, _pages=pages_of(view)._replace(table=table, editions=editions))


def _started(view: KVCache, terms: Terms, applies: Array, is_own: Array, oldest: Array, exact: Array) -> KVCache:
    old, length = pages_of(view), terms.length
    is_fresh = applies & ((length == 0) | ((terms.is_new != 0) & (terms.text != old.text)))
    # A pool's pages tell whether a request is whole, so another request need not inherit the row's flag.
    is_lifted = is_fresh | (applies & (terms.serial != 0) & ~is_own & (terms.text != old.text))
    # A shorter line of a pool's may be a sibling that moves in, with pages that this row's window had left.
    goes_on = is_own & ((terms.serial == 0) | (terms.text == old.text))
    own_oldest = jnp.where(goes_on, jnp.minimum(view._oldest, length), view._layout.oldest_held(length))

    def new(x: Any, before: Array) -> Array:
        return jnp.where(applies, x, before)

    return dataclasses.replace(
        watch.forget(watch.let_go(view, applies & ~(is_own & (length == view.lengths))), is_fresh),
        lengths=new(length, view.lengths),
        _oldest=new(jnp.maximum(oldest, own_oldest), view._oldest),
        _oldest_exact=new(exact, view._oldest_exact),
        _faults=jnp.where(is_lifted & (view._faults != Fault.BAD_CALIBRATION.value), 0, view._faults),
        _pages=old._replace(**{name: new(getattr(terms, name), getattr(old, name)) for name in _OF_A_ROW}),
    )


_OF_A_ROW = ("limit", "serial", "text")


def _tag(cache: KVCache, page: Array, length: Array) -> Array:
    """`[rows, 3]`: names a text by where its newest token lies."""
    return jnp.stack([page, facts_of(cache, page).edition, length], 1)


def _parked(cache: KVCache) -> KVCache:
    """Each row notes whose exact tokens it has. They stay there while that request sits out, until the row writes."""
    if cache._recent is None:
        return cache
    page = pages.held(cache, (cache.lengths[:, None] - 1) // cache._layout.page_size)[:, 0]
    live = jnp.concatenate([_tag(cache, page, cache.lengths), cache._oldest_exact[:, None]], 1)
    parked = where_rows(cache._oldest_exact < cache.lengths, live, pages_of(cache).parked)
    is_current = facts_of(cache, parked[:, 0]).edition == parked[:, 1]
    cache = dataclasses.replace(cache, _pages=pages_of(cache)._replace(parked=parked))
    return pages.record(cache, jnp.where(is_current, parked[:, 0], -1), holder=np.arange(len(page)))


def _exact_tokens(cache: KVCache, view: KVCache, lines: _Lines, named: Array, is_own: Array) -> tuple[Array, Array]:
    """For each line, the row that has its recent exact tokens, and the oldest of them."""
    length = lines.terms.length
    own = jnp.where(is_own, jnp.minimum(view._oldest_exact, length), length)
    if cache._recent is None:
        return named, own
    tag = _tag(view, lines.newest, length)
    donors = jnp.where((pages_of(view).parked[:, :3] == tag).all(1), named, facts_of(view, lines.newest).holder)
    parked = pages_of(cache).parked.at[donors].get(mode="clip")
    is_found = (parked[:, :3] == tag).all(1) & (lines.newest >= 0) & ~is_own & (lines.terms.is_new == 0)
    if lines.stamps is None:  # a text that stays in its row has not moved, so this line is a hit on its prefix
        is_found &= ~jnp.zeros(len(cache.lengths), bool).at[named].set(is_own, mode="drop")[donors]
    return jnp.where(is_found, donors, named), jnp.where(is_found, parked[:, 3], own)


def _with_exact_tokens(cache: KVCache, rows: Array, donors: Array) -> KVCache:
    """The usual step moves nothing."""
    if cache._recent is None:
        return cache

    def move(recent: Any) -> Any:
        return jax.tree.map(lambda x: x.at[rows].set(x.at[donors].get(mode="clip"), mode="drop"), recent)

    recent = only_if((rows != donors).any(), move, cache._recent)
    return dataclasses.replace(cache, _recent=recent)

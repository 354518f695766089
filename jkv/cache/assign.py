"""Gives the rows of a paged cache the lines of a table, on one batch shard. A line is applied whole, or refused.

It reads and changes only the counters and `Pages`. `layers.py` does the rest, for all the layers of a model.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jkv.arrays import settled, where_rows
from jkv.cache import pages
from jkv.cache.counters import flag
from jkv.cache.kvcache import KVCache
from jkv.cache.leaves import page_counts
from jkv.cache.pages import Facts, each_entry, entries, facts_of, listed, pages_of
from jkv.cache.sharding import first_row
from jkv.cache.table import Table, Terms
from jkv.cache.views import named_rows, on_rows
from jkv.errors import MAX_LENGTH, Fault


class Moves(NamedTuple):
    """What each line still needs done to the tokens, and to what its row has made of them."""

    rows: Array  # past the last for none
    donors: Array  # the row that has its recent exact tokens
    sources: Array  # a page to copy
    targets: Array  # -1 for none
    loses_tokens: Array
    is_fresh: Array


class _Lines(NamedTuple):
    """What is asked, and what the pages have."""

    ids: Array  # [lines, width]
    stamps: Array | None  # None in a plain table
    terms: Terms
    is_cut: Array  # [lines]: whether the page of the next token has yet to get its stamp, and so its tokens
    origin: Array  # the page that has those tokens now, before any copy
    next: Any = None  # its `Facts`
    newest: Any = None  # the same for the newest token

    @property
    def reach(self) -> Array:
        """The slot up to which a row is to hold its pages."""
        length = self.terms.length
        return length if self.stamps is None else jnp.maximum(self.terms.limit, length + self.is_cut)


def assign_pages(cache: KVCache, table: Any, lengths: Array | None, rows: Array | None) -> tuple[KVCache, Array, Moves]:
    """One layer with its new pages and lengths, the faults, and what is left to do. A row with a fault stays as is."""
    batch, faults = len(cache.lengths), jnp.zeros_like(cache.lengths)
    cache, named = _with_exact_owners(cache), jnp.arange(batch, dtype=jnp.int32)
    if rows is not None:
        named, faults = named_rows(cache, rows)
        named = jnp.where(faults.at[named].get(mode="clip") == 0, named, batch)

    def inspect(view: KVCache) -> tuple:
        lines = _lines(view, table, lengths)
        oldest, is_whole, generations = _survey(view, lines)
        is_repeat = (lines.terms.serial == pages_of(view).serial) & (lines.stamps is not None)
        found = _refusal(view, lines, is_whole, lengths, first_row(cache) // batch, is_repeat)
        is_own = _is_own(view, lines)
        applies = (named < batch) & (found == 0) & ~is_repeat
        return lines, found, applies, is_own, oldest, generations, *_exact_tokens(cache, view, lines, named, is_own)

    def assign(view: KVCache) -> tuple[Any, KVCache]:
        inspected = settled(lambda: inspect(view), cache.lengths[0])
        lines, found, applies, is_own, oldest, generations, donors, exact = inspected
        terms, source = lines.terms, jnp.where(applies & lines.is_cut, lines.newest, -1)
        target = _at(lines.ids, terms.length // view._layout.page_size)
        moves = Moves(
            rows=named,
            donors=jnp.where(applies, donors, named),
            sources=source,
            targets=jnp.where((source < 0) | (source == target), -1, target),
            loses_tokens=applies & ~(is_own & (terms.length == view.lengths)),
            is_fresh=applies & ((terms.length == 0) | ((terms.is_new != 0) & (terms.text != pages_of(view).text))),
        )
        view, takes_any = _holding(view, lines, generations, applies)
        return (found, moves, applies, takes_any), _started(view, terms, applies, is_own, moves.is_fresh, oldest, exact)

    (found, moves, applies, takes_any), cache = assign(cache) if rows is None else on_rows(cache, named, assign)
    faults = faults.at[named].max(found, mode="drop")
    cache = pages.audit(cache, jnp.zeros(batch, bool).at[named].set(applies, mode="drop") | takes_any)
    return flag(cache, faults), faults, moves


def _at(table: Array, columns: Array) -> Array:
    return entries(table, columns[:, None])[:, 0]


def _lines(view: KVCache, table: Any, lengths: Array | None) -> _Lines:
    size, width = view._layout.page_size, page_counts(view)[1]
    ids = pages.widened(jnp.asarray(table), width)
    if isinstance(table, Table):
        stamps, terms = pages.widened(table.stamps, width), Terms(*table.terms.T)
        # `copy_pages` hands the source's stamp on. Then the page has its tokens, and lacks only its own stamp.
        found = facts_of(view, own := _at(ids, terms.length // size)).stamp
        is_cut = (terms.source >= 0) & (found != _at(stamps, terms.length // size))
        lines = _Lines(ids, stamps, terms, is_cut, jnp.where(is_cut & (found != terms.source_stamp), terms.source, own))
    else:
        length, no = view.lengths if lengths is None else lengths, jnp.zeros(len(ids), bool)
        lines = _Lines(ids, None, Terms(0, 0, 0, length, MAX_LENGTH, no), no, _at(ids, length // size))
    terms, index = lines.terms, jnp.arange(len(ids), dtype=jnp.int32)
    _, facts = _contents(view, lines, index, terms.length // size)
    if lines.stamps is not None:  # a row may not write over tokens that its pool was never told of
        is_ahead = (facts.high > terms.length) & (facts.stamp != 0) & ~lines.is_cut
        terms = terms._replace(limit=jnp.where(is_ahead, 0, terms.limit))
    return lines._replace(terms=terms, next=facts, newest=_contents(view, lines, index, (terms.length - 1) // size)[0])


def _contents(view: KVCache, lines: _Lines, index: Array, columns: Array) -> tuple[Array, Facts]:
    """For some entries, the pages that have their tokens, and those pages' facts. Another text's count as none."""
    size, starts = view._layout.page_size, columns * view._layout.page_size
    is_next = (columns == lines.terms.length[index] // size) & (columns >= 0) & (columns < lines.ids.shape[1])
    origins = jnp.where(is_next, lines.origin[index], listed(lines.ids, index, columns))
    facts = facts_of(view, origins)
    has_tokens = (origins >= 0) & (facts.low < facts.high) & (facts.high > starts) & (facts.high <= starts + size)
    if lines.stamps is not None:
        own = listed(lines.stamps, index, columns)
        expected = jnp.where(is_next & lines.is_cut[index], lines.terms.source_stamp[index], own)
        has_tokens &= (facts.stamp == expected) | (facts.stamp == 0)
    low, high = (jnp.where(has_tokens, x, starts) for x in (facts.low, facts.high))
    return origins, facts._replace(low=low, high=high)


def _survey(view: KVCache, lines: _Lines) -> tuple[Array, Array, Array]:
    """From where on the listed pages have each line's tokens without a gap, and whether that is all that it needs.

    Also gives the generation in which the row would hold each page, or -1.
    """
    layout = view._layout

    def add(found: tuple[Array, Array], index: Array, columns: Array) -> tuple[Array, Array]:
        ids, length = listed(lines.ids, index, columns), lines.terms.length[index]
        (low, high, *_), starts = _contents(view, lines, index, columns)[1], columns * layout.page_size
        ends = jnp.minimum(length, starts + layout.page_size)
        good_from = jnp.where(high >= ends, jnp.minimum(low, ends), ends)
        oldest = jnp.where(good_from > jnp.maximum(starts, layout.keep), good_from, 0)
        oldest = jnp.where(high < jnp.minimum(ends, layout.keep), MAX_LENGTH, oldest)
        is_taken = _is_taken(view, lines, index, columns)
        holds = ((starts < length) & (high > starts)) | is_taken
        generations = jnp.where(holds, facts_of(view, ids).generation + is_taken, -1)
        generations = found[1].at[index, columns].set(generations, mode="drop", wrap_negative_indices=False)
        return found[0].at[index].max(jnp.where((ids >= 0) & (starts < ends), oldest, 0)), generations

    nothing = jnp.zeros_like(lines.terms.length), jnp.full_like(lines.ids, -1)
    oldest, generations = each_entry(layout, lines.ids, lines.reach, add, nothing)
    return oldest, oldest <= layout.oldest_needed(lines.terms.length), generations


def _is_taken(view: KVCache, lines: _Lines, index: Array, columns: Array) -> Array:
    """For some entries, whether a pool has reserved slots in their pages."""
    ids, size = listed(lines.ids, index, columns), view._layout.page_size
    low, high = columns * size, (columns + 1) * size
    is_reserved = jnp.maximum(low, lines.terms.length[index]) < jnp.minimum(high, lines.reach[index])
    return is_reserved & (ids >= 0) & (ids < page_counts(view)[0])


def _refusal(view: KVCache, lines: _Lines, is_whole: Array, lengths: Any, shard: Any, is_repeat: Array) -> Array:
    layout, own, terms, (num_pages, width) = view._layout, pages_of(view), lines.terms, page_counts(view)
    length, column = terms.length, terms.length // layout.page_size
    if lines.stamps is None:
        faults = Fault.UNWRITTEN_PAGE.where(~is_whole | _skips_a_copy(view, lines))
        faults = Fault.NO_LENGTHS.where((length > 0) & (lengths is None), faults)
    else:
        was_trimmed = (length > 0) & (facts_of(view, lines.newest).trimmed == terms.text)
        faults = Fault.UNWRITTEN_PAGE.where(~is_whole)
        faults = Fault.POOL_NOT_TRIMMED.where(was_trimmed, faults)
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


def _holding(view: KVCache, lines: _Lines, generations: Array, applies: Array) -> tuple[KVCache, Array]:
    """The rows let go of their pages and hold the new ones. What a pool has reserved is taken from any other row.

    Also gives whether some row so lost a page.
    """
    layout, old, length = view._layout, pages_of(view), lines.terms.length
    ids = jnp.where((lines.ids >= 0) & (lines.ids < page_counts(view)[0]), lines.ids, -1)

    def change(table: Array, ends: Array, add: Any, carry: Any) -> tuple[KVCache, Any]:
        """Only the facts go round the loop."""

        def run(state: tuple[Array, Any], index: Array, columns: Array) -> tuple[Array, Any]:
            after, carry = add(pages.changed(view, facts=state[0]), state[1], index, columns)
            return pages_of(after).facts, carry

        facts, carry = each_entry(layout, table, ends * applies, run, (pages_of(view).facts, carry))
        return pages.changed(view, facts=facts), carry

    def let_go(cache: KVCache, _: None, index: Array, columns: Array) -> tuple[KVCache, None]:
        return pages.add_uses(cache, settled(lambda: pages.held_at(cache, index, columns), index[0]), -1), None

    def take(cache: KVCache, takes_any: Array, index: Array, columns: Array) -> tuple[KVCache, Array]:
        own = jnp.where(_is_taken(cache, lines, index, columns), listed(ids, index, columns), -1)
        was_used = settled(lambda: ((own >= 0) & (facts_of(cache, own).uses > 0)).any(), index[0])
        starts = columns * layout.page_size
        low, high = (jnp.clip(x[index], starts, jnp.maximum(starts, length[index])) for x in lines.next[:2])
        own += was_used & (own < -1)  # adds nothing, but XLA then reads first, and so records in place
        cache = pages.record(cache, own, low=low, high=high, uses=0, generation=listed(generations, index, columns))
        return cache, takes_any | was_used

    def hold(cache: KVCache, _: None, index: Array, columns: Array) -> tuple[KVCache, None]:
        own = jnp.where(listed(generations, index, columns) >= 0, listed(ids, index, columns), -1)
        if lines.stamps is not None:
            cache = pages.record(cache, own, stamp=listed(lines.stamps, index, columns))
        return pages.add_uses(cache, own, 1), None

    held_up_to = jnp.where(old.generations >= 0, pages.starts_of(layout, old.table) + 1, 0).max(1)
    view, _ = change(old.table, held_up_to, let_go, None)
    takes_any = jnp.bool_(False)
    if lines.stamps is not None:
        view, takes_any = change(ids, lines.reach, take, takes_any)
    view, _ = change(ids, lines.reach, hold, None)
    table, generations = where_rows(applies, ids, old.table), where_rows(applies, generations, old.generations)
    return pages.changed(view, table=table, generations=generations), takes_any


def _started(
    view: KVCache, terms: Terms, applies: Array, is_own: Array, is_fresh: Array, oldest: Array, exact: Array
) -> KVCache:
    old, length = pages_of(view), terms.length
    # A pool's pages tell whether a request is whole, so another request need not inherit the row's flag.
    is_lifted = is_fresh | (applies & (terms.serial != 0) & ~is_own & (terms.text != old.text))
    # A shorter line of a pool's may be a sibling that moves in, with pages that this row's window had left.
    goes_on = is_own & ((terms.serial == 0) | (terms.text == old.text))
    own_oldest = jnp.where(goes_on, jnp.minimum(view._oldest, length), view._layout.oldest_held(length))

    def new(x: Any, before: Array) -> Array:
        return jnp.where(applies, x, before)

    return dataclasses.replace(
        view,
        lengths=new(length, view.lengths),
        _oldest=new(jnp.maximum(oldest, own_oldest), view._oldest),
        _oldest_exact=new(exact, view._oldest_exact),
        _faults=jnp.where(is_lifted & (view._faults != Fault.BAD_CALIBRATION.value), 0, view._faults),
        _pages=old._replace(**{name: new(getattr(terms, name), getattr(old, name)) for name in _OF_A_ROW}),
    )


_OF_A_ROW = ("limit", "serial", "text")


def _tag(cache: KVCache, page: Array, length: Array) -> Array:
    """`[rows, 3]`: names a text by where its newest token lies."""
    return jnp.stack([page, facts_of(cache, page).generation, length], 1)


def _with_exact_owners(cache: KVCache) -> KVCache:
    """Each row notes whose exact tokens it has. They stay there while that request sits out, until the row writes."""
    if not cache._layout.recent_cells:
        return cache
    page = pages.held(cache, (cache.lengths[:, None] - 1) // cache._layout.page_size)[:, 0]
    live = jnp.concatenate([_tag(cache, page, cache.lengths), cache._oldest_exact[:, None]], 1)
    exact_owner = where_rows(cache._oldest_exact < cache.lengths, live, pages_of(cache).exact_owner)
    is_current = facts_of(cache, exact_owner[:, 0]).generation == exact_owner[:, 1]
    cache = pages.changed(cache, exact_owner=exact_owner)
    return pages.record(cache, jnp.where(is_current, exact_owner[:, 0], -1), holder=np.arange(len(page)))


def _exact_tokens(cache: KVCache, view: KVCache, lines: _Lines, named: Array, is_own: Array) -> tuple[Array, Array]:
    """For each line, the row that has its recent exact tokens, and the oldest of them."""
    length = lines.terms.length
    own = jnp.where(is_own, jnp.minimum(view._oldest_exact, length), length)
    if not cache._layout.recent_cells:
        return named, own
    tag = _tag(view, lines.newest, length)
    donors = jnp.where((pages_of(view).exact_owner[:, :3] == tag).all(1), named, facts_of(view, lines.newest).holder)
    exact_owner = pages_of(cache).exact_owner.at[donors].get(mode="clip")
    is_found = (exact_owner[:, :3] == tag).all(1) & (lines.newest >= 0) & ~is_own & (lines.terms.is_new == 0)
    if lines.stamps is None:  # a text that stays in its row has not moved, so this line is a hit on its prefix
        is_found &= ~jnp.zeros(len(cache.lengths), bool).at[named].set(is_own, mode="drop")[donors]
    return jnp.where(is_found, donors, named), jnp.where(is_found, exact_owner[:, 3], own)

"""The host's account of which request holds which page, for the layers of one retention in one batch shard."""

import array
import dataclasses
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from jkv.arrays import ceil_div
from jkv.cache.table import SERIALS, STAMPS, Table, Terms
from jkv.cache.trees import Caches
from jkv.errors import KVCacheError, expect_type, integer
from jkv.paging.allocator import Allocator
from jkv.paging.prefixes import Search, chain, root_digest
from jkv.paging.store import PageStore, shelf_of
from jkv.spec.layer import CacheSpec, Exact
from jkv.spec.reach import Reach


@dataclasses.dataclass
class _Copy:
    """What the page of a request's next token is to be filled from. It is due until the request has written there."""

    source: int  # pinned, unless it is that page itself under an older stamp
    stamp: int
    is_pinned: bool
    is_handed_over: bool = False


@dataclasses.dataclass
class _Request:
    digests: list[bytes]  # of the namespace, then of the text up to the end of each full page
    tokens: list[int]
    pages: array.array  # -1 for a page that a window has left behind
    text: int = dataclasses.field(default_factory=STAMPS.__next__)
    limit: int = 0  # the length up to which it has reserved
    oldest: int = 0  # the first position, kept ones aside, that the cache still holds
    written_from: int = 0  # the first position of the unbroken run that its pages were given
    is_new: bool = True
    has_stale_tail: bool = False  # its pages may have tokens past its end, such as rejected drafts
    copy: _Copy | None = None
    step: str = ""  # "reserved", then "begun" once a table has gone out, until the pool hears what was written


class Ledger:
    """A method that may raise comes in two parts, so that a pool can check all its ledgers before it changes one."""

    def __init__(
        self, num_pages: int, page_size: int, width: int, spec: CacheSpec | None, store: PageStore | None, shard: int
    ) -> None:
        self.num_pages, self.page_size, self._width, self._shard = num_pages, page_size, width, shard
        self._reach = None if spec is None else Reach(spec)
        self._shelf = None if store is None or spec is None else shelf_of(store, spec.retention, page_size)
        self._recomputed = max(1, self._reach.recent_cells if self._reach else Exact().recent)
        self._requests: dict[Hashable, _Request] = {}
        self.pages = Allocator(num_pages, spills=store is not None)

    def get(self, request: Hashable) -> _Request:
        expect_type("request", request, Hashable, "a hashable name")
        if request not in self._requests:
            raise KVCacheError(f"no request {request!r} is open", "request")
        return self._requests[request]

    def search(self, tokens: list[int], namespace: str) -> Search:
        root, columns = root_digest(namespace), range((len(tokens) - self._recomputed) // self.page_size)
        digests = [root, *chain(root, tokens, self.page_size, columns)]
        return Search(digests, self.page_size, self._reach, self.pages, self._shelf)

    def open(self, request: Hashable, prefix: list[int], search: Search, now: Callable[[], int]) -> None:
        self._check_new(request)
        count, needed, pages = len(prefix) // self.page_size, search.columns(len(prefix)), self.pages
        state = self._requests[request] = _Request(search.digests[: count + 1], prefix, array.array("i", [-1] * count))
        for column in needed:
            pages.acquire(page := pages.page_of.get(state.digests[column + 1], -1))
            state.pages[column] = page
        for column in (column for column in needed if state.pages[column] < 0):
            page = state.pages[column] = pages.allocate()
            pages.to_load[page] = int(pages.stamps[page]), search.stored[column]
            pages.remember(page, state.digests, column)
        if self._shelf is not None and search.stored:
            self._shelf.touch(state.digests[1:], now())
        # The pages of the rollback slack come along if the device has them.
        for column in range(self._reach.oldest_held(len(prefix)) // self.page_size if self._reach else 0, count):
            if state.pages[column] < 0:
                state.pages[column] = pages.page_of.get(state.digests[column + 1], -1)
                pages.acquire(state.pages[column])
        state.oldest = max((i + 1 for i, page in enumerate(state.pages) if page < 0), default=0) * self.page_size
        self._leave_behind(state, 0)

    def fork(self, request: Hashable, child: Hashable) -> None:
        self._check_new(child)
        state = self._between_steps(request)
        pages = state.pages[: ceil_div(len(state.tokens), self.page_size)]
        own = {"digests": [*state.digests], "tokens": [*state.tokens], "pages": pages, "text": next(STAMPS)}
        self._requests[child] = dataclasses.replace(state, **own, limit=0, copy=None, step="")  # type: ignore[arg-type]
        for page in pages:
            self.pages.acquire(page)
        if len(state.tokens) % self.page_size:
            state.limit = 0  # the page that it has reserved is now shared
        if state.copy:
            self._requests[child].copy = dataclasses.replace(state.copy, is_pinned=True)
            self.pages.pin(state.copy.source)

    def check_room(self, counts: dict[Hashable, int]) -> None:
        needed = sum(sum(self._needs(self.get(request), integer("count", n))) for request, n in counts.items())
        if needed > self.pages.free:
            raise KVCacheError(
                f"out of pages: {needed} needed, {self.pages.free} of {self.num_pages} free", "num_pages"
            )

    def _needs(self, state: _Request, count: int) -> tuple[int, bool]:
        """How many new pages the tokens need, and whether a shared page needs a copy too."""
        column, filled = divmod(len(state.tokens), self.page_size)
        missing = max(ceil_div(len(state.tokens) + count, self.page_size) - len(state.pages), 0)
        if not (filled and count):
            return missing, False
        # Those who wait for a copy of a page do not mind if it grows, but its stamp must stay.
        page = state.pages[column]
        return missing, self.pages.users[page] - (0 if state.has_stale_tail else self.pages.pins[page]) > 1

    def reserve(self, request: Hashable, count: int) -> int:
        state, pages = self.get(request), self.pages
        if not count:
            return -1
        (missing, is_shared), (column, filled) = self._needs(state, count), divmod(len(state.tokens), self.page_size)
        if filled and (is_shared or state.has_stale_tail):
            if state.copy is None:
                state.copy = _Copy(page := state.pages[column], int(pages.stamps[page]), is_pinned=is_shared)
                if is_shared:
                    pages.pin(page)
            if is_shared:
                pages.release(state.pages[column])
                state.pages[column] = pages.allocate()
        for page in state.pages[column:] if state.has_stale_tail else ():
            pages.renew(page)
        state.pages.extend(pages.allocate() for _ in range(missing))
        state.step = state.step or "reserved"
        state.limit, state.has_stale_tail = max(state.limit, len(state.tokens) + count), False
        return state.pages[column] if is_shared else -1

    def check_reserved(self, request: Hashable, count: int) -> None:
        state = self.get(request)
        if count and len(state.tokens) + count > state.limit:
            raise KVCacheError(f"request {request!r} has not reserved room for {count} tokens", "tokens")
        columns = slice(len(state.tokens) // self.page_size, ceil_div(len(state.tokens) + count, self.page_size))
        if count and any(page in self.pages.to_spill for page in state.pages[columns]):
            self._check_swapped()

    def advance(self, request: Hashable, tokens: list[int], inserted: bool) -> None:
        state = self.get(request)
        if state.copy and (tokens or state.copy.is_handed_over):
            self._drop_copy(state)
        before, state.is_new, state.step = len(state.tokens), state.is_new and not tokens, ""
        state.tokens += tokens
        if state.limit > len(state.tokens):
            state.has_stale_tail, state.text = True, next(STAMPS)
        if inserted and self._reach:
            state.written_from = self._reach.oldest_needed(len(state.tokens)) if self._reach.is_ring else 0
        full = range(before // self.page_size, len(state.tokens) // self.page_size)
        for column, digest in zip(full, chain(state.digests[-1], state.tokens, self.page_size, full)):
            state.digests.append(digest)
            if column * self.page_size >= state.written_from:
                self.pages.remember(state.pages[column], state.digests, column)
        self._leave_behind(state, before)

    def check_trim(self, request: Hashable, n: int) -> None:
        state = self._between_steps(request)
        length = len(state.tokens) - integer("n", n, 0, len(state.tokens))
        if (
            n
            and self._reach
            and self._reach.oldest_needed(self._reach.oldest_query(length)) < min(state.oldest, length)
        ):
            raise KVCacheError(f"trimming {n} tokens needs some that the window has left", "n")

    def trim(self, request: Hashable, n: int) -> None:
        if not n:
            return
        state = self.get(request)
        column, filled = divmod(length := len(state.tokens) - n, self.page_size)
        if state.copy and (state.copy.is_handed_over or not filled or column != len(state.tokens) // self.page_size):
            self._drop_copy(state)
        del state.tokens[length:], state.digests[column + 1 :]
        state.oldest, state.limit, state.has_stale_tail, state.text = min(state.oldest, length), 0, True, next(STAMPS)
        while len(state.pages) > ceil_div(length, self.page_size):
            self.pages.release(state.pages.pop())

    def close(self, request: Hashable) -> None:
        """Last page first, so that a prefix outlasts what follows it."""
        self._drop_copy(state := self.get(request))
        for page in reversed(state.pages):
            self.pages.release(page)
        del self._requests[request]

    def spill(self, caches: object, everything: bool, now: Callable[[], int]) -> None:
        """It also checks the caches for `load`, which cannot raise once it has donated them."""
        pages = self.pages
        loaded = ((page, each) for page, each in pages.prefix_of.items() if page not in pages.to_load)
        known = list(loaded) if everything else []
        if self._shelf is not None and (known or pages.to_spill or pages.to_load):
            self._shelf.spill(caches, self._shard, self.num_pages, [*known, *pages.to_spill.items()], now())
            pages.to_spill = {}

    def load(self, caches: Caches) -> Caches:
        if self._shelf is not None and self.pages.to_load:
            due = {(page, stamp): each for page, (stamp, each) in self.pages.to_load.items()}
            caches, self.pages.to_load = self._shelf.load(caches, self._shard, due), {}
        return caches

    def check_table(self, counts: dict[Hashable, int], width: int | None) -> int:
        """The width of the table, once those requests have reserved so many tokens."""
        states = {request: self.get(request) for request in counts}
        needs = {r: max(len(s.pages), ceil_div(len(s.tokens) + counts[r], self.page_size)) for r, s in states.items()}
        width = self._width or max([1, *needs.values()]) if width is None else integer("width", width, 1)
        for request, count in needs.items():
            if count > width:
                raise KVCacheError(f"request {request!r} has {count} pages; the width is {width}", "width")
        return width

    def table(self, requests: Sequence[Hashable], width: int) -> Table:
        self._check_swapped()
        ids = np.full((len(requests), width), -1, np.int32)
        terms = np.zeros((len(requests), len(Terms._fields)), np.int32)
        for line, request in enumerate(requests):
            own = Terms(next(SERIALS), self._shard)
            if request is not None:
                state = self.get(request)
                ids[line, : len(state.pages)], state.step = state.pages, state.step and "begun"
                own = own._replace(text=state.text, length=len(state.tokens), limit=state.limit, is_new=state.is_new)
                if state.copy:
                    own = own._replace(source=state.copy.source, source_stamp=state.copy.stamp)
                    state.copy.is_handed_over = True
            terms[line] = own
        return Table(ids, self.pages.stamps[ids], terms, self.page_size, self.num_pages)

    def _between_steps(self, request: Hashable) -> _Request:
        if (state := self.get(request)).step == "begun":
            raise KVCacheError(f"request {request!r} is in a step; advance it first, if only by no tokens", "request")
        return state

    def _drop_copy(self, state: _Request) -> None:
        if state.copy and state.copy.is_pinned:
            self.pages.unpin(state.copy.source)
        state.copy = None

    def _check_new(self, request: Hashable) -> None:
        expect_type("request", request, Hashable, "a hashable name")
        if request is None or request in self._requests:
            raise KVCacheError(f"a request needs a name that is not in use, got {request!r}", "request")

    def _check_swapped(self) -> None:
        if self.pages.to_spill or self.pages.to_load:
            raise KVCacheError("pages are waiting to move to or from the store; call swap first", "store")

    def _leave_behind(self, state: _Request, since: int) -> None:
        """Releases the pages that a window has left since the request had that length."""
        if not (self._reach and self._reach.is_ring):
            return
        first = max(self._reach.oldest_held(since) // self.page_size, ceil_div(self._reach.keep, self.page_size))
        state.oldest = max(state.oldest, self._reach.oldest_held(len(state.tokens)))
        for column in range(first, state.oldest // self.page_size):
            self.pages.release(state.pages[column])
            state.pages[column] = -1

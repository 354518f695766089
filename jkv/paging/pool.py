"""The host's account of which request holds which page."""

import dataclasses
from collections.abc import Hashable, Sequence

import numpy as np

from jkv.arrays import ceil_div
from jkv.cache.trees import Caches
from jkv.errors import KVCacheError, expect_type, integer
from jkv.paging.allocator import Allocator
from jkv.paging.prefixes import Search, chain, checked_tokens, longest, root_digest
from jkv.paging.store import PageStore
from jkv.spec.layer import CacheSpec, Exact
from jkv.spec.reach import Reach


@dataclasses.dataclass
class _Request:
    digests: list[bytes]  # of the namespace, then of the text up to the end of each full page
    tokens: list[int]
    pages: list[int]  # -1 for a page that a window has left behind
    oldest: int = 0  # the first position, kept ones aside, that the cache still holds
    written_from: int = 0  # the first position of the unbroken run that its pages were given


class PagePool:
    """Allocates pages, counts their users, and keeps full ones for requests with the same prefix.

    One pool serves the layers of one retention in one batch shard; `PagePools` serves a whole model. Requests go by
    any hashable name. A call that raises leaves the pool as it was, and none costs more in a larger pool.

    Args:
        num_pages: The pages of one batch shard.
        page_size: The tokens in a page.
        spec: That of the layers, so that the pool takes back the pages that a window has left, and knows how many
            exact tokens there are.
        store: Where evicted pages go, and where a prefix may be found too. Call `swap` before each step.
        shard: With a `store`, which batch shard this pool serves.
    """

    def __init__(
        self,
        num_pages: int,
        page_size: int,
        *,
        spec: CacheSpec | None = None,
        store: PageStore | None = None,
        shard: int = 0,
    ) -> None:
        self.num_pages, self.page_size = (integer("num_pages", num_pages, 1), integer("page_size", page_size, 1))
        expect_type("store", store, PageStore | None, "a PageStore")
        expect_type("spec", spec, CacheSpec | None if store is None else CacheSpec, "a CacheSpec")
        self._reach, self._shard = None if spec is None else Reach(spec), integer("shard", shard)
        self._shelf = None if store is None or spec is None else store._shelf(spec.retention, self.page_size)
        self._recomputed = max(1, self._reach.recent_cells if self._reach else Exact().recent)
        self._requests: dict[Hashable, _Request] = {}
        self._pages = Allocator(self.num_pages, spills=store is not None)

    @property
    def free_pages(self) -> int:
        """Pages that no request holds, those kept for their prefix included."""
        return self._pages.free

    def length(self, request: Hashable) -> int:
        """How many tokens a request has."""
        return len(self._get(request).tokens)

    def match(self, tokens: Sequence[int], *, namespace: str = "") -> int:
        """How many of a prompt's tokens `open` would find. A window needs only the pages that the next query sees.

        Whole pages, and never the last few tokens: exact copies of recent tokens belong to a row, not
        to a page, so those tokens are always computed again.
        """
        return longest([self._search(checked_tokens(tokens), namespace)], None)

    def open(
        self, request: Hashable, tokens: Sequence[int] = (), *, namespace: str = "", most: int | None = None
    ) -> int:
        """Starts a request on the pages that hold a prefix of `tokens`, and gives that prefix's length.

        Requests share pages only within a `namespace`. The prefix has `most` tokens at most. Layers of several
        retentions need `PagePools`, which finds a prefix that all of them have.
        """
        search = self._search(tokens := checked_tokens(tokens), namespace)
        self._open(request, tokens[: longest([search], most)], search)
        return self.length(request)

    def fork(self, request: Hashable, child: Hashable) -> None:
        """Starts `child` on the same pages, to go with `jkv.take`. Whichever writes first gets a copy."""
        self._check_new(child)
        state = self._get(request)
        pages = state.pages[: ceil_div(len(state.tokens), self.page_size)]
        self._requests[child] = dataclasses.replace(
            state, digests=[*state.digests], tokens=[*state.tokens], pages=pages
        )
        for page in pages:
            self._pages.acquire(page)

    def reserve(self, request: Hashable, count: int) -> int:
        """Gives a request pages of its own for its next `count` tokens, or raises if there are too few.

        If it shared the page of its next token, returns the new page for `jkv.copy_pages`; else -1.
        """
        (missing, shared), state = self._check_room(request, count), self._get(request)
        column, filled = divmod(len(state.tokens), self.page_size)
        if shared:
            self._pages.release(state.pages[column])
            state.pages[column] = self._pages.allocate()
        elif filled and count:
            self._pages.forget(state.pages[column])  # it was full before a trim, and now changes
        state.pages += [self._pages.allocate() for _ in range(missing)]
        return state.pages[column] if shared else -1

    def advance(self, request: Hashable, tokens: Sequence[int], *, inserted: bool = False) -> None:
        """Records tokens that have been written. Full pages can be matched from now on.

        Pass `inserted=True` if `jkv.insert` put them there. A window then wrote only its last pages.
        """
        tokens = checked_tokens(tokens)
        columns, state = self._check_reserved(request, len(tokens)), self._get(request)
        state.tokens += tokens
        if inserted and self._reach:
            state.written_from = self._reach.oldest_needed(len(state.tokens)) if self._reach.is_ring else 0
        for column in columns:  # after a trim, a request may write into its own pages with no `reserve`
            self._pages.forget(state.pages[column])
        full = range(columns.start, len(state.tokens) // self.page_size)
        for column, digest in zip(full, chain(state.digests[-1], state.tokens, self.page_size, full)):
            state.digests.append(digest)
            if column * self.page_size >= state.written_from:
                self._pages.remember(state.pages[column], digest)
        self._leave_behind(state, len(state.tokens) - len(tokens))

    def trim(self, request: Hashable, n: int) -> None:
        """Forgets the newest `n` tokens, to go with `jkv.trim`, and releases the pages past them."""
        length, state = self._check_trim(request, n), self._get(request)
        del state.tokens[length:], state.digests[length // self.page_size + 1 :]
        state.oldest = min(state.oldest, length)
        while len(state.pages) > ceil_div(length, self.page_size):
            self._pages.release(state.pages.pop())

    def close(self, request: Hashable) -> None:
        """Releases a request's pages, last first, so that a prefix outlasts what follows it."""
        for page in reversed(self._get(request).pages):
            self._pages.release(page)
        del self._requests[request]

    def swap(self, caches: Caches, *, everything: bool = False) -> Caches:
        """Moves evicted pages to the store, and pages that were hit there to the device.

        Call it after `open` and `reserve`, and before `table` and `jkv.copy_pages`.

        Args:
            caches: The model's caches. They are donated: use only the result afterwards.
            everything: Also copies every full page to the store, as before a shutdown.
        """
        self._spill(caches, everything)
        return self._load(caches)

    def table(self, requests: Sequence[Hashable], width: int) -> np.ndarray:
        """The table for `jkv.set_pages`, given each row's request, or None for an idle row."""
        self._check_swapped()
        table = np.full((len(requests), integer("width", width, 1)), -1, np.int32)
        for row, request in zip(table, requests):
            pages = [] if request is None else self._get(request).pages
            if len(pages) > width:
                raise KVCacheError(f"request {request!r} has {len(pages)} pages; the width is {width}", "width")
            row[: len(pages)] = pages
        return table

    def _spill(self, caches: object, everything: bool) -> None:
        """It also checks the caches for `_load`, which cannot raise once it has donated them."""
        pages = self._pages
        known = (
            {page: each for page, each in pages.digest_of.items() if page not in pages.to_load} if everything else {}
        )
        if self._shelf is not None and (known or pages.to_spill or pages.to_load):
            self._shelf.spill(caches, self._shard, self.num_pages, known | pages.to_spill)
            pages.to_spill = {}

    def _load(self, caches: Caches) -> Caches:
        if self._shelf is not None and self._pages.to_load:
            caches = self._shelf.load(caches, self._shard, self._pages.to_load)
            self._pages.to_load = {}
        return caches

    def _get(self, request: Hashable) -> _Request:
        expect_type("request", request, Hashable, "a hashable name")
        if request not in self._requests:
            raise KVCacheError(f"no request {request!r} is open", "request")
        return self._requests[request]

    def _check_new(self, request: Hashable) -> None:
        expect_type("request", request, Hashable, "a hashable name")
        if request is None or request in self._requests:
            raise KVCacheError(f"a request needs a name that is not in use, got {request!r}", "request")

    def _check_swapped(self) -> None:
        if self._pages.to_spill or self._pages.to_load:
            raise KVCacheError("pages are waiting to move to or from the store; call swap first", "store")

    def _check_room(self, request: Hashable, count: int) -> tuple[int, bool]:
        """How many new pages the tokens need, and whether a shared page needs a copy too."""
        state, count = self._get(request), integer("count", count)
        column, filled = divmod(len(state.tokens), self.page_size)
        missing = max(ceil_div(len(state.tokens) + count, self.page_size) - len(state.pages), 0)
        shared = bool(filled and count) and self._pages.users[state.pages[column]] > 1
        if missing + shared > self.free_pages:
            raise KVCacheError(
                f"out of pages: {missing + shared} needed, {self.free_pages} of {self.num_pages} free", "num_pages"
            )
        return missing, shared

    def _check_reserved(self, request: Hashable, count: int) -> range:
        """The columns of a request's next tokens."""
        state = self._get(request)
        start = len(state.tokens)
        columns = range(start // self.page_size, ceil_div(start + count, self.page_size) if count else 0)
        if any(i >= len(state.pages) or self._pages.users[state.pages[i]] != 1 for i in columns):
            raise KVCacheError(f"request {request!r} has not reserved room for {count} tokens", "tokens")
        if any(state.pages[i] in self._pages.to_spill for i in columns):
            self._check_swapped()
        return columns

    def _check_trim(self, request: Hashable, n: int) -> int:
        """The length after it."""
        state = self._get(request)
        length = len(state.tokens) - integer("n", n, 0, len(state.tokens))
        if n and self._reach and self._reach.oldest_needed(length - 1) < min(state.oldest, length):
            raise KVCacheError(f"trimming {n} tokens needs some that the window has left", "n")
        return length

    def _search(self, tokens: list[int], namespace: str) -> Search:
        root, columns = root_digest(namespace), range((len(tokens) - self._recomputed) // self.page_size)
        digests = [root, *chain(root, tokens, self.page_size, columns)]
        return Search(digests, self.page_size, self._reach, self._pages, self._shelf)

    def _open(self, request: Hashable, prefix: list[int], search: Search) -> None:
        self._check_new(request)
        count, needed, pages = len(prefix) // self.page_size, search.columns(len(prefix)), self._pages
        state = self._requests[request] = _Request(search.digests[: count + 1], prefix, [-1] * count)
        for column in needed:
            pages.acquire(page := pages.page_of.get(state.digests[column + 1], -1))
            state.pages[column] = page
        for column in (column for column in needed if state.pages[column] < 0):
            page = state.pages[column] = pages.allocate()
            pages.to_load[page] = search.stored[column]
            pages.remember(page, state.digests[column + 1])
        # The pages of the rollback slack come along if the device has them.
        for column in range(self._reach.oldest_held(len(prefix)) // self.page_size if self._reach else 0, count):
            if state.pages[column] < 0:
                state.pages[column] = pages.page_of.get(state.digests[column + 1], -1)
                pages.acquire(state.pages[column])
        state.oldest = max((i + 1 for i, page in enumerate(state.pages) if page < 0), default=0) * self.page_size
        self._leave_behind(state, 0)

    def _leave_behind(self, state: _Request, since: int) -> None:
        """Releases the pages that a window has left since the request had that length."""
        if not (self._reach and self._reach.is_ring):
            return
        first = max(self._reach.oldest_held(since) // self.page_size, ceil_div(self._reach.keep, self.page_size))
        state.oldest = max(state.oldest, self._reach.oldest_held(len(state.tokens)))
        for column in range(first, state.oldest // self.page_size):
            self._pages.release(state.pages[column])
            state.pages[column] = -1

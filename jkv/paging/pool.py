"""The host's account of which request holds which page."""

import collections
import dataclasses
import hashlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from jkv.arrays import ceil_div
from jkv.errors import KVCacheError, expect_type, integer
from jkv.spec import CacheSpec, Exact
from jkv.state.reach import Reach


@dataclasses.dataclass
class _Request:
    digests: list[bytes]  # of the namespace, then of the text up to the end of each full page
    tokens: list[int]
    pages: list[int]  # -1 for a page that a window has left behind
    oldest: int = 0  # the first position, kept ones aside, that the cache still holds


class PagePool:
    """Allocates pages, counts their users, and keeps full ones for requests with the same prefix.

    One pool serves the layers of one retention in one batch shard. Give it their `spec`, so that it
    takes back the pages that a window has left and knows how many exact tokens there are. Requests go
    by any hashable name. A call that raises leaves the pool as it was, and none costs more in a
    larger pool.
    """

    def __init__(self, num_pages: int, page_size: int, *, spec: CacheSpec | None = None) -> None:
        self.num_pages, self.page_size = (integer("num_pages", num_pages, 1), integer("page_size", page_size, 1))
        expect_type("spec", spec, CacheSpec | None, "a CacheSpec")
        self._reach = spec and Reach(spec)
        self._recomputed = max(1, self._reach.recent_slots if self._reach else Exact().recent)
        self._requests: dict[Hashable, _Request] = {}
        self._users: collections.Counter[int] = collections.Counter()
        self._blank = list(reversed(range(self.num_pages)))
        self._idle: collections.OrderedDict[int, None] = collections.OrderedDict()  # least recently used first
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def free_pages(self) -> int:
        """Pages that no request holds, those kept for their prefix included."""
        return len(self._blank) + len(self._idle)

    def length(self, request: Hashable) -> int:
        return len(self._get(request).tokens)

    def match(self, tokens: Sequence[int], *, namespace: str = "") -> int:
        """How many of a prompt's tokens `open` would find in the pool.

        Whole pages, and never the last few tokens: exact copies of recent tokens belong to a row, not
        to a page, so those tokens are always computed again.
        """
        return (len(self._matching(_checked(tokens), namespace)) - 1) * self.page_size

    def open(
        self, request: Hashable, tokens: Sequence[int] = (), *, namespace: str = "", most: int | None = None
    ) -> int:
        """Starts a request on the pages that hold a prefix of `tokens`, and gives that prefix's length.

        Requests share pages only within a `namespace`. With several pools, pass the least of their
        matches as `most`.
        """
        self._check_new(request)
        tokens = _checked(tokens)
        digests = self._matching(tokens, namespace)
        if most is not None:
            del digests[integer("most", most) // self.page_size + 1 :]
        pages = [self._page_of[digest] for digest in digests[1:]]
        self._start(request, _Request(digests, tokens[: len(pages) * self.page_size], pages))
        return self.length(request)

    def fork(self, request: Hashable, child: Hashable) -> None:
        """Starts `child` on the same pages, to go with `jkv.take`. Whichever writes first gets a copy."""
        self._check_new(child)
        state = self._get(request)
        pages = state.pages[: ceil_div(len(state.tokens), self.page_size)]
        self._start(child, _Request(list(state.digests), list(state.tokens), pages, state.oldest))

    def reserve(self, request: Hashable, count: int) -> int:
        """Gives a request pages of its own for its next `count` tokens, or raises if there are too few.

        If it shared the page of its next token, returns the new page for `jkv.copy_pages`; else -1.
        """
        state, count = self._get(request), integer("count", count)
        column, filled = divmod(len(state.tokens), self.page_size)
        if not count:
            return -1
        missing = max(ceil_div(len(state.tokens) + count, self.page_size) - len(state.pages), 0)
        shared = bool(filled) and self._users[state.pages[column]] > 1
        if missing + shared > self.free_pages:
            raise KVCacheError(
                f"out of pages: {missing + shared} needed, {self.free_pages} of {self.num_pages} free", "num_pages"
            )
        if shared:
            self._release(state.pages[column])
            state.pages[column] = self._allocate()
        elif filled:
            self._forget(state.pages[column])  # it was full before a trim, and now changes
        state.pages += [self._allocate() for _ in range(missing)]
        return state.pages[column] if shared else -1

    def advance(self, request: Hashable, tokens: Sequence[int]) -> None:
        """Records tokens that have been written. Full pages can be matched from now on."""
        state, tokens = self._get(request), _checked(tokens)
        start, end = len(state.tokens), len(state.tokens) + len(tokens)
        columns = range(start // self.page_size, ceil_div(end, self.page_size) if tokens else 0)
        if any(i >= len(state.pages) or self._users[state.pages[i]] != 1 for i in columns):
            raise KVCacheError(f"request {request!r} has not reserved room for {len(tokens)} tokens", "tokens")
        state.tokens += tokens
        for column in columns:  # after a trim, a request may write into its own pages with no `reserve`
            self._forget(state.pages[column])
        full = range(start // self.page_size, end // self.page_size)
        for column, digest in zip(full, self._chain(state.digests[-1], state.tokens, full)):
            state.digests.append(digest)
            if self._page_of.setdefault(digest, state.pages[column]) == state.pages[column]:
                self._digest_of[state.pages[column]] = digest
        self._leave_behind(state)

    def trim(self, request: Hashable, n: int) -> None:
        """Forgets the newest `n` tokens, to go with `jkv.trim`, and releases the pages past them."""
        state = self._get(request)
        length = len(state.tokens) - integer("n", n, 0, len(state.tokens))
        if self._reach and self._reach.oldest_needed(length - 1) < min(state.oldest, length):
            raise KVCacheError(f"trimming {n} tokens needs some that the window has left", "n")
        del state.tokens[length:], state.digests[length // self.page_size + 1 :]
        state.oldest = min(state.oldest, length)
        while len(state.pages) > ceil_div(length, self.page_size):
            self._release(state.pages.pop())

    def close(self, request: Hashable) -> None:
        """Releases a request's pages, last first, so that a prefix outlasts what follows it."""
        for page in reversed(self._get(request).pages):
            self._release(page)
        del self._requests[request]

    def table(self, requests: Sequence[Hashable], width: int) -> np.ndarray:
        """The table for `jkv.set_pages`, given each row's request, or None for an idle row."""
        table = np.full((len(requests), integer("width", width, 1)), -1, np.int32)
        for row, request in zip(table, requests):
            pages = [] if request is None else self._get(request).pages
            if len(pages) > width:
                raise KVCacheError(f"request {request!r} has {len(pages)} pages; the width is {width}", "width")
            row[: len(pages)] = pages
        return table

    def _get(self, request: Hashable) -> _Request:
        expect_type("request", request, Hashable, "a hashable name")
        if request not in self._requests:
            raise KVCacheError(f"no request {request!r} is open", "request")
        return self._requests[request]

    def _check_new(self, request: Hashable) -> None:
        expect_type("request", request, Hashable, "a hashable name")
        if request is None or request in self._requests:
            raise KVCacheError(f"a request needs a name that is not in use, got {request!r}", "request")

    def _start(self, request: Hashable, state: _Request) -> None:
        self._requests[request] = state
        for page in state.pages:
            if page >= 0:
                self._users[page] += 1
                self._idle.pop(page, None)
        self._leave_behind(state)

    def _chain(self, digest: bytes, tokens: list[int], columns: range) -> Iterator[bytes]:
        for column in columns:
            page = np.array(tokens[column * self.page_size : (column + 1) * self.page_size], np.int64)
            yield (digest := hashlib.sha256(b"page" + digest + page.tobytes()).digest())

    def _matching(self, tokens: list[int], namespace: str) -> list[bytes]:
        expect_type("namespace", namespace, str, "a string")
        digests = [hashlib.sha256(b"root" + namespace.encode(errors="surrogatepass")).digest()]
        for digest in self._chain(digests[0], tokens, range((len(tokens) - self._recomputed) // self.page_size)):
            if digest not in self._page_of:
                break
            digests.append(digest)
        return digests

    def _leave_behind(self, state: _Request) -> None:
        if not (self._reach and self._reach.is_ring):
            return
        first = max(state.oldest // self.page_size, ceil_div(self._reach.keep, self.page_size))
        state.oldest = max(state.oldest, self._reach.oldest_held(len(state.tokens)))
        for column in range(first, state.oldest // self.page_size):
            self._release(state.pages[column])
            state.pages[column] = -1

    def _allocate(self) -> int:
        page = self._blank.pop() if self._blank else self._idle.popitem(last=False)[0]
        self._forget(page)
        self._users[page] = 1
        return page

    def _release(self, page: int) -> None:
        if page < 0:
            return
        self._users[page] -= 1
        if not self._users[page]:
            del self._users[page]
            if page in self._digest_of:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def _forget(self, page: int) -> None:
        if page in self._digest_of:
            del self._page_of[self._digest_of.pop(page)]


def _checked(tokens: Any) -> list[int]:
    try:
        array = np.asarray(tokens)
    except ValueError:  # ragged
        array = np.asarray(None)
    if array.ndim != 1 or (array.size and not np.can_cast(array.dtype, np.int64)):
        raise KVCacheError(f"tokens must be a sequence of integers, got {tokens!r:.80}", "tokens")
    return array.tolist()

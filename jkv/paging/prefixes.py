"""Finding a prompt's prefix among the pages of one pool and its store, and agreeing on one length across pools."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jkv.arrays import ceil_div
from jkv.cache.contents import Contents
from jkv.errors import KVCacheError, expect_type, integer
from jkv.paging.allocator import Allocator
from jkv.paging.store import Shelf
from jkv.spec.reach import Reach


def checked_tokens(tokens: Any) -> list[int]:
    try:
        array = np.asarray(tokens)
    except ValueError:  # ragged
        array = np.asarray(None)
    if array.ndim != 1 or (array.size and not np.can_cast(array.dtype, np.int64)):
        raise KVCacheError(f"tokens must be a sequence of integers, got {tokens!r:.80}", "tokens")
    return array.tolist()


def root_digest(namespace: str) -> bytes:
    expect_type("namespace", namespace, str, "a string")
    return hashlib.sha256(b"root" + namespace.encode(errors="surrogatepass")).digest()


def chain(digest: bytes, tokens: list[int], page_size: int, columns: range) -> Iterator[bytes]:
    """For each column, a digest of the namespace and of the text up to the end of its page. Stores depend on it."""
    for column in columns:
        page = np.array(tokens[column * page_size : (column + 1) * page_size], "<i8")
        yield (digest := hashlib.sha256(b"page" + digest + page.tobytes()).digest())


class Search:
    """The prefixes of one prompt that one pool could start a request on. `digests[i + 1]` is that of column `i`."""

    def __init__(
        self, digests: list[bytes], page_size: int, reach: Reach | None, pages: Allocator, shelf: Shelf | None
    ) -> None:
        self.digests, self.page_size, self._reach, self._pages, self._shelf = digests, page_size, reach, pages, shelf
        self.stored: dict[int, list[Contents]] = {}  # by column
        self._unread: set[bytes] = set()

    def columns(self, length: int) -> list[int]:
        """Those that the query after a prefix sees. The last is always among them, as proof that the text was met."""
        return [column for run in self._runs(length) for column in run]

    def _runs(self, length: int) -> tuple[range, range]:
        end = length // self.page_size
        kept = min(ceil_div(self._reach.keep, self.page_size), end) if self._reach else 0
        first = self._reach.oldest_needed(length) // self.page_size if self._reach else 0
        return range(kept), range(max(kept, min(first, end - 1)), end)

    def lengths(self) -> set[int]:
        """Those whose pages are all there, with room in the pool for any that are in the store."""
        pages = [self._pages.page_of.get(digest) for digest in self.digests[1:]]
        missing = [page is None and not self._is_stored(column) for column, page in enumerate(pages)]
        unused = [page is None or not self._pages.users[page] for page in pages]
        sums = np.cumsum([(0, 0), *zip(missing, unused)], 0)
        found = set()
        for length in range(0, len(self.digests) * self.page_size, self.page_size):
            lacking, taken = np.sum([sums[run.stop] - sums[run.start] for run in self._runs(length)], 0)
            if not lacking and taken <= self._pages.free:
                found.add(length)
        return found

    def _is_stored(self, column: int) -> bool:
        digest = self.digests[column + 1]
        return column in self.stored or (digest not in self._unread and digest in (self._shelf or ()))

    def fetch(self, length: int) -> bool:
        """Reads what a prefix needs from the store, and says whether all of it was sound."""
        for column in self.columns(length):
            if (digest := self.digests[column + 1]) not in self._pages.page_of and column not in self.stored:
                assert self._shelf is not None
                if (contents := self._shelf.get(digest)) is None:
                    self._unread.add(digest)
                    return False
                self.stored[column] = contents
        return True


def longest(searches: Sequence[Search], most: int | None) -> int:
    """The longest prefix that all of them have. A window may have a long one and lack a shorter."""
    bound = np.inf if most is None else integer("most", most)
    while True:
        length = max(n for n in set.intersection(*(search.lengths() for search in searches)) if n <= bound)
        if all(search.fetch(length) for search in searches):
            return length

"""Which pages are blank, in use or idle, which prefix each holds, and what a store has yet to take or to give."""

import collections

from jkv.cache.remap import Contents


class Allocator:
    def __init__(self, num_pages: int, *, spills: bool) -> None:
        self.users: collections.Counter[int] = collections.Counter()
        self.page_of: dict[bytes, int] = {}
        self.digest_of: dict[int, bytes] = {}
        self._blank = list(reversed(range(num_pages)))
        self._idle: collections.OrderedDict[int, None] = collections.OrderedDict()  # least recently used first
        self._spills = spills
        self.to_spill: dict[int, bytes] = {}  # evicted pages, which the device still has
        self.to_load: dict[int, list[Contents]] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def allocate(self) -> int:
        page = self._blank.pop() if self._blank else self._idle.popitem(last=False)[0]
        was_never_loaded = self.to_load.pop(page, None) is not None
        if self._spills and page in self.digest_of and not was_never_loaded:
            self.to_spill[page] = self.digest_of[page]
        self.forget(page)
        self.users[page] = 1
        return page

    def acquire(self, page: int) -> None:
        if page >= 0:
            self.users[page] += 1
            self._idle.pop(page, None)

    def release(self, page: int) -> None:
        if page < 0:
            return
        self.users[page] -= 1
        if not self.users[page]:
            del self.users[page]
            if page in self.digest_of:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def remember(self, page: int, digest: bytes) -> None:
        """The page is full, and holds the end of that prefix."""
        if self.page_of.setdefault(digest, page) == page:
            self.digest_of[page] = digest

    def forget(self, page: int) -> None:
        if page in self.digest_of:
            del self.page_of[self.digest_of.pop(page)]

"""Which pages are blank, in use or idle, which prefix each holds, and what a store has yet to take or to give."""

import collections
from typing import NamedTuple

import numpy as np

from jkv.cache.contents import Contents
from jkv.cache.table import STAMPS


class Prefix(NamedTuple):
    """A full page, by its place in a text."""

    digests: list[bytes]  # of the text up to the end of each of its pages, after that of the namespace
    column: int
    digest: bytes  # its own, which stays when a trim changes the list
    stamp: int


class Allocator:
    def __init__(self, num_pages: int, *, spills: bool) -> None:
        self.users: collections.Counter[int] = collections.Counter()
        self.pins: collections.Counter[int] = collections.Counter()  # the users that only wait for a copy
        self.stamps = np.zeros(num_pages, np.int32)
        self.page_of: dict[bytes, int] = {}
        self.prefix_of: dict[int, Prefix] = {}
        self._blank = list(reversed(range(num_pages)))
        self._idle: collections.OrderedDict[int, None] = collections.OrderedDict()  # least recently used first
        self._spills = spills
        self.to_spill: dict[int, Prefix] = {}  # evicted pages, which the device still has
        self.to_load: dict[int, tuple[int, list[Contents]]] = {}  # with the stamp of the hit, which a trim renews

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def allocate(self) -> int:
        page = self._blank.pop() if self._blank else self._idle.popitem(last=False)[0]
        was_never_loaded = self.to_load.pop(page, None) is not None
        if self._spills and page in self.prefix_of and not was_never_loaded:
            self.to_spill[page] = self.prefix_of[page]
        self.renew(page)
        self.users[page] = 1
        return page

    def renew(self, page: int) -> None:
        """The page is to get other tokens than it has."""
        self.stamps[page] = next(STAMPS)
        if page in self.prefix_of:
            del self.page_of[self.prefix_of.pop(page).digest]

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
            if page in self.prefix_of:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def pin(self, page: int) -> None:
        self.acquire(page)
        self.pins[page] += 1

    def unpin(self, page: int) -> None:
        self.pins[page] -= 1
        if not self.pins[page]:
            del self.pins[page]
        self.release(page)

    def remember(self, page: int, digests: list[bytes], column: int) -> None:
        """The page is full, and is that column of a text."""
        if self.page_of.setdefault(digest := digests[column + 1], page) == page:
            self.prefix_of[page] = Prefix(digests, column, digest, int(self.stamps[page]))

"""Keeps separate pools in step for a caller that matches each, and passes the least match to `open` as `most`.

A window may have a long prefix and lack a shorter one, so the least match need not be in every pool. `PagePools` asks
its pools together, and has no use for this.
"""

import threading

from jkv.paging.prefixes import Search


class _Latest(threading.local):
    def __init__(self) -> None:
        self.prompt: object = None
        self.matches: dict[int, tuple[Search, int]] = {}  # by the pool's identity


_latest = _Latest()


def remember(pool: object, prompt: object, search: Search, length: int) -> None:
    if prompt != _latest.prompt:
        _latest.prompt, _latest.matches = prompt, {}
    _latest.matches[id(pool)] = search, length


def of_other_pools(pool: object, prompt: object, most: int | None) -> list[Search]:
    """The other pools' searches, if `most` is the least of the matches that they and this pool have just given."""
    matches = _latest.matches
    if prompt != _latest.prompt or id(pool) not in matches or most != min(length for _, length in matches.values()):
        return []
    return [search for key, (search, _) in matches.items() if key != id(pool)]

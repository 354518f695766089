"""One account of the pages of a whole model, whose layers may differ in retention."""

from collections.abc import Hashable, Sequence

import numpy as np

from jkv.arrays import ceil_div
from jkv.cache.kvcache import layout_of
from jkv.cache.trees import Caches
from jkv.errors import KVCacheError
from jkv.paging.layers import by_retention, paged_tree
from jkv.paging.pool import PagePool
from jkv.paging.prefixes import checked_tokens, longest
from jkv.paging.store import PageStore, shard_pages
from jkv.spec.retention import Retention


class PagePools:
    """A `PagePool` for each retention among a model's caches, behind the same methods.

    A hit is the longest prefix that all of the pools have. A call that raises leaves all of them as they were.
    A model with recurrent state gets no hits, since pages do not hold that state.

    Args:
        caches: The model's paged caches. They tell each pool's spec and size, and are not kept.
        store: As in `PagePool`.
        shard: As in `PagePool`.

    Attributes:
        pools: The pool of each retention.
    """

    def __init__(self, caches: object, *, store: PageStore | None = None, shard: int = 0) -> None:
        self._is_hybrid = bool(paged_tree(caches).arrays)
        self.pools: dict[Retention, PagePool] = {}
        for retention, layers in by_retention(caches).items():
            sizes = {(shard_pages(cache), layout_of(cache).page_size) for cache in layers.values()}
            if len(sizes) > 1 or len({cache.spec.rollback for cache in layers.values()}) > 1:
                raise KVCacheError(f"the layers with {retention} differ in num_pages, page_size or rollback", "caches")
            spec = max(layers.values(), key=lambda cache: layout_of(cache).recent_cells).spec
            self.pools[retention] = PagePool(*sizes.pop(), spec=spec, store=store, shard=shard)

    def length(self, request: Hashable) -> int:
        """As in `PagePool`."""
        return next(iter(self.pools.values())).length(request)

    def has_room(self, counts: Sequence[int]) -> bool:
        """Whether the free pages would hold so many more tokens of each of some requests, copies for forks aside."""
        counts = checked_tokens(counts)
        return all(sum(ceil_div(n, pool.page_size) for n in counts) <= pool.free_pages for pool in self.pools.values())

    def match(self, tokens: Sequence[int], *, namespace: str = "") -> int:
        """As in `PagePool`."""
        tokens = checked_tokens(tokens)
        return longest(
            [pool._search(tokens, namespace) for pool in self.pools.values()], 0 if self._is_hybrid else None
        )

    def open(
        self, request: Hashable, tokens: Sequence[int] = (), *, namespace: str = "", most: int | None = None
    ) -> int:
        """As in `PagePool`."""
        tokens = checked_tokens(tokens)
        searches = {pool: pool._search(tokens, namespace) for pool in self.pools.values()}
        length = longest(list(searches.values()), 0 if self._is_hybrid else most)
        for pool, search in searches.items():
            pool._open(request, tokens[:length], search)
        return length

    def fork(self, request: Hashable, child: Hashable) -> None:
        """As in `PagePool`."""
        for pool in self.pools.values():
            pool.fork(request, child)

    def reserve(self, request: Hashable, count: int) -> dict[Retention, int]:
        """As in `PagePool`, with each retention's page for `jkv.copy_pages`."""
        for pool in self.pools.values():
            pool._check_room(request, count)
        return {retention: pool.reserve(request, count) for retention, pool in self.pools.items()}

    def advance(self, request: Hashable, tokens: Sequence[int], *, inserted: bool = False) -> None:
        """As in `PagePool`."""
        tokens = checked_tokens(tokens)
        for pool in self.pools.values():
            pool._check_reserved(request, len(tokens))
        for pool in self.pools.values():
            pool.advance(request, tokens, inserted=inserted)

    def trim(self, request: Hashable, n: int) -> None:
        """As in `PagePool`."""
        for pool in self.pools.values():
            pool._check_trim(request, n)
        for pool in self.pools.values():
            pool.trim(request, n)

    def close(self, request: Hashable) -> None:
        """As in `PagePool`."""
        for pool in self.pools.values():
            pool.close(request)

    def swap(self, caches: Caches, *, everything: bool = False) -> Caches:
        """As in `PagePool`."""
        for pool in self.pools.values():
            pool._spill(caches, everything)
        for pool in self.pools.values():
            caches = pool._load(caches)
        return caches

    def table(self, requests: Sequence[Hashable], width: int) -> dict[Retention, np.ndarray]:
        """As in `PagePool`, with each retention's table for `jkv.set_pages`."""
        return {retention: pool.table(requests, width) for retention, pool in self.pools.items()}

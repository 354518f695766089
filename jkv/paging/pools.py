"""The calls of a pool of pages, which keeps a ledger for each retention among a model's layers."""

from collections.abc import Hashable, Sequence
from typing import Any

from jkv.arrays import ceil_div
from jkv.cache.kvcache import layout_of
from jkv.cache.leaves import page_counts
from jkv.cache.trees import Caches
from jkv.errors import KVCacheError, expect_type, integer
from jkv.paging.ledger import Ledger
from jkv.paging.prefixes import checked_tokens, longest
from jkv.paging.store import PageStore, clock_of
from jkv.paging.tables import by_retention, paged_tree, shard_pages
from jkv.spec.layer import CacheSpec
from jkv.spec.placement import batch_shards
from jkv.spec.retention import Full, Retention


class PagePools:
    """Gives requests their pages, and keeps full ones for later requests with the same prefix.

    Requests go by any hashable name. A call that raises changes nothing, and none costs more in a larger pool.
    Layers of different retentions have pages of their own, so `table` and `reserve` give mappings by retention.

    Args:
        caches: The model's paged caches. They tell the specs and sizes, and are not kept.
        store: Where evicted pages go, and where a prefix may be found too.
        shard: Which batch shard this pool serves.
    """

    def __init__(self, caches: object, *, store: PageStore | None = None, shard: int = 0) -> None:
        expect_type("store", store, PageStore | None, "a PageStore")
        self._store = store
        self._is_hybrid = bool(paged_tree(caches).arrays)  # pages hold no recurrent state, so it gets no hits
        self._ledgers: dict[Any, Ledger] = {}
        for retention, named in by_retention(caches).items():
            layers = list(named.values())
            if len({(shard_pages(c), layout_of(c).page_size, c.spec.rollback) for c in layers}) > 1:
                raise KVCacheError(f"the layers with {retention} differ in num_pages, page_size or rollback", "caches")
            integer("shard", shard, 0, min(batch_shards(cache.placement) for cache in layers) - 1)
            cache, width = max(layers, key=lambda c: layout_of(c).recent_cells), min(page_counts(c)[1] for c in layers)
            sizes = shard_pages(cache), layout_of(cache).page_size, width
            self._ledgers[retention] = Ledger(*sizes, cache.spec, store, shard)

    @property
    def pools(self) -> dict[Retention, "PagePool"]:
        """Each retention's share, to look at."""
        shares = {retention: PagePool(1, 1) for retention in self._ledgers}
        for retention, share in shares.items():
            share._ledgers = {retention: self._ledgers[retention]}
        return shares

    @property
    def free_pages(self) -> int:
        """Pages that no request holds, those kept for their prefix included, in the retention with the fewest."""
        return min(ledger.pages.free for ledger in self._ledgers.values())

    def has_room(self, counts: Sequence[int]) -> bool:
        """Whether the free pages would hold so many more tokens of each of some requests, copies for forks aside."""
        counts = checked_tokens(counts)
        ledgers = self._ledgers.values()
        return all(sum(ceil_div(n, each.page_size) for n in counts) <= each.pages.free for each in ledgers)

    def length(self, request: Hashable) -> int:
        """How many tokens a request has."""
        return len(next(iter(self._ledgers.values())).get(request).tokens)

    def match(self, tokens: Sequence[int], *, namespace: str = "") -> int:
        """How many of a prompt's tokens `open` would find. A window needs only the pages that the next query sees.

        Whole pages, and never the last few tokens: exact copies of recent tokens belong to a row, not
        to a page, so those tokens are always computed again.
        """
        tokens = checked_tokens(tokens)
        return longest([each.search(tokens, namespace) for each in self._ledgers.values()], self._most(None))

    def open(
        self, request: Hashable, tokens: Sequence[int] = (), *, namespace: str = "", most: int | None = None
    ) -> int:
        """Starts a request on the pages that hold a prefix of `tokens`, and gives that prefix's length.

        Requests share pages only within a `namespace`. The prefix has `most` tokens at most.
        """
        tokens = checked_tokens(tokens)
        searches = [ledger.search(tokens, namespace) for ledger in self._ledgers.values()]
        length, now = longest(searches, self._most(most)), clock_of(self._store)
        for ledger, search in zip(self._ledgers.values(), searches):
            ledger.open(request, tokens[:length], search, now)
        return length

    def fork(self, request: Hashable, child: Hashable) -> None:
        """Starts `child` with the same tokens, on the same pages. Whichever writes first gets a copy of the last."""
        for ledger in self._ledgers.values():
            ledger.fork(request, child)

    def prepare(
        self, caches: Caches, requests: Sequence[Hashable], counts: Sequence[int], width: int | None = None
    ) -> tuple[Caches, Any]:
        """All that comes before a step: `reserve` for each request or for none, `swap`, and `table`.

        Args:
            caches: As in `swap`.
            requests: As in `table`.
            counts: How many tokens each request is about to write.
            width: As in `table`.

        Returns:
            The caches, and the table for `jkv.set_pages`.
        """
        if len(counts := checked_tokens(counts)) != len(requests):
            raise KVCacheError(f"{len(requests)} requests need as many counts, got {len(counts)}", "counts")
        wanted = _by_request(requests, counts)
        for ledger in self._ledgers.values():
            ledger.check_room(wanted)
            ledger.check_table(wanted, width)
        for request, count in wanted.items():
            self.reserve(request, count)
        return self.swap(caches), self.table(requests, width)

    def reserve(self, request: Hashable, count: int) -> Any:
        """Gives a request pages of its own for its next `count` tokens, or raises if there are too few.

        Returns the new page if one that it shared needs a copy, and else -1. The table has that copy made.
        """
        for ledger in self._ledgers.values():
            ledger.check_room({_hashable(request): count})
        return self._result({key: ledger.reserve(request, int(count)) for key, ledger in self._ledgers.items()})

    def swap(self, caches: Caches, *, everything: bool = False) -> Caches:
        """Moves evicted pages to the store, and pages that were hit there to the device.

        Args:
            caches: The model's caches. With a store they are donated: use only the result afterwards.
            everything: Also copies every full page to the store, as before a shutdown.
        """
        now = clock_of(self._store)
        for ledger in self._ledgers.values():
            ledger.spill(caches, everything, now)
        for ledger in self._ledgers.values():
            caches = ledger.load(caches)
        return caches

    def table(self, requests: Sequence[Hashable], width: int | None = None) -> Any:
        """The table for `jkv.set_pages`, with the lengths and the copies that are due. It also serves as an array.

        Args:
            requests: That of each line, or None for an idle one.
            width: The pages in a line; by default as many as a row of the caches has.
        """
        named = _by_request(requests, [0] * len(requests))
        widths = {key: ledger.check_table(named, width) for key, ledger in self._ledgers.items()}
        return self._result({key: ledger.table(requests, widths[key]) for key, ledger in self._ledgers.items()})

    def advance(self, request: Hashable, tokens: Sequence[int], *, inserted: bool = False) -> None:
        """Records tokens that have been written. Full pages can be matched from now on.

        Pass `inserted=True` if `jkv.insert` put them there. A window then wrote only its last pages.
        """
        tokens = checked_tokens(tokens)
        for ledger in self._ledgers.values():
            ledger.check_reserved(request, len(tokens))
        for ledger in self._ledgers.values():
            ledger.advance(request, tokens, inserted)

    def trim(self, request: Hashable, n: int) -> None:
        """Forgets the newest `n` tokens, and releases the pages past them. The next table trims the row too."""
        for ledger in self._ledgers.values():
            ledger.check_trim(request, n)
        for ledger in self._ledgers.values():
            ledger.trim(request, int(n))

    def close(self, request: Hashable) -> None:
        """Releases a request's pages. Those of a prefix stay until they are the least recently used."""
        for ledger in self._ledgers.values():
            ledger.close(request)

    def _most(self, most: int | None) -> int | None:
        return 0 if self._is_hybrid else most

    def _result(self, by_retention: dict) -> Any:
        return by_retention


class PagePool(PagePools):
    """`PagePools` for one retention, from sizes alone. Its `table` and `reserve` give no mappings.

    Args:
        num_pages: The pages of one batch shard.
        page_size: The tokens in a page. `jkv.set_pages` refuses a table for another size than the cache's.
        spec: That of the layers, so that the pool takes back the pages that a window has left, and knows how many
            exact tokens there are.
        store: As in `PagePools`. It needs a `spec`.
        shard: As in `PagePools`.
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
        sizes = integer("num_pages", num_pages, 1), integer("page_size", page_size, 1)
        expect_type("store", store, PageStore | None, "a PageStore")
        self._store = store
        expect_type("spec", spec, CacheSpec | None if store is None else CacheSpec, "a CacheSpec")
        width = ceil_div(spec.retention.span, sizes[1]) if spec and isinstance(spec.retention, Full) else 0
        self._is_hybrid = False
        self._ledgers = {spec and spec.retention: Ledger(*sizes, width, spec, store, integer("shard", shard))}

    @property
    def num_pages(self) -> int:
        return self._result(self._ledgers).num_pages

    @property
    def page_size(self) -> int:
        return self._result(self._ledgers).page_size

    def _result(self, by_retention: dict) -> Any:
        return next(iter(by_retention.values()))


def _hashable(request: Hashable) -> Hashable:
    expect_type("request", request, Hashable, "a hashable name")
    return request


def _by_request(requests: Sequence[Hashable], counts: list[int]) -> dict[Hashable, int]:
    pairs = [(_hashable(request), count) for request, count in zip(requests, counts) if request is not None]
    if len(named := dict(pairs)) < len(pairs):
        raise KVCacheError("a request can have only one line of a table; fork it for another", "requests")
    return named

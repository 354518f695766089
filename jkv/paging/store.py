"""Pages that a pool has evicted, in host memory or in a folder."""

import collections
import contextlib
import hashlib
import json
import os
import warnings
from pathlib import Path

import numpy as np

from jkv.arrays import on_host
from jkv.cache.kvcache import KVCache, layout_of
from jkv.cache.leaves import page_counts
from jkv.cache.remap import Contents
from jkv.cache.trees import Caches
from jkv.errors import KVCacheError, expect_type, integer
from jkv.paging.layers import by_retention, paged_tree
from jkv.paging.moving import assign_pages, page_of
from jkv.saving.container import FilePath, replacing
from jkv.saving.pages import PageFormat
from jkv.spec.placement import batch_shards
from jkv.spec.retention import Retention
from jkv.units import parse_bytes

_SUFFIX = ".jkv-page"


class PageStore:
    """Keeps the pages that pools evict, so that later requests can hit them. The least recently used go first.

    A page is found only under the same model, specs, calibrations, namespace and text.

    Args:
        caches: The model's paged caches. They tell the specs and calibrations, and are not kept.
        budget: The most bytes to hold, as a number or as text such as `"8GiB"`.
        model: A name for the model's weights. Change it whenever they change.
        folder: Where to keep the pages, so that they outlast the process. By default they stay in host memory.
            The budget covers all the pages in the folder when the store is made, whichever model wrote them.
    """

    def __init__(self, caches: object, budget: int | str, *, model: str, folder: FilePath | None = None) -> None:
        expect_type("model", model, str, "a string")
        expect_type("folder", folder, str | os.PathLike | None, "a path")
        if "://" in str(folder):
            raise KVCacheError(f"folder must be a local path, got {folder}", "folder")
        self.budget = integer("budget", parse_bytes(budget) if isinstance(budget, str) else budget, 0, 2**63)
        if paged_tree(caches).arrays:
            raise KVCacheError("pages do not hold recurrent state, so a hybrid model cannot start on them", "caches")
        self._shelves = {retention: Shelf(self, model, layers) for retention, layers in by_retention(caches).items()}
        self._folder = None if folder is None else Path(folder).expanduser()
        self._payloads: dict[str, bytes] = {}
        self._sizes: collections.OrderedDict[str, int] = collections.OrderedDict()  # least recently used first
        if self._folder:
            self._folder.mkdir(parents=True, exist_ok=True)
            files = sorted((path.stat().st_mtime, path) for path in self._folder.glob(f"*{_SUFFIX}"))
            self._sizes.update((path.stem, path.stat().st_size) for _, path in files)
        self._nbytes = sum(self._sizes.values())
        self._make_room(0)

    @property
    def nbytes(self) -> int:
        """What it holds now."""
        return self._nbytes

    def __len__(self) -> int:
        return len(self._sizes)

    def _shelf(self, retention: Retention, page_size: int) -> "Shelf":
        if retention not in self._shelves or self._shelves[retention].page_size != page_size:
            raise KVCacheError(f"the store's caches have no layer with {retention} and pages of {page_size}", "store")
        return self._shelves[retention]

    def _path(self, key: str) -> Path:
        assert self._folder is not None
        return self._folder / f"{key}{_SUFFIX}"

    def _get(self, key: str) -> bytes:
        self._sizes.move_to_end(key)
        return self._path(key).read_bytes() if self._folder else self._payloads[key]

    def _put(self, key: str, payload: bytes) -> None:
        if len(payload) > self.budget:
            return
        self._make_room(len(payload))
        if self._folder:
            with replacing(self._path(key)) as file:
                file.write(payload)
        else:
            self._payloads[key] = payload
        self._sizes[key] = len(payload)
        self._nbytes += len(payload)

    def _make_room(self, nbytes: int) -> None:
        while self._nbytes + nbytes > self.budget:
            self._drop(next(iter(self._sizes)))

    def _drop(self, key: str) -> None:
        self._nbytes -= self._sizes.pop(key)
        self._payloads.pop(key, None)
        if self._folder:
            with contextlib.suppress(OSError):
                self._path(key).unlink()


def shard_pages(cache: KVCache) -> int:
    return page_counts(cache)[0] // batch_shards(cache.placement)


class Shelf:
    """A store as the pool of one retention uses it. Pages go by the pool's digests of namespace and text."""

    def __init__(self, store: PageStore, model: str, layers: dict[str, KVCache]) -> None:
        self._store, self._format, self._retention = (
            store,
            PageFormat(layers),
            next(iter(layers.values())).spec.retention,
        )
        self._identity = hashlib.sha256(json.dumps([model, self._format.layers]).encode()).digest()
        self.page_size = layout_of(next(iter(layers.values()))).page_size

    def __contains__(self, digest: bytes) -> bool:
        return self._key(digest) in self._store._sizes

    def _key(self, digest: bytes) -> str:
        return hashlib.sha256(self._identity + digest).hexdigest()

    def get(self, digest: bytes) -> list[Contents] | None:
        """A page that it contains; None if that proves damaged."""
        key = self._key(digest)
        try:
            return self._format.read(self._store._get(key), key)
        except (KVCacheError, OSError) as error:
            self._store._drop(key)
            warnings.warn(f"the stored page {key} is damaged, and counts as a miss: {error}", stacklevel=4)
            return None

    def spill(self, caches: object, shard: int, num_pages: int, pages: dict[int, bytes]) -> None:
        """Checks the caches, and stores some pages of a batch shard."""
        layers = by_retention(caches).get(self._retention, {})
        if PageFormat(layers).layers != self._format.layers:
            raise KVCacheError("these caches differ in layers, specs or calibrations from the store's", "caches")
        for cache in layers.values():
            integer("shard", shard, 0, batch_shards(cache.placement) - 1)
            integer("num_pages", num_pages, 1, shard_pages(cache))
        for page, digest in pages.items():
            if digest not in self:
                self._keep(digest, [page_of(cache, shard * shard_pages(cache) + page) for cache in layers.values()])

    def load(self, caches: Caches, shard: int, pages: dict[int, list[Contents]]) -> Caches:
        """Fills some pages of a batch shard in place."""
        tree, layers = paged_tree(caches), by_retention(caches)[self._retention]
        first = shard * shard_pages(next(iter(layers.values())))
        filled = assign_pages(layers, {first + page: own for page, own in pages.items()})
        return tree.rebuilt((tree.caches | filled).values())

    def _keep(self, digest: bytes, contents: list[Contents]) -> None:
        # The pool only hears that tokens were written. The device knows.
        if all((np.diff(on_host(each.written)) == self.page_size).all() for each in contents):
            try:
                self._store._put(key := self._key(digest), self._format.write(contents, key))
            except (KVCacheError, OSError) as error:
                warnings.warn(f"a page could not be stored: {error}", stacklevel=4)

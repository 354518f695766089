"""Pages that a pool has evicted, and which of them a budget keeps."""

import contextlib
import hashlib
import json
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import filelock
import numpy as np

from jkv.arrays import on_host
from jkv.cache.contents import Contents
from jkv.cache.kvcache import KVCache, layout_of
from jkv.cache.trees import Caches
from jkv.errors import KVCacheError, expect_type, integer
from jkv.paging.allocator import Prefix
from jkv.paging.moving import fill_pages, page_of
from jkv.paging.tables import by_retention, paged_tree, shard_pages
from jkv.saving.container import FilePath
from jkv.saving.pages import PageFormat
from jkv.spec.placement import batch_shards
from jkv.spec.retention import Retention
from jkv.units import parse_bytes

_SUFFIX = ".jkv-page"
_PAGE_NAME = re.compile("[0-9a-f]{64}" + re.escape(_SUFFIX))


class Entry(NamedTuple):
    used: int
    key: str
    nbytes: int


class Memory:
    def __init__(self) -> None:
        self._pages: dict[str, tuple[int, bytes]] = {}
        self.nbytes = 0

    def locked(self) -> contextlib.AbstractContextManager:
        return contextlib.nullcontext()

    def entries(self) -> list[Entry]:
        return list(filter(None, map(self.entry, self._pages)))

    def entry(self, key: str) -> Entry | None:
        return Entry(self._pages[key][0], key, len(self._pages[key][1])) if key in self._pages else None

    def read(self, key: str) -> bytes:
        return self._pages[key][1]

    def write(self, key: str, payload: bytes, used: int) -> None:
        self._pages[key] = used, payload

    def touch(self, key: str, used: int) -> None:
        if key in self._pages:
            self.write(key, self.read(key), used)

    def remove(self, key: str) -> None:
        del self._pages[key]


class Folder:
    """The files are the only record of the pages, so a killed process can leave no index behind that is wrong.

    Their total is kept beside them, so that a write need not list them. It errs high, and each listing corrects it.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._total, self._unfinished = path / ".jkv-bytes", path / ".jkv-unfinished"

    @property
    def nbytes(self) -> int:
        with contextlib.suppress(FileNotFoundError, ValueError):
            return int(self._total.read_bytes())
        return sum(entry.nbytes for entry in self.entries())

    @nbytes.setter
    def nbytes(self, total: int) -> None:
        self._total.write_bytes(b"%d" % total)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """For whoever writes or removes a page. A file that is unfinished then is a killed process's."""
        self._path.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self._path / ".jkv-lock"):
            self._unfinished.unlink(missing_ok=True)
            yield

    def entries(self) -> list[Entry]:
        names = os.listdir(self._path) if self._path.is_dir() else []
        keys = (name.removesuffix(_SUFFIX) for name in filter(_PAGE_NAME.fullmatch, names))
        return list(filter(None, map(self.entry, keys)))

    def entry(self, key: str) -> Entry | None:
        try:
            status = self._file(key).stat()
        except OSError:
            return None
        return Entry(status.st_mtime_ns, key, status.st_size)

    def read(self, key: str) -> bytes:
        return self._file(key).read_bytes()

    def write(self, key: str, payload: bytes, used: int) -> None:
        try:
            self._unfinished.write_bytes(payload)
            os.utime(self._unfinished, ns=(used, used))
            self._unfinished.replace(self._file(key))
        finally:
            self._unfinished.unlink(missing_ok=True)

    def touch(self, key: str, used: int) -> None:
        with contextlib.suppress(OSError):  # it is gone, or the folder is only for reading
            os.utime(self._file(key), ns=(used, used))

    def remove(self, key: str) -> None:
        self._file(key).unlink(missing_ok=True)

    def _file(self, key: str) -> Path:
        return self._path / f"{key}{_SUFFIX}"


class PageStore:
    """Keeps the pages that pools evict, so that later requests can hit them. The least recently used go first.

    A page is found only under the same model, specs, calibrations, namespace and text.

    Args:
        caches: The model's paged caches. They tell the specs and calibrations, and are not kept.
        budget: The most bytes to hold, as a number or as text such as `"8GiB"`.
        model: A name for the model's weights. Change it whenever they change.
        folder: Where to keep the pages, so that they outlast the process. By default they stay in host memory.
            The budget covers all the pages in the folder, whichever store wrote them. Only a write evicts any.
    """

    def __init__(self, caches: object, budget: int | str, *, model: str, folder: FilePath | None = None) -> None:
        expect_type("model", model, str, "a string")
        expect_type("folder", folder, str | os.PathLike | None, "a path")
        if "://" in str(folder):
            raise KVCacheError(f"folder must be a local path, got {folder}", "folder")
        self.budget = integer("budget", parse_bytes(budget) if isinstance(budget, str) else budget, 0, 2**63)
        if paged_tree(caches).arrays:
            raise KVCacheError("pages do not hold recurrent state, so a hybrid model cannot start on them", "caches")
        self._holder: Memory | Folder = Memory()
        self._oldest: list[Entry] = []  # as last listed, the oldest last
        if folder is not None:
            (path := Path(folder).expanduser().resolve()).mkdir(parents=True, exist_ok=True)
            self._holder = Folder(path)
            with contextlib.suppress(OSError), self._holder.locked():  # a folder that is only for reading still hits
                self._list()
        self._shelves = {retention: Shelf(self, model, layers) for retention, layers in by_retention(caches).items()}

    @property
    def nbytes(self) -> int:
        """What it holds now."""
        return sum(entry.nbytes for entry in self._holder.entries())

    def __len__(self) -> int:
        return len(self._holder.entries())

    def _put(self, key: str, payload: bytes, used: int) -> None:
        """Unless room for it would cost a page that was used later."""
        holder = self._holder
        with holder.locked():
            if len(payload) > self.budget or holder.entry(key):
                return
            while holder.nbytes + len(payload) > self.budget:
                if not self._oldest or holder.entry(self._oldest[-1].key) is None:
                    self._list()
                elif holder.entry(self._oldest[-1].key) != self._oldest[-1]:
                    self._oldest.pop()
                elif self._oldest[-1].used < used:
                    self._remove(self._oldest.pop().key)
                else:
                    return
            holder.nbytes += len(payload)
            holder.write(key, payload, used)

    def _list(self) -> None:
        self._oldest = sorted(self._holder.entries(), reverse=True)
        self._holder.nbytes = sum(entry.nbytes for entry in self._oldest)

    def _remove(self, key: str) -> None:
        if entry := self._holder.entry(key):
            total = self._holder.nbytes
            self._holder.remove(key)
            self._holder.nbytes = total - entry.nbytes


def shelf_of(store: PageStore, retention: Retention, page_size: int) -> "Shelf":
    if retention not in store._shelves or store._shelves[retention].page_size != page_size:
        raise KVCacheError(f"the store's caches have no layer with {retention} and pages of {page_size}", "store")
    return store._shelves[retention]


class Shelf:
    """A store as the pool of one retention uses it. Pages go by the pool's digests of namespace and text.

    The pages of a text count as used a nanosecond apart, the first one last, since without it the others are no use.
    """

    def __init__(self, store: PageStore, model: str, layers: dict[str, KVCache]) -> None:
        self._store, self._holder, self._format = store, store._holder, PageFormat(layers)
        first = next(iter(layers.values()))
        self._identity = hashlib.sha256(json.dumps([model, self._format.layers]).encode()).digest()
        self._retention, self.page_size = first.spec.retention, layout_of(first).page_size

    def __contains__(self, digest: bytes) -> bool:
        return self._holder.entry(self._key(digest)) is not None

    def _key(self, digest: bytes) -> str:
        """Any pool can read a page of version 1. Those of version 2 have other keys, since not every pool can."""
        plain, with_means = (hashlib.sha256(self._identity + digest + tag).hexdigest() for tag in (b"", b"2"))
        return plain if self._format.version == "1" or self._holder.entry(plain) else with_means

    def get(self, digest: bytes) -> list[Contents] | None:
        """A page that it contained; None if that is gone, cannot be read now, or proves damaged."""
        try:
            return self._format.read(self._holder.read(key := self._key(digest)), key)
        except FileNotFoundError:  # another process has evicted it
            pass
        except OSError as error:
            warnings.warn(f"the stored page {key} cannot be read now, and counts as a miss: {error}", stacklevel=5)
        except KVCacheError as error:
            with contextlib.suppress(OSError), self._holder.locked():
                self._store._remove(key)
            warnings.warn(f"the stored page {key} is damaged, and counts as a miss: {error}", stacklevel=5)
        return None

    def touch(self, digests: Sequence[bytes], now: int) -> None:
        """Of a text's pages."""
        for column, digest in enumerate(digests):
            self._holder.touch(self._key(digest), now - column)

    def spill(self, caches: object, shard: int, num_pages: int, pages: list[tuple[int, Prefix]], now: int) -> None:
        """Checks the caches, and stores some pages of a batch shard."""
        layers = by_retention(caches).get(self._retention, {})
        if PageFormat(layers).layers != self._format.layers:
            raise KVCacheError("these caches differ in layers, specs or calibrations from the store's", "caches")
        for cache in layers.values():
            integer("shard", shard, 0, batch_shards(cache.placement) - 1)
            integer("num_pages", num_pages, 1, shard_pages(cache))
        pages = sorted(pages, key=lambda each: each[1].column)
        for prefix in {id(prefix.digests): prefix for _, prefix in pages}.values():  # the last of each text
            self.touch(prefix.digests[1 : prefix.column + 2], now)
        for page, prefix in pages:
            if prefix.digest not in self:
                contents = [page_of(c, shard * shard_pages(c) + page, prefix.stamp) for c in layers.values()]
                self._keep(self._key(prefix.digest), contents, now - prefix.column)

    def load(self, caches: Caches, shard: int, pages: dict[tuple[int, int], list[Contents]]) -> Caches:
        """Fills some pages of a batch shard in place. They go by page and stamp."""
        tree, layers = paged_tree(caches), by_retention(caches)[self._retention]
        first = shard * shard_pages(next(iter(layers.values())))
        filled = fill_pages(layers, {(first + page, stamp): own for (page, stamp), own in pages.items()})
        return tree.rebuilt((tree.caches | filled).values())

    def _keep(self, key: str, contents: list[Contents], used: int) -> None:
        # The pool only hears that tokens were written. The device knows.
        if all((np.diff(on_host(each.written)) == self.page_size).all() for each in contents):
            try:
                self._store._put(key, self._format.write(contents, key), used)
            except (KVCacheError, OSError) as error:
                warnings.warn(f"a page could not be stored: {error}", stacklevel=5)

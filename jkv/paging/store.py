"""Pages that a pool has evicted, and which of them a budget keeps."""

import contextlib
import functools
import hashlib
import json
import os
import re
import sqlite3
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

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
_FAILURES = (OSError, sqlite3.Error)
_TICK = 2**20  # more than a text has pages
_WRITE_WAIT, _HIT_WAIT = 60, 1  # seconds for another process's lock; a hit needs it only to note its use
_SCHEMA = """
PRAGMA synchronous = OFF;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS pages (key TEXT PRIMARY KEY, used INTEGER, nbytes INTEGER);
CREATE INDEX IF NOT EXISTS by_use ON pages (used);
CREATE TABLE IF NOT EXISTS total AS SELECT 0 AS nbytes;
CREATE TRIGGER IF NOT EXISTS added AFTER INSERT ON pages BEGIN UPDATE total SET nbytes = nbytes + new.nbytes; END;
CREATE TRIGGER IF NOT EXISTS removed AFTER DELETE ON pages BEGIN UPDATE total SET nbytes = nbytes - old.nbytes; END;
"""


class Memory(dict[str, bytes]):
    def __init__(self) -> None:
        self._index = sqlite3.connect(":memory:", check_same_thread=False)
        self._index.executescript(_SCHEMA)

    def index(self, wait: float = _WRITE_WAIT) -> contextlib.AbstractContextManager[sqlite3.Connection]:
        """One transaction."""
        return self._index

    def sizes(self) -> dict[str, int]:
        return {key: len(payload) for key, payload in self.items()}

    def remove(self, key: str) -> None:
        self.pop(key, None)


class Folder:
    """A file for each page. The index holds only their order and sizes, and is made again from them if it is lost."""

    def __init__(self, path: Path) -> None:
        self._path, self._index, self._unfinished = path, path / ".jkv-index", path / ".jkv-unfinished"

    @contextlib.contextmanager
    def index(self, wait: float = _WRITE_WAIT) -> Iterator[sqlite3.Connection]:
        """One transaction, which keeps other writers out. A file that is unfinished then is a killed process's."""
        self._path.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            self._index.touch(exist_ok=False)  # SQLite would keep the group from writing, whatever the umask
        with contextlib.closing(sqlite3.connect(self._index, timeout=wait)) as index, index:
            try:
                index.executescript(_SCHEMA)
                self._unfinished.unlink(missing_ok=True)
                if not index.execute("SELECT 1 FROM pages").fetchone():
                    self.reconcile(index)
                yield index
            except sqlite3.DatabaseError as error:
                if type(error) is sqlite3.DatabaseError:  # damaged, and not merely busy or full
                    self._index.unlink(missing_ok=True)
                raise

    def reconcile(self, index: sqlite3.Connection) -> None:
        """Pages that the index lacks become its oldest."""
        sizes, listed = self.sizes(), dict(index.execute("SELECT key, used FROM pages"))
        index.executemany("DELETE FROM pages WHERE key = ?", zip(listed.keys() - sizes.keys()))
        ages = enumerate(sizes.items(), min(listed.values(), default=0) - len(sizes))
        index.executemany("INSERT OR IGNORE INTO pages VALUES (?, ?, ?)", ((key, age, n) for age, (key, n) in ages))

    def sizes(self) -> dict[str, int]:
        """The oldest file first."""
        found = []
        for name in filter(_PAGE_NAME.fullmatch, os.listdir(self._path) if self._path.is_dir() else []):
            with contextlib.suppress(OSError):
                found.append(((status := (self._path / name).stat()).st_mtime_ns, name, status.st_size))
        return {name.removesuffix(_SUFFIX): size for _, name, size in sorted(found)}

    def __contains__(self, key: str) -> bool:
        return os.path.exists(self._file(key))

    def __getitem__(self, key: str) -> bytes:
        return self._file(key).read_bytes()

    def __setitem__(self, key: str, payload: bytes) -> None:
        try:
            self._unfinished.write_bytes(payload)
            self._unfinished.replace(self._file(key))
        finally:
            self._unfinished.unlink(missing_ok=True)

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
        if folder is not None:
            (path := Path(folder).expanduser().resolve()).mkdir(parents=True, exist_ok=True)
            self._holder = holder = Folder(path)
            for _ in range(2):  # the first try may only clear a damaged index
                with contextlib.suppress(*_FAILURES), holder.index() as index:  # a folder for reading only still hits
                    holder.reconcile(index)
                    break
        self._shelves = {retention: Shelf(self, model, layers) for retention, layers in by_retention(caches).items()}

    @property
    def nbytes(self) -> int:
        """What it holds now."""
        return sum(self._holder.sizes().values())

    def __len__(self) -> int:
        return len(self._holder.sizes())

    def _put(self, key: str, payload: bytes, used: int) -> None:
        """Unless room for it would cost a page that was used later. Those go only once it is safely there."""
        with contextlib.ExitStack() as undo:
            with self._holder.index() as index:
                if key in self._holder:
                    return
                index.execute("DELETE FROM pages WHERE key = ?", [key])
                if (evicted := self._to_evict(index, len(payload), used)) is None:
                    return
                self._holder[key] = payload
                undo.callback(self._holder.remove, key)
                index.executemany("DELETE FROM pages WHERE key = ?", zip(evicted))
                index.execute("INSERT INTO pages VALUES (?, ?, ?)", [key, used, len(payload)])
            undo.pop_all()
        for each in evicted:
            self._holder.remove(each)

    def _to_evict(self, index: sqlite3.Connection, nbytes: int, used: int) -> list[str] | None:
        excess, keys = index.execute("SELECT nbytes FROM total").fetchone()[0] + nbytes - self.budget, []
        older = index.execute("SELECT key, nbytes FROM pages WHERE used < ? ORDER BY used", [used])
        with contextlib.closing(older):  # or it would keep its lock
            while excess > 0 and (page := older.fetchone()):
                keys.append(page[0])
                excess -= page[1]
        return None if excess > 0 else keys


def clock_of(store: PageStore | None) -> Callable[[], int]:
    """One moment, later than any use of the store's pages. It is counted, so no clock can be wrong."""

    @functools.cache
    def now() -> int:
        assert store is not None
        with contextlib.suppress(*_FAILURES), store._holder.index(_HIT_WAIT) as index:
            return index.execute("SELECT coalesce(max(used), 0) FROM pages").fetchone()[0] + _TICK
        return 0

    return now


def shelf_of(store: PageStore, retention: Retention, page_size: int) -> "Shelf":
    if retention not in store._shelves or store._shelves[retention].page_size != page_size:
        raise KVCacheError(f"the store's caches have no layer with {retention} and pages of {page_size}", "store")
    return store._shelves[retention]


class Shelf:
    """A store as the pool of one retention uses it. Pages go by the pool's digests of namespace and text.

    The pages of a text count as used one after another, the first one last, since without it the others are no use.
    """

    def __init__(self, store: PageStore, model: str, layers: dict[str, KVCache]) -> None:
        self._store, self._holder, self._format = store, store._holder, PageFormat(layers)
        first = next(iter(layers.values()))
        self._identity = hashlib.sha256(json.dumps([model, self._format.layers]).encode()).digest()
        self._retention, self.page_size = first.spec.retention, layout_of(first).page_size

    def __contains__(self, digest: bytes) -> bool:
        return self._key(digest) in self._holder

    def _key(self, digest: bytes) -> str:
        """Any pool can read a page of version 1. Those of version 2 have other keys, since not every pool can."""
        plain, with_means = (hashlib.sha256(self._identity + digest + tag).hexdigest() for tag in (b"", b"2"))
        return plain if self._format.version == "1" or plain in self._holder else with_means

    def get(self, digest: bytes) -> list[Contents] | None:
        """A page that it contained; None if that is gone, cannot be read now, or proves damaged."""
        try:
            return self._format.read(self._holder[key := self._key(digest)], key)
        except FileNotFoundError:  # another process has evicted it
            pass
        except OSError as error:
            warnings.warn(f"the stored page {key} cannot be read now, and counts as a miss: {error}", stacklevel=5)
        except KVCacheError as error:
            with contextlib.suppress(*_FAILURES), self._holder.index() as index:
                self._holder.remove(key)
                index.execute("DELETE FROM pages WHERE key = ?", [key])
            warnings.warn(f"the stored page {key} is damaged, and counts as a miss: {error}", stacklevel=5)
        return None

    def touch(self, digests: Sequence[bytes], now: int) -> None:
        """Of a text's pages."""
        uses = [(now - column, self._key(digest)) for column, digest in enumerate(digests)]
        with contextlib.suppress(*_FAILURES), self._holder.index(_HIT_WAIT) as index:
            index.executemany("UPDATE pages SET used = max(used, ?) WHERE key = ?", uses)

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
        # The pool only hears that tokens were written. Each device knows.
        written = (shard.data for each in contents for shard in each.written.addressable_shards)
        if all((np.diff(np.asarray(x)) == self.page_size).all() for x in written):
            try:
                self._store._put(key, self._format.write(contents, key), used)
            except (KVCacheError, *_FAILURES) as error:
                warnings.warn(f"a page could not be stored: {error}", stacklevel=5)

"""Where a store's pages lie: in host memory, or as the files of a folder that processes may share.

Each page has a key, a size, and the time of its last use in nanoseconds.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import filelock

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
        return list(
            filter(None, (self.entry(name.removesuffix(_SUFFIX)) for name in filter(_PAGE_NAME.fullmatch, names)))
        )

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

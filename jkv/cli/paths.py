"""The text files that a command reads, and the checks on the files that it will write."""

import itertools
import os
from collections.abc import Iterable
from pathlib import Path

from jkv.errors import KVCacheError

_PIECE = 2**16


def read_text(path: Path, most: int) -> str:
    """Up to `most` characters of a UTF-8 file."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            # In pieces, since one read allocates all that it is asked for.
            text = "".join(itertools.islice(iter(lambda: file.read(_PIECE), ""), most // _PIECE + 1))[:most]
    except UnicodeDecodeError as error:
        raise KVCacheError(f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8", "text") from None
    if "\0" in text:
        raise KVCacheError(f"{path} holds NUL bytes, so it is not UTF-8 text; save it as UTF-8", "text")
    return text


def check_output(flag: str, path: Path, inputs: Iterable[Path | None]) -> None:
    """Refuses, before any long work, a file that cannot be written or that is one of the inputs by any name."""
    if not path.parent.is_dir():
        raise KVCacheError(f"{flag}: there is no folder {path.parent}", "path")
    if not path.exists():
        return
    if not path.is_file():
        raise KVCacheError(f"{flag}: {path} exists and is no regular file", "path")
    for source in inputs:
        if source and os.path.exists(source) and path.samefile(source):
            raise KVCacheError(f"{flag} would overwrite the input {source}", "path")

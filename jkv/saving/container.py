"""The safetensors container, read and written in pieces, so that no file is ever whole in memory."""

import contextlib
import dataclasses
import json
import math
import os
import secrets
import shutil
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import jax.numpy as jnp
import numpy as np

from jkv.errors import KVCacheError, expect_type, freeze, integer, one_of

FilePath = str | os.PathLike[str]

_NAMES = {"BOOL": "bool", "BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"}
_NAMES |= {f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
_NAMES |= {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "C64": "complex64"}
DTYPES = tuple(_NAMES.values())
_DTYPES = {code: jnp.dtype(name) for code, name in _NAMES.items()}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_PIECE_BYTES = 4 * 2**20
_ABANDONED = 3600  # seconds since a temporary file was last written


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    """The most that a file may ask of a restore. Pass larger ones for files that you trust."""

    header_bytes: int = 16 * 2**20
    nesting: int = 32  # of the pytree, and of the metadata
    layers: int = 4096
    memory_bytes: int = 64 * 2**30  # of the restored caches, unless `like` sets their size

    def __post_init__(self) -> None:
        freeze(self, **{name: integer(name, value, 1, 2**63) for name, value in vars(self).items()})


def enforce(limits: Limits, name: str, needed: int) -> None:
    if needed > (limit := getattr(limits, name)):
        raise KVCacheError(
            f"the file needs {name}={needed}, past the limit of {limit}; if you trust it, pass larger jkv.Limits", name
        )


class Tensor(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def pieces(self) -> Iterator[slice]:
        """Runs of the first axis, of a few MiB each where it allows."""
        if self.nbytes:
            step = max(1, _PIECE_BYTES * self.shape[0] // self.nbytes)
            yield from (slice(i, min(i + step, self.shape[0])) for i in range(0, self.shape[0], step))

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


def parse_json(field: str, text: str | bytes) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(members := dict(pairs)) < len(pairs):
            raise ValueError("a key appears twice")
        return members

    try:
        return json.loads(text, object_pairs_hook=unique)
    except RecursionError:
        raise KVCacheError(f"the {field} is nested too deeply", "nesting") from None
    except ValueError as error:
        raise KVCacheError(f"the {field} is not valid JSON: {error}", field) from None


class Reader:
    """A file whose header is well formed and whose tensors fill it exactly. Threads may share it."""

    def __init__(self, file: BinaryIO, limits: Limits) -> None:
        expect_type("limits", limits, Limits, "a Limits")
        self._file, self._lock = file, threading.Lock()
        self.size = file.seek(0, os.SEEK_END)
        file.seek(0)
        length = int.from_bytes(file.read(8), "little")
        if self.size < 8 + length:
            raise KVCacheError(f"truncated, or no safetensors file: its {self.size} bytes hold no header", "header")
        enforce(limits, "header_bytes", length)
        header = parse_json("header", file.read(length))
        expect_type("header", header, dict, "a JSON object")
        self.metadata: dict[str, str] = header.pop("__metadata__", None) or {}
        if not isinstance(self.metadata, dict) or not all(isinstance(v, str) for v in self.metadata.values()):
            raise KVCacheError("the header's __metadata__ must map strings to strings", "header")
        self.tensors: dict[str, Tensor] = {}
        self._offsets: dict[str, int] = {}
        entries = [(*_entry(name, entry), name) for name, entry in header.items()]
        end = 8 + length
        for (start, _), tensor, name in sorted(entries, key=lambda entry: entry[0]):
            if 8 + length + start != end:
                raise KVCacheError(f"tensor {name:.80} does not begin where the one before it ends", name)
            self.tensors[name], self._offsets[name] = tensor, end
            end += tensor.nbytes
            if end > self.size:
                raise KVCacheError(f"truncated: tensor {name:.80} ends at byte {end} of {self.size}", name)
        if end != self.size:
            raise KVCacheError(f"{self.size - end} stray bytes follow the last tensor", "header")

    def read(self, name: str, piece: slice | None = None) -> np.ndarray:
        tensor, offset = self.tensors[name], self._offsets[name]
        shape = tensor.shape
        if piece is not None:
            shape, offset = ((piece.stop - piece.start, *shape[1:]), offset + piece.start * tensor.nbytes // shape[0])
        array = np.empty(shape, tensor.dtype)
        with self._lock:
            self._file.seek(offset)
            if self._file.readinto(raw(array)) != array.nbytes:  # type: ignore[attr-defined]
                raise KVCacheError(f"truncated while tensor {name:.80} was being read", name)
        return array


def _entry(name: str, entry: Any) -> tuple[list[int], Tensor]:
    try:
        expect_type("entry", entry, dict, "an object")
        shape, offsets = entry.get("shape"), entry.get("data_offsets")
        if not (isinstance(shape, list) and len(shape) <= 8 and isinstance(offsets, list) and len(offsets) == 2):
            raise KVCacheError("it needs a shape of up to 8 sizes, and two data_offsets")
        tensor = Tensor(_DTYPES[one_of("dtype", entry.get("dtype"), _DTYPES)], tuple(integer("size", n) for n in shape))
        start, end = (integer("offset", n, 0, 2**63) for n in offsets)
        if end - start != tensor.nbytes:
            raise KVCacheError(f"{tensor} takes {tensor.nbytes} bytes, not {end - start}")
    except KVCacheError as error:
        raise KVCacheError(f"tensor {name:.80}: {error}", name) from None
    return offsets, tensor


class Writer:
    """Writes the header, then takes the tensors' pieces in any order and from any thread."""

    def __init__(self, file: BinaryIO, metadata: Mapping[str, str], tensors: Mapping[str, Tensor]) -> None:
        self._file, self._lock, self._offsets = file, threading.Lock(), {}
        header: dict[str, Any] = {"__metadata__": metadata}
        end = 0
        # Widest first, so that each tensor is aligned.
        for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize):
            self._offsets[name], end = end, end + tensor.nbytes
            offsets = [self._offsets[name], end]
            header[name] = {"dtype": _CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self._start = file.write(len(text).to_bytes(8, "little") + text)

    def append(self, name: str, piece: np.ndarray) -> None:
        with self._lock:
            self._file.seek(self._start + self._offsets[name])
            self._offsets[name] += self._file.write(raw(piece))


def raw(array: np.ndarray) -> Any:
    """The bytes of an array, without a copy if it is contiguous."""
    return array.reshape(-1).view(np.uint8) if array.flags.c_contiguous else raw(array.copy())


@contextlib.contextmanager
def replacing(path: FilePath) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` only once it is whole."""
    expect_type("path", path, str | os.PathLike, "a file name")
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise KVCacheError(f"{path} exists and is no regular file", "path")
    temporary = target.with_name(f".jkv-{secrets.token_hex(8)}.tmp")
    try:
        with open(temporary, "xb") as file:
            _remove_leftovers(temporary)
            if target.exists():
                shutil.copymode(target, temporary)
            yield file
        os.replace(temporary, target)
    except OSError as error:
        error.filename = os.fspath(path)
        raise
    finally:
        temporary.unlink(missing_ok=True)


def _remove_leftovers(fresh: Path) -> None:
    """Of saves that were killed. Their age is told by the file system's own clock."""
    for other in fresh.parent.glob(f".jkv-{'[0-9a-f]' * 16}.tmp"):
        with contextlib.suppress(OSError):
            if fresh.stat().st_mtime - other.stat().st_mtime > _ABANDONED:
                other.unlink()

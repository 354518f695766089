"""Saving and restoring one file or payload."""

import io
import zlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO

import jax
import numpy as np

from jkv.errors import KVCacheError, expect_type
from jkv.saving import host, validation
from jkv.saving.container import FilePath, Limits, Reader, Tensor, Writer, raw, replacing
from jkv.saving.description import CHECKSUMS, Description, Layer, State, is_statistic, plain_tree
from jkv.saving.pairing import numbered_order, paired

_THREADS = 4


def save(path: FilePath, caches: object, *, metadata: dict[str, Any] | None = None) -> None:
    """Writes the tokens that caches hold, still encoded. The previous file stays until this one is whole.

    Args:
        path: Where to write a safetensors file.
        caches: A cache, or a pytree of caches, stacks and recurrent state. A flagged cache raises.
        metadata: Anything that JSON keeps unchanged.
    """
    with replacing(path) as file:
        _write(file, caches, metadata)


def to_payload(caches: object, *, metadata: dict[str, Any] | None = None) -> bytes:
    """The bytes that `save` would write for the same arguments."""
    _write(file := io.BytesIO(), caches, metadata)
    return file.getvalue()


def load(
    path: FilePath, *, like: object = None, backend: str = "auto", limits: Limits = Limits()
) -> tuple[Any, dict[str, Any]]:
    """Reads a file of `save`. If anything in it is amiss, it raises `KVCacheError` before touching a device.

    Args:
        path: The file.
        like: A pytree of caches, real or from `jax.eval_shape`. The result has its structure, capacities, back ends
            and placements. Layers pair by name, or by number where one side is a list.
        backend: As in `init`.
        limits: The most that the file may ask for.

    Returns:
        The caches and the metadata. Without `like`, pytrees other than lists, tuples and dicts come as a flat list.
    """
    with open(path, "rb") as file:
        return _read(file, like, backend, limits)


def restore(
    payload: bytes, *, like: object = None, backend: str = "auto", limits: Limits = Limits()
) -> tuple[Any, dict[str, Any]]:
    """`load`, from the bytes of `to_payload`."""
    expect_type("payload", payload, bytes | bytearray | memoryview, "bytes")
    return _read(io.BytesIO(payload), like, backend, limits)


def header_of(layers: list[Layer | State], caches: object, metadata: Any) -> tuple[Description, dict[str, str]]:
    if not layers:
        raise KVCacheError("there is no cache to save", "caches")
    description = Description(layers, plain_tree(caches), {} if metadata is None else metadata)
    version = max(layer.version for layer in layers)
    return description, {"format": "jkv", "version": str(version), "description": description.to_json()}


def description_checksum(header: dict[str, str]) -> int:
    return zlib.crc32(header["description"].encode(errors="surrogatepass"))


def with_checksums(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return tensors | {CHECKSUMS: Tensor(np.dtype("uint32"), (1 + len(tensors),))}


def _in_threads(work: Callable[..., Any], *arguments: Iterable[Any]) -> list[Any]:
    """Copies, checksums and I/O all release the GIL."""
    pool = ThreadPoolExecutor(_THREADS)
    try:
        return list(pool.map(work, *arguments))
    finally:
        pool.shutdown(cancel_futures=True)


def _write(file: BinaryIO, caches: Any, metadata: Any) -> None:
    hosts = host.fetch(caches)
    description, header = header_of([each.layer for each in hosts], caches, metadata)
    tensors = description.tensors()
    writer = Writer(file, header, with_checksums(tensors))

    def write(name: str) -> int:
        tensor, checksum, (index, field) = tensors[name], 0, name.split(".", 1)
        for heads in tensor.pieces():
            piece = np.empty((heads.stop - heads.start, *tensor.shape[1:]), tensor.dtype)
            writer.append(name, hosts[int(index)].get(field, heads, piece))
            checksum = zlib.crc32(raw(piece), checksum)
        return checksum

    writer.append(CHECKSUMS, np.array([description_checksum(header), *_in_threads(write, sorted(tensors))], np.uint32))


def examine(reader: Reader, limits: Limits) -> Description:
    """Validates all but the tensors' contents."""
    description = validation.parse_description(reader.metadata, limits)
    validation.check_tensors(with_checksums(description.tensors()), reader.tensors)
    validation.check_checksum("description", reader.read(CHECKSUMS)[0], description_checksum(reader.metadata))
    return description


def verify(reader: Reader, hosts: Sequence[host.Host] | None = None) -> None:
    """Validates the tensors' contents, and copies them into `hosts` in the same pass."""

    def read(name: str, stored: int) -> None:
        checksum, (index, field) = 0, name.split(".", 1)
        for heads in reader.tensors[name].pieces():
            piece = reader.read(name, heads)
            checksum = zlib.crc32(raw(piece), checksum)
            if hosts:
                hosts[int(index)].set(field, heads, piece)
        validation.check_checksum(name, stored, checksum)
        if is_statistic(field) or field.endswith("means"):
            validation.check_statistic(name, reader.read(name))

    _in_threads(read, sorted(reader.tensors.keys() - {CHECKSUMS}), reader.read(CHECKSUMS)[1:])


def _read(file: BinaryIO, like: Any, backend: str, limits: Limits) -> tuple[Any, dict[str, Any]]:
    reader = Reader(file, limits)
    description = examine(reader, limits)
    layers, names = description.layers, [layer.name for layer in description.layers]
    spots = [] if like is None else paired(names, like)
    layouts = validation.layouts_for(layers, spots, backend, limits)
    verify(reader, hosts := list(map(host.blank, layers, layouts)))
    if spots:
        return host.upload_like(hosts, spots, like), description.metadata
    tree = description.tree
    if tree is None:
        tree = numbered_order(names) or list(range(len(layers)))
    return jax.tree.map(host.upload(hosts).__getitem__, tree), description.metadata

"""Writing a prompt cache that mlx-lm 0.32.2 continues from."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jkv.cache.faults import check
from jkv.cache.kvcache import KVCache, layout_of
from jkv.cache.trees import batch_size
from jkv.edit.convert import convert
from jkv.encodings import Affine
from jkv.errors import KVCacheError, expect_type
from jkv.mlx import bits
from jkv.mlx.layouts import CHUNKED, NESTED_TRIPLES, PLAIN, QUANTIZED, ROTATING, TENSOR_COUNTERS
from jkv.saving import host
from jkv.saving.container import FilePath, Tensor, Writer, replacing
from jkv.saving.validation import within
from jkv.spec.retention import Chunked, Full, Window


def save(path: FilePath, caches: KVCache | Sequence[KVCache | None], *, metadata: dict[str, str] | None = None) -> None:
    """Writes a prompt cache that mlx-lm continues from, atomically.

    A `Full` layer whose keys and values share an `Affine` format keeps its codes. MLX has no class for
    any other encoded layer, so those are written decoded.

    Args:
        path: Where to write.
        caches: The layers, with None for an empty one. All the rows of a layer must be of one length.
        metadata: Strings by name.
    """
    caches = [caches] if isinstance(caches, KVCache) else caches
    expect_type("caches", caches, list | tuple, "a list of caches")
    if not caches:
        raise KVCacheError("there is no cache to save", "caches")
    check(caches)
    header = {f"0.{key}": value for key, value in _checked(metadata or {}).items()} | {"2.0": ""}
    arrays: dict[str, np.ndarray] = {}
    marks = []
    for index, cache in enumerate(caches):
        with within(f"layer {index}"):
            kind, counters, tensors = (PLAIN, {"offset": 0}, []) if cache is None else _layer(cache)
        header[f"1.{index}"] = kind
        if not tensors:
            tensors = [np.zeros(0, np.float32)] * 2
            marks += [(f"{index}.0", "none"), (f"{index}.1", "none")]
        arrays |= {f"{index}.{name}": x for name, x in zip(NESTED_TRIPLES if len(tensors) > 2 else "01", tensors)}
        for i, name in enumerate(TENSOR_COUNTERS[kind], 2):
            arrays[f"{index}.{i}"] = np.array(counters[name], np.int32)
            marks.append((f"{index}.{i}", "scalar"))
    for n, (name, mark) in enumerate(marks, 1):
        header |= {f"2.{n}.0": name, f"2.{n}.1": mark}
    with replacing(path) as file:
        writer = Writer(file, header, {name: Tensor(x.dtype, x.shape) for name, x in arrays.items()})
        for name, array in arrays.items():
            writer.append(name, array)


def _checked(metadata: Any) -> dict[str, str]:
    expect_type("metadata", metadata, dict, "a dict of strings")
    for key, value in metadata.items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise KVCacheError(f"MLX metadata maps strings to strings, got {key!r:.40}: {value!r:.40}", "metadata")
        if any(other.startswith(f"{key}.") for other in metadata if isinstance(other, str)):
            raise KVCacheError(f"mlx-lm splits keys at dots, so {key!r:.40} cannot also begin another", "metadata")
    return metadata


def _layer(cache: KVCache) -> tuple[str, dict[str, int], list[np.ndarray]]:
    batch = batch_size(cache)
    spec, encoding = cache.spec, cache.key_format.encoding
    if spec.latent:
        raise KVCacheError("MLX has no class for a latent cache; use jkv.save", "latent")
    keeps_codes = type(encoding) is Affine and spec.key_format == spec.value_format and not layout_of(cache).is_ring
    wanted = dataclasses.replace(spec, exact=None) if keeps_codes else spec.with_preset("dense")
    (source,) = host.fetch(cache if wanted == spec else convert(cache, wanted))
    assert isinstance(source, host.HostLayer)
    layer, length = source.layer, source.layer.lengths[0]
    if layer.gaps:
        raise KVCacheError("MLX has no class for a cache that has dropped tokens; use jkv.save", "cache")
    if len(set(layer.lengths)) > 1:
        raise KVCacheError(f"MLX's rows share one length, got {layer.lengths}; take one row first", "lengths")
    # Rollback slack is left behind.
    oldest = max(*layer.oldest, length - spec.retention.span)
    layer = dataclasses.replace(layer, oldest=[oldest] * batch)
    source, held = host.HostLayer(layer, source.value), sum(map(len, layer.coded(0)))

    stored = {name: source.get(name, slice(None), np.empty(t.shape, t.dtype)) for name, t in layer.tensors().items()}
    tensors = []
    for side, part in layer.parts.items():
        own = {name.split(".")[1]: x for name, x in stored.items() if name.startswith(side)}
        tensors += [x.reshape(len(x), batch, held, -1).swapaxes(0, 1) for x in bits.from_tensors(part, own) if held]

    match spec.retention:
        case Window(size=size, keep=keep):
            if held < min(length, size + keep):
                raise KVCacheError("the window has lost a token that MLX's ring must hold", "retention")
            return ROTATING, {"offset": length, "keep": keep, "max_size": size + keep, "idx": held}, tensors
        case Chunked(size=size):
            return CHUNKED, {"offset": length, "chunk_size": size, "start_position": oldest}, tensors
        case Full() if keeps_codes:
            return QUANTIZED, {"offset": length, **vars(encoding)}, tensors
    return PLAIN, {"offset": length}, tensors

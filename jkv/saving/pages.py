"""One page of every layer as a payload: a safetensors file with the header and the checksums of a saved cache."""

import dataclasses
import hashlib
import io
import json
import zlib
from typing import Any

import jax
import numpy as np

from jkv.arrays import on_host
from jkv.cache import exact
from jkv.cache.contents import Contents
from jkv.cache.kvcache import KVCache, calibration_state, layout_of, means_of
from jkv.cache.trees import name_of
from jkv.errors import MAX_LENGTH, KVCacheError, expect_type
from jkv.saving import validation
from jkv.saving.container import Limits, Reader, Tensor, Writer, parse_json, raw
from jkv.saving.description import CHECKSUMS, spec_json
from jkv.saving.files import description_checksum, with_checksums
from jkv.spec.retention import Full


class PageFormat:
    """What the pages of some named layers have in common, whichever pool they are in."""

    def __init__(self, layers: dict[str, KVCache]) -> None:
        self.layers = {name: _layer_json(cache) for name, cache in layers.items()}
        self._shapes = [_shapes(cache) for cache in layers.values()]
        self._page_sizes = [layout_of(cache).page_size for cache in layers.values()]
        self._tensors = {name_of(path): Tensor(x.dtype, x.shape) for path, x in jax.tree.leaves_with_path(self._shapes)}
        self.version = "2" if any(each.means for each in self._shapes) else "1"

    def write(self, contents: list[Contents], label: str) -> bytes:
        description = json.dumps({"layers": self.layers, "label": label})
        header = {"format": "jkv-page", "version": self.version, "description": description}
        writer = Writer(file := io.BytesIO(), header, with_checksums(self._tensors))
        arrays = dict(zip(self._tensors, map(on_host, jax.tree.leaves(contents))))
        sums = [description_checksum(header), *(zlib.crc32(raw(arrays[name])) for name in sorted(arrays))]
        for name, array in (arrays | {CHECKSUMS: np.array(sums, np.uint32)}).items():
            writer.append(name, array)
        return file.getvalue()

    def read(self, payload: bytes, label: str) -> list[Contents]:
        """The validated contents, in NumPy."""
        expect_type("payload", payload, bytes | bytearray | memoryview, "bytes")
        reader = Reader(io.BytesIO(payload), Limits())
        header = [reader.metadata.get(name) for name in ("format", "version", "description")]
        if header[0] != "jkv-page" or header[1] not in ("1", "2") or None in header or len(reader.metadata) != 3:
            raise KVCacheError("this is no jkv page, or one from a newer release", "format")
        self._check(parse_json("description", reader.metadata["description"]), label)
        if (header[1], self.version) == ("2", "1"):
            raise KVCacheError("the page's keys have calibrated themselves, and this pool's cannot", "calibration")
        stored = {name: x for name, x in self._tensors.items() if header[1] == "2" or ".means." not in name}
        validation.check_tensors(with_checksums(stored), reader.tensors)
        sums, arrays = reader.read(CHECKSUMS), {name: reader.read(name) for name in stored}
        validation.check_checksum("description", sums[0], description_checksum(reader.metadata))
        for name, checksum in zip(sorted(arrays), sums[1:]):
            validation.check_checksum(name, checksum, zlib.crc32(raw(arrays[name])))
        leaves = [arrays[name] if name in stored else np.zeros(x.shape, x.dtype) for name, x in self._tensors.items()]
        contents = jax.tree.unflatten(jax.tree.structure(self._shapes), leaves)
        for each, size in zip(contents, self._page_sizes):
            low, high = np.moveaxis(each.written.astype(np.int64), -1, 0)
            if ((low < 0) | (low > high) | (high > np.minimum((low // size + 1) * size, MAX_LENGTH))).any():
                raise KVCacheError("the positions that it claims do not lie in one page", "written")
        return contents

    def _check(self, description: Any, label: str) -> None:
        layers = description.get("layers") if isinstance(description, dict) else None
        if not isinstance(layers, dict) or list(layers) != list(self.layers):
            raise KVCacheError(f"the page does not have the layers {list(self.layers)!r:.80}", "layers")
        for name, members in self.layers.items():
            for field, expected in members.items():
                if (found := layers[name].get(field) if isinstance(layers[name], dict) else None) != expected:
                    difference = f"the page has {field} {found!r:.100}, and the cache has {expected!r:.100}"
                    raise KVCacheError(f"layer {name}: {difference}", field)
        if description.get("label") != label:
            raise KVCacheError(f"the page has the label {description.get('label')!r:.80}, not {label!r:.80}", "label")


def _layer_json(cache: KVCache) -> dict[str, Any]:
    # Neither capacity nor rollback changes what a page holds.
    retention = cache.spec.retention if layout_of(cache).is_ring else Full(1)
    spec = spec_json(dataclasses.replace(cache.spec, retention=retention, rollback=0))
    statistics = (on_host(x)[..., 0, :, :].tobytes() for x in jax.tree.leaves(calibration_state(cache).given))
    digest = hashlib.sha256(b"".join(statistics)).hexdigest()
    return json.loads(json.dumps(spec | {"page_size": layout_of(cache).page_size, "calibration": digest}))


def _shapes(cache: KVCache) -> Contents:
    layout, stack = layout_of(cache), cache.lengths.shape[:-1]

    def array(dtype: Any, *shape: int) -> Any:
        return jax.ShapeDtypeStruct((*stack, *shape), dtype)

    first = next((buffer.bits for buffer in exact.buffers_of(cache) if isinstance(buffer, exact.First)), None)
    records = array("int32", layout.spec.num_kv_heads, layout.record.words, layout.page_size)
    means = tuple(array("uint16", x.shape[-3], layout.runs.page_tiles, x.shape[-1]) for x in means_of(cache)) or None
    return Contents(records, jax.tree.map(lambda x: array(x.dtype, *x.shape[-2:]), first), array("int32", 2), means)

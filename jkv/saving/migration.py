"""Opens files of version 3, whose rows each learned one calibration from their first tokens.

That becomes the row's given calibration, for as long as it has that text. Its runs have means of zero.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jkv.arrays import standard_promotion
from jkv.cache.host import Cells
from jkv.cache.kvcache import KVCache, calibration_state, layout_of
from jkv.cache.recode import recode
from jkv.calibration.noise import FAULT_LEVEL
from jkv.encodings import RotatedInt
from jkv.saving.container import Tensor
from jkv.spec.layer import value_dim_of
from jkv.spec.reach import Reach

LEARNS, ONLY_WARNS = 1, 2  # the bits of a row's policy


def sample_size(layer: Any) -> int:
    reach = Reach(layer.spec)
    size = min(17, reach.exact.first + reach.exact.recent, reach.span)
    return (size if size > 2 else 1) * isinstance(layer.spec.key_format.encoding, RotatedInt)


def tensors(layer: Any) -> dict[str, Tensor]:
    lead, dim = (layer.spec.num_kv_heads, len(layer.lengths)), layer.spec.head_dim
    noise = {"watch.noise": Tensor(np.dtype("float32"), (*lead, 4 * dim + value_dim_of(layer.spec) + 2))}
    queries = {"watch.queries": Tensor(np.dtype("uint16"), (*lead, (sample_size(layer) - 1) * dim))}
    return (noise if layer.policies else {}) | (queries if layer.queries else {})


def upgraded(layer: Any) -> Any:
    """With what its policies say in today's fields."""
    if not layer.policies:
        return layer
    owners = [policy & LEARNS for policy in layer.policies]
    return dataclasses.replace(layer, own_calibrations=owners, uncalibrated=set(layer.policies) == {ONLY_WARNS})


def windows(layer: Any, cells: Cells, kind: str, heads: slice) -> Iterator[tuple[np.ndarray, Any]]:
    """As `HostLayer.windows`. The level of noise carries over, and so do the queries of recent tokens."""
    dim = layer.spec.head_dim
    for row in range(len(layer.lengths)):
        if kind == "noise":
            yield cells.statistic("noise")[row, heads, -1], (slice(None), row, -1)
            continue
        slots = range(max(layer.recent(row).start, 1), min(layer.lengths[row], sample_size(layer)))
        for slot, bits in zip(slots, cells.queries(row, slots)):
            yield bits[heads], (slice(None), row, slice((slot - 1) * dim, slot * dim))


def completed(layer: Any, cache: KVCache) -> KVCache:
    """Rows that had yet to learn have exact copies of all their tokens, from which their keys are encoded again."""
    if not layer.policies:
        return cache
    if (layout := layout_of(cache)).is_strict:  # faults began at a higher level then, and is rated anew
        np.minimum(noise := calibration_state(cache).noise, FAULT_LEVEL, out=noise)
    lengths, is_whole = np.array(layer.lengths), np.array(layer.oldest_exact) <= layout.exact.first
    rows = np.array(layer.own_calibrations, bool) & (lengths > 0) & (lengths < sample_size(layer)) & is_whole
    if layout.page_size or not (layout.sample_size and rows.any()):
        return cache
    return jax.tree.map(np.asarray, _recode(cache, layout, rows)[0])


_recode = jax.jit(standard_promotion(recode), static_argnums=1)

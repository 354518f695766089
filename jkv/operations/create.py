"""Empty caches."""

import dataclasses
import functools
from typing import Any

import jax

from jkv import backends
from jkv.arrays import without_gradient
from jkv.calibration import Calibration, checked_calibration
from jkv.errors import KVCacheError, expect_type, integer
from jkv.placement import Placement, batch_shards
from jkv.spec import CacheSpec
from jkv.state.cache import KVCache, allocate, describe, leaf_sharding
from jkv.state.layout import Layout


def init(
    spec: CacheSpec,
    batch_size: int,
    *,
    backend: str = "auto",
    calibration: Calibration | None = None,
    placement: Placement | None = None,
) -> KVCache:
    """An empty cache for one layer. `backend` is `"auto"`, `"xla"`, `"tpu"` or `"gpu"`."""
    layout = checked_layout(spec, backend, placement)
    return create(describe(layout, divisible("batch_size", batch_size, placement)), calibration)


def checked_layout(spec: Any, backend: Any, placement: Any, page_size: int | None = None) -> Layout:
    expect_type("spec", spec, CacheSpec, "a CacheSpec")
    expect_type("placement", placement, Placement | None, "a Placement or None")
    if page_size and spec.exact and spec.exact.first > page_size:
        raise KVCacheError(f"exact.first {spec.exact.first} must fit one page of {page_size}", "page_size")
    return backends.resolve(Layout(spec, backend, placement, page_size))


def divisible(field: str, count: Any, placement: Placement | None) -> int:
    count = integer(field, count, 1)
    if count % batch_shards(placement):
        raise KVCacheError(f"{field} {count} does not split into {batch_shards(placement)} batch shards", field)
    return count


def create(description: KVCache, calibration: Calibration | None) -> KVCache:
    spec = description.spec
    if calibration is not None:
        calibration = without_gradient(checked_calibration(calibration, spec.num_kv_heads, spec.head_dim))
    leaves, structure = jax.tree.flatten(description)
    return _allocator(structure, tuple(leaves))(calibration if description._calibration else None)


@functools.lru_cache(256)
def _allocator(structure: Any, leaves: tuple) -> Any:
    """A jitted function, so that each device makes its own shard and no other."""
    description = jax.tree.unflatten(structure, leaves)

    def build(calibration: Calibration | None) -> KVCache:
        cache = allocate(description)
        return cache if calibration is None else dataclasses.replace(cache, _calibration=calibration)

    if description.placement is None:
        return jax.jit(build)
    shardings = jax.tree.map(functools.partial(leaf_sharding, description._layout), description)
    return jax.jit(build, out_shardings=shardings)

"""Empty caches."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from jkv import backends
from jkv.arrays import standard_promotion, without_gradient
from jkv.cache.faults import warn_again_of
from jkv.cache.kvcache import KVCache
from jkv.cache.layout import Layout
from jkv.cache.leaves import abstract_cache, allocate, shardings_of
from jkv.calibration.given import check_calibration
from jkv.calibration.state import Wanted
from jkv.create.first_use import is_trusted
from jkv.errors import KVCacheError, expect_type, integer
from jkv.spec.layer import CacheSpec
from jkv.spec.placement import Placement, batch_shards


def init(
    spec: CacheSpec,
    batch_size: int,
    *,
    backend: str = "auto",
    calibration: Wanted = None,
    placement: Placement | None = None,
) -> KVCache:
    """An empty cache for one layer, in which each row has room of its own.

    Args:
        spec: What the layer stores, and how.
        batch_size: The number of rows.
        backend: `"xla"`, `"cpu"`, `"tpu"` or `"gpu"`. `"auto"` takes the device's kernels where they can run the cache,
            and XLA otherwise.
        calibration: `RotatedInt` keys calibrate themselves as they come. They do so on top of one from `calibrate`,
            which serves all the rows. With False, nothing is learned.
        placement: How to shard the cache over a mesh.

    Returns:
        The cache.

    Example:
        >>> spec = jkv.CacheSpec(num_kv_heads=8, head_dim=128, retention=jkv.Full(8192))
        >>> cache = jkv.init(spec.with_preset("4bit", jnp.bfloat16), batch_size=4)
    """
    layout = choose_layout(spec, backend, placement).calibrating(calibration is not False)
    return create(abstract_cache(layout, divisible("batch_size", batch_size, placement)), calibration)


def choose_layout(spec: CacheSpec, backend: str, placement: Placement | None, page_size: int = 0) -> Layout:
    expect_type("spec", spec, CacheSpec, "a CacheSpec")
    expect_type("placement", placement, Placement | None, "a Placement or None")
    if page_size and spec.exact and spec.exact.first > page_size:
        raise KVCacheError(f"exact.first {spec.exact.first} must fit one page of {page_size}", "page_size")
    layout = backends.layout_for(spec, backend, placement, page_size)
    if layout.is_auto and not is_trusted(layout):
        return backends.layout_for(spec, "xla", placement, page_size)
    return layout


def choose_layout_like(layout: Layout, spec: CacheSpec) -> Layout:
    """The layout of another spec on the same back end, unless "auto" chooses again. The CPU's gives way to XLA."""
    try:
        new = choose_layout(spec, layout.asked_for, layout.placement, layout.page_size)
    except KVCacheError:
        if layout.backend != "cpu":
            raise
        new = choose_layout(spec, "xla", layout.placement, layout.page_size)
    return dataclasses.replace(new, calibrates=layout.calibrates, is_strict=layout.is_strict) if new.is_lossy else new


def divisible(field: str, count: int, placement: Placement | None) -> int:
    count = integer(field, count, 1)
    if count % batch_shards(placement):
        raise KVCacheError(f"{field} {count} does not split into {batch_shards(placement)} batch shards", field)
    return count


def usable_calibration(spec: CacheSpec, calibration: Wanted) -> Wanted:
    """A caller's calibration, checked; None if the keys' encoding has no use for one."""
    if calibration is None or calibration is False:
        return calibration
    calibration = without_gradient(check_calibration(calibration, spec.num_kv_heads, spec.head_dim))
    return calibration if spec.key_format.encoding.rotated else None


@standard_promotion
def create(empty: KVCache, calibration: Wanted) -> KVCache:
    """From an abstract cache."""
    warn_again_of(empty.spec)
    leaves, structure = jax.tree.flatten(empty)
    wanted = usable_calibration(empty.spec, calibration)
    return _allocator(structure, tuple(leaves))(wanted or None)


@functools.lru_cache(256)
def _allocator(structure: Any, leaves: tuple) -> Callable[..., KVCache]:
    """A jitted function, so that each device makes its own shard and no other."""
    empty = jax.tree.unflatten(structure, leaves)
    build = functools.partial(allocate, empty)
    return jax.jit(build) if empty.placement is None else jax.jit(build, out_shardings=shardings_of(empty))

"""Runs an operation on each device's own shard, so that a step needs no collective."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding

from jkv.errors import KVCacheError
from jkv.placement import partition
from jkv.state.cache import KVCache, description_of
from jkv.state.layout import Layout


def axes_of(cache: KVCache) -> KVCache:
    """The cache with each array's axis letters in its place."""
    return jax.tree.map(lambda leaf: leaf.axes, description_of(cache))


def per_shard(layout: Layout, body: Callable[..., Any], inputs: tuple, outputs: Any) -> Callable[..., Any]:
    """`body` under `shard_map`, if the cache is placed.

    `inputs` and `outputs` are pytree prefixes of axis letters (see `placement.partition`) or of
    partition specs.
    """
    placement = layout.placement
    if placement is None:
        return functools.partial(_unplaced, body)

    def spec(axes: Any) -> jax.P:
        return partition(placement, layout.spec.num_kv_heads, axes) if isinstance(axes, str) else axes

    in_specs, out_specs = jax.tree.map(spec, (inputs, outputs))
    mapped = jax.shard_map(body, mesh=placement.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)

    def lay_out(spec: jax.P, arrays: Any) -> Any:
        return jax.sharding.reshard(arrays, NamedSharding(placement.mesh, explicit_part(layout, spec)))

    def run(*arguments: Any) -> Any:
        if placement.mesh.explicit_axes:  # there shard_map does not reshard by itself
            arguments = jax.tree.map(lay_out, in_specs, arguments)
        return mapped(*arguments)

    return run


def _unplaced(body: Callable[..., Any], *arguments: Any) -> Any:
    for array in jax.tree.leaves(arguments):
        if any(spec := jax.typeof(array).sharding.spec):
            raise KVCacheError(f"an input is sharded as {spec}, so the cache needs a placement", "placement")
    return body(*arguments)


def explicit_part(layout: Layout, spec: jax.P) -> jax.P:
    assert layout.placement is not None
    explicit = layout.placement.mesh.explicit_axes
    entries = ((entry,) if isinstance(entry, str) else entry or () for entry in spec)
    return jax.P(*(tuple(name for name in entry if name in explicit) or None for entry in entries))

"""Runs an operation on each device's own shard, so that a step needs no collective."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax._src import config
from jax.sharding import NamedSharding

from jkv.cache.kvcache import KVCache
from jkv.cache.layout import Layout
from jkv.errors import KVCacheError
from jkv.spec.placement import head_axes, names, partition


def per_shard(layout: Layout, body: Callable[..., Any], inputs: tuple, outputs: Any) -> Callable[..., Any]:
    """`body` under `shard_map`, if the cache is placed.

    `inputs` and `outputs` are pytree prefixes of axis letters (see `placement.partition`) or of partition specs.
    """
    placement = layout.placement
    if placement is None:
        return functools.partial(_unplaced, body)

    def spec(axes: Any) -> jax.P:
        return partition(placement, layout.spec.num_kv_heads, axes) if isinstance(axes, str) else axes

    in_specs, out_specs = jax.tree.map(spec, (inputs, outputs))
    mapped = jax.shard_map(body, mesh=placement.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)

    def lay_out(spec: jax.P, arrays: Any) -> Any:
        explicit = (tuple(n for n in names(entry) if n in placement.mesh.explicit_axes) or None for entry in spec)
        return jax.sharding.reshard(arrays, NamedSharding(placement.mesh, jax.P(*explicit)))

    def run(*arguments: Any) -> Any:
        if placement.mesh.explicit_axes:  # there shard_map does not reshard by itself
            arguments = jax.tree.map(lay_out, in_specs, arguments)
        return mapped(*arguments)

    return run


def _unplaced(body: Callable[..., Any], *arguments: Any) -> Any:
    types = [jax.typeof(array) for array in jax.tree.leaves(arguments)]
    if spec := next((each.sharding.spec for each in types if any(each.sharding.spec)), None):
        raise KVCacheError(f"an input is sharded as {spec}, so the cache needs a placement", "placement")
    if not (varying := frozenset().union(*(each.mat.varying for each in types))):
        return body(*arguments)
    # This is a caller's own `shard_map`. Loops and kernels do not track which arrays vary over it, so all results do.
    with config._check_vma(False):
        results = body(*arguments)
    return jax.tree.map(lambda x: lax.pcast(x, tuple(varying - jax.typeof(x).mat.varying), to="varying"), results)


def batch_axes(layout: Layout) -> tuple[str, ...]:
    return names(layout.placement.batch) if layout.placement else ()


def first_row(cache: KVCache) -> Array | int:
    """The index in the whole batch of this shard's first row."""
    axes = batch_axes(cache._layout)
    return lax.axis_index(axes) * cache.lengths.shape[-1] if axes else 0


def on_any_head(layout: Layout, faults: Array) -> Array:
    """Faults that this shard's heads met, told to the shards that hold the rows' other heads."""
    axes = head_axes(layout.placement, layout.spec.num_kv_heads) if layout.placement else ()
    return lax.pmax(faults, axes) if axes else faults


class QueryHeads:
    """How the heads of queries and outputs, their last axis but one, are split over devices.

    They may be split further than the KV heads. Devices that then hold the same KV heads each fill in zeros for the
    query heads that they lack, rather than ask for them.
    """

    def __init__(self, layout: Layout, count: int) -> None:
        self._placement = placement = layout.placement
        self.axes = head_axes(placement, count) if placement else ()
        self._replicas = self.axes[len(head_axes(placement, layout.spec.num_kv_heads)) :] if placement else ()

    @property
    def are_apart(self) -> bool:
        """Whether the queries of one KV head lie on several devices."""
        return bool(self._replicas)

    def filled(self, q: Array) -> Array:
        if not self._replicas:
            return q
        zeros = lax.full_like(q, 0, shape=(*q.shape[:-2], q.shape[-2] * lax.axis_size(self._replicas), q.shape[-1]))
        return lax.dynamic_update_slice_in_dim(zeros, q, lax.axis_index(self._replicas) * q.shape[-2], q.ndim - 2)

    def own(self, x: Array, q: Array) -> Array:
        """This device's heads of a result for the `filled` q."""
        if not self._replicas:
            return x
        return lax.dynamic_slice_in_dim(x, lax.axis_index(self._replicas) * q.shape[-2], q.shape[-2], q.ndim - 2)

    def like(self, x: Array, q: Array) -> Array:
        """A whole result, sharded as `q` is as far as the types know."""
        if not (self._placement and self._placement.mesh.explicit_axes):
            return x
        spec = jax.P(*jax.typeof(q).sharding.spec[: x.ndim])
        return jax.sharding.reshard(x, NamedSharding(self._placement.mesh, spec))

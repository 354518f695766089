"""`take` and `insert`: the only operations that move rows, and so the only ones with collectives."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jkv.arrays import integers
from jkv.errors import Fault, KVCacheError
from jkv.operations.faults import flag, flatten, raise_if_concrete
from jkv.operations.sharded import axes_of, per_shard
from jkv.operations.transfer import gather_rows, put_row, relayout
from jkv.placement import batch_shards, names
from jkv.state.addressing import view_fault, when, with_table, without_lost_pages, write_fault
from jkv.state.cache import KVCache, describe
from jkv.state.layout import Layout


def take(caches: Any, rows: Any) -> Any:
    """Gathers rows, for beam search, forks and extraction.

    A paged cache keeps its pool if the batch size stays, and rows that then share a page cannot write
    to it. Any other number of rows is copied out into a contiguous cache.
    """
    layers, structure, _ = flatten(caches)
    rows = integers("rows", rows, ("rows",))
    if not rows.size:
        raise KVCacheError("rows must name at least one row", "rows")
    taken, faults = zip(*(_take(cache, rows) for cache in layers))
    result = jax.tree.unflatten(structure, taken)
    raise_if_concrete(result, faults)
    return result


def _batch_axes(layout: Layout) -> tuple[str, ...]:
    return names(layout.placement.batch) if layout.placement else ()


def _first_row(cache: KVCache) -> Any:
    """The global index of this shard's first row."""
    axes = _batch_axes(cache._layout)
    return lax.axis_index(axes) * len(cache.lengths) if axes else 0


def _unsplit(layout: Layout) -> Layout:
    """The layout with its rows on every batch shard."""
    placement = layout.placement and dataclasses.replace(layout.placement, batch=None)
    return dataclasses.replace(layout, placement=placement)


def _unsplit_axes(axes: KVCache) -> KVCache:
    return jax.tree.map(lambda letters: letters.replace("b", "."), axes)


@jax.jit
def _take(cache: KVCache, rows: Array) -> tuple[KVCache, Array]:
    batch, layout = len(cache.lengths), cache._layout
    bad = (rows < 0) | (rows >= batch)
    rows = jnp.where(bad, jnp.minimum(jnp.arange(len(rows), dtype=jnp.int32), batch - 1), rows)
    faults, axes = when(bad, Fault.BAD_INDEX), axes_of(cache)
    if layout.page_size is not None and len(rows) == batch:
        return per_shard(layout, _share_pages, (axes, "b", "b"), (axes, "b"))(cache, rows, faults)

    splits = len(rows) % batch_shards(layout.placement) == 0
    target = dataclasses.replace(layout if splits else _unsplit(layout), page_size=None)
    target_axes = jax.tree.map(lambda leaf: leaf.axes, describe(target, len(rows)))
    outputs = (target_axes, "b") if splits else (_unsplit_axes(target_axes), "")
    copy = functools.partial(_copy_rows, target=target)
    return per_shard(layout, copy, (axes, "", ""), outputs)(cache, rows, faults)


def _share_pages(cache: KVCache, rows: Array, faults: Array) -> tuple[KVCache, Array]:
    rows, batch = rows - _first_row(cache), len(cache.lengths)
    elsewhere = (rows < 0) | (rows >= batch)
    faults = when(elsewhere, Fault.BAD_PAGE, faults)
    taken = gather_rows(cache, jnp.where(elsewhere, jnp.arange(batch), rows))
    assert taken._table is not None
    return flag(with_table(taken, taken._table), faults), faults


def _copy_rows(cache: KVCache, rows: Array, faults: Array, target: Layout) -> tuple[KVCache, Array]:
    rows, batch = rows - _first_row(cache), len(cache.lengths)
    own = (rows >= 0) & (rows < batch)
    taken = gather_rows(cache, jnp.clip(rows, 0, batch - 1))
    if cache._table is not None:
        faults = jnp.maximum(faults, view_fault(taken, taken.lengths, taken.lengths))
        taken = relayout(without_lost_pages(taken), target)
    taken = dataclasses.replace(flag(taken, faults), _layout=target, _calibration=None)

    def collect(x: Array) -> Array:
        """Each row comes from one shard, so a sum of its integers is a copy."""
        x = jnp.where(jnp.repeat(own, len(x) // len(own)).reshape(-1, *[1] * (x.ndim - 1)), x, 0)
        return lax.psum_scatter(x, axes, tiled=True) if _batch_axes(target) else lax.psum(x, axes)

    if axes := _batch_axes(cache._layout):
        taken, faults = jax.tree.map(collect, (taken, faults))
    return dataclasses.replace(taken, _calibration=cache._calibration), faults


def insert(caches: Any, row: Any, other: Any) -> Any:
    """Puts a cache of batch size 1 into a row, in all the layers or in none, clearing its fault.

    `other` has the same specs, but for the capacity of `Full`. A paged row must have its pages.
    """
    layers, structure, _ = flatten(caches)
    others, other_structure, other_batch = flatten(other)
    if other_structure != structure:
        raise KVCacheError(f"other must have the structure {structure}, got {other_structure}", "other")
    if other_batch != 1:
        raise KVCacheError(f"other must have batch size 1, got {other_batch}; take one row first", "other")
    for cache, source in zip(layers, others):
        _check_alike(cache, source)
    others = list(map(_beside, layers, others))
    inserted, faults = _insert(layers, integers("row", row, ()), others)
    raise_if_concrete(caches, faults)
    return jax.tree.unflatten(structure, inserted)


def _check_alike(cache: KVCache, other: KVCache) -> None:
    both_full = not (cache._layout.is_ring or other._layout.is_ring)
    for field, expected in vars(cache.spec).items():
        actual = getattr(other.spec, field)
        if expected != actual and not (field == "retention" and both_full):
            raise KVCacheError(f"other must have {field} {expected}, got {actual}; convert it first", field)


def _beside(cache: KVCache, other: KVCache) -> KVCache:
    """`other` on the devices of `cache`, as when a prefill worker hands a row over."""
    if cache.placement is None:
        if other.placement is not None:
            raise KVCacheError("other is placed and the cache is not; pass it through to_payload", "placement")
        return other
    is_there = other.placement is not None and other.placement.mesh == cache.placement.mesh
    if is_there or isinstance(other.lengths, jax.core.Tracer):
        return other
    return jax.device_put(other, jax.NamedSharding(cache.placement.mesh, jax.P()))


@jax.jit
def _insert(layers: list[KVCache], row: Array, others: list[KVCache]) -> tuple[list[KVCache], list[Array]]:
    batch = len(layers[0].lengths)
    # With no such row, the nearest one is flagged, so that the fault is not silent.
    chosen = jnp.arange(batch) == jnp.clip(row, 0, batch - 1)
    bad_index = when(chosen & ((row < 0) | (row >= batch)), Fault.BAD_INDEX)

    def each(body: Any, cache: KVCache, other: KVCache, per_row: Array, result: Any) -> Any:
        inputs = (axes_of(cache), _unsplit_axes(axes_of(other)), "b", "b")
        return per_shard(cache._layout, body, inputs, result)(cache, other, chosen, per_row)

    faults = [each(_refusal, c, o, jnp.maximum(bad_index, _mismatch(c, o)), "b") for c, o in zip(layers, others)]
    refusal = functools.reduce(jnp.maximum, faults)
    return [each(_put, c, o, refusal, axes_of(c)) for c, o in zip(layers, others)], faults


def _mismatch(cache: KVCache, other: KVCache) -> Array:
    pairs = zip(jax.tree.leaves(cache._calibration), jax.tree.leaves(other._calibration))
    return when(jnp.array([(a != b).any() for a, b in pairs], bool).any(), Fault.CALIBRATION)


def _refusal(cache: KVCache, other: KVCache, chosen: Array, faults: Array) -> Array:
    oldest, end = (jnp.broadcast_to(x, chosen.shape) for x in (without_lost_pages(other)._oldest, other.lengths))
    kept = write_fault(cache, end * 0, jnp.minimum(end, cache._layout.keep))
    found = (
        faults,
        other._faults,
        kept,
        write_fault(cache, oldest, end),
        view_fault(other, other.lengths, other.lengths),
    )
    return jnp.where(chosen, functools.reduce(jnp.maximum, found), 0)


def _put(cache: KVCache, other: KVCache, chosen: Array, refusal: Array) -> KVCache:
    return flag(put_row(cache, chosen & (refusal == 0), without_lost_pages(other)), refusal)

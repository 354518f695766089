"""`take` and `insert`: the only operations that move rows between devices. Recurrent state keeps its sharding."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jkv.arrays import is_traced, on_host, replicated, standard_promotion, where_rows
from jkv.cache import counters, pages, transfer
from jkv.cache.faults import raise_if_concrete
from jkv.cache.kvcache import KVCache, calibration_state, ends_of, layout_of, means_of
from jkv.cache.layout import Layout
from jkv.cache.leaves import abstract_cache, axes_of
from jkv.cache.probes import refuse_probes
from jkv.cache.recode import recode, relabelled
from jkv.cache.sharding import batch_axes, first_row, per_shard
from jkv.cache.trees import Caches, tree_of
from jkv.cache.writes import Writes, with_clashes, write_fault
from jkv.calibration.given import Calibration, are_equal
from jkv.errors import MAX_LENGTH, Fault, KVCacheError
from jkv.inputs import Numbers, integers
from jkv.spec.placement import batch_shards


@standard_promotion
def take(caches: Caches, rows: Numbers) -> Caches:
    """Gathers rows, for beam search, forks and extraction.

    A paged cache keeps its pool if the batch size stays, and rows that then share a page cannot write to it.
    Any other number of rows is copied out into a contiguous cache.

    Args:
        caches: A cache, or a pytree of caches and recurrent state.
        rows: Integers `[new batch]`: for each new row, the old row that it copies.

    Returns:
        The caches with those rows.
    """
    refuse_probes(caches, "take")
    tree = tree_of(caches)
    batch, rows = tree.batch_size, integers("rows", rows, ("rows",))
    if not rows.size:
        raise KVCacheError("rows must name at least one row", "rows")
    taken, faults = zip(*(_take(cache, rows) for cache in tree.caches.values()))
    raise_if_concrete(dict(zip(tree.caches, taken)), faults)
    return tree.rebuilt(taken, lambda _, x: _state_at(x, _in_range(rows, batch)))


def _in_range(rows: Array, batch: int) -> Array:
    """A row whose index is out of range keeps its own tokens."""
    own = jnp.minimum(jnp.arange(len(rows), dtype=jnp.int32), batch - 1)
    return jnp.where((rows >= 0) & (rows < batch), rows, own)


def _unsplit_axes(axes: KVCache) -> KVCache:
    """With the rows on every batch shard."""
    return jax.tree.map(lambda letters: letters.replace("b", "."), axes)


@jax.jit
def _take(cache: KVCache, wanted: Array) -> tuple[KVCache, Array]:
    batch, layout, axes = len(cache.lengths), layout_of(cache), axes_of(cache)
    rows = _in_range(wanted, batch)
    faults = Fault.BAD_INDEX.where(rows != wanted)
    if layout.page_size and len(rows) == batch:
        return per_shard(layout, _share_pages, (axes, "b", "b"), (axes, "b"))(cache, rows, faults)

    splits = len(rows) % batch_shards(layout.placement) == 0
    placement = layout.placement if splits else layout.placement and dataclasses.replace(layout.placement, batch=None)
    target = dataclasses.replace(layout, placement=placement, page_size=0)
    target_axes = axes_of(abstract_cache(target, len(rows)))
    outputs = (target_axes, "b") if splits else (_unsplit_axes(target_axes), "")
    copy = functools.partial(_copy_rows, target=target)
    return per_shard(layout, copy, (axes, "", ""), outputs)(cache, rows, faults)


def _share_pages(cache: KVCache, rows: Array, faults: Array) -> tuple[KVCache, Array]:
    wanted = rows - first_row(cache)
    rows = _in_range(wanted, len(cache.lengths))
    faults = Fault.BAD_PAGE.where(rows != wanted, faults)  # that row's pages are on another device
    return counters.flag(transfer.fork_rows(cache, rows), faults), faults


def _copy_rows(cache: KVCache, rows: Array, faults: Array, target: Layout) -> tuple[KVCache, Array]:
    wanted = rows - first_row(cache)
    rows = jnp.clip(wanted, 0, len(cache.lengths) - 1)
    lacking = pages.read_fault(cache, layout_of(cache).oldest_needed(ends_of(cache)))
    faults = jnp.maximum(faults, lacking[rows])
    taken = counters.flag(transfer.copy_rows(cache, rows, target), faults)
    if target.sample_size != layout_of(cache).sample_size:  # out of small pages, a row begins to learn
        taken = relabelled(taken, target)

    def collect(x: Array) -> Array:
        """Each row comes from one shard, so a sum is a copy."""
        x = where_rows(rows != wanted, 0, x)
        return lax.psum_scatter(x, axes, tiled=True) if batch_axes(target) else lax.psum(x, axes)

    return jax.tree.map(collect, (taken, faults)) if (axes := batch_axes(layout_of(cache))) else (taken, faults)


@standard_promotion
def insert(caches: Caches, row: Numbers, other: Caches) -> Caches:
    """Puts a cache of one row into a row of a batch, in all the layers or in none. That clears the row's fault.

    Args:
        caches: A cache, or a pytree of caches and recurrent state. A paged row must have its pages already.
        row: The row to replace. It may be traced.
        other: The same pytree with batch size 1, and the same specs. A `Full` may have any capacity. If both were
            given calibrations, those must be equal. Its keys are encoded again if only the cache was given one, or
            if only they have calibrated themselves.

    Returns:
        The caches with the new row.
    """
    refuse_probes((caches, other), "insert")
    tree, source = tree_of(caches), tree_of(other)
    if source.structure != tree.structure or source.caches.keys() != tree.caches.keys():
        raise KVCacheError(f"other must have the structure {tree.structure}, got {source.structure}", "other")
    if tree.batch_size and source.batch_size != 1:
        raise KVCacheError(f"other must have batch size 1, got {source.batch_size}; take one row first", "other")
    for name, cache in tree.caches.items():
        _check_alike(cache, source.nodes[name])
    for name, array in tree.arrays.items():
        _check_state(name, array, source.nodes[name])
    layers = list(tree.caches.values())
    others = [_in_basis_of(cache, _beside(cache, own)) for cache, own in zip(layers, source.caches.values())]
    inserted, faults, done = _insert(layers, integers("row", row, ()), others)
    raise_if_concrete(tree.caches, faults)
    return tree.rebuilt(inserted, lambda name, x: replaced_state(x, done, source.nodes[name]))


def _check_alike(cache: KVCache, other: KVCache) -> None:
    both_full = not (layout_of(cache).is_ring or layout_of(other).is_ring)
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
    if is_there or is_traced(other):
        return other
    return jax.device_put(other, jax.NamedSharding(cache.placement.mesh, jax.P()))


def _in_basis_of(cache: KVCache, other: KVCache) -> KVCache:
    """Encoding takes long to compile, so an eager call first asks whether it is needed."""
    if calibration_state(cache).given is None:
        return other
    is_needed = _needs_basis(cache, other)
    if is_traced(is_needed) or on_host(is_needed):
        return _rebased(cache, other, is_needed)
    return other if layout_of(cache).sample_size == layout_of(other).sample_size else _rebased(cache, other, None)


@jax.jit
def _needs_basis(cache: KVCache, other: KVCache) -> Array:
    """Such a cache could not read the other's keys, and no caller has chosen their calibration."""
    means = () if layout_of(cache).sample_size else means_of(other)
    differs = _mismatch(cache, other).all()
    return jnp.where(differs, ~calibration_state(other).is_fixed.any(), jnp.array([x.any() for x in means]).any())


@jax.jit
def _rebased(cache: KVCache, other: KVCache, is_needed: Array | None) -> KVCache:
    layout = dataclasses.replace(layout_of(other), page_size=0, calibrates=layout_of(cache).sample_size > 0)

    def local(other: KVCache, calibration: Calibration, is_needed: Array | None) -> KVCache:
        zero = jnp.zeros(1, jnp.int32)
        other = _copy_rows(other, zero, zero, layout)[0] if layout_of(other).page_size else other
        if is_needed is None:
            return relabelled(other, layout)
        again = functools.partial(recode, other, layout, is_needed[None], calibration)
        return lax.cond(is_needed, lambda: again()[0], lambda: relabelled(other, layout))

    before, after = (_unsplit_axes(axes_of(x)) for x in (other, abstract_cache(layout, 1)))
    return per_shard(layout_of(cache), local, (before, "h", ""), after)(other, cache.calibration, is_needed)


@jax.jit
def _insert(layers: list[KVCache], row: Array, others: list[KVCache]) -> tuple[list[KVCache], list[Array], Array]:
    """Also gives, for each row, whether it was replaced."""
    batch = len(layers[0].lengths)
    # With no such row, the nearest one is flagged, so that the fault is not silent.
    chosen = jnp.arange(batch) == jnp.clip(row, 0, batch - 1)
    bad_index = Fault.BAD_INDEX.where((row < 0) | (row >= batch))

    def each(body: Callable[..., Any], cache: KVCache, other: KVCache, faults: Array, result: Any) -> Any:
        inputs = (axes_of(cache), _unsplit_axes(axes_of(other)), "b", "b")
        return per_shard(layout_of(cache), body, inputs, result)(cache, other, chosen, faults)

    faults = [each(_refusal, c, o, jnp.maximum(bad_index, _mismatch(c, o)), "b") for c, o in zip(layers, others)]
    refusal = functools.reduce(jnp.maximum, faults)
    return [each(_put, c, o, refusal, axes_of(c)) for c, o in zip(layers, others)], faults, chosen & (refusal == 0)


def _mismatch(cache: KVCache, other: KVCache) -> Array:
    """For each row, a fault if it must keep a calibration which is not that of `other`."""
    if (own := calibration_state(cache)).given is None:
        return jnp.zeros_like(cache.lengths)
    must_keep = own.is_fixed | bool(layout_of(cache).page_size or not layout_of(cache).calibrates)
    return Fault.CALIBRATION.where(must_keep & ~are_equal(own.given, other.calibration or own.given))


def _refusal(cache: KVCache, other: KVCache, chosen: Array, faults: Array) -> Array:
    oldest, end = (jnp.broadcast_to(x, chosen.shape) for x in (counters.oldest_of(other), ends_of(other)))
    most = min(layout_of(other).span + layout_of(other).keep, MAX_LENGTH)
    kept = (jnp.zeros_like(end), jnp.minimum(end, layout_of(cache).keep) * chosen)
    rest = (oldest * chosen, end * chosen)
    writes = [Writes.of_rows(cache, *slots, most) for slots in (kept, rest)]
    found = (
        faults,
        counters.faults_of(other),
        counters.misfit(other, layout_of(cache)),
        *(with_clashes(write_fault(cache, each), each) for each in writes),
        counters.read_fault(other, ends_of(other)),
    )
    return jnp.where(chosen, functools.reduce(jnp.maximum, found), 0)


def _put(cache: KVCache, other: KVCache, chosen: Array, refusal: Array) -> KVCache:
    return counters.flag(transfer.put_row(cache, chosen & (refusal == 0), other), refusal)


def _state_at(x: Array, rows: Array) -> Array:
    x = jnp.asarray(x)
    sharding = jax.typeof(x).sharding
    if len(rows) != len(x):  # the new rows may not divide among the devices
        sharding = sharding.update(spec=jax.P(None, *sharding.spec[1:]))
    result = x.at[rows].get(out_sharding=sharding if any(jax.typeof(x).sharding.spec) else None)
    return _like(result, x) if len(rows) == len(x) else result


def replaced_state(x: Array, rows: Array, by: Any) -> Array:
    """With one row, or one number, in the place of the rows where `rows` is true."""
    x = jnp.asarray(x)
    return _like(where_rows(replicated(rows), replicated(jnp.asarray(by, x.dtype)), x), x)


def _check_state(name: str, x: Array, row: Array) -> None:
    if (row.shape[1:], row.dtype) != (x.shape[1:], x.dtype):
        expected = f"{x.dtype} {(1, *x.shape[1:])}"
        raise KVCacheError(f"layer {name} of other must be {expected}, got {row.dtype} {row.shape}", "other")


def _like(result: Array, x: Array) -> Array:
    return jax.device_put(result, x.sharding) if not is_traced(result) and x.committed else result

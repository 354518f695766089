"""Changing a filled cache's formats, capacity or retention."""

import dataclasses
import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jkv.arrays import without_gradient
from jkv.calibration import Calibration, checked_calibration, to_logical
from jkv.encodings import Encoding
from jkv.errors import MAX_LENGTH, Fault, KVCacheError, expect_type, integer, one_of
from jkv.format import Format, decode
from jkv.operations import exact
from jkv.operations.create import checked_layout
from jkv.operations.faults import batch_size, flag, layer_name, named_layers, on_host, raise_if_concrete
from jkv.operations.sharded import axes_of, per_shard
from jkv.operations.transfer import gather_rows, tiles_at
from jkv.operations.update import logical
from jkv.spec import PRESETS, CacheSpec
from jkv.state.addressing import view_fault, when, with_table
from jkv.state.cache import KVCache, Tokens, allocate, bases, describe, is_cache, num_pages
from jkv.state.layout import Layout, ceil_div


def convert(cache: KVCache, spec: CacheSpec, *, calibration: Calibration | None = None) -> KVCache:
    """The same tokens under another spec; raises if it needs tokens that the cache no longer holds.

    Keys or values whose format stays keep their codes, but a new `calibration` encodes the keys again.
    """
    batch_size(cache)
    layout = checked_layout(spec, cache.backend, cache.placement, cache._layout.page_size)
    for field in ("num_kv_heads", "head_dim", "value_dim"):
        if (old := getattr(cache.spec, field)) != (new := getattr(spec, field)):
            raise KVCacheError(f"convert cannot change {field} from {old} to {new}", field)
    if calibration is not None:
        calibration = without_gradient(checked_calibration(calibration, spec.num_kv_heads, spec.head_dim))
    converted, faults = _convert(cache, calibration if spec.key_format.encoding.rotated else None, layout)
    raise_if_concrete(cache, [faults])
    return converted


@functools.partial(jax.jit, static_argnames="layout")
def _convert(cache: KVCache, calibration: Calibration | None, layout: Layout) -> tuple[KVCache, Array]:
    axes = jax.tree.map(lambda leaf: leaf.axes, describe(layout, 1))
    local = functools.partial(_convert_shard, layout=layout)
    return per_shard(layout, local, (axes_of(cache), "h"), (axes, "b"))(cache, calibration)


def _convert_shard(source: KVCache, calibration: Calibration | None, layout: Layout) -> tuple[KVCache, Array]:
    lengths, heads = source.lengths, source._codes.shape[1]
    same_keys = source.key_format == layout.spec.key_format and calibration is None
    if layout.spec.key_format.encoding.rotated:
        neutral: Any = allocate(describe(layout, 1)._calibration)
        calibration = calibration or source._calibration or jax.tree.map(lambda x: x[:heads], neutral)
    oldest = jnp.where(source._oldest > source._layout.keep, source._oldest, 0)
    target = dataclasses.replace(
        source,
        _layout=layout,
        _calibration=calibration,
        _oldest=jnp.maximum(oldest, jnp.minimum(lengths, layout.max_length) - layout.span),
        _oldest_exact=jnp.maximum(lengths - layout.recent_slots, 0),
    )
    if source._table is None:
        positions = layout.slot_positions(lengths).reshape(-1, layout.tile)
        rows = jnp.arange(len(positions)) // layout.row_tiles
        codes = tiles_at(source, positions.reshape(len(lengths), -1), layout.tile)
    else:
        codes, (rows, positions) = source._codes, _page_owners(source)
        width = source._table.shape[1] if layout.is_ring else ceil_div(layout.span, layout.page_size or 1)
        table = jnp.pad(source._table, ((0, 0), (0, width)), constant_values=-1)[:, :width]
        target = with_table(target, table)
    same = Tokens(same_keys, source.value_format == layout.spec.value_format)
    if not all(same):
        recode = functools.partial(_recode, source, target, same)
        codes = lax.map(lambda tile: recode(*tile), (codes, rows, positions))
    target = _with_exact_tokens(dataclasses.replace(target, _codes=codes), source)

    keeps_more = jnp.minimum(lengths, layout.keep) > source._layout.keep
    # Under a new retention the newest token's view must be whole too, and not only the next query's.
    newest = lengths - (layout.spec.retention != source.spec.retention)
    faults = when(keeps_more & (oldest > 0), Fault.TOKENS_LOST, view_fault(target, newest, lengths))
    faults = when(lengths > layout.max_length, Fault.OVERFLOW, faults)
    # A flagged row must still be consistent, so one that does not fit ends at the capacity.
    fitting = jnp.minimum(lengths, layout.max_length)
    oldest_exact = jnp.where(fitting < lengths, fitting, target._oldest_exact)
    return flag(dataclasses.replace(target, lengths=fitting, _oldest_exact=oldest_exact), faults), faults


def _page_owners(cache: KVCache) -> tuple[Array, Array]:
    """For each tile of a pool, a row that lists its page, and the positions of its lanes."""
    layout, table = cache._layout, cache._table
    assert table is not None and layout.page_size is not None
    entries = jnp.arange(table.size, dtype=jnp.int32).reshape(table.shape)
    owners = jnp.full(num_pages(cache), -1).at[table].set(entries, mode="drop", wrap_negative_indices=False)
    rows, columns = jnp.divmod(jnp.maximum(owners, 0), table.shape[1])
    positions = columns[:, None] * layout.page_size + jnp.arange(layout.page_size, dtype=jnp.int32)
    # A page that no row lists may hold a prefix, and must not get any row's exact tokens.
    positions = jnp.where(owners[:, None] >= 0, positions, MAX_LENGTH)
    return jnp.repeat(rows, layout.page_tiles), positions.reshape(-1, layout.tile)


def _best_known(source: KVCache, tiles: Array, positions: Array, recent: int) -> Tokens:
    """One tile a row as floats `[batch, tile, heads, dim]`; the first and `recent` tokens are exact."""
    parts, decoded = (source._layout.record.keys, source._layout.record.values), []
    for part, basis in zip(parts, bases(source)):
        vectors = jnp.moveaxis(decode(part.format, part.unpack(tiles[..., 0, :]), -2), -1, 1)
        decoded.append(to_logical(basis.leave(vectors), part.format).astype(jnp.float32))
    return exact.overlay(source, Tokens(*decoded), positions, recent)


def _recode(source: KVCache, target: KVCache, same: Tokens, tile: Array, row: Array, positions: Array) -> Array:
    old, new = source._layout.record, target._layout.record
    tokens = logical(
        target, _best_known(gather_rows(source, row[None]), tile[None], positions[None], source._layout.exact.recent)
    )
    encoded = []
    for was, part, basis, x, unchanged in zip(
        (old.keys, old.values), (new.keys, new.values), bases(target), tokens, same
    ):
        if unchanged:
            encoded.append(jax.tree.map(lambda y: jnp.moveaxis(y, -1, 0), was.unpack(tile[:, :, 0])))
        else:
            encoded.append(part.encode(basis.enter(x[0]), basis.direction))
    return jnp.moveaxis(new.pack(*encoded), 0, -1)[:, :, None]


def _with_exact_tokens(target: KVCache, source: KVCache) -> KVCache:
    layout, batch = target._layout, len(target.lengths)

    def bits(source: KVCache, tiles: Array, positions: Array) -> Tokens:
        return exact.to_bits(
            target, logical(target, _best_known(source, tiles, positions, source._layout.recent_slots))
        )

    first = recent = None
    if layout.recent_slots:
        positions = exact.recent_positions(layout.recent_slots, target.lengths)
        recent = bits(source, tiles_at(source, positions, layout.recent_slots), positions)
    if layout.exact.first:
        positions = jnp.arange(layout.exact.first, dtype=jnp.int32)[None]
        if source._table is None:
            tiles = tiles_at(source, jnp.repeat(positions, batch, 0), layout.exact.first)
        else:
            # Any page may be some prefix's first, whether or not a row lists it now.
            pages = source._codes.reshape(num_pages(source), -1, *source._codes.shape[1:])
            tiles = jnp.concatenate(list(pages.swapaxes(0, 1)), -1)[..., : layout.exact.first]
            lengths = jnp.full(len(tiles), layout.exact.first, jnp.int32)
            source = dataclasses.replace(source, lengths=lengths, _table=None, _recent=None)
        first = bits(source, tiles, jnp.repeat(positions, len(tiles), 0))
    return dataclasses.replace(target, _first=first, _recent=recent)


def maybe_quantize(caches: Any, to: str | Encoding, *, after: int = 0, calibration: Any = None) -> Any:
    """Converts each layer whose longest row has at least `after` tokens to a preset or an encoding.

    A layer that the format does not fit is left as it is, with a warning that says why. So is one that has
    the format already, without a warning. `calibration` is one `Calibration`, or a pytree like `caches`
    with one, or None, for each layer. Runs on the host.
    """
    if not isinstance(to, Encoding):
        one_of("to", to, PRESETS)
    after, layers = integer("after", after), named_layers(caches)
    results = []
    for (name, cache), own in zip(layers.items(), _one_a_layer(calibration, list(layers))):
        batch_size(cache)
        if isinstance(cache.lengths, jax.core.Tracer | jax.ShapeDtypeStruct):
            raise KVCacheError("maybe_quantize runs on the host; use convert under jit", "caches")
        spec = cache.spec
        if on_host(cache.lengths).max() >= after:
            try:
                wanted = _quantized(spec, to)
                spec = checked_layout(wanted, cache.backend, cache.placement, cache._layout.page_size).spec
            except KVCacheError as error:
                warnings.warn(f"{name} is left as it is: {error}", stacklevel=2)
        results.append(cache if spec == cache.spec else convert(cache, spec, calibration=own))
    return jax.tree.unflatten(jax.tree.structure(caches, is_leaf=is_cache), results)


def _one_a_layer(calibration: Any, names: list[str]) -> list[Calibration | None]:
    if isinstance(calibration, Calibration | None):
        return [calibration] * len(names)
    leaves = jax.tree.leaves_with_path(calibration, is_leaf=lambda node: isinstance(node, Calibration | None))
    given = {layer_name(path): leaf for path, leaf in leaves}
    for name in names:
        if name not in given:
            raise KVCacheError(f"calibration has no entry for {name}; arrange it like the caches", "calibration")
        expect_type("calibration", given[name], Calibration | None, "a Calibration")
    return [given[name] for name in names]


def _quantized(spec: CacheSpec, to: str | Encoding) -> CacheSpec:
    if isinstance(to, str):
        return spec.with_preset(to)
    keys, values = Format(spec.key_format.dtype, to), Format(spec.value_format.dtype, to)
    return dataclasses.replace(spec, key_format=keys, value_format=values)

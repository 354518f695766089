"""Launches the attention kernel: its inputs, and which block of each a grid step gets."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jkv.arrays import where_rows
from jkv.backends.interface import Attended, Call, Visible
from jkv.backends.tpu.encode import NewTokens
from jkv.backends.tpu.flash import Floats, Inputs, Scalars, Scratch, Step
from jkv.backends.tpu.grid import Grid, Pieces, Place, grid_for, padded, visited_columns, vmem_limit
from jkv.backends.tpu.operands import order_matrix, rotation_matrix
from jkv.backends.tpu.tiles import SUBLANES, as_tiles
from jkv.cache import exact, means
from jkv.cache.layout import Layout
from jkv.cache.record import Parts
from jkv.cache.storage import Storage
from jkv.calibration.given import without_queries


def attend(storage: Storage, call: Call, new: NewTokens | None) -> Attended:
    """Over the cache, and over the call's tokens if they come encoded. Padding gets anything."""
    layout, record, rows, options = storage.layout, storage.layout.record, storage.rows, call.options
    grid, own = grid_for(layout, call, storage.heads), storage.of_rows(call.segments.rows)
    tables, skips = None, None
    if rows.table is not None:
        skips = layout.skipped_tiles(layout.first_visible(jnp.maximum(call.segments.first, 0)))
        tables = (visited_columns(own.rows.table, own.rows.all(), skips[:, None])[:, None],) * 2
    scalars = Scalars(
        rows=dataclasses.replace(rows, table=None),
        skips=skips,
        segments=call.segments,
        pieces=None if call.width else Pieces.of(call, grid.tokens),
        options=jax.tree.map(jnp.atleast_1d, options._replace(softcap=options.usable_softcap, sinks=None)),
    )
    q = call.q.astype(jnp.bfloat16 if call.q.dtype == jnp.bfloat16 else jnp.float32)
    sinks = None if options.sinks is None else jnp.tile(options.sinks.reshape(-1, grid.group), grid.tokens)
    calibration = storage.calibration.given and without_queries(storage.calibration.given)
    inputs = Inputs(
        codes=as_tiles(storage.codes),
        records=new and new.records,
        means=[lax.collapse(x, 0, -3) for x in storage.means or ()],
        new_means=[
            x.astype(jnp.int32) for x in means.to_bits([x.mean for x in new.learned.bases if x.mean is not None])
        ]
        if new
        else [],
        tables=tables,
        queries=grid.by_block(q.reshape(len(q), -1, grid.group, q.shape[-1])),
        visible=None if call.width == 1 else _visible(storage, call, grid),
        sinks=None if sinks is None else padded(sinks, 1, grid.queries)[..., None],
        held=_held(own, call),
        band=None if new is None or not layout.exact.recent else _band(layout, call, grid),
        # Cut here: inside the kernel, Mosaic finds no layout for a piece of a row that begins after its first lanes.
        calibrations={part.name: part.calibration(calibration, part.of_key) for part in record.parts},
        rotations={part.name: rotation_matrix(part) for part in record.parts},
        orders={part.name: order_matrix(part) for part in record.parts},
    )
    shape = inputs.queries.shape[:3]
    lse: Any = jax.ShapeDtypeStruct((*shape, 1), jnp.float32) if call.wants_lse else None
    outputs = Attended(jax.ShapeDtypeStruct((*shape, record.values.dim), q.dtype), lse)
    out, lse = pl.pallas_call(
        lambda *refs: Step(grid, call.depths is None, *refs).run(),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(grid.cores, grid.steps(scalars.pieces)),
            in_specs=[_blocks(grid, inputs)],
            out_specs=[jax.tree.map(lambda x: _of_block(grid, x), outputs)],
            scratch_shapes=[Scratch.of(layout, grid, new is not None)],
        ),
        out_shape=[outputs],
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary"), vmem_limit_bytes=vmem_limit(), disable_bounds_checks=True
        ),
        name="jkv_attend",
    )(scalars, inputs)[0]
    lse = None if lse is None else grid.by_token(lse[..., 0], call.size)
    return Attended(grid.by_token(out, call.size).astype(call.q.dtype), lse)


def _visible(storage: Storage, call: Call, grid: Grid) -> Visible:
    """Of each query, `[blocks, 1, queries, 1]`."""
    segments, offsets = call.segments, call.offsets
    first, oldest_exact = call.per_token((segments.first, segments.of_rows(storage.rows.counters.oldest_exact)))
    slots = jnp.maximum(first + (offsets if call.depths is None else call.depths), -1)
    visible = Visible.of(storage.layout, jnp.where(offsets < 0, -1, slots), oldest_exact)
    return jax.tree.map(lambda x: grid.by_block(x[:, None, None, None].repeat(grid.group, 2)), visible)


def _held(storage: Storage, call: Call) -> Floats | None:
    """For each segment, its row's exact tokens, and any of its own that will be among the first."""
    layout, segments, groups = storage.layout, call.segments, [exact.read(storage.rows, x) for x in storage.buffers]
    if call.tokens is not None and layout.exact.first:
        slots = call.slots_at(index := jnp.arange(min(layout.exact.first, call.most), dtype=jnp.int32))
        tokens = layout.record.rounded(call.at(call.tokens, index))
        groups.append((tokens, jnp.where(slots < layout.exact.first, slots, -1)))
    if not groups:
        return None
    tokens, slots = jax.tree.map(lambda *xs: jnp.concatenate(xs, 1), *groups)
    earliest = Visible.of(layout, segments.first[:, None], storage.rows.counters.oldest_exact[:, None])
    slots = jnp.where(earliest._replace(end=segments.last[:, None] + 1).sees_copy(layout, slots), slots, -1)
    # A stale NaN would survive a weight of zero.
    keys, values = _as_floats(layout, tuple(where_rows(slots < 0, 0, x) for x in tokens))
    return Floats(keys, values, padded(slots, 1, 2 * SUBLANES, -1)[:, None])


def _band(layout: Layout, call: Call, grid: Grid) -> Floats:
    """For each block, its own tokens, and those before them that are recent for its first query."""
    index = grid.first_token(np.arange(grid.blocks))[:, None] + np.arange(1 - layout.exact.recent, grid.tokens)
    tokens = tuple(x[index.clip(0, call.size - 1)] for x in call.tokens)
    keys, values = _as_floats(layout, layout.record.rounded(tokens))
    return Floats(keys, values, None)


def _as_floats(layout: Layout, tokens: Parts) -> list[Array]:
    """Keys and values `[..., heads, tokens, dim]`. The MXU takes bfloat16 in one pass, and float32 in six."""
    each = zip(layout.record.join(tokens), (layout.spec.key_format, layout.spec.value_format))
    narrow = (x.astype(jnp.bfloat16) if format.dtype == jnp.bfloat16 else x for x, format in each)
    return [padded(x, 1, 2 * SUBLANES).swapaxes(1, 2) for x in narrow]


def _block(grid: Grid, shape: tuple, index: Callable[[Place, Any], tuple], ahead: int = 0, **options: Any) -> Any:
    """`index` gets the step's place and its row, and gives the leading indices."""

    def indices(core: Array, step: Array, scalars: Scalars) -> tuple:
        at = grid.place(scalars.pieces, core, step + ahead)
        own = index(at, scalars.row_of(at.segment))
        return *own, *[0] * (len(shape) - len(own))

    return pl.BlockSpec(shape, indices, **options)


def _of_block(grid: Grid, x: Any) -> pl.BlockSpec:
    return _block(grid, (None, grid.heads, *x.shape[2:]), lambda at, _: (at.block, at.heads))


def _blocks(grid: Grid, inputs: Inputs) -> Inputs:
    def of_segment(x: Array, ahead: int = 0, **options: Any) -> pl.BlockSpec:
        if x.ndim == 3:
            return _block(grid, (None, *x.shape[1:]), lambda at, _: (at.segment,), ahead, **options)
        return _block(grid, (None, grid.heads, *x.shape[2:]), lambda at, _: (at.segment, at.heads))

    def of_row(x: Array) -> pl.BlockSpec:
        return _block(grid, (None, *x.shape[1:]), lambda _, row: (row,))

    def whole(x: Array) -> pl.BlockSpec:
        return pl.BlockSpec(x.shape, lambda *_: (0, 0))

    in_hbm, tables = pl.BlockSpec(memory_space=pl.ANY), inputs.tables
    return Inputs(
        codes=in_hbm,
        records=None if inputs.records is None else in_hbm,
        means=[in_hbm] * len(inputs.means),
        new_means=[in_hbm] * len(inputs.new_means),
        tables=tables and tuple(of_segment(x, ahead, memory_space=pltpu.SMEM) for ahead, x in enumerate(tables)),
        queries=_of_block(grid, inputs.queries),
        visible=jax.tree.map(
            lambda x: _block(grid, (None, None, *x.shape[2:]), lambda at, _: (at.block,)), inputs.visible
        ),
        sinks=jax.tree.map(lambda x: _block(grid, (grid.heads, *x.shape[1:]), lambda at, _: (at.heads,)), inputs.sinks),
        held=jax.tree.map(of_segment, inputs.held),
        band=jax.tree.map(lambda x: _of_block(grid, x), inputs.band),
        calibrations=jax.tree.map(of_row, inputs.calibrations),
        rotations=jax.tree.map(whole, inputs.rotations),
        orders=jax.tree.map(whole, inputs.orders),
    )

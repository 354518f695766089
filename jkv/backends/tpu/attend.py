"""Launches the attention kernel: which block of each input a grid step gets."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jkv.backends.base import one_by_one
from jkv.backends.floats import Floats, floats_of
from jkv.backends.interface import Partial, Queries, Unquantized
from jkv.backends.pallas import KERNEL_TILE
from jkv.backends.tpu import memory
from jkv.backends.tpu.flash import Inputs, Scalars, Scratch, Step
from jkv.backends.tpu.grid import Grid, Place, grid_for
from jkv.backends.tpu.operands import order_matrix
from jkv.backends.tpu.products import rotation_matrix
from jkv.backends.tpu.tiles import as_tiles
from jkv.cache import exact
from jkv.cache.layout import Layout
from jkv.cache.storage import Storage
from jkv.spec.calibration import without_queries


@one_by_one
def attend(layout: Layout, storage: Storage, queries: Queries, own: list[Unquantized] | None) -> Partial:
    """With padding after the queries. If `own` is None, the exact tokens are left out too."""
    (batch, heads, count, _), record, rows = queries.vectors.shape, layout.record, storage.rows
    float_count = 0 if own is None else layout.exact_cells + sum(group.seen.shape[2] for group in own)
    grid, is_single = grid_for(layout, batch, heads, count, float_count), queries.tokens == 1
    # A block of an exact buffer must be whole vector registers wide.
    is_aligned = grid.heads == heads or all(grid.heads * part.dim % KERNEL_TILE == 0 for part in record.parts)
    reads_buffers = own == [] and is_single and is_aligned

    def padded(x: Array) -> Array:
        return jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, -count % grid.queries), (0, 0)])

    floats = None if reads_buffers or own is None else floats_of(storage, queries, own)
    ranges = None if is_single else queries.coded_ranges
    calibration, tables = storage.calibration and without_queries(storage.calibration), None
    if rows.table is not None:
        skip = rows.all().visits(*(x[:, None] for x in queries.of_rows[:2])).skip
        tables = (memory.visited_columns(rows.table, rows.all(), skip)[:, None],) * 2
    scalars = Scalars(
        rows=dataclasses.replace(rows, table=None),
        sight=queries.of_rows,
        softcap=None if queries.softcap is None else queries.softcap.reshape(1),
    )
    inputs = Inputs(
        codes=as_tiles(storage.codes),
        tables=tables,
        queries=padded(queries.scaled),
        ranges=jax.tree.map(lambda x: padded(x[..., None]), ranges),
        sinks=None if queries.sinks is None else padded(queries.sinks[..., None]),
        buffers=[exact.by_row(rows, buffer) for buffer in storage.buffers if reads_buffers],
        floats=floats and floats._replace(seen=padded(floats.seen.astype(jnp.int32))),
        # Cut here: inside the kernel, Mosaic finds no layout for a piece of a row that begins after its first lanes.
        calibrations={part.name: part.calibration(calibration, part.of_key) for part in record.parts},
        rotations={part.name: rotation_matrix(part) for part in record.parts},
        orders={part.name: order_matrix(part) for part in record.parts},
    )
    shape, widths = (batch, heads, inputs.queries.shape[2]), Partial(record.values.dim, 1, 1)
    weighted, total, peak = pl.pallas_call(
        lambda *refs: Step(grid, *refs).run(),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=grid.shape,
            in_specs=[_blocks(grid, inputs)],
            out_specs=[Partial(*(_per_query(grid, width) for width in widths))],
            scratch_shapes=[Scratch.of(layout, grid)],
        ),
        out_shape=[Partial(*(jax.ShapeDtypeStruct((*shape, width), jnp.float32) for width in widths))],
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary"),
            vmem_limit_bytes=memory.vmem_limit(),
            disable_bounds_checks=True,
        ),
        name="jkv_attend",
    )(scalars, inputs)[0]
    return Partial(weighted, total[..., 0], peak[..., 0])


def _block(grid: Grid, shape: tuple, index: Callable[[Place], tuple], ahead: int = 0, **options: Any) -> pl.BlockSpec:
    return pl.BlockSpec(shape, lambda core, step, _: index(grid.place(core, step + ahead)), **options)


def _per_query(grid: Grid, width: int) -> pl.BlockSpec:
    return _block(grid, (None, grid.heads, grid.queries, width), lambda at: (*at, 0))


def _blocks(grid: Grid, inputs: Inputs) -> Inputs:
    def shared_by_heads(x: Array) -> pl.BlockSpec:
        return _block(grid, (None, grid.queries, x.shape[2]), lambda at: (at.row, at.queries, 0))

    def per_head(x: Array) -> pl.BlockSpec:
        return _block(grid, (None, grid.heads, *x.shape[2:]), lambda at: (at.row, at.heads, 0, 0))

    def per_row(x: Array, ahead: int = 0, **options: Any) -> pl.BlockSpec:
        return _block(grid, (None, *x.shape[1:]), lambda at: (at.row, 0, 0), ahead, **options)

    def whole(x: Array) -> pl.BlockSpec:
        return _block(grid, x.shape, lambda _: (0, 0))

    def of_buffer(x: Array) -> pl.BlockSpec:
        return _block(grid, (None, x.shape[1], x.shape[2] // grid.places.heads), lambda at: (at.row, 0, at.heads))

    floats, tables = inputs.floats, inputs.tables
    return Inputs(
        codes=pl.BlockSpec(memory_space=pl.ANY),
        tables=tables and tuple(per_row(x, ahead, memory_space=pltpu.SMEM) for ahead, x in enumerate(tables)),
        queries=_per_query(grid, inputs.queries.shape[3]),
        ranges=jax.tree.map(shared_by_heads, inputs.ranges),
        sinks=jax.tree.map(
            lambda _: _block(grid, (grid.heads, grid.queries, 1), lambda at: (*at[1:], 0)), inputs.sinks
        ),
        buffers=jax.tree.map(of_buffer, inputs.buffers),
        floats=floats and Floats._make([per_head(floats.keys), per_head(floats.values), shared_by_heads(floats.seen)]),
        calibrations=jax.tree.map(per_row, inputs.calibrations),
        rotations=jax.tree.map(whole, inputs.rotations),
        orders=jax.tree.map(whole, inputs.orders),
    )

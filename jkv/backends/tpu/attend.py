"""Launches the attention kernel. A decode step's write goes in the same launch, once every read is done."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jkv.arrays import ceil_div
from jkv.backends.base import one_by_one
from jkv.backends.interface import Floats, Partial, Queries, Visits, Writes
from jkv.backends.pallas import KERNEL_TILE
from jkv.backends.tpu.flash import Refs, Step, following
from jkv.backends.tpu.tiles import SUBLANES, as_tiles, to_operand_order
from jkv.backends.tpu.write import encode_and_store, prepare
from jkv.encodings.rotation import rotation_matrix
from jkv.state.layout import Layout
from jkv.state.record import Part

_MOST_TILES = 16  # in a block
_BUFFER_BYTES = 4 * 2**20  # of one of the two blocks in VMEM
_SCORES = 2**17  # computed at once
_QUERY_ROWS = 256  # of a grid step, over all its heads


class _Blocking(NamedTuple):
    rows: int  # queries
    tiles: int
    heads: int


def _blocking(codes: Array, queries: int, visits: int, floats: int) -> _Blocking:
    heads, tile_bytes = codes.shape[1], 4 * codes.shape[2] * KERNEL_TILE
    rows = min(ceil_div(queries, SUBLANES) * SUBLANES, _QUERY_ROWS)
    tiles = max(1, min(_MOST_TILES, visits, _BUFFER_BYTES // tile_bytes, _SCORES // rows // KERNEL_TILE))
    fitting = min(_BUFFER_BYTES // max(tiles * tile_bytes, 4 * floats), _QUERY_ROWS // rows)
    return _Blocking(rows, tiles, max(n for n in range(1, heads + 1) if heads % n == 0 and n <= max(fitting, 1)))


def _basis(values: Part) -> np.ndarray | None:
    """One matrix that undoes both the operand order and the rotation; None if there is neither."""
    identity: Any = np.eye(values.dim, dtype=np.float32)
    matrix = np.asarray(to_operand_order(values, identity, inverse=True))
    if values.format.encoding.rotated:
        return matrix @ rotation_matrix(values.dim).T
    return None if (matrix == identity).all() else matrix


@one_by_one
def launch(
    layout: Layout, codes: Array, queries: Queries, visits: Visits, floats: Floats | None, writes: Writes | None
) -> tuple[Partial, Any]:
    """With `floats`, whole attention in the true basis; without, that over the codes. With `writes`, the codes too."""
    (batch, heads, count), record, given_shape = queries.bias.shape, layout.record, codes.shape
    codes = as_tiles(codes)
    float_elements = floats.keys[0, 0].size + floats.values[0, 0].size if floats else 0
    rows, tiles, group = _blocking(codes, count, visits.tiles.shape[1], float_elements)
    grid = (batch, heads // group, ceil_div(count, rows))

    def blocked(x: Array, shape: tuple, index: Callable[..., tuple], **options: Any) -> tuple[Array, pl.BlockSpec]:
        return x, pl.BlockSpec(shape, lambda b, h, i, *_: index(b, h, i), **options)

    def per_query(x: Array, *, per_head: bool = True) -> tuple[Array, pl.BlockSpec]:
        x = jnp.pad(x if per_head else x[:, None], ((0, 0), (0, 0), (0, -count % rows), (0, 0)))
        return blocked(
            x, (None, group if per_head else None, rows, x.shape[-1]), lambda b, h, i: (b, h * per_head, i, 0)
        )

    def tile_list(row: Callable[..., Any]) -> tuple[Array, pl.BlockSpec]:
        shape = (None, 1, visits.tiles.shape[1])
        return blocked(visits.tiles[:, None], shape, lambda *step: (row(*step), 0, 0), memory_space=pltpu.SMEM)

    def whole(x: Any) -> tuple[Array, pl.BlockSpec]:
        return blocked(x, x.shape, lambda *_: (0, 0))

    targets, new_vectors, write_scratch = (
        prepare(layout, codes, writes) if writes else (jnp.zeros(1, jnp.int32), [], [])
    )
    float_inputs: Any = floats and (
        per_query(floats.queries),
        *(blocked(x, (None, group, *x.shape[2:]), lambda b, h, i: (b, h, 0, 0)) for x in (floats.keys, floats.values)),
        per_query(floats.seen.astype(jnp.int32), per_head=False),
        None if floats.sinks is None else per_query(floats.sinks[..., None]),
    )
    in_hbm, basis = pl.BlockSpec(memory_space=pl.ANY), _basis(record.values) if floats else None
    inputs = [
        (codes, in_hbm),
        tile_list(lambda b, h, i: b),
        tile_list(lambda *step: jnp.minimum(following(grid, *step)[0], batch - 1)),
        [per_query(to_operand_order(part, x)) for part, x in zip(record.scored, queries.vectors)],
        per_query(queries.bias[..., None]),
        per_query(queries.low[..., None], per_head=False),
        per_query(queries.high[..., None], per_head=False),
        floats and Floats(*float_inputs),
        None if basis is None else whole(basis),
        jax.tree.map(whole, new_vectors),
    ]
    arrays, specs = (
        jax.tree.map(lambda pair, i=i: pair[i], inputs, is_leaf=lambda x: type(x) is tuple) for i in (0, 1)
    )

    def kernel(targets: Any, *refs: Any) -> None:
        *own, vectors, (sums, *stored), scratch, write_scratch = refs
        is_last = sum(pl.program_id(axis) for axis in range(3)) == sum(grid) - 3
        Step(layout, grid, queries.softcap is not None, Refs._make([*own, *sums, *scratch])).run()

        def store(i: Array) -> None:
            own = pl.ds(pl.multiple_of(i * KERNEL_TILE, KERNEL_TILE), KERNEL_TILE)
            inputs = [[ref.at[own] for ref in part] for part in vectors]
            encode_and_store(layout, 1, i, targets, inputs, stored[0], write_scratch)

        if stored:
            pl.when(is_last)(lambda: pl.loop(0, vectors[0][0].shape[0] // KERNEL_TILE)(store))

    widths = (record.values.dim, 1, 1)
    out_shape = [jax.ShapeDtypeStruct((batch, heads, grid[2] * rows, width), jnp.float32) for width in widths]
    out_spec = [pl.BlockSpec((None, group, rows, width), lambda b, h, i, *_: (b, h, i, 0)) for width in widths]
    scratch = [
        pltpu.VMEM((2, tiles, group, *codes.shape[2:]), jnp.int32),
        pltpu.SemaphoreType.DMA((2,)),
        pltpu.SMEM((1,), jnp.int32),
    ]
    outputs = 2 if writes else 1
    ((sums, *stored),) = pl.pallas_call(
        kernel,
        grid_spec=pltpu.PrefetchScalarGridSpec(
            3, grid, specs, [[out_spec, in_hbm][:outputs]], [scratch, write_scratch]
        ),
        out_shape=[[out_shape, jax.ShapeDtypeStruct(codes.shape, codes.dtype)][:outputs]],
        input_output_aliases={3: 3} if writes else {},
        compiler_params=pltpu.CompilerParams(dimension_semantics=("arbitrary",) * 3, vmem_limit_bytes=2**25),
        name="jkv_attend",
    )(
        targets,
        jnp.stack([visits.needed, visits.skip, visits.low, visits.high], 1).ravel(),
        jnp.reshape(jnp.float32(1) if queries.softcap is None else queries.softcap, 1),
        *arrays,
    )
    weighted, total, peak = (x[:, :, :count] for x in sums)
    weighted = weighted if floats else to_operand_order(record.values, weighted, inverse=True)
    return Partial(weighted, total[..., 0], peak[..., 0]), stored[0].reshape(given_shape) if stored else None

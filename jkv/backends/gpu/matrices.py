"""Matrices in registers as the tensor cores want them, and their products."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jkv.backends.gpu import chip, compat, registers
from jkv.backends.pallas import is_interpreted

MATRIX, TRANSPOSED = plgpu.Layout.WGMMA, plgpu.Layout.WGMMA_TRANSPOSED
# MATRIX, one element to a register, so that a load needs no two of them side by side.
SINGLES = plgpu.Layout.TILED(
    plgpu.Tiling(((64, 8), (16, 8), (8, 8), (2,), (1,))), warp_dims=(-8,), lane_dims=(-4, -3), vector_dim=-1
)
PER_ROW, PER_COLUMN = MATRIX.reduce(1), MATRIX.reduce(0)
# A matrix has a multiple of this many rows, and of this many columns.
ROWS, COLUMNS = 64, 8


def iota(shape: tuple[int, int], axis: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=MATRIX)


def filled(shape: tuple[int, ...], value: float, layout: Any = MATRIX) -> Array:
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def across(per_row: Array, columns: int) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(per_row, (len(per_row), columns), (0,)), MATRIX)


def down(per_column: Array, rows: int) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(per_column, (rows, len(per_column)), (1,)), MATRIX)


def join(blocks: list[Array]) -> Array:
    return jnp.concatenate(blocks, 1) if len(blocks) > 1 else blocks[0]


def commit() -> None:
    """Orders shared memory's use before wgmma's and TMA's. Before Hopper, this fence would crash the compiler."""
    if chip.current().has_tma:
        plgpu.commit_smem()


def matmul(pairs: list[tuple[Any, Any]]) -> Array:
    """The sum of some products of bfloat16 matrices, in float32. Only a left factor may be in registers."""
    shape, has_wgmma = (pairs[0][0].shape[0], pairs[0][1].shape[1]), chip.current().has_wgmma
    if is_interpreted() and not (has_wgmma and compat.INTERPRETS_WGMMA):  # no interpreter has mma
        return jnp.stack([jnp.dot(a[...], b[...], preferred_element_type=jnp.float32) for a, b in pairs]).sum(0)
    return (_wgmma if has_wgmma else _mma)(shape, pairs)


def _wgmma(shape: tuple[int, int], pairs: list[tuple[Any, Any]]) -> Array:
    def accumulate(total: Any) -> Array:
        for a, b in pairs:
            plgpu.wgmma(total, a, b)
        return total[...]

    return pl.run_scoped(accumulate, plgpu.ACC(shape, jnp.float32))


def _mma(shape: tuple[int, int], pairs: list[tuple[Any, Any]]) -> Array:
    left, right = plgpu.Layout.MMA_LHS(jnp.bfloat16), plgpu.Layout.MMA_RHS(jnp.bfloat16)
    total = filled(shape, 0, plgpu.Layout.MMA_ACC(jnp.bfloat16))
    for a, b in pairs:
        a = (
            registers.relabelled(a, MATRIX, left)
            if isinstance(a, Array)
            else plgpu.load(a, layout=left, optimized=False)
        )
        total = plgpu.mma(total, a, plgpu.load(b, layout=right, optimized=False))
    return plgpu.layout_cast(total, MATRIX)

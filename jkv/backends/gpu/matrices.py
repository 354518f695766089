"""Matrices in registers as the tensor cores want them, and their products."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jkv.backends.gpu import chip, registers
from jkv.backends.gpu.registers import MATRIX
from jkv.backends.pallas import is_interpreted

TRANSPOSED = plgpu.Layout.WGMMA_TRANSPOSED
# MATRIX, one element to a register, so that a load needs no two of them side by side.
SINGLES = plgpu.Layout.TILED(
    plgpu.Tiling(((64, 8), (16, 8), (8, 8), (2,), (1,))), warp_dims=(-8,), lane_dims=(-4, -3), vector_dim=-1
)
PER_ROW, PER_COLUMN = MATRIX.reduce(1), MATRIX.reduce(0)
_LEFT, _RIGHT, _SUMS = (x(jnp.bfloat16) for x in (plgpu.Layout.MMA_LHS, plgpu.Layout.MMA_RHS, plgpu.Layout.MMA_ACC))
# A matrix has a multiple of this many rows, and of this many columns.
ROWS, COLUMNS = 64, 8


def iota(shape: tuple[int, ...], axis: int, layout: Any = MATRIX) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=layout)


def filled(shape: tuple[int, ...], value: float, layout: Any = MATRIX) -> Array:
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def across(per_row: Array, columns: int) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(per_row, (len(per_row), columns), (0,)), MATRIX)


def down(per_column: Array, rows: int) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(per_column, (rows, len(per_column)), (1,)), MATRIX)


def join(blocks: list[Array]) -> Array:
    return jnp.concatenate(blocks, 1) if len(blocks) > 1 else blocks[0]


def commit() -> None:
    """Orders shared memory's use before wgmma's. Before Hopper, this fence would crash the compiler."""
    if chip.current().has_wgmma:
        plgpu.commit_smem()


def matmul(pairs: list[tuple[Any, Any]], total: Array) -> Array:
    """Adds products of bfloat16 matrices to a float32 `total`. A right factor is in shared memory."""
    if not chip.current().has_wgmma or is_interpreted():
        return mma(pairs, total)

    def accumulate(ref: Any) -> None:
        for a, b in pairs:
            plgpu.wgmma(ref, a, b)

    return pl.run_state(accumulate)(plgpu.ACC.init(total))


def as_right(ref: Any) -> Array:
    """A right factor of `mma` in registers, from its transpose."""
    return plgpu.load(ref.transpose((1, 0)), layout=_RIGHT, optimized=False)


def mma(pairs: list[tuple[Any, Any]], total: Array) -> Array:
    """The same by each warp for its own rows, from registers or shared memory."""
    if is_interpreted():  # no interpreter has mma
        return sum((jnp.dot(a[...], b[...], preferred_element_type=jnp.float32) for a, b in pairs), total)
    total = plgpu.layout_cast(total, _SUMS)
    for a, b in pairs:
        a = registers.relabelled(a, MATRIX, _LEFT) if isinstance(a, Array) else _loaded(a, _LEFT)
        total = plgpu.mma(total, a, b if isinstance(b, Array) else _loaded(b, _RIGHT))
    return plgpu.layout_cast(total, MATRIX)


def _loaded(ref: Any, layout: Any) -> Array:
    return plgpu.load(ref, layout=layout, optimized=False)

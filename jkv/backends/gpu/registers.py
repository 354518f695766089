"""The few operations on registers that Pallas lacks. The interpreter cannot run them, so each has a twin in JAX."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from jkv.backends.pallas import is_interpreted

MATRIX = plgpu.Layout.WGMMA
# MATRIX with each block of 8 x 8 transposed, so that a register holds two rows. `mma` wants values like that.
PAIRS = plgpu.Layout.TILED(
    plgpu.Tiling(((64, 8), (16, 8), (8, 8), (2, 1))), warp_dims=(-8,), lane_dims=(-3, -4), vector_dim=-2
)
_WARP_ROWS = 16


def shuffled(x: Array, source: Array, lanes: int, layout: Any) -> Array:
    """In each run of elements that lies across `lanes` lanes, element `i` becomes element `source[i] % lanes`."""
    if is_interpreted():
        return jnp.take_along_axis(x, source % lanes + (lax.broadcasted_iota(jnp.int32, x.shape, 1) & -lanes), 1)
    code = f"shfl.sync.idx.b32 $0, $1, $2, {(32 - lanes) << 8 | 31}, -1;"
    return _instructions(code, layout, x, source, joins_threads=True)


def flipped(bits: Array, source: Array, shift: int, mask: int, layout: Any) -> Array:
    """`bits ^ (source >> shift & mask)` for int16, two to an instruction. The mask must drop what is shifted in."""
    if is_interpreted():
        return bits ^ (source >> shift & mask)
    code = f"{{ .reg .b32 moved; shr.b32 moved, $2, {shift}; lop3.b32 $0, moved, {mask * 0x10001}, $1, 0x6a; }}"
    return _instructions(code, layout, bits, source)


def relabelled(x: Array, layout: Any, twin: Any) -> Array:
    """A cast between two layouts that give each thread the same elements in the same order, as Mosaic does not know."""
    if is_interpreted():
        return x
    joined = twin.to_mgpu().vector_length // layout.to_mgpu().vector_length

    def regrouped(registers: np.ndarray) -> np.ndarray:
        # Without the move, which ptxas drops, MLIR would fold the cast away and lose the new layout.
        moved = _for_each("mov.b32 $0, $1;", registers).reshape(-1, joined)
        return np.fromiter((mgpu.utils.vector_concat(list(each)) for each in moved), object)

    return _inline(regrouped, layout, twin, x)


def exp(x: Array) -> Array:
    """Of a float32 matrix, in two instructions and to about 22 bits."""
    if is_interpreted():
        return jnp.exp(x)
    power_of_two = functools.partial(_for_each_float, "ex2.approx.ftz.f32 $0, $1;")
    return _inline(power_of_two, MATRIX, MATRIX, x * math.log2(math.e))


def warp_max(x: Array) -> Array:
    """Of each column of `[64, 8]` over a warp's own rows, in all of those rows."""
    if is_interpreted():
        return x.reshape(-1, _WARP_ROWS, x.shape[1]).max(1).repeat(_WARP_ROWS, 0)
    steps = "".join(f"shfl.sync.bfly.b32 other, $0, {lanes}, 31, -1; max.f32 $0, $0, other; " for lanes in (4, 8, 16))

    def reduce(registers: np.ndarray) -> np.ndarray:
        code, halves = f"{{ .reg .f32 other; max.f32 $0, $1, $2; {steps}}}", registers.reshape(2, 1)
        return _for_each_float(code, *halves, joins_threads=True).repeat(2)

    return _inline(reduce, MATRIX, MATRIX, x)


def in_pairs(x: Array) -> Array:
    """A bfloat16 matrix in the layout PAIRS."""
    if is_interpreted():
        return x
    code = "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;"
    return _inline(functools.partial(_for_each, code, joins_threads=True), MATRIX, PAIRS, x)


def add_by_warp(total: Array, values: Array, weights: Array) -> Array:
    """Within each warp's 16 rows, `total[dim, query] + values[token, dim]' weights[token, query]`, for 16 dims."""
    if is_interpreted():
        values, weights = (x.astype(jnp.float32).reshape(-1, _WARP_ROWS, x.shape[1]) for x in (values, weights))
        return total + jnp.einsum("wtd,wtq->wdq", values, weights).reshape(total.shape)
    code = (
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {$0,$1,$2,$3}, {$4,$5,$6,$7}, {$8,$9}, {$10,$11,$12,$13};"
    )

    def multiply(sums: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        word, number = ir.IntegerType.get_signless(32), ir.F32Type.get()
        # The blocks of the left factor come token by token, and transposed they go dim by dim.
        factors = [mgpu.utils.bitcast(x, word) for x in (*left.reshape(2, 2).T.flat, *right.flat)]
        addends = [x for pair in sums.flat for x in _elements(pair)]
        four = llvm.StructType.get_literal([number] * 4)
        found = llvm.inline_asm(four, factors + addends, code, "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f")
        new = [llvm.extractvalue(number, found, [i]) for i in range(4)]
        return np.fromiter([_vector(new[:2]), _vector(new[2:])], object)

    return _inline(multiply, [MATRIX, PAIRS, PAIRS], MATRIX, total, values, weights)


def _elements(vector: Any) -> list[Any]:
    return [llvm.extractelement(vector, mgpu.utils.c(i, ir.IntegerType.get_signless(32))) for i in range(2)]


def _vector(elements: list[Any]) -> Any:
    vector = llvm.mlir_undef(ir.VectorType.get((len(elements),), elements[0].type))
    for i, element in enumerate(elements):
        vector = llvm.insertelement(vector, element, mgpu.utils.c(i, ir.IntegerType.get_signless(32)))
    return vector


def _for_each_float(code: str, *pairs: np.ndarray, joins_threads: bool = False) -> np.ndarray:
    """PTX for each float32 of some matrices, which hold them in pairs."""

    def run(*operands: Any) -> Any:
        kind, constraints, each = ir.F32Type.get(), "=f" + ",f" * len(operands), zip(*map(_elements, operands))
        return _vector([llvm.inline_asm(kind, x, code, constraints, has_side_effects=joins_threads) for x in each])

    return np.frompyfunc(run, len(pairs), 1)(*pairs)


def _instructions(code: str, layout: Any, *arrays: Array, joins_threads: bool = False) -> Array:
    return _inline(functools.partial(_for_each, code, joins_threads=joins_threads), layout, layout, *arrays)


def _for_each(code: str, *registers: np.ndarray, joins_threads: bool = False) -> np.ndarray:
    """PTX for each 32-bit register of some arrays. The result has the type of the first."""

    def run(*operands: Any) -> Any:
        word, constraints = ir.IntegerType.get_signless(32), "=r" + ",r" * len(operands)
        words = [mgpu.utils.bitcast(each, word) for each in operands]
        result = llvm.inline_asm(word, words, code, constraints, has_side_effects=joins_threads)
        return mgpu.utils.bitcast(result, operands[0].type)

    return np.frompyfunc(run, len(registers), 1)(*registers)


def _inline(function: Callable[..., np.ndarray], layout: Any, result_layout: Any, *arrays: Array) -> Array:
    """`layout` is that of all the arrays, or a list. The result has the shape and the dtype of the first."""
    shape, dtype, target = arrays[0].shape, arrays[0].dtype, result_layout.to_mgpu()
    layouts = layout if isinstance(layout, list) else [layout] * len(arrays)

    @plgpu.inline_mgpu(arg_types=layouts, return_type=plgpu.ShapeDtypeStruct(shape, dtype, result_layout))
    def run(_: Any, *fragments: Any) -> Any:
        registers = function(*(each.registers for each in fragments)).reshape(target.registers_shape(shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=target, _is_signed=mgpu.utils.is_signed(dtype))

    return run(*arrays)


def store(ref: Any, x: Array) -> None:
    """A store that need not be coalesced, which jax 0.11.2 spells otherwise."""
    if jax.__version_info__ < (0, 12):
        ref[...] = x
    else:
        plgpu.store(ref, x, optimized=False)

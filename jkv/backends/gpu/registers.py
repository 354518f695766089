"""The few operations on registers that Pallas lacks. The interpreter cannot run them, so each has a twin in JAX."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from jkv.backends.pallas import is_interpreted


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
    shape, dtype, target = arrays[0].shape, arrays[0].dtype, result_layout.to_mgpu()

    @plgpu.inline_mgpu(
        arg_types=[layout] * len(arrays), return_type=plgpu.ShapeDtypeStruct(shape, dtype, result_layout)
    )
    def run(_: Any, *fragments: Any) -> Any:
        registers = function(*(each.registers for each in fragments)).reshape(target.registers_shape(shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=target, _is_signed=mgpu.utils.is_signed(dtype))

    return run(*arrays)

"""What the kernels need to know of a GPU, and how they are launched on it."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend import backend

from jkv.arrays import unraveled

# KiB of shared memory on a multiprocessor. Other GPUs since Ampere have 100.
_SHARED_KIB = {"8.0": 164, "8.7": 164, "9.0": 228, "10.0": 228, "10.3": 228}
_RESERVED_KIB = 4  # for each thread block, by CUDA and for Mosaic's reductions


class Chip(NamedTuple):
    capability: str
    multiprocessors: int

    @property
    def generation(self) -> int:
        """8 for Ampere and Ada, 9 for Hopper, and 0 for another maker's GPU."""
        major = self.capability.partition(".")[0]
        return int(major) if major.isdigit() else 0

    @property
    def has_wgmma(self) -> bool:
        return self.generation == 9

    def blocks_with(self, shared: Any) -> int:
        """How many thread blocks with those buffers a multiprocessor has shared memory for."""
        buffers = jax.tree.leaves(shared)
        size = sum(math.prod(x.shape) * np.dtype(x.dtype).itemsize for x in buffers)
        return _SHARED_KIB.get(self.capability, 100) * 2**10 // (size + _RESERVED_KIB * 2**10)


def current() -> Chip:
    """The GPU that Mosaic compiles for: the default device, or an H100 if that is no GPU."""
    device = backend.get_default_device()
    return Chip(getattr(device, "compute_capability", "9.0"), getattr(device, "core_count", 132))


def launch(name: str, grid: tuple[int, ...], body: Callable[..., None], outputs: Any = (), shared: Any = ()) -> Any:
    """Runs `body(*point, outputs, shared)` with a warpgroup for each point of the grid, and gives the new `outputs`.

    `shared` is all of a block's shared memory. Mosaic would reuse a scoped buffer for its reductions, with no barrier.
    """
    parameters = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup, approx_math=False)

    def scoped(outputs: Any) -> None:
        point = unraveled(lax.axis_index("block"), grid)  # CUDA's other axes end at 65,535
        pl.run_scoped(functools.partial(body, *point, outputs), shared)

    blocks = (math.prod(grid),)
    run = plgpu.kernel(
        scoped, out_type=[outputs], grid=blocks, grid_names=("block",), compiler_params=parameters, kernel_name=name
    )
    return run()[0]


def last_where(holds: Callable[[Array], Array], count: int) -> Array:
    """By bisection, the last index below `count` for which a condition holds; 0 if it holds for none."""
    bits = (count - 1).bit_length()

    def bisect(i: Array, index: Array) -> Array:
        later = jnp.minimum(index + (1 << bits - 1 >> i), count - 1)
        return jnp.where(holds(later), later, index)

    return lax.fori_loop(0, bits, bisect, jnp.int32(0)) if bits else jnp.int32(0)

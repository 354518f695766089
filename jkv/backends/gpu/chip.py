"""What the kernels need to know of a GPU, and how they are launched on it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend import backend

# KiB of shared memory on a multiprocessor. Other GPUs since Ampere have 100.
_SHARED_KIB = {"8.0": 164, "8.7": 164, "9.0": 228, "10.0": 228, "10.3": 228}
_RESERVED_KIB = 4  # for each thread block, by CUDA and for Mosaic's barriers and reductions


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

    @property
    def has_tma(self) -> bool:
        return self.generation >= 9

    def blocks_with(self, shared_bytes: int) -> int:
        """How many thread blocks of that size a multiprocessor has shared memory for."""
        return _SHARED_KIB.get(self.capability, 100) * 2**10 // (shared_bytes + _RESERVED_KIB * 2**10)


def current() -> Chip:
    """The GPU that Mosaic compiles for: the default device, or an H100 if that is no GPU."""
    device = backend.get_default_device()
    return Chip(getattr(device, "compute_capability", "9.0"), getattr(device, "core_count", 132))


def launch(name: str, grid: dict[str, int], body: Callable[..., None], inputs: Any, outputs: Any = ()) -> Any:
    """Runs `body(inputs, outputs)` on references to both pytrees, with one warpgroup for each point of the grid."""
    parameters = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup, approx_math=False)
    sizes, names = tuple(grid.values()), tuple(grid)
    run = plgpu.kernel(
        body, out_type=[outputs], grid=sizes, grid_names=names, compiler_params=parameters, kernel_name=name
    )
    return run(inputs)[0]


def with_shared(body: Callable[[Any], Any], shape: tuple[int, ...], dtype: Any) -> Any:
    """Runs `body` on a buffer of shared memory."""
    return pl.run_scoped(body, plgpu.SMEM(shape, dtype))

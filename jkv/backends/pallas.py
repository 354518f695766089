"""What the TPU and GPU back ends share."""

import contextlib

import jax
import jax.numpy as jnp
from jax import Array
from jax._src import config

from jkv.backends.base import Backend
from jkv.backends.interface import CHUNK
from jkv.cache.layout import Layout
from jkv.spec.reach import Reach

# A TPU's lanes. A chunk of new tokens lands in two tiles at most.
KERNEL_TILE = CHUNK
GPU_JAX = (0, 11, 2)
_MOST_EXACT = 128  # tokens; XLA's matrix products are better for more, and thousands would not fit a TPU's VMEM


class PallasBackend(Backend):
    def tile(self, reach: Reach, page_size: int) -> int:
        return KERNEL_TILE

    def unsupported(self, layout: Layout) -> str | None:
        if jax.config.jax_enable_x64:
            return "its kernels do not run under jax_enable_x64; turn that off"
        for part in layout.record.parts:
            if not part.format.encoding.runs_in_kernels:
                return f"its kernels cannot decode {part.format}; use another encoding"
        if layout.page_size % KERNEL_TILE:
            return f"its kernels need a page_size that is a multiple of {KERNEL_TILE}, got {layout.page_size}"
        return None

    def decodes_in_kernels(self, layout: Layout) -> bool:
        return holds_exact_tokens(layout)


def holds_exact_tokens(layout: Layout) -> bool:
    """Whether a kernel reads the exact buffers itself."""
    return layout.exact_cells <= _MOST_EXACT


def terms(x: Array, count: int) -> list[Array]:
    """bfloat16 numbers whose sum is `x`, to eight bits for each. Inside a kernel, no compiler skips the casts."""
    first = x.astype(jnp.bfloat16)
    return [first] if count == 1 else [first, *terms(x - first.astype(x.dtype), count - 1)]


def interpreted(backend: str, *, detect_races: bool = False) -> contextlib.AbstractContextManager:
    """JAX's interpret mode for a Pallas back end, in which its kernels run on any device."""
    if backend == "tpu":
        from jax.experimental.pallas import tpu

        return tpu.force_tpu_interpret_mode(tpu.InterpretParams(detect_races=detect_races))
    if backend == "gpu" and jax.__version_info__ >= GPU_JAX:
        from jax.experimental.pallas import mosaic_gpu

        return mosaic_gpu.force_gpu_interpret_mode(mosaic_gpu.InterpretGPUParams(detect_races=detect_races))
    return contextlib.nullcontext()


def is_interpreted() -> bool:
    """Whether a kernel is being traced for an interpreter, TPU or GPU. JAX has no public way to ask."""
    return config.pallas_tpu_interpret_mode_context_manager.value is not None

"""What the TPU and GPU back ends share."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax._src import config

from jkv.backends.base import Backend
from jkv.backends.interface import CHUNK, Writes
from jkv.state.layout import Layout
from jkv.state.reach import Reach

# A TPU's lanes. A chunk of new tokens lands in two tiles at most.
KERNEL_TILE = CHUNK
GPU_JAX = (0, 11, 2)


class PallasBackend(Backend):
    def tile(self, reach: Reach, page_size: int) -> int:
        return KERNEL_TILE

    def unsupported(self, layout: Layout, device: Any) -> str | None:
        for part in layout.record.parts:
            if not part.format.encoding.runs_in_kernels:
                return f"its kernels cannot decode {part.format}"
        if layout.page_size % KERNEL_TILE:
            return f"its kernels need a page_size that is a multiple of {KERNEL_TILE}, got {layout.page_size}"
        return None


def landings(writes: Writes) -> Array:
    """`[blocks, 2, 4]`: the two tiles that a block's tokens may land in.

    For each: its id, the lanes `[low, high)` to fill, and the lane of the block's first token.
    """
    start, count = writes.start % KERNEL_TILE, (writes.tiles >= 0).sum(1, dtype=jnp.int32)
    last = jnp.take_along_axis(writes.tiles, jnp.maximum(count - 1, 0)[:, None], 1)[:, 0]
    first_tile = [jnp.maximum(writes.tiles[:, 0], 0), start, jnp.minimum(start + count, KERNEL_TILE), start]
    second_tile = [jnp.maximum(last, 0), 0 * start, start + count - KERNEL_TILE, start]
    return jnp.stack(first_tile + second_tile, 1).reshape(-1, 2, 4)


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

"""What the TPU and GPU back ends share."""

import contextlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax._src import config

from jkv.arrays import ceil_div, div
from jkv.backends.base import Backend, Target
from jkv.cache.layout import Layout
from jkv.spec.reach import Reach

KERNEL_TILE = 128  # a TPU's lanes
GPU_JAX = (0, 11, 2)


class PallasBackend(Backend):
    """The usual call encodes its tokens into scratch, attends to the cache and to those, and then stores them."""

    def tile(self, reach: Reach, page_size: int) -> int:
        return KERNEL_TILE

    def unsupported(self, layout: Layout, target: Target | None = None) -> str | None:
        if target and target.is_partitioned:
            return (
                "the program spans several devices, and its kernels cannot be partitioned automatically; "
                "give the cache a Placement, or call jkv inside a shard_map over all the mesh's axes"
            )
        if jax.config.jax_enable_x64:
            return "its kernels do not run under jax_enable_x64; turn that off"
        for part in layout.record.parts:
            if not part.format.encoding.runs_in_kernels:
                return f"its kernels cannot decode {part.format}; use another encoding"
        if layout.page_size % KERNEL_TILE:
            return f"its kernels need a page_size that is a multiple of {KERNEL_TILE}, got {layout.page_size}"
        return None


class Blocks(NamedTuple):
    """The blocks of some cells that a kernel goes through: those of a row's first slots, and then of a later run.

    A slot lies in the cell `slot + shift`, and the cells hold none before `start`.
    """

    size: Any
    first: Any  # block
    leading: Any  # how many of the visits are to the first slots
    skip: Any  # the blocks between the two

    @classmethod
    def of_codes(cls, layout: Layout, block: int, start: Any, low: Any, high: Any, shift: Any = 0) -> "Blocks":
        """For the slots below `high` that are kept or at least `low`, and that are not among the exact first."""
        return cls._of(block, jnp.maximum(start, layout.exact.first), layout.keep, low, high, shift)

    @classmethod
    def of_copies(cls, layout: Layout, block: int, start: Any, high: Any, end: Any) -> "Blocks":
        """For the slots below `end` that are among the exact first, or at least `high`."""
        return cls._of(block, start, layout.exact.first, high, end, 0)

    @classmethod
    def _of(cls, block: int, start: Any, kept: int, low: Any, high: Any, shift: Any) -> "Blocks":
        def blocks(first: Any, start: Any, stop: Any) -> Any:
            return jnp.where(start < stop, jnp.maximum(ceil_div(stop + shift, block) - first, 0), 0)

        low, first = jnp.maximum(low, start), div(start + shift, block)
        leading = blocks(first, start, jnp.minimum(high, kept)) if kept else 0
        later = jnp.maximum(div(low + shift, block), first + leading)
        return cls(leading + blocks(later, low, high), first, leading, later - first - leading)

    def at(self, visit: Any) -> Any:
        is_later = True if isinstance(self.leading, int) else visit >= self.leading
        return self.first + visit + jnp.where(is_later, self.skip, 0)

    def share(self, split: Any, splits: Any) -> tuple[Any, Any]:
        """The range of visits that falls to one of some splits."""
        each = ceil_div(self.size, splits)
        return split * each, jnp.minimum((split + 1) * each, self.size)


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

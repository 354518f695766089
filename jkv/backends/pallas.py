"""What the TPU and GPU back ends share."""

import abc
import contextlib
import functools
import warnings

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax._src import config

from jkv.backends.base import Backend
from jkv.backends.interface import CHUNK, Partial, Queries, Target
from jkv.cache.layout import Layout
from jkv.cache.record import Parts
from jkv.cache.storage import Storage
from jkv.errors import KVCacheError
from jkv.spec.reach import Reach

# A TPU's lanes. A chunk of new tokens lands in two tiles at most.
KERNEL_TILE = CHUNK
GPU_JAX = (0, 11, 2)
_MOST_EXACT = 128  # tokens; XLA's matrix products are better for more, and thousands would not fit a TPU's VMEM

_PARTITIONED = (
    "the program spans several devices, and its kernels cannot be partitioned automatically; "
    "give the cache a Placement, or call jkv inside a shard_map over all the mesh's axes"
)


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

    def runs_on(self, layout: Layout, target: Target) -> bool:
        if target.platform != layout.backend:  # such as a cache that was put on the host's CPU
            return not layout.is_auto
        if target.is_partitioned:
            if not layout.is_auto:
                raise KVCacheError(f'backend "{layout.backend}" cannot run this cache: {_PARTITIONED}', "placement")
            warn_once(layout.backend, _PARTITIONED)
        return not target.is_partitioned

    def step(self, storage: Storage, queries: Queries, tokens: Parts, slots: Array) -> tuple[Partial, Storage]:
        """A single token overwrites nothing that it sees, so it is written first, and kernels do all the work."""
        if queries.tokens > 1 or not holds_exact_tokens(storage.layout):
            return super().step(storage, queries, tokens, slots)
        storage = self.write(storage, tokens, slots)
        whole, storage = lax.optimization_barrier((self.attend_newest(storage, queries), storage))
        return queries.unpadded(whole), storage

    @abc.abstractmethod
    def attend_newest(self, storage: Storage, queries: Queries) -> Partial:
        """For the token that each row has just written, perhaps with padding after its queries."""


@functools.cache
def warn_once(backend: str, reason: str) -> None:
    warnings.warn(f'jkv\'s "auto" takes XLA, which is slower, in place of "{backend}": {reason}', stacklevel=2)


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

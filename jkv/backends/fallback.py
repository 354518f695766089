"""Where the Pallas kernels cannot run, "auto" takes XLA and says so, and a named back end raises."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from jax import Array

from jkv.backends import xla
from jkv.backends.base import Backend
from jkv.backends.interface import Partial, Queries, Unquantized
from jkv.backends.lowering import Target, native_or_portable
from jkv.backends.pallas import is_interpreted
from jkv.cache.layout import Layout
from jkv.cache.record import Parts
from jkv.cache.storage import Storage
from jkv.errors import KVCacheError
from jkv.spec.reach import Reach

_PARTITIONED = (
    "the program spans several devices, and its kernels cannot be partitioned automatically; "
    "give the cache a Placement, or call jkv inside a shard_map over all the mesh's axes"
)


@functools.cache
def warn_once(backend: str, reason: str) -> None:
    warnings.warn(f'jkv\'s "auto" takes XLA, which is slower, in place of "{backend}": {reason}', stacklevel=2)


@dataclasses.dataclass(frozen=True)
class KernelsOrXla(Backend):
    """A Pallas back end, in a program that may turn out to be one that it cannot run. XLA takes any layout."""

    kernels: Backend

    def tile(self, reach: Reach, page_size: int) -> int:
        return self.kernels.tile(reach, page_size)

    def unsupported(self, layout: Layout) -> str | None:
        return self.kernels.unsupported(layout)

    def decodes_in_kernels(self, layout: Layout) -> bool:
        return self.kernels.decodes_in_kernels(layout)

    def write(self, storage: Storage, tokens: Parts, slots: Array) -> Storage:
        return self._run(storage.layout, lambda backend, *given: backend.write(*given), storage, tokens, slots)

    def read(self, layout: Layout, codes: Array, tiles: Array) -> Parts:
        return self._run(layout, lambda backend, *given: backend.read(layout, *given), codes, tiles)

    def attend(self, storage: Storage, queries: Queries, own: Sequence[Unquantized]) -> Partial:
        return self._run(storage.layout, lambda backend, *given: backend.attend(*given), storage, queries, own)

    def attend_newest(self, storage: Storage, queries: Queries) -> tuple[Partial, Storage]:
        def unpadded(backend: Backend, storage: Storage, queries: Queries) -> tuple[Partial, Storage]:
            whole, storage = backend.attend_newest(storage, queries)
            return queries.unpadded(whole), storage

        return self._run(storage.layout, unpadded, storage, queries)

    def _run(self, layout: Layout, operation: Callable[..., Any], *arguments: Any) -> Any:
        if is_interpreted():  # on any device
            return operation(self.kernels, *arguments)
        if layout.is_auto and (reason := self.unsupported(layout)):  # 64-bit mode may have begun since `init`
            warn_once(layout.backend, reason)
            return operation(xla.BACKEND, *arguments)
        choice = native_or_portable(
            operation, lambda _, *given: operation(xla.BACKEND, *given), functools.partial(_takes_kernels, layout)
        )
        return choice(self.kernels, *arguments)


def _takes_kernels(layout: Layout, target: Target) -> bool:
    if target.platform != layout.backend:  # such as a cache that was put on the host's CPU
        return not layout.is_auto
    if target.is_partitioned:
        if not layout.is_auto:
            raise KVCacheError(f'backend "{layout.backend}" cannot run this cache: {_PARTITIONED}', "placement")
        warn_once(layout.backend, _PARTITIONED)
    return not target.is_partitioned

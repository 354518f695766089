"""Lets XLA stand in for a back end's own code, in a program that turns out to be one that it cannot run."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax import Array

from jkv.backends import xla
from jkv.backends.base import Backend
from jkv.backends.interface import Partial, Queries, Unquantized
from jkv.backends.lowering import native_or_portable
from jkv.backends.pallas import PallasBackend, is_interpreted, warn_once
from jkv.backends.watch import Fresh
from jkv.cache.layout import Layout
from jkv.cache.record import Parts
from jkv.cache.storage import Storage
from jkv.encodings import Encoded
from jkv.spec.reach import Reach


@dataclasses.dataclass(frozen=True)
class KernelsOrXla(Backend):
    """XLA takes any layout. An array that an operation leaves alone stays the same object: see `views.py`."""

    kernels: Backend

    def tile(self, reach: Reach, page_size: int) -> int:
        return self.kernels.tile(reach, page_size)

    def unsupported(self, layout: Layout) -> str | None:
        return self.kernels.unsupported(layout)

    def encode(self, storage: Storage, tokens: Parts) -> list[Encoded]:
        return self._run(storage.layout, lambda backend, *given: backend.encode(*given), storage, tokens)

    def write(self, storage: Storage, tokens: Parts, slots: Array) -> Storage:
        written = self._run(storage.layout, lambda backend, *given: backend.write(*given), storage, tokens, slots)
        return storage.after_write(written.codes, written.buffers, written.rows.counters)

    def read(self, layout: Layout, codes: Array, tiles: Array) -> Parts:
        return self._run(layout, lambda backend, *given: backend.read(layout, *given), codes, tiles)

    def attend(self, storage: Storage, queries: Queries, own: Sequence[Unquantized]) -> Partial:
        return self._run(storage.layout, lambda backend, *given: backend.attend(*given), storage, queries, own)

    def step(self, storage: Storage, queries: Queries, tokens: Parts, slots: Array) -> tuple[Partial, Storage]:
        given = (storage, queries, tokens, slots)
        whole, written = self._run(storage.layout, lambda backend, *given: backend.step(*given), *given)
        return whole, storage.after_write(written.codes, written.buffers, written.rows.counters)

    def watch(self, storage: Storage, fresh: Fresh) -> Storage:
        watched = self._run(storage.layout, lambda backend, *given: backend.watch(*given), storage, fresh)
        changed = watched._replace(rows=storage.rows) if storage.layout.sample_size else storage
        return changed._replace(watch=watched.watch._replace(policy=storage.watch.policy))

    def _run(self, layout: Layout, operation: Callable[..., Any], *arguments: Any) -> Any:
        if isinstance(self.kernels, PallasBackend) and is_interpreted():  # on any device
            return operation(self.kernels, *arguments)
        if layout.is_auto and (reason := self.unsupported(layout)):  # 64-bit mode may have begun since `init`
            warn_once(layout.backend, reason)
            return operation(xla.BACKEND, *arguments)
        runs_on = functools.partial(self.kernels.runs_on, layout)
        choice = native_or_portable(operation, lambda _, *given: operation(xla.BACKEND, *given), runs_on)
        return choice(self.kernels, *arguments)

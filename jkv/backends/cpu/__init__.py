"""Native code for CPUs. One call of the C++ in `native/` encodes a chunk's tokens, attends, and writes them."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jkv.backends import xla
from jkv.backends.cpu import job, library
from jkv.backends.cpu.geometry import KINDS, encodes
from jkv.backends.cpu.job import Job
from jkv.backends.interface import Partial, Queries, Target, Unquantized
from jkv.cache.layout import Layout
from jkv.cache.record import Parts
from jkv.cache.storage import Storage
from jkv.encodings import Encoded


class Cpu(xla.Xla):
    """XLA reads, and encodes what the kernel cannot."""

    def encode(self, storage: Storage, tokens: Parts) -> list[Encoded]:
        if not encodes(layout := storage.layout):
            return super().encode(storage, tokens)
        records = job.run(layout, Job(storage, tokens=tokens)).records
        return jax.tree.map(lambda x: jnp.moveaxis(x, -1, 1), [part.unpack(records) for part in layout.record.parts])

    def write(self, storage: Storage, tokens: Parts, slots: Array) -> Storage:
        if not encodes(storage.layout):
            return super().write(storage, tokens, slots)
        return job.run(storage.layout, Job(storage, tokens=tokens, slots=slots)).storage

    def attend(self, storage: Storage, queries: Queries, own: Sequence[Unquantized]) -> Partial:
        return job.run(storage.layout, Job(storage, queries, own)).whole

    def step(self, storage: Storage, queries: Queries, tokens: Parts, slots: Array) -> tuple[Partial, Storage]:
        if not encodes(storage.layout):
            return super().step(storage, queries, tokens, slots)
        done = job.run(storage.layout, Job(storage, queries, (), tokens, slots))
        return done.whole, done.storage

    def runs_on(self, layout: Layout, target: Target) -> bool:
        """An export takes XLA, since it must run anywhere. So does a process with the cache but not the kernel."""
        return target.platform == "cpu" and not target.is_export and not library.missing()

    def unsupported(self, layout: Layout) -> str | None:
        for part in layout.record.parts:
            if type(part.format.encoding) not in KINDS:
                return f"its kernel decodes the built-in encodings only, got {part.format}"
        return library.missing()


BACKEND = Cpu()

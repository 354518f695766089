"""Native code for CPUs. One call of the C++ in `native/` encodes a chunk's tokens, attends, and writes them."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jkv.backends import xla
from jkv.backends.base import Target
from jkv.backends.cpu import job, library
from jkv.backends.cpu.geometry import KINDS, encodes
from jkv.backends.cpu.job import Job
from jkv.backends.floats import Queries, Unquantized
from jkv.backends.interface import Partial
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

    def write_chunk(self, storage: Storage, tokens: Parts, slots: Array) -> Storage:
        if not encodes(storage.layout):
            return super().write_chunk(storage, tokens, slots)
        return job.run(storage.layout, Job(storage, tokens=tokens, slots=slots)).storage

    def attend_chunk(self, storage: Storage, queries: Queries, own: Sequence[Unquantized]) -> Partial:
        return job.run(storage.layout, Job(storage, queries, own)).whole

    def step_chunk(self, storage: Storage, queries: Queries, tokens: Parts, slots: Array) -> tuple[Partial, Storage]:
        if not encodes(storage.layout):
            return super().step_chunk(storage, queries, tokens, slots)
        done = job.run(storage.layout, Job(storage, queries, (), tokens, slots))
        return done.whole, done.storage

    def unsupported(self, layout: Layout, target: Target | None = None) -> str | None:
        if target and target.is_export:
            return "an export must run anywhere"
        for part in layout.record.parts:
            if type(part.format.encoding) not in KINDS:
                return f"its kernel decodes the built-in encodings only, got {part.format}"
        return library.missing()


BACKEND = Cpu()

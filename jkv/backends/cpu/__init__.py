"""Native code for CPUs. One call of the C++ in `native/` encodes a chunk's tokens, attends, and writes them."""

import dataclasses
from collections.abc import Sequence

from jkv.backends import xla
from jkv.backends.base import Target
from jkv.backends.cpu import job, library
from jkv.backends.cpu.geometry import KINDS, encodes
from jkv.backends.floats import Queries, Unquantized
from jkv.backends.interface import Call, Partial, flat
from jkv.backends.xla.chunks import Chunk
from jkv.cache.layout import Layout
from jkv.cache.record import Parts
from jkv.cache.storage import Storage


class Cpu(xla.Xla):
    """XLA reads, and encodes what the kernel cannot."""

    def decoded(self, storage: Storage, call: Call) -> Parts:
        if not encodes(storage.layout):
            return super().decoded(storage, call)
        q, tokens = call.by_segment((call.q, call.tokens))
        slots = dataclasses.replace(call, depths=None).slots
        return flat(job.run(storage, chunk=Chunk(q, tokens, slots, None)).decoded)

    def write_chunk(self, storage: Storage, chunk: Chunk) -> Storage:
        if not encodes(storage.layout):
            return super().write_chunk(storage, chunk)
        return job.run(storage, chunk=chunk, writes=True).storage

    def attend_chunk(self, storage: Storage, queries: Queries, own: Sequence[Unquantized]) -> Partial:
        return job.run(storage, queries, own).whole

    def step_chunk(self, storage: Storage, queries: Queries, chunk: Chunk) -> tuple[Partial, Storage]:
        if not encodes(storage.layout):
            return super().step_chunk(storage, queries, chunk)
        done = job.run(storage, queries, (), chunk, writes=True)
        return done.whole, done.storage

    def unsupported(self, layout: Layout, target: Target | None = None) -> str | None:
        if target and target.is_export:
            return "an export must run anywhere"
        for part in layout.record.parts:
            if type(part.format.encoding) not in KINDS:
                return f"its kernel decodes the built-in encodings only, got {part.format}"
        return library.missing()


BACKEND = Cpu()

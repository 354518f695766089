"""Pallas TPU kernels. Tiles keep tokens on lanes, so codes reach the MXU without a shuffle."""

from collections.abc import Sequence

from jkv.backends.floats import floats_of, with_floats
from jkv.backends.interface import Partial, Queries, Unquantized
from jkv.backends.pallas import PallasBackend, holds_exact_tokens
from jkv.backends.tpu import attend, grid, memory, read, write
from jkv.state import noise
from jkv.state.cache import KVCache
from jkv.state.layout import Layout


class Tpu(PallasBackend):
    write = staticmethod(write.write)
    read = staticmethod(read.read)

    def unsupported(self, layout: Layout) -> str | None:
        if reason := super().unsupported(layout):
            return reason
        if layout.page_size and (columns := memory.column_count(layout)) > memory.MOST_COLUMNS:
            return f"its kernels hold {memory.MOST_COLUMNS} pages of a row in SMEM, not {columns}; raise page_size"
        if grid.vmem_needed(layout) > memory.vmem_limit():
            return f"its kernels would need more than {memory.vmem_limit() // 2**20} MiB of VMEM for vectors this long"
        return None

    def attend(self, cache: KVCache, queries: Queries, own: Sequence[Unquantized]) -> Partial:
        if holds_exact_tokens(cache._layout):
            return queries.unpadded(attend.attend(cache._layout, cache, queries, list(own)))
        coded = attend.attend(cache._layout, cache, queries._replace(sinks=None), None)
        return with_floats(queries.unpadded(coded), queries, floats_of(cache, queries, own))

    def attend_newest(self, cache: KVCache, queries: Queries) -> tuple[Partial, KVCache]:
        whole = attend.attend(cache._layout, cache, queries, [])
        return whole, noise.observed(cache, queries.vectors, None, queries.positions, queries.scale)


BACKEND = Tpu()

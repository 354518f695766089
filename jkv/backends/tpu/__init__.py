"""Pallas TPU kernels. Tiles keep tokens on lanes, so codes reach the MXU without a shuffle."""

from collections.abc import Sequence

from jkv.backends.floats import add_floats, floats_of
from jkv.backends.interface import Partial, Queries, Unquantized
from jkv.backends.pallas import PallasBackend, holds_exact_tokens
from jkv.backends.tpu import attend, grid, memory, read, write
from jkv.cache.layout import Layout
from jkv.cache.storage import Storage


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

    def attend(self, storage: Storage, queries: Queries, own: Sequence[Unquantized]) -> Partial:
        if holds_exact_tokens(storage.layout):
            return queries.unpadded(attend.attend(storage.layout, storage, queries, list(own)))
        coded = attend.attend(storage.layout, storage, queries._replace(sinks=None), None)
        return add_floats(queries.unpadded(coded), queries, floats_of(storage, queries, own))

    def attend_newest(self, storage: Storage, queries: Queries) -> Partial:
        return attend.attend(storage.layout, storage, queries, [])


BACKEND = Tpu()

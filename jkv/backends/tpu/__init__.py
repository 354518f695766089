"""Pallas TPU kernels. Tiles keep tokens on lanes, so codes reach the MXU without a shuffle."""

import dataclasses

import jax.numpy as jnp
from jax import lax

from jkv.arrays import where_rows
from jkv.backends import learn
from jkv.backends.base import Target, marked
from jkv.backends.interface import Attended, Call
from jkv.backends.pallas import PallasBackend
from jkv.backends.tpu import grid, tiles
from jkv.backends.tpu.attend import attend
from jkv.backends.tpu.encode import NewTokens, encode
from jkv.backends.tpu.store import store
from jkv.backends.xla.tiles import complete_samples
from jkv.cache.layout import Layout
from jkv.cache.storage import Storage


class Tpu(PallasBackend):
    read = staticmethod(tiles.read)

    def unsupported(self, layout: Layout, target: Target | None = None) -> str | None:
        if reason := super().unsupported(layout, target):
            return reason
        if layout.page_size and (columns := grid.column_count(layout)) > grid.MOST_COLUMNS:
            return f"its kernels hold {grid.MOST_COLUMNS} pages of a row in SMEM, not {columns}; raise page_size"
        if grid.vmem_needed(layout) > grid.vmem_limit():
            limit = grid.vmem_limit() // 2**20
            return f"its kernels would need more than {limit} MiB of VMEM for such dims, or so many exact tokens"
        return None

    def write(self, storage: Storage, call: Call) -> Storage:
        storage, new = _encoded(storage, call)
        return store(storage, call, new)

    def attend(self, storage: Storage, call: Call) -> Attended:
        return attend(storage, call, None)

    def attend_and_write(self, storage: Storage, call: Call) -> tuple[Attended, Storage]:
        """A row's only token overwrites nothing that it sees, so it attends once it is stored, to the cache alone."""
        (storage, new), sizes = _encoded(storage, call), call.segments.sizes
        is_lone = sizes == 1
        if call.width != 1:
            attended = attend(storage, call if call.width else call.having(sizes=sizes * ~is_lone), new)
            attended, storage = lax.optimization_barrier((attended, storage))
        storage = store(storage, call, new)
        if call.width == 1:
            attended = attend(storage, dataclasses.replace(call, tokens=None), None)
        elif not call.width:
            lone = call.having(starts=jnp.arange(len(sizes), dtype=jnp.int32), sizes=sizes * is_lone)
            q = call.q.at[call.segments.starts].get(mode="clip")
            out, _ = attend(storage, dataclasses.replace(lone, q=q, tokens=None, width=1), None)
            attended = attended._replace(out=where_rows(call.per_token(is_lone), call.per_token(out), attended.out))
        attended, storage = lax.optimization_barrier((attended, storage))
        return marked(attended, storage, call), storage


def _encoded(storage: Storage, call: Call) -> tuple[Storage, NewTokens]:
    """XLA learns. Its rare work stands behind conditions, which hold no kernel."""
    storage = storage.on_rows(call.segments.rows, lambda view: (None, complete_samples(view, call)))[1]
    learned = learn.learn(storage.of_rows(call.segments.rows), call)
    return storage, NewTokens(encode(storage.layout, learned.bases, call.tokens), learned)


BACKEND = Tpu()

"""Mosaic GPU kernels for every NVIDIA GPU since Ampere.

A decode step is `write`, `attend` and `finish`, after `watch` if the cache is quantized.
"""

from collections.abc import Sequence

from jax import Array

from jkv.backends import xla
from jkv.backends.floats import complete
from jkv.backends.gpu import attend, chip, finish, read, watch, write
from jkv.backends.interface import Partial, Queries, Unquantized
from jkv.backends.pallas import PallasBackend
from jkv.backends.scores import merge
from jkv.backends.watch import Fresh
from jkv.cache.layout import Layout
from jkv.cache.record import Parts
from jkv.cache.storage import Storage

_WIDEST = 256  # the dim of 64 decoded vectors that fit the registers


class Gpu(PallasBackend):
    write = staticmethod(write.write)

    def unsupported(self, layout: Layout) -> str | None:
        if (gpu := chip.current()).generation < 8:
            return f"its kernels need an NVIDIA GPU since Ampere, got compute capability {gpu.capability}"
        for part in layout.record.parts:
            if part.dim % 16 or part.dim > (512 if layout.spec.latent else _WIDEST):
                return f"its kernels need dims that are multiples of 16, up to 256, or 512 in a latent; got {part.dim}"
        if not attend.blocking(layout.record, 1).together:
            return "its kernels would need more shared memory than this GPU has; use a narrower format"
        return super().unsupported(layout)

    def watch(self, storage: Storage, fresh: Fresh) -> Storage:
        return watch.watch(storage, fresh) if fresh.most == 1 and not fresh.runs else super().watch(storage, fresh)

    def read(self, layout: Layout, codes: Array, tiles: Array) -> Parts:
        fits = all(part.dim <= _WIDEST for part in layout.record.parts)
        return (read.read if fits else xla.BACKEND.read)(layout, codes, tiles)

    def attend(self, storage: Storage, queries: Queries, own: Sequence[Unquantized]) -> Partial:
        splits = attend.attend(storage, queries, attend.splits_for(storage.layout, queries, even=True))
        by_row = Partial(*(x.reshape(len(queries.vectors), -1, *x.shape[1:]) for x in splits))
        coded = queries.unpadded(merge(by_row, 1))
        coded = coded._replace(weighted=coded.weighted[..., : storage.layout.record.values.dim])
        return complete(storage, coded, queries, own)

    def attend_newest(self, storage: Storage, queries: Queries) -> Partial:
        splits = attend.splits_for(storage.layout, queries, even=False)
        return finish.finish(storage, queries, splits, attend.attend(storage, queries, splits))


BACKEND = Gpu()

"""Mosaic GPU kernels for every NVIDIA GPU since Ampere. A decode step is three: `write`, `attend` and `finish`."""

from collections.abc import Sequence

from jax import Array

from jkv.backends import xla
from jkv.backends.floats import completed
from jkv.backends.gpu import attend, chip, finish, read, write
from jkv.backends.interface import Partial, Queries, Unquantized
from jkv.backends.pallas import PallasBackend
from jkv.backends.scores import merged
from jkv.state.cache import KVCache
from jkv.state.layout import Layout
from jkv.state.record import Parts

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

    def read(self, layout: Layout, codes: Array, tiles: Array) -> Parts:
        fits = all(part.dim <= _WIDEST for part in layout.record.parts)
        return (read.read if fits else xla.BACKEND.read)(layout, codes, tiles)

    def attend(self, cache: KVCache, queries: Queries, own: Sequence[Unquantized]) -> Partial:
        splits = attend.attend(cache, queries, attend.splits_for(cache._layout, queries, even=True))
        by_row = Partial(*(x.reshape(len(cache.lengths), -1, *x.shape[1:]) for x in splits))
        coded = queries.unpadded(merged(by_row, 1))
        coded = coded._replace(weighted=coded.weighted[..., : cache._layout.record.values.dim])
        return completed(cache, coded, queries, own)

    def attend_newest(self, cache: KVCache, queries: Queries) -> tuple[Partial, KVCache]:
        splits = attend.splits_for(cache._layout, queries, even=False)
        return finish.finish(cache, queries, splits, attend.attend(cache, queries, splits))


BACKEND = Gpu()

"""Pallas TPU kernels. Tiles keep tokens on lanes, so codes reach the MXU without a shuffle."""

from collections.abc import Sequence

from jkv.backends.floats import floats_of, with_floats
from jkv.backends.interface import Partial, Queries, Unquantized
from jkv.backends.pallas import PallasBackend, holds_exact_tokens
from jkv.backends.tpu import attend, read, write
from jkv.state import noise
from jkv.state.cache import KVCache


class Tpu(PallasBackend):
    write = staticmethod(write.write)
    read = staticmethod(read.read)

    def attend(self, cache: KVCache, queries: Queries, own: Sequence[Unquantized]) -> Partial:
        if holds_exact_tokens(cache._layout):
            return queries.unpadded(attend.attend(cache._layout, cache, queries, list(own)))
        coded = attend.attend(cache._layout, cache, queries._replace(sinks=None), None)
        return with_floats(queries.unpadded(coded), queries, floats_of(cache, queries, own))

    def attend_newest(self, cache: KVCache, queries: Queries) -> tuple[Partial, KVCache]:
        whole = attend.attend(cache._layout, cache, queries, [])
        return whole, noise.observed(cache, queries.vectors, None, queries.positions, queries.scale)


BACKEND = Tpu()

"""Pallas TPU kernels. Tiles keep tokens on lanes, so codes reach the MXU without a shuffle."""

from jax import Array

from jkv.backends.interface import Floats, Partial, Queries, Visits, Writes
from jkv.backends.pallas import PallasBackend
from jkv.backends.tpu import read, write
from jkv.backends.tpu.attend import launch
from jkv.state.layout import Layout

_FUSED_ELEMENTS = 2**17  # of new keys, which a fused write holds in VMEM all at once


class Tpu(PallasBackend):
    write = staticmethod(write.write)
    read = staticmethod(read.read)

    def attend(self, layout: Layout, codes: Array, queries: Queries, visits: Visits) -> Partial:
        return launch(layout, codes, queries, visits, None, None)[0]

    def step(
        self, layout: Layout, codes: Array, queries: Queries, visits: Visits, floats: Floats, writes: Writes | None
    ) -> tuple[Partial, Array]:
        if layout.spec.latent:  # its rotation is too large to keep in VMEM
            return super().step(layout, codes, queries, visits, floats, writes)
        if writes is not None and queries.tokens == 1 and writes.tokens[0].size <= _FUSED_ELEMENTS:
            return launch(layout, codes, queries, visits, floats, writes)
        whole, _ = launch(layout, codes, queries, visits, floats, None)
        return (whole, codes) if writes is None else self.write_after(whole, layout, codes, writes)


BACKEND = Tpu()

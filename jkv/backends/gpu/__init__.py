"""Mosaic GPU kernels for Hopper. In registers, tokens lie along wgmma's M axis."""

from typing import Any

from jax import Array

from jkv.backends import xla
from jkv.backends.gpu import read, write
from jkv.backends.gpu.attend import MOST_TOKENS, attend, shared_bytes
from jkv.backends.interface import Partial, Queries, Visits, Writes
from jkv.backends.pallas import PallasBackend
from jkv.state.layout import Layout
from jkv.state.record import Parts

# A Hopper thread block may have 227 KiB, and Mosaic takes some for its barriers and reductions.
_MOST_SHARED_BYTES = 220 * 2**10
_WIDEST = 256  # the dim of 64 vectors that the encoder can hold in registers


class Gpu(PallasBackend):
    def unsupported(self, layout: Layout, device: Any) -> str | None:
        if device.platform == "gpu" and device.compute_capability != "9.0":
            return f"its kernels need a Hopper GPU, got {device.device_kind}"
        for part in layout.record.parts:
            if part.dim % 16 or part.dim > (512 if layout.spec.latent else _WIDEST):
                return f"its kernels need dims that are multiples of 16, up to 256, or 512 in a latent; got {part.dim}"
        if (needed := shared_bytes(layout.record)) > _MOST_SHARED_BYTES:
            return f"its kernels would need {needed // 2**10} KiB of shared memory; use a narrower format"
        return super().unsupported(layout, device)

    def write(self, layout: Layout, codes: Array, writes: Writes) -> Array:
        return (write.write if _fits_registers(layout) else xla.BACKEND.write)(layout, codes, writes)

    def read(self, layout: Layout, codes: Array, tiles: Array) -> Parts:
        return (read.read if _fits_registers(layout) else xla.BACKEND.read)(layout, codes, tiles)

    def attend(self, layout: Layout, codes: Array, queries: Queries, visits: Visits) -> Partial:
        return (attend if queries.tokens <= MOST_TOKENS else xla.BACKEND.attend)(layout, codes, queries, visits)


def _fits_registers(layout: Layout) -> bool:
    return all(part.dim <= _WIDEST for part in layout.record.parts)


BACKEND = Gpu()

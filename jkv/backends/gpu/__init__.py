"""Mosaic GPU kernels for Hopper. In registers, tokens lie along wgmma's M axis."""

from jkv.backends.gpu.attend import attend, shared_bytes
from jkv.backends.gpu.read import read
from jkv.backends.gpu.write import write
from jkv.backends.interface import kernel_limits
from jkv.state.layout import Layout

__all__ = ["attend", "read", "unsupported", "write"]

# A Hopper thread block may have 227 KiB, and Mosaic takes some for its barriers and reductions.
_MOST_SHARED_BYTES = 220 * 2**10


def unsupported(layout: Layout) -> str | None:
    for part in (layout.record.keys, layout.record.values):
        if part.dim % 16 or part.dim > 256:
            return f"its kernels need dims that are multiples of 16, up to 256; got {part.dim}"
    if (needed := shared_bytes(layout.record)) > _MOST_SHARED_BYTES:
        return f"its kernels would need {needed // 2**10} KiB of shared memory; use a narrower format"
    return kernel_limits(layout)

"""Mosaic GPU kernels for Hopper. In registers, tokens lie along wgmma's M axis."""

from jkv.backends.gpu.attend import attend
from jkv.backends.gpu.read import read
from jkv.backends.gpu.write import write
from jkv.backends.interface import kernel_limits
from jkv.state.layout import Layout

__all__ = ["attend", "read", "unsupported", "write"]


def unsupported(layout: Layout) -> str | None:
    for part in (layout.record.keys, layout.record.values):
        if part.dim % 16 or part.dim > 256:
            return f"its kernels need dims that are multiples of 16, up to 256; got {part.dim}"
    return kernel_limits(layout)

"""The back end in plain JAX, for any device."""

from jkv.backends.xla.attend import attend
from jkv.backends.xla.tiles import read, write
from jkv.state.layout import Layout

__all__ = ["attend", "read", "unsupported", "write"]


def unsupported(layout: Layout) -> None:
    return None

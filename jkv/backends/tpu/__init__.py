"""Pallas TPU kernels. Tiles keep tokens on lanes, so codes reach the MXU without a shuffle."""

from jkv.backends.interface import kernel_limits as unsupported
from jkv.backends.tpu.attend import attend
from jkv.backends.tpu.read import read
from jkv.backends.tpu.write import write

__all__ = ["attend", "read", "unsupported", "write"]

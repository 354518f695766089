"""Prompt caches of mlx-lm and mlx-swift-lm. Needs no MLX."""

from jkv.mlx.reading import load
from jkv.mlx.writing import save

__all__ = ["load", "save"]

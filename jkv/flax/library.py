"""Flax itself. A package's requirements cannot say which of its releases suit which jax."""

import jax

from jkv.errors import KVCacheError

try:
    from flax import linen, nnx
except (AttributeError, ImportError) as error:
    remedy = "run pip install --upgrade flax"
    raise KVCacheError(f"Flax does not import beside jax {jax.__version__} ({error}); {remedy}", "flax") from error

__all__ = ["linen", "nnx"]

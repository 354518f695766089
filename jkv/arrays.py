"""Checks of the arrays that callers pass. In an expected shape, a name stands for any size."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jkv.errors import KVCacheError

Shape = tuple[int | str, ...]


def _array(field: str, value: Any, shape: Shape | None) -> Any:
    if not isinstance(value, Array):
        try:
            value = np.asarray(value)
        except jax.errors.TracerArrayConversionError:
            value = jnp.asarray(value)
        except (TypeError, ValueError) as error:
            raise KVCacheError(f"{field} must be an array: {error}", field) from None
    if shape is not None and (
        value.ndim != len(shape) or any(isinstance(n, int) and n != m for n, m in zip(shape, value.shape))
    ):
        raise KVCacheError(f"{field} must have shape [{', '.join(map(str, shape))}], got {value.shape}", field)
    return value


def floating(field: str, value: Any, shape: Shape | None = None) -> Array:
    value = _array(field, value, shape)
    if not jnp.issubdtype(value.dtype, jnp.floating):
        raise KVCacheError(f"{field} must have a float dtype, got {value.dtype}", field)
    return jnp.asarray(value)


def integers(field: str, value: Any, shape: Shape | None = None) -> Array:
    """As int32. A number beyond that saturates, where a cast could wrap it into the valid range."""
    value = _array(field, value, shape)
    if not jnp.issubdtype(value.dtype, jnp.integer):
        raise KVCacheError(f"{field} must have an integer dtype, got {value.dtype}", field)
    if value.dtype.itemsize == 8:
        value = value.clip(max(np.iinfo(value.dtype).min, -(2**31)), 2**31 - 1)
    return jnp.asarray(value, jnp.int32)


def booleans(field: str, value: Any, shape: Shape, *, strict: bool = False) -> Array:
    """Unless `strict`, 0 and 1 are taken too."""
    value = _array(field, value, shape)
    if value.dtype == bool:
        return jnp.asarray(value)
    if strict or not jnp.issubdtype(value.dtype, jnp.number):
        raise KVCacheError(f"{field} must hold booleans, got {value.dtype}", field)
    binary = ((value == 0) | (value == 1)).all()
    if not isinstance(binary, jax.core.Tracer) and not binary:
        raise KVCacheError(f"{field} must hold booleans or 0 and 1, got other numbers", field)
    return jnp.asarray(value != 0)


@jax.custom_jvp
def without_gradient(x: Any) -> Any:
    """Marks what goes into a cache, where bitcasts would turn a gradient to zero without a word."""
    return x


@without_gradient.defjvp
def _refuse_gradient(primals: Any, tangents: Any) -> Any:
    raise KVCacheError("a cache has no gradient; train without one, on jkv.roundtrip(x, format)", "gradient")

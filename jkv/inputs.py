"""Checks of the arrays that callers pass. In an expected shape, a name stands for any size."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NewType, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jkv.arrays import is_traced
from jkv.errors import KVCacheError

Shape = tuple[int | str, ...]
# An array, or nested lists of numbers.
if TYPE_CHECKING:
    Numbers: TypeAlias = ArrayLike | Sequence[Any]
else:  # a name, which `help` does not spell out for each argument
    Numbers = NewType("Numbers", object)


def _array(field: str, value: Numbers, shape: Shape | None) -> Array | np.ndarray:
    try:
        array = value if isinstance(value, Array) else np.asarray(value)
    except jax.errors.TracerArrayConversionError:
        array = jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise KVCacheError(f"{field} must be an array: {error}", field) from None
    if shape is not None and (
        array.ndim != len(shape) or any(isinstance(n, int) and n != m for n, m in zip(shape, array.shape))
    ):
        raise KVCacheError(f"{field} must have shape [{', '.join(map(str, shape))}], got {array.shape}", field)
    return array


def _on_device(array: Array | np.ndarray) -> Array:
    """Unlike `jnp.asarray`, this compiles nothing for a new shape."""
    return array if isinstance(array, Array) else jax.device_put(array)


def floating(field: str, value: Numbers, shape: Shape | None = None) -> Array:
    array = _array(field, value, shape)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise KVCacheError(f"{field} must have a float dtype, got {array.dtype}", field)
    if array.dtype != (narrowed := jax.dtypes.canonicalize_dtype(array.dtype)):
        try:
            with np.errstate(over="raise"):
                array = array.astype(narrowed)
        except FloatingPointError:
            raise KVCacheError(f"{field} has a finite number that overflows {narrowed}", field) from None
    return _on_device(array)


def real(field: str, value: Numbers, shape: Shape) -> Array:
    """Floats or integers, as float32."""
    array = _array(field, float(value) if isinstance(value, int) else value, shape)
    array = array.astype(np.float32) if jnp.issubdtype(array.dtype, jnp.integer) else array
    return floating(field, array).astype(np.float32)


def integers(field: str, value: Numbers, shape: Shape | None = None) -> Array:
    """As int32. A number beyond that saturates, where a cast could wrap it into the valid range."""
    array = _array(field, value, shape)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise KVCacheError(f"{field} must have an integer dtype, got {array.dtype}", field)
    if array.dtype.itemsize == 8:
        array = array.clip(max(np.iinfo(array.dtype).min, -(2**31)), 2**31 - 1)
    return _on_device(array.astype(np.int32))


def booleans(field: str, value: Numbers, shape: Shape) -> Array:
    array = _array(field, value, shape)
    if array.dtype != bool:
        raise KVCacheError(f"{field} must hold booleans, got {array.dtype}", field)
    return _on_device(array)


def binary(field: str, value: Numbers, shape: Shape, *, floats: bool = True) -> Array:
    """A mask of booleans, or of 0 and 1. Traced numbers stay numbers, for `not_binary` to find the bad rows."""
    array = _array(field, value, shape)
    if array.dtype != bool and not jnp.issubdtype(array.dtype, jnp.number if floats else jnp.integer):
        raise KVCacheError(f"{field} must hold booleans, got {array.dtype}", field)
    if array.dtype == bool or is_traced(array) or not getattr(array, "is_fully_addressable", True):
        return _on_device(array)
    if not_binary(array := np.asarray(array)).any():
        raise KVCacheError(f"{field} must hold booleans or 0 and 1, got other numbers", field)
    return _on_device(array != 0)


def not_binary(mask: Any) -> Any:
    """For each row, whether it has a number other than 0 and 1."""
    return ((mask != 0) & (mask != 1)).any(tuple(range(1, mask.ndim)))

"""Checks of the arrays that callers pass. In an expected shape, a name stands for any size."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jkv.errors import KVCacheError

Shape = tuple[int | str, ...]
# An array, or nested lists of numbers.
Numbers = ArrayLike | Sequence[Any]
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def is_traced(*trees: object) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def standard_promotion(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Runs `function` under JAX's default rules of promotion. A caller's strict modes are for the caller's code."""

    @functools.wraps(function)
    def run(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return function(*arguments, **keywords)

    return run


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
    return floating(field, array.astype(np.float32) if jnp.issubdtype(array.dtype, jnp.integer) else array).astype(
        "float32"
    )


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


@jax.custom_jvp
def without_gradient(x: Result) -> Result:
    """Marks what goes into a cache, where bitcasts would turn a gradient to zero without a word."""
    return x


@without_gradient.defjvp
def _refuse_gradient(primals: object, tangents: object) -> Any:
    raise KVCacheError("a cache has no gradient; train without one, on jkv.roundtrip(x, format)", "gradient")


def pick(x: Array, index: Array) -> Array:
    """`x[b, index[b]]` for each row `b`; an index out of range picks some entry."""
    return jax.vmap(lambda row, i: row.at[i].get(mode="clip", wrap_negative_indices=False))(x, index)


def where_rows(rows: Array, chosen: ArrayLike, other: Array) -> Array:
    """`jnp.where` with a condition for each entry of the leading axes."""
    return jnp.where(rows.reshape(rows.shape + (1,) * (other.ndim - rows.ndim)), chosen, other)


def largest_divisor(n: int, most: int) -> int:
    """At least 1."""
    return max(i for i in range(1, max(1, min(n, most)) + 1) if n % i == 0)


def map_rows(function: Callable[[Any], Result], rows: Any, most: int) -> Result:
    """`jax.vmap`, in equal turns of at most so many rows."""
    batch = len(jax.tree.leaves(rows)[0])
    together = largest_divisor(batch, most)
    return jax.vmap(function)(rows) if together == batch else lax.map(function, rows, batch_size=together)


def unraveled(index: Array, shape: Sequence[int]) -> list[Array]:
    """A flat index as one for each axis. A negative one stays negative on some axis."""
    inner = []
    for size in shape[:0:-1]:
        index, own = lax.div(index, np.int32(size)), lax.rem(index, np.int32(size))
        inner.append(own)
    return [index, *inner[::-1]]


def div(a: Any, b: int) -> Any:
    """`a // b` for an `a` that is not negative, which in a kernel is one operation and not several."""
    return lax.div(a, a.dtype.type(b)) if isinstance(a, Array) else a // b


def ceil_div(a: Any, b: int) -> Any:
    return div(a + (b - 1), b)


def on_host(array: Any) -> np.ndarray:
    """Also for an array that spans several processes, all of which must call this."""
    if getattr(array, "is_fully_addressable", True):
        return np.asarray(array)
    from jax.experimental import multihost_utils

    return np.asarray(multihost_utils.process_allgather(array, tiled=True))

"""The rows of the plain arrays that a hybrid model keeps beside its caches. Each keeps its dtype and its sharding."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jkv.arrays import is_traced, where_rows
from jkv.errors import KVCacheError


def taken(x: Array, rows: Array) -> Array:
    x = jnp.asarray(x)
    sharding = jax.typeof(x).sharding
    if len(rows) != len(x):  # the new rows may not divide among the devices
        return x.at[rows].get(
            out_sharding=sharding.update(spec=jax.P(None, *sharding.spec[1:])) if any(sharding.spec) else None
        )
    return _like(x.at[rows].get(out_sharding=sharding if any(sharding.spec) else None), x)


def replaced(x: Array, rows: Array, by: Any) -> Array:
    """With one row, or one number, in the place of the rows where `rows` is true."""
    x = jnp.asarray(x)
    return _like(where_rows(_whole(rows), _whole(jnp.asarray(by, x.dtype)), x), x)


def check_alike(name: str, x: Array, row: Array) -> None:
    if (row.shape[1:], row.dtype) != (x.shape[1:], x.dtype):
        expected = f"{x.dtype} {(1, *x.shape[1:])}"
        raise KVCacheError(f"layer {name} of other must be {expected}, got {row.dtype} {row.shape}", "other")


def _whole(x: Array) -> Array:
    sharding = jax.typeof(x).sharding
    return jax.sharding.reshard(x, sharding.update(spec=jax.P())) if any(sharding.spec) else x


def _like(result: Array, x: Array) -> Array:
    return jax.device_put(result, x.sharding) if not is_traced(result) and x.committed else result

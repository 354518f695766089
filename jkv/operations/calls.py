"""The tokens of one call, and their way to the form that back ends take: no padding in front, and few at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jkv.arrays import ceil_div, pick
from jkv.backends.interface import CHUNK
from jkv.errors import Fault
from jkv.inputs import not_binary
from jkv.operations import buckets

Carry = TypeVar("Carry")


class Call(NamedTuple):
    """Each is `[batch, tokens, ...]`, or None where the call has none."""

    q: Array | None = None
    k: Array | None = None
    v: Array | None = None
    valid: Array | None = None
    mask: Array | None = None  # [batch, tokens, tokens]
    depths: Array | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return jax.tree.leaves(self)[0].shape[:2]


def bucketed(call: Call, *other_arguments: object) -> Call:
    """An eager call with padding up to a token count that other calls share."""
    if (size := buckets.bucket(call.shape[1], call, other_arguments)) == call.shape[1]:
        return call
    if call.valid is None:
        call = call._replace(valid=jax.device_put(np.ones(call.shape, bool)))
    mask = None if call.mask is None else buckets.padded(call.mask, size, 1, 2)
    return jax.tree.map(lambda x: buckets.padded(x, size, 1), call._replace(mask=None))._replace(mask=mask)


def with_booleans(call: Call) -> tuple[Call, Array]:
    """Masks as booleans for every row, and a fault for the rows whose masks or depths make no sense."""
    (batch, tokens), valid, mask = call.shape, call.valid, call.mask
    faults = jnp.zeros(batch, jnp.int32)
    if valid is not None and valid.dtype != bool:
        faults = Fault.BAD_VALID.where(not_binary(valid))
        valid = (valid != 0) | (faults != 0)[:, None]  # so that all of such a row's outputs are NaN
    if mask is not None:
        faults = faults if mask.dtype == bool else Fault.BAD_MASK.where(not_binary(mask), faults)
        mask = jnp.broadcast_to(mask != 0, (batch, tokens, tokens))
    if call.depths is not None:
        count = tokens if valid is None else valid.sum(1, keepdims=True)
        wrong = (call.depths < 0) | (call.depths >= count)
        faults = Fault.BAD_DEPTHS.where((wrong if valid is None else wrong & valid).any(1), faults)
    return call._replace(valid=valid, mask=mask), faults


def compact(call: Call) -> tuple[Call, Array]:
    """Moves each row's valid tokens to its front, in order, and counts them. A long call gets whole chunks."""
    (batch, tokens), valid = call.shape, call.valid
    call = call._replace(valid=None)
    if valid is not None and tokens > 1:
        order = jnp.argsort(~valid, axis=1, stable=True)
        call = jax.tree.map(lambda x: pick(x, order), call)
        call = call._replace(mask=None if call.mask is None else jnp.take_along_axis(call.mask, order[:, None], 2))
    if tokens > CHUNK and (missing := -tokens % CHUNK):
        mask = None if call.mask is None else jnp.pad(call.mask, ((0, 0), (0, missing), (0, missing)))
        call = jax.tree.map(lambda x: jnp.pad(x, [(0, 0), (0, missing), *[(0, 0)] * (x.ndim - 2)]), call)
        call = call._replace(mask=mask)
    return call, jnp.full(batch, tokens, jnp.int32) if valid is None else valid.sum(1, dtype=jnp.int32)


def expand(result: Array, call: Call, padding: float) -> Array:
    """Undoes `compact`."""
    if call.valid is None:
        return result[:, : call.shape[1]]
    valid = call.valid.reshape(*call.shape, *[1] * (result.ndim - 2))
    return jnp.where(valid, pick(result, jnp.cumsum(call.valid, 1, jnp.int32) - 1), padding)


def chunk_at(arrays: Any, offset: Array | int, axis: int = 1) -> Any:
    return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, offset, min(CHUNK, x.shape[axis]), axis), arrays)


def each_chunk(step: Callable[[Carry, Any], Carry], carry: Carry, tokens: int, most: Array | int) -> Carry:
    """Calls `step(carry, offset)` for the chunks that hold the first `most` of a call's `tokens`."""
    if tokens <= CHUNK:
        return step(carry, 0)
    return lax.fori_loop(0, ceil_div(most, CHUNK), lambda i, carry: step(carry, jnp.int32(i) * CHUNK), carry)

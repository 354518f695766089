"""Checks a call's arguments, and brings its tokens to the form that a step takes.

What can be told at once raises. What depends on traced numbers becomes a fault once the step runs.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jkv.arrays import is_traced, pick
from jkv.backends.floats import CHUNK
from jkv.backends.interface import Options
from jkv.cache.kvcache import KVCache, layout_of
from jkv.errors import Fault, KVCacheError, integer
from jkv.inputs import Numbers, Shape, binary, floating, integers, not_binary, real
from jkv.spec.layer import value_dim_of
from jkv.spec.placement import batch_shards

_SMALL_BUCKETS, _LEAST_POWER = (1, 8, 32), 128


class Arguments(NamedTuple):
    """Each is `[batch, tokens, ...]`, or None where the call has none."""

    q: Any = None
    k: Array | None = None
    v: Array | None = None
    valid: Array | None = None
    mask: Array | None = None  # [batch, tokens, tokens]
    depths: Array | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return jax.tree.leaves(self)[0].shape[:2]


class Mode(NamedTuple):
    """A call's static switches."""

    causal: bool = True
    write: bool = True
    is_masked: bool = False
    return_lse: bool = False


def check_call(
    cache: KVCache, q: Array, k: Any, v: Any, valid: Any, mask: Any, depths: Any, causal: bool, write: bool
) -> Arguments:
    spec, (batch, tokens) = cache.spec, q.shape[:2]
    if k is not None or v is not None:
        k, v = check_tokens(cache, k, v, (batch, tokens))
    elif mask is not None:
        raise KVCacheError("a mask is over the call's own tokens, so it needs k", "mask")
    elif causal and tokens > spec.rollback + 1 and (layout_of(cache).is_ring or spec.exact):
        raise KVCacheError(
            f"without k and v, a cache with rollback={spec.rollback} can serve {spec.rollback + 1} queries, "
            f"got {tokens}; pass k and v, or use a larger rollback; for cross-attention, pass causal=False",
            "rollback",
        )
    if mask is not None:
        # Floats are refused: a mask to be added to the scores can be all zeros, and then means the opposite.
        mask = _for_rows("mask", binary("mask", mask, ("batch", tokens, tokens), floats=False), batch)
    if depths is not None:
        if mask is None or write:
            raise KVCacheError("depths describe a tree of drafts, which needs a mask and write=False", "depths")
        depths = _for_rows("depths", integers("depths", depths, ("batch", tokens)), batch)
    return Arguments(q, k, v, None if valid is None else binary("valid", valid, (batch, tokens)), mask, depths)


def _for_rows(field: str, x: Array, batch: int) -> Array:
    if len(x) not in (1, batch):
        raise KVCacheError(f"{field} must have 1 or {batch} rows, got shape {x.shape}", field)
    if len(x) == batch:
        return x
    return x.repeat(batch, 0) if is_traced(x) else jax.device_put(np.asarray(x).repeat(batch, 0))


def check_queries(cache: KVCache, q: Numbers, lead: Shape) -> Array:
    q, heads = floating("q", q, (*lead, "query_heads", cache.spec.head_dim)), cache.spec.num_kv_heads
    if not q.shape[-2] or q.shape[-2] % heads:
        raise KVCacheError(f"q has {q.shape[-2]} heads; expected a multiple of {heads}", "q")
    return q


def check_tokens(cache: KVCache, k: Numbers | None, v: Numbers | None, lead: Shape) -> tuple[Array, Array | None]:
    spec = cache.spec
    if spec.latent and v is not None:
        raise KVCacheError("a latent cache takes its values from k; pass no v", "v")
    if k is None or (v is None and not spec.latent):
        missing = "k" if k is None else "v"
        raise KVCacheError(f"{missing} is missing; pass both k and v, or k alone for a latent cache", missing)
    k = floating("k", k, (*lead, spec.num_kv_heads, spec.head_dim))
    return k, None if v is None else floating("v", v, (*k.shape[:-1], value_dim_of(spec)))


def check_options(
    cache: KVCache, query_heads: int, scale: Numbers | None, softcap: Numbers | None, sinks: Numbers | None
) -> Options:
    return Options(
        _number("scale", cache.spec.head_dim**-0.5 if scale is None else scale, -math.inf),
        None if softcap is None else _number("softcap", softcap, 0),
        None if sinks is None else floating("sinks", sinks, (query_heads,)).astype(jnp.float32),
    )


def _number(field: str, value: Any, above: float) -> Array:
    number = real(field, value, ())
    if not is_traced(value) and not above < float(value) < math.inf:
        raise KVCacheError(f"{field} must be finite and above {above}, got {value}", field)
    return number


def check_layer(cache: KVCache, layer: Any) -> Array | None:
    if layer is None:
        return None
    index = integers("layer", layer, ())
    if not is_traced(layer):
        integer("layer", int(layer), 0, len(cache.lengths) - 1)
    return index


def check_rows(cache: KVCache, rows: Numbers | None, name: str) -> Array | None:
    """One list, or one for each batch shard."""
    if rows is None:
        return None
    rows = integers("rows", rows)
    return integers("rows", rows, (batch_shards(cache.placement), name) if rows.ndim == 2 else (name,))


def check_masks(call: Arguments) -> tuple[Arguments, Array]:
    """Under the trace: masks as booleans, and a fault for the rows whose masks or depths make no sense."""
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


def compact(call: Arguments) -> tuple[Arguments, Array]:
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


def expand(result: Array, call: Arguments, padding: float) -> Array:
    """Undoes `compact`."""
    if call.valid is None or call.shape[1] == 1:
        return result[:, : call.shape[1]]
    valid = call.valid.reshape(*call.shape, *[1] * (result.ndim - 2))
    return jnp.where(valid, pick(result, jnp.cumsum(call.valid, 1, jnp.int32) - 1), padding)


def bucket(tokens: int, *arguments: object) -> int:
    """The token count that a call runs at. Each new one costs seconds to compile, so eager calls share a few."""
    if is_traced(arguments) or not all(getattr(x, "is_fully_addressable", True) for x in jax.tree.leaves(arguments)):
        return tokens
    return next((size for size in _SMALL_BUCKETS if tokens <= size), max(_LEAST_POWER, 1 << (tokens - 1).bit_length()))


def pad_to_bucket(call: Arguments, *other_arguments: object) -> Arguments:
    if (size := bucket(call.shape[1], call, other_arguments)) == call.shape[1]:
        return call
    if call.valid is None:
        call = call._replace(valid=jax.device_put(np.ones(call.shape, bool)))
    mask = None if call.mask is None else pad(call.mask, size, 1, 2)
    return jax.tree.map(lambda x: pad(x, size, 1), call._replace(mask=None))._replace(mask=mask)


def pad(x: Array, size: int, *axes: int) -> Array:
    """With zeros up to `size` along some axes. In NumPy, since JAX would compile this too."""
    widths = [(0, size - n if axis in axes else 0) for axis, n in enumerate(x.shape)]
    is_whole = x.committed and all(x.sharding.shard_shape(x.shape)[axis] == x.shape[axis] for axis in axes)
    return jax.device_put(np.pad(np.asarray(x), widths), x.sharding if is_whole else None)


def unpad(result: Array, q: Array, axis: int, cache: KVCache) -> Array:
    """An eager call's result with the tokens of `q` along that axis, and on its devices."""
    if result.shape[axis] != q.shape[axis]:
        own = np.asarray(result).take(range(q.shape[axis]), axis)
        result = jax.device_put(own, result.sharding if result.committed else None)
    if cache.placement and not is_traced(result) and isinstance(q.sharding, jax.NamedSharding):
        return jax.device_put(result, q.sharding.update(spec=jax.P(*q.sharding.spec[: result.ndim])))
    return result

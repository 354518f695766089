"""Checks the arguments that `update`, `attend` and `attend_packed` share.

What can be told at once raises. What depends on traced numbers becomes a fault once the step runs.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jkv.arrays import is_traced
from jkv.errors import Fault, KVCacheError, integer
from jkv.inputs import Numbers, Shape, floating, integers, real
from jkv.state.cache import KVCache


class Options(NamedTuple):
    scale: Array
    softcap: Array | None
    sinks: Array | None

    @property
    def fault(self) -> Array:
        fault = Fault.BAD_SCALE.where(~jnp.isfinite(self.scale))
        if self.softcap is None:
            return fault
        return Fault.BAD_SOFTCAP.where(~((self.softcap > 0) & (self.softcap < jnp.inf)), fault)


def checked_options(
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


def checked_queries(cache: KVCache, q: Numbers, lead: Shape) -> Array:
    q, heads = floating("q", q, (*lead, "query_heads", cache.spec.head_dim)), cache.spec.num_kv_heads
    if not q.shape[-2] or q.shape[-2] % heads:
        raise KVCacheError(f"q has {q.shape[-2]} heads; expected a multiple of {heads}", "q")
    return q


def checked_tokens(cache: KVCache, k: Numbers | None, v: Numbers | None, lead: Shape) -> tuple[Array, Array | None]:
    spec = cache.spec
    if spec.latent and v is not None:
        raise KVCacheError("a latent cache takes its values from k; pass no v", "v")
    if k is None or (v is None and not spec.latent):
        missing = "k" if k is None else "v"
        raise KVCacheError(f"{missing} is missing; pass both k and v, or k alone for a latent cache", missing)
    k = floating("k", k, (*lead, spec.num_kv_heads, spec.head_dim))
    return k, None if v is None else floating("v", v, (*k.shape[:-1], cache._layout.record.values.dim))


def checked_layer(cache: KVCache, layer: Any) -> Array | None:
    if layer is None:
        return None
    index = integers("layer", layer, ())
    if not is_traced(layer):
        integer("layer", int(layer), 0, len(cache.lengths) - 1)
    return index

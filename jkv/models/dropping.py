"""Attention in fixed memory. A layer's full cache keeps the tokens that the next queries are likely to want.

Past queries stand for those, once RoPE has turned them to the positions to come.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jkv
from jkv import rope
from jkv.arrays import only_if
from jkv.cache.kvcache import ends_of
from jkv.errors import KVCacheError

ROOM = 256  # tokens that arrive between two evictions
LEAST_KEEP = 64
_FIRST, _NEWEST = 4, 32  # tokens that always stay
_QUERIES, _STRIDE = 256, 4  # how many are remembered, one token's in so many; 64 would do no better than a token's age
_FLOAT8, _LARGEST = jnp.float8_e4m3fn, 448


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Budgeted:
    """A layer's cache that drops down to `keep` tokens whenever it is full. The decoder takes it for a `KVCache`."""

    cache: jkv.KVCache
    queries: Array  # [batch, count, query_heads, head_dim]: a ring of past ones, before RoPE, as bits of float8
    keep: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def around(cls, empty: jkv.KVCache, query_heads: int, keep: int) -> "Budgeted":
        return cls(empty, jnp.zeros((len(empty.lengths), _QUERIES, query_heads, empty.spec.head_dim), "uint8"), keep)

    @property
    def lengths(self) -> Array:
        return self.cache.lengths

    def scores(self, frequencies: np.ndarray) -> Array:
        """Each token shares in its two neighbours' importance, since a query that wants one soon wants the next."""
        lengths = self.cache.lengths[:, None]
        filled = jnp.arange(_QUERIES) % jnp.maximum(lengths // _STRIDE, 1)
        past = jnp.take_along_axis(self.queries, filled[..., None, None], 1).view(_FLOAT8).astype(jnp.float32)
        ahead = lengths + np.random.RandomState(0).permutation(_QUERIES) * ROOM // _QUERIES
        own = jnp.maximum(jkv.importance(self.cache, rope.rotate(past, ahead, frequencies)), 0)
        return protected(self.cache, own + jnp.roll(own, 1, -1) + jnp.roll(own, -1, -1))

    def attend(
        self, q: Array, k: Array, v: Array, positions: Array, valid: Array | None, frequencies: np.ndarray
    ) -> tuple[Array, "Budgeted"]:
        if q.shape[1] > ROOM:
            raise KVCacheError(f"with keep, a call takes at most {ROOM} tokens; models.prefill takes any", "tokens")
        valid = jnp.ones(positions.shape, bool) if valid is None else valid
        capacity = self.cache.spec.retention.span
        is_full = ends_of(self.cache) + (valid != 0).sum(1) > capacity

        def drop(cache: jkv.KVCache) -> jkv.KVCache:
            scores = dataclasses.replace(self, cache=cache).scores(frequencies)
            return jkv.evict(cache, scores, jnp.where(is_full, self.keep, capacity))

        out, cache = jkv.attend(only_if(is_full.any(), drop, self.cache), q, k, v, valid=valid)
        return out, dataclasses.replace(self.remembering(q, positions, valid, frequencies), cache=cache)

    def remembering(self, q: Array, positions: Array, valid: Array | bool, frequencies: np.ndarray) -> "Budgeted":
        bits = rope.rotate(q, -positions, frequencies).clip(-_LARGEST, _LARGEST).astype(_FLOAT8).view(jnp.uint8)
        is_sampled = (positions % _STRIDE == _STRIDE - 1) & (positions > positions[:, -1:] - _QUERIES * _STRIDE)
        cells = jnp.where(is_sampled & (valid != 0), positions // _STRIDE % _QUERIES, _QUERIES)
        queries = self.queries.at[jnp.arange(len(q))[:, None], cells].set(bits, mode="drop")
        return dataclasses.replace(self, queries=queries)


def protected(cache: jkv.KVCache, scores: Array) -> Array:
    slots = jnp.arange(scores.shape[-1])
    return jnp.where((slots < _FIRST) | (slots >= ends_of(cache)[:, None, None] - _NEWEST), jnp.inf, scores)

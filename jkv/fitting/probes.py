"""The two kinds of `Probe` that `fit` attaches to float32 caches, to watch a model's attention.

Their arrays lead with the axes of the cache's `lengths`, so they pass through whatever the cache passes through.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jkv.arrays import standard_promotion, where_rows
from jkv.cache.kvcache import KVCache
from jkv.cache.probes import Attend, Change, Tokens
from jkv.calibration.given import Moments
from jkv.step.attend import next_positions


def _place(tokens: Tokens) -> tuple:
    """The call's layer and rows."""
    rows = slice(None if tokens.positions is None else 1)
    return (rows,) if tokens.layer is None else (tokens.layer, rows)


def _of_call(arrays: Any, tokens: Tokens) -> Any:
    return jax.tree.map(lambda x: x[_place(tokens)], arrays)


@standard_promotion
def _in_call(arrays: Any, tokens: Tokens, new: Any) -> Any:
    if tokens.layer is None and tokens.positions is None:
        return new

    # A selection, since a scatter cannot tell its sharding on an explicit mesh.
    def put(x: Array, y: Array) -> Array:
        return where_rows(jnp.zeros(x.shape[: len(_place(tokens))], bool).at[_place(tokens)].set(True), y, x)

    return jax.tree.map(put, arrays, new)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sampler:
    """Gathers the moments of the queries, and of the keys that are stored."""

    queries: Moments
    keys: Moments
    looks_back: Array  # [batch]: whether a call had more queries without keys than exact tokens would allow

    @classmethod
    def empty(cls, cache: KVCache) -> "Sampler":
        rows, spec = cache.lengths.shape, cache.spec
        nothing = Moments.empty(rows, spec.num_kv_heads, spec.head_dim)
        return cls(nothing, nothing, jnp.zeros(rows, bool))

    def attended(self, before: KVCache, tokens: Tokens, out: Array, repeat: Attend) -> tuple[Array, "Sampler"]:
        looks_back = tokens.k is None and tokens.causal and out.shape[1] > before.spec.rollback + 1
        queries = _including(self.queries, before, tokens, tokens.q)
        keys = _including(self.keys, before, tokens, tokens.k if tokens.write else None)
        return out, Sampler(queries, keys, self.looks_back | looks_back)

    def updated(self, before: KVCache, tokens: Tokens, repeat: Change) -> "Sampler":
        return dataclasses.replace(self, keys=_including(self.keys, before, tokens, tokens.k))

    def edited(self, repeat: Change) -> "Sampler":
        return self


def _including(moments: Moments, before: KVCache, tokens: Tokens, x: Array | None) -> Moments:
    if x is None:
        return moments
    if (positions := tokens.positions) is None:
        positions = next_positions(before, x.shape[1], tokens.valid, layer=tokens.layer)
    positions = positions if tokens.valid is None else jnp.where(tokens.valid != 0, positions, -1)
    return _in_call(moments, tokens, jax.jit(Moments.including)(_of_call(moments, tokens), x, positions))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Trial:
    """Repeats every call on quantized caches, and measures how far their outputs are off.

    The model goes on with the exact output. At the `chosen` tokens it also gets those errors, times `gain`. Since each
    token is chosen in one layer at most, one pass shows how much every layer's errors matter.
    """

    shadows: tuple[KVCache, ...]  # one with the keys quantized and one with the values; a latent has only one
    errors: Array  # [batch, shadows]: the sum of the squares so far
    chosen: Array  # [batch, period], by the token's index in the sample
    gain: Array  # [batch]
    stored: Array  # [batch]: how many tokens have been stored, padding included

    def attended(self, before: KVCache, tokens: Tokens, out: Array, repeat: Attend) -> tuple[Array, "Trial"]:
        others, shadows, _ = zip(*map(repeat, self.shadows))
        errors, chosen, gain, stored = _of_call((self.errors, self.chosen, self.gain, self.stored), tokens)
        first = stored if tokens.k is not None else stored - out.shape[1] if tokens.causal else 0 * stored
        out, squares = _perturbed(out, others, chosen, gain, first)
        errors = _in_call(self.errors, tokens, errors + squares)
        return out, dataclasses.replace(self, shadows=shadows, errors=errors, stored=self._stored_after(tokens))

    def updated(self, before: KVCache, tokens: Tokens, repeat: Change) -> "Trial":
        return dataclasses.replace(self.edited(repeat), stored=self._stored_after(tokens))

    def edited(self, repeat: Change) -> "Trial":
        return dataclasses.replace(self, shadows=tuple(map(repeat, self.shadows)))

    def _stored_after(self, tokens: Tokens) -> Array:
        if tokens.k is None or not tokens.write:
            return self.stored
        return _in_call(self.stored, tokens, _of_call(self.stored, tokens) + tokens.k.shape[1])


@jax.jit
@standard_promotion
def _perturbed(out: Array, others: tuple[Array, ...], chosen: Array, gain: Array, first: Array) -> tuple[Array, Array]:
    errors = jnp.stack(others, 1).astype(jnp.float32) - out[:, None]
    index = (first[:, None] + jnp.arange(out.shape[1], dtype=jnp.int32)) % chosen.shape[1]
    weights = jnp.take_along_axis(chosen, index, 1) * gain[:, None]
    return (out + weights[..., None, None] * errors.sum(1)).astype(out.dtype), jnp.square(errors).sum((2, 3, 4))

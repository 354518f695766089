"""What `fit` attaches to float32 caches to watch a model's attention. `operations/probes.py` hands them the calls.

Their arrays lead with the axes of the cache's `lengths`, so they pass through whatever the cache passes through.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jkv.arrays import standard_promotion, where_rows
from jkv.operations.update import next_positions
from jkv.state.cache import KVCache, with_probe

Call = dict[str, Any]


class Moments(NamedTuple):
    """Of some vectors, for each row."""

    size: Array  # [batch]
    mean: Array  # [batch, heads, dim]
    scatter: Array  # [batch, heads, dim, dim]: the sum of the outer products of the vectors less their mean

    @classmethod
    def empty(cls, cache: KVCache) -> "Moments":
        rows, heads, dim = cache.lengths.shape, cache.spec.num_kv_heads, cache.spec.head_dim
        return cls(*(jnp.zeros((*rows, *rest), jnp.float32) for rest in ([], [heads, dim], [heads, dim, dim])))

    def including(self, x: Array, counted: Array) -> "Moments":
        """With the `counted` ones of `[batch, tokens, heads * group, dim]`. They are centred first, for precision."""
        x = jnp.asarray(x, jnp.float32).reshape(*counted.shape, self.mean.shape[1], -1, x.shape[-1])
        count = self.size + counted.sum(1) * x.shape[3]
        shift = where_rows(~counted, 0, x - self.mean[:, None, :, None]).sum((1, 3))
        shift /= jnp.maximum(count, 1)[:, None, None]
        centred = where_rows(~counted, 0, x - (self.mean + shift)[:, None, :, None])
        scatter = jnp.einsum("bthgd,bthge->bhde", centred, centred, precision="highest")
        moved = self.size[:, None, None, None] * shift[..., None] * shift[..., None, :]
        return Moments(count, self.mean + shift, self.scatter + moved + scatter)

    def pooled(self) -> tuple[Array, Array]:
        """The mean and the covariance over all the rows."""
        total = jnp.maximum(self.size.sum(), 1)
        mean = (self.size[:, None, None] * self.mean).sum(0) / total
        between = (self.mean - mean)[..., None] * (self.mean - mean)[..., None, :]
        return mean, (self.scatter + self.size[:, None, None, None] * between).sum(0) / total


def _of_layer(arrays: Any, call: Call) -> Any:
    return arrays if call["layer"] is None else jax.tree.map(lambda x: x[call["layer"]], arrays)


def _in_layer(arrays: Any, call: Call, new: Any) -> Any:
    return new if call["layer"] is None else jax.tree.map(lambda x, y: x.at[call["layer"]].set(y), arrays, new)


def _valid(call: Call, x: Array) -> Array:
    return jnp.ones(x.shape[:2], bool) if call["valid"] is None else jnp.asarray(call["valid"]) != 0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sampler:
    """Gathers the moments of the queries, and of the keys that are stored."""

    queries: Moments
    keys: Moments
    looks_back: Array  # [batch]: whether a call had more queries without keys than exact tokens would allow
    shadows: ClassVar[tuple[KVCache, ...]] = ()

    @classmethod
    def empty(cls, cache: KVCache) -> "Sampler":
        return cls(Moments.empty(cache), Moments.empty(cache), jnp.zeros(cache.lengths.shape, bool))

    def with_shadows(self, shadows: Sequence[KVCache]) -> "Sampler":
        return self

    def attend(self, attend: Callable[..., Any], cache: KVCache, call: Call) -> Any:
        out, updated, *lse = attend(cache, **call)
        probe = self._with(cache, call, "queries", call["q"])
        probe = probe._with(cache, call, "keys", call["k"]) if call["k"] is not None and call["write"] else probe
        if call["k"] is None and call["causal"] and out.shape[1] > cache.spec.rollback + 1:
            probe = dataclasses.replace(probe, looks_back=self.looks_back | True)
        return out, with_probe(updated, probe), *lse

    def update(self, update: Callable[..., KVCache], cache: KVCache, call: Call) -> KVCache:
        return with_probe(update(cache, **call), self._with(cache, call, "keys", call["k"]))

    def _with(self, cache: KVCache, call: Call, side: str, x: Array) -> "Sampler":
        # Token 0 is an attention sink, unlike any other.
        counted = _valid(call, x) & (next_positions(cache, x.shape[1], call["valid"], layer=call["layer"]) > 0)
        moments = getattr(self, side)
        return dataclasses.replace(
            self, **{side: _in_layer(moments, call, _including(_of_layer(moments, call), x, counted))}
        )


_including = jax.jit(Moments.including)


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

    def attend(self, attend: Callable[..., Any], cache: KVCache, call: Call) -> Any:
        out, updated, *lse = attend(cache, **call)
        others, shadows = zip(*(attend(shadow, **call)[:2] for shadow in self.shadows))
        errors, chosen, gain, stored = _of_layer((self.errors, self.chosen, self.gain, self.stored), call)
        tokens, has_keys = out.shape[1], call["k"] is not None
        first = stored if has_keys else stored - tokens if call["causal"] else 0 * stored
        out, squares = _perturbed(out, others, chosen, gain, first)
        probe = dataclasses.replace(self, errors=_in_layer(self.errors, call, errors + squares))
        return out, with_probe(updated, probe._after(shadows, call, tokens * (has_keys and call["write"]))), *lse

    def update(self, update: Callable[..., KVCache], cache: KVCache, call: Call) -> KVCache:
        shadows = tuple(update(shadow, **call) for shadow in self.shadows)
        return with_probe(update(cache, **call), self._after(shadows, call, call["k"].shape[1]))

    def with_shadows(self, shadows: Sequence[KVCache]) -> "Trial":
        return dataclasses.replace(self, shadows=tuple(shadows[: len(self.shadows)]))

    def _after(self, shadows: tuple[KVCache, ...], call: Call, tokens: int) -> "Trial":
        stored = _in_layer(self.stored, call, _of_layer(self.stored, call) + tokens)
        return dataclasses.replace(self, shadows=shadows, stored=stored)


@jax.jit
@standard_promotion
def _perturbed(out: Array, others: tuple[Array, ...], chosen: Array, gain: Array, first: Array) -> tuple[Array, Array]:
    errors = jnp.stack(others, 1).astype(jnp.float32) - out[:, None]
    index = (first[:, None] + jnp.arange(out.shape[1], dtype=jnp.int32)) % chosen.shape[1]
    weights = jnp.take_along_axis(chosen, index, 1) * gain[:, None]
    return (out + weights[..., None, None] * errors.sum(1)).astype(out.dtype), jnp.square(errors).sum((2, 3, 4))

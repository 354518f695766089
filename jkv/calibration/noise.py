"""The estimate of noise: how far a format's errors move attention, in one KV head of one row.

A row keeps a few sampled keys with their errors, and rates later queries against them. The level is the larger of two
shares: a score's error over the spread of the scores, and a value's error over its typical channel.
The rules are elementwise, for XLA and the GPU's kernels. `backends/cpu/native/noise.h` follows them in C++.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jkv.arrays import where_rows
from jkv.calibration.learning import RUN
from jkv.encodings import Dense, Fp8
from jkv.spec.layer import CacheSpec, value_dim_of
from jkv.spec.reach import Reach

# docs/fidelity.md has the figures on either side.
WARNING_LEVEL, FAULT_LEVEL = 1.0, 2.0
KEYS = 4  # the newest sampled ones are kept
_PERIOD = 32  # a row samples and rates this many tokens, and from then on one in so many
_MEMORY = 256  # samples
_KEPT, _LARGEST = 0.9, 12.0  # of the level at each query, and the largest share that a query counts with


class Noise(NamedTuple):
    """A cache holds these side by side in one array. The last four have one number each."""

    keys: Any  # the newest first
    errors: Any  # of their codes
    value_squares: Any  # their running mean
    samples: Any
    ratings: Any
    is_stale: Any  # whether the row has let go of tokens that it may have sampled
    level: Any

    @classmethod
    def places(cls, spec: CacheSpec) -> "Noise":
        """The slice of each."""
        bounds = np.cumsum([0, *[spec.head_dim] * 2 * KEYS, value_dim_of(spec), 1, 1, 1, 1]).tolist()
        slices = list(map(slice, bounds, bounds[1:]))
        return cls(slices[:KEYS], slices[KEYS : 2 * KEYS], *slices[2 * KEYS :])

    def samples_from(self, last: Any, count: Any) -> Array:
        """Whether to sample a call of `count` tokens up to the slot `last`."""
        return (last < _PERIOD) | (self.samples < KEYS) | _is_periodic(last, count)

    def rates(self, reach: Reach, last: Any, count: Any) -> Array:
        """Whether to rate its queries."""
        return (last >= reach.coded_from) & ((self.ratings < _PERIOD) | _is_periodic(last, count))

    def including(self, key: Array, error: Array, value: Array) -> "Noise":
        return self._replace(
            keys=[_finite(key), *self.keys[:-1]],
            errors=[_finite(error), *self.errors[:-1]],
            value_squares=_finite(self.value_squares + (value * value - self.value_squares) / (self.samples + 1)),
            samples=jnp.minimum(self.samples + 1, _MEMORY),
        )

    def share(self, spec: CacheSpec, q: Array) -> Array:
        """For each scaled query. Where scores hardly differ, an error well below 1 changes little."""
        mean = sum(self.keys[1:], self.keys[0]) * (1 / KEYS)
        terms = [q * (key - mean) for key in self.keys]
        # So few scores may agree by chance, but hardly far better than if their channels were independent.
        found = sum(jnp.square(x.sum(-1)) for x in terms)
        expected = functools.reduce(jnp.add, map(jnp.square, terms)).sum(-1)
        # One bad key is no fault. Of four normal errors, the three least have 3/8 of the squares.
        misses = [jnp.square((q * x).sum(-1)) for x in self.errors]
        error = (functools.reduce(jnp.add, misses) - functools.reduce(jnp.maximum, misses)) * (2 / 3)
        are_equal = expected <= 1e-11 * jnp.square(q * mean).sum(-1)  # then the keys err alike
        spread = jnp.maximum(found, expected / 64) / (KEYS - 1)
        share = _finite(jnp.where(are_equal, 0.0, error) / jnp.maximum(spread, 1))
        if of_values := value_error(spec):  # only the model knows if their small channels matter, so they only warn
            of_values *= self.value_squares.sum(-1) / value_dim_of(spec) / _typical(self.value_squares)
            share = jnp.maximum(share, jnp.minimum(_finite(of_values), FAULT_LEVEL))
        return jnp.minimum(jnp.sqrt(share), _LARGEST)

    def rated(self, count: Any, share: Array) -> "Noise":
        """Once `count` more queries have met that share in the worst head. A fault lasts."""
        count = jnp.minimum(count, jnp.maximum(_PERIOD - self.ratings, KEYS))
        count *= jnp.where((self.samples >= KEYS) & (self.level <= FAULT_LEVEL), 1.0, 0.0)
        kept = jnp.exp(count * math.log(_KEPT))
        ratings = jnp.minimum(self.ratings + count, _PERIOD)
        return self._replace(level=kept * self.level + (1 - kept) * share, ratings=ratings)


def unpacked(spec: CacheSpec, estimate: Array) -> Noise:
    return jax.tree.map(lambda place: estimate[..., place], Noise.places(spec))


def packed(noise: Noise) -> Array:
    return jnp.concatenate(jax.tree.leaves(noise), -1)


def with_samples(spec: CacheSpec, estimate: Array, counted: Array, *tokens: Array) -> Array:
    """For XLA, with the `counted` of some keys, errors and values `[batch, tokens, heads, dim]`, the newest first."""

    def include(estimate: Array, each: Any) -> tuple[Array, None]:
        return where_rows(each[0], packed(unpacked(spec, estimate).including(*each[1:])), estimate), None

    return lax.scan(include, estimate, [x.swapaxes(0, 1) for x in (counted, *tokens)], reverse=True)[0]


def pick(count: Any, age: Any) -> Array:
    """The index of one of `KEYS` tokens that are spread over `count`, from the last down. It may be negative."""
    return count - 1 - age * jnp.maximum(count >> KEYS.bit_length() - 1, 1)


def can_sample(sample_size: int, slot: Any) -> Array:
    """Token 0 is a sink, and a run's first codes are not yet final."""
    return (slot > 0) & (slot & RUN - 1 >= sample_size - 1)


def value_error(spec: CacheSpec) -> float:
    """Squared and relative; 0 for floats, which err by each channel's own size. A latent's values count as keys."""
    encoding = spec.value_format.encoding
    is_relative = spec.latent or type(encoding) in (Dense, Fp8)
    return 0.0 if is_relative else encoding.relative_error(spec.value_format.dtype) ** 2


def _is_periodic(last: Any, count: Any) -> Array:
    return (last + 1) & _PERIOD - 1 < count


def _typical(squares: Array) -> Array:
    """Of each vector, the geometric mean of the channels that are not zero. A few large ones hardly move it."""
    count = jnp.maximum(jnp.where(squares > 0, 1.0, squares * 0).sum(-1), 1)
    return jnp.exp(jnp.log(jnp.where(squares > 0, squares, 1.0)).sum(-1) / count)


def _finite(x: Array) -> Array:
    return jnp.where(jnp.abs(x) < jnp.inf, x, 0.0)

"""The estimate of noise: how far a format's errors move attention, in one KV head of one row.

Its level is the larger of two shares. One is the error of a score over the spread of the scores, in the worst query
head. The other is the error of a value over its typical channel. Both follow from a few sampled tokens, so
they need none at hand. The rules are elementwise, with sums along a vector, for XLA and the GPU's kernel alike.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jkv.arrays import pick, where_rows
from jkv.cache.layout import Layout
from jkv.cache.record import Part, Parts, Record
from jkv.encodings import Dense, Fp8
from jkv.spec.calibration import Calibration, channel_mean
from jkv.spec.layer import CacheSpec, value_dim_of
from jkv.spec.learning import dot, typical

# Above the first, a cache warns. Above the second, the row is ruined. docs/fitting.md has the figures on either side.
LIMIT, RUIN = 1.0, 6.0
KEYS = 4  # the newest sampled ones are kept
_PERIOD = 32  # a row samples this many tokens, and from then on one in so many
_MEMORY = 256  # samples
_KEPT = 0.75  # of the level, at each query


class Noise(NamedTuple):
    """A cache holds these side by side in one array. The last two have one number each."""

    keys: Any  # the newest first
    value_squares: Any  # their running mean
    samples: Any
    level: Any

    @classmethod
    def places(cls, spec: CacheSpec) -> "Noise":
        """The slice of each."""
        bounds = np.cumsum([0, *[spec.head_dim] * KEYS, value_dim_of(spec), 1, 1]).tolist()
        *keys, squares, samples, level = map(slice, bounds, bounds[1:])
        return cls(keys, squares, samples, level)

    def including(self, count: Any, keys: list[Array], value_squares: Array) -> "Noise":
        """With `count` more samples, after which these are the newest keys."""
        squares = self.value_squares + (value_squares - self.value_squares) * (
            count / jnp.maximum(self.samples + count, 1)
        )
        return Noise(list(map(_finite, keys)), _finite(squares), jnp.minimum(self.samples + count, _MEMORY), self.level)

    def of_scores(self, record: Record, calibration: Calibration | None, q: Array) -> tuple[Array, Array]:
        """For each scaled query, the variance of a score's error, and that of the scores."""
        mean = sum(self.keys[1:], self.keys[0]) * (1 / KEYS)
        terms = [q * (key - mean) for key in self.keys]
        # So few scores may agree by chance, but hardly far better than if their channels were independent.
        found = sum(jnp.square(x.sum(-1)) for x in terms)
        expected = functools.reduce(jnp.add, map(jnp.square, terms)).sum(-1)
        error = sum(self._score_error(part, calibration, q) for part in record.scored)
        are_equal = expected <= 1e-11 * jnp.square(q * mean).sum(-1)  # then the keys err alike
        return _finite(jnp.where(are_equal, 0.0, error)), _finite(jnp.maximum(found, expected / 64) / (KEYS - 1))

    def _score_error(self, part: Part, calibration: Calibration | None, q: Array) -> Array:
        basis, q = part.basis(calibration), part.of_key(q)
        if basis.calibration is not None:
            q *= basis.calibration.key_scale
            for harmful in basis.harmful if part.format.encoding.refines else ():  # little error is left along these
                along = harmful * basis.calibration.key_scale
                q -= along * dot(q, along) / (1 + dot(along, along))
        squares: Any = sum(jnp.square(basis.calibrated(part.of_key(key))) for key in self.keys)
        sizes = squares if isinstance(part.format.encoding, Fp8) else channel_mean(squares)  # a float errs by its own
        return (q * q * sizes).sum(-1) * (_squared_error(part) / KEYS)

    def shares(self, record: Record, error: Array, spread: Array) -> Array:
        """The larger of the two, from `of_scores`. Where scores hardly differ, an error well below 1 changes little.

        Only the model knows whether a value's small channels matter, so values never ruin a row. A latent's are keys.
        """
        part, share = record.values, _finite(error / jnp.maximum(spread, 1))
        if part.start is None and type(part.format.encoding) not in (Dense, Fp8):
            of_values = self.value_squares.sum(-1) * (_squared_error(part) / part.dim) / typical(self.value_squares)
            share = jnp.maximum(share, jnp.minimum(_finite(of_values), RUIN))
        return jnp.sqrt(share)

    def rated(self, count: Any, share: Array) -> Array:
        """The level, once `count` more queries have met that share in the worst head. Ruin lasts."""
        kept = jnp.exp(count * jnp.where((self.samples >= KEYS) & (self.level <= RUIN), math.log(_KEPT), 0.0))
        return kept * self.level + (1 - kept) * share


def is_due(samples: Any, first: Any, last: Any) -> Array:
    """Whether to sample a call that writes the slots from `first` to `last`. Token 0 is a sink, unlike any other."""
    return (last > 0) & ((samples < _PERIOD) | (last % _PERIOD <= last - first))


def queries_rated(layout: Layout, due: Any, last: Any, count: Any) -> Array:
    """For how many queries a call of `count` tokens up to the slot `last` weighs in the level."""
    return jnp.where(due & layout.shows_codes(last), jnp.minimum(count, 2 * KEYS), 0)


def unpacked(spec: CacheSpec, estimate: Array) -> Noise:
    return jax.tree.map(lambda place: estimate[..., place], Noise.places(spec))


def sampled(count: Array, size: int = KEYS) -> Array:
    """For XLA, `[batch, size]`: evenly spread indices among each row's `count` tokens, from the last down past 0."""
    return count[:, None] - 1 - jnp.arange(size, dtype=jnp.int32) * jnp.maximum(count[:, None] // size, 1)


def with_tokens(layout: Layout, estimate: Array, tokens: Parts, counted: Array) -> Array:
    """For XLA: a cache's array with some sampled tokens `[batch, tokens, heads, dim]`. The `counted` come first."""
    (keys, values), old = layout.record.join(layout.record.rounded(tokens)), unpacked(layout.spec, estimate)
    count, ages = counted.sum(1, jnp.int32)[:, None], jnp.arange(KEYS, dtype=jnp.int32)
    keys = pick(
        jnp.concatenate([keys, jnp.stack(old.keys, 1)], 1), jnp.where(ages < count, ages, ages - count + keys.shape[1])
    )
    squares = where_rows(~counted, 0, values * values).sum(1) / jnp.maximum(count, 1)[..., None]
    new = old.including(count[..., None].astype(jnp.float32), list(keys.swapaxes(0, 1)), squares)
    return jnp.concatenate(jax.tree.leaves(new), -1)


def _squared_error(part: Part) -> float:
    encoding = part.format.encoding
    return 0.0 if type(encoding) is Dense else encoding.relative_error(part.format.dtype) ** 2


def _finite(x: Array) -> Array:
    return jnp.where(jnp.abs(x) < jnp.inf, x, 0.0)

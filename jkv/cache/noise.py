"""The estimate of noise: how far a format's errors move attention, in one KV head of one row.

Its level is the larger of two shares. One is the error of a score over the spread of the scores, in the worst query
head. The other is the error of a value over its typical channel. Both follow from running moments of the tokens, so
they need no token at hand. The rules are elementwise, with sums along a vector, for XLA and the GPU's kernel alike.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jkv.arrays import where_rows
from jkv.cache.layout import Layout
from jkv.cache.record import Part, Parts, Record
from jkv.encodings import Dense, Fp8
from jkv.spec.calibration import Calibration, channel_mean
from jkv.spec.layer import CacheSpec, value_dim_of
from jkv.spec.learning import dot, typical

# Above the first, a cache warns. Above the second, the row is ruined. docs/fitting.md has the figures on either side.
LIMIT, RUIN = 1.0, 10.0
PERIOD = 32  # a row samples this many tokens, and from then on one in so many
_MEMORY = 256  # samples
_KEPT = 0.75  # of the level, at each sample


class Noise(NamedTuple):
    """A cache holds these side by side in one array. The last two have one number each."""

    key_mean: Any
    key_variance: Any
    value_squares: Any
    samples: Any
    level: Any

    @classmethod
    def places(cls, spec: CacheSpec) -> "Noise":
        """The slice of each."""
        end = 2 * spec.head_dim + value_dim_of(spec)
        bounds = (0, spec.head_dim, 2 * spec.head_dim, end, end + 1, end + 2)
        return cls._make(map(slice, bounds, bounds[1:]))

    def including(self, count: Any, key_mean: Array, key_variance: Array, value_squares: Array) -> "Noise":
        """With the moments of `count` more tokens, as far as they are finite."""
        share, shift = count / jnp.maximum(self.samples + count, 1), key_mean - self.key_mean
        moments = (
            self.key_mean + share * shift,
            (1 - share) * (self.key_variance + share * shift * shift) + share * key_variance,
            (1 - share) * self.value_squares + share * value_squares,
        )
        mean, variance, squares = (jnp.where(jnp.abs(new) < jnp.inf, new, old) for new, old in zip(moments, self))
        return Noise(mean, variance, squares, jnp.minimum(self.samples + count, _MEMORY), self.level)

    def of_scores(self, record: Record, calibration: Calibration | None, q: Array) -> Array:
        """The square of the first share, for each scaled query."""
        error = sum(self._score_error(part, calibration, q) for part in record.scored)
        spread, size = ((q * q * x).sum(-1) for x in (self.key_variance, self.key_mean * self.key_mean))
        # Equal keys err alike. And where scores hardly differ, an error well below 1 still changes little.
        return _finite(jnp.where(spread > 1e-11 * size, error / jnp.maximum(spread, 1), 0.0))

    def _score_error(self, part: Part, calibration: Calibration | None, q: Array) -> Array:
        basis, encoding, q = part.basis(calibration), part.format.encoding, part.of_key(q)
        variance = part.of_key(self.key_variance)
        if basis.calibration is not None:
            scale = basis.calibration.key_scale
            q, variance = q * scale, variance / (scale * scale)
            for harmful in basis.harmful if encoding.refines else ():  # the encoder leaves little error along these
                along = harmful * scale
                q -= along * dot(q, along) / (1 + dot(along, along))
        squares = variance + jnp.square(basis.calibrated(part.of_key(self.key_mean)))
        return (q * q * _errors(part, squares)).sum(-1)

    def of_values(self, record: Record) -> Array:
        """The square of the second share. A latent's values are part of its keys, and count there."""
        errors = _errors(record.values, self.value_squares) * (record.values.start is None)
        share = (typical(errors) / typical(self.value_squares)).max(-1)
        return _finite(jnp.where(errors.sum(-1) > 0, share, 0.0))

    def rated(self, count: Any, worst: Array) -> Array:
        """The level, once `count` more queries have met the `worst` squared share. Ruin lasts."""
        kept = jnp.exp(count * jnp.log(jnp.where((self.samples >= 4) & (self.level <= RUIN), _KEPT, 1.0)))
        return kept * self.level + (1 - kept) * jnp.sqrt(worst)


def with_tokens(layout: Layout, estimate: Array, tokens: Parts, counted: Array) -> Array:
    """For XLA: a cache's array with the moments of those tokens `[batch, tokens, heads, dim]` that are `counted`."""
    keys, values = layout.record.join([x.astype(jnp.float32) for x in tokens])
    count = counted.sum(1, jnp.float32)[:, None, None]

    def mean(x: Array) -> Array:
        return where_rows(~counted, 0, x).sum(1) / jnp.maximum(count, 1)

    old, centre = Noise(*(estimate[..., x] for x in Noise.places(layout.spec))), mean(keys)
    return jnp.concatenate(old.including(count, centre, mean(jnp.square(keys - centre[:, None])), mean(values**2)), -1)


def is_due(samples: Any, first: Any, last: Any) -> Array:
    """Whether to sample a call that writes the slots from `first` to `last`. Token 0 is a sink, unlike any other."""
    return (last > 0) & ((samples < PERIOD) | (last % PERIOD <= last - first))


def _errors(part: Part, squares: Array) -> Array:
    """The mean square error of each element, from the mean squares of what is encoded."""
    encoding = part.format.encoding
    if isinstance(encoding, Dense):
        return squares * 0
    sizes = squares if isinstance(encoding, Fp8) else channel_mean(squares)  # a float errs by its own size
    return sizes * encoding.relative_error(part.format.dtype) ** 2


def _finite(x: Array) -> Array:
    return jnp.where(x < jnp.inf, x, 0.0)

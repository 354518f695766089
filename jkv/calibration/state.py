"""Each row's calibration and estimate of noise, and what edits and files do to them."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jkv.arrays import largest_copy, where_rows, zero_after
from jkv.calibration import noise
from jkv.calibration.given import Calibration, is_neutral, neutral

# What a caller may ask for: a calibration to start from, None to start from nothing, or False for no learning either.
Wanted = Calibration | Literal[False] | None

_IS_STALE, _LEVEL = -2, -1  # in the array of noise


class CalibrationState(NamedTuple):
    """Every leaf leads with the rows. What a cache has no use for is None. The runs' means lie beside the codes."""

    given: Any = None  # a `Calibration` [batch, heads, dim], neutral unless one was given
    is_own: Any = None  # int32 [batch]: whether that came with the row's text, and so goes with it
    queries: Any = None  # [batch, cells, heads * dim]: the bfloat16 bits of one for each exact recent token, or zeros
    noise: Any = None  # float32 [batch, heads, ...]: a `Noise`

    @property
    def is_fixed(self) -> Array:
        """For each row, whether it was given a calibration, which it keeps whatever text it gets."""
        return (self.is_own == 0) & ~is_neutral(self.given)

    @property
    def is_too_noisy(self) -> Array:
        """For each row, by the heads on this device. A flag would have to reach the others, so the level is one."""
        return worst_level(self.noise) > noise.FAULT_LEVEL

    def after_removal(self, some: Array, everything: Array) -> "CalibrationState":
        """Once those rows have lost `some` of their tokens, or `everything`."""
        if self.noise is None:
            return self
        estimate = where_rows(everything, 0, self.noise.at[..., _IS_STALE].max(jnp.float32(some)[:, None]))
        if self.given is None:
            return self._replace(noise=estimate)
        # After any step before it has read the calibration, which XLA would otherwise copy.
        given = _chosen(everything & (self.is_own != zero_after(self.noise)), neutral(), self.given)
        return self._replace(given=given, is_own=self.is_own * ~everything, noise=estimate)

    def adopting(self, rows: Array, other: "CalibrationState") -> "CalibrationState":
        """With the only row of `other` in those rows."""
        if self.given is not None:
            other = other._replace(is_own=jnp.int32(~self.is_fixed & ~is_neutral(other.given)))
        return _chosen(rows, other, self)

    def with_level_above_limit(self, rated: "CalibrationState") -> "CalibrationState":
        """A call that stores nothing leaves its level of noise behind only if there is something to report."""
        if self.noise is None:
            return self
        old, new = self.noise[..., _LEVEL], rated.noise[..., _LEVEL]
        level = jnp.where(jnp.maximum(old, new) > noise.WARNING_LEVEL, new, old)
        return self._replace(noise=self.noise.at[..., _LEVEL].set(level))


def _chosen(rows: Array, new: Any, old: Any) -> Any:
    return jax.tree.map(lambda x, y: where_rows(rows, x, y), new, old)


def saved_noise(estimate: Any, oldest: Any) -> np.ndarray:
    """An array of noise, without the samples of any row that may no longer hold their tokens. The level stays."""
    is_stale = (estimate[..., _IS_STALE, None] != 0) | (oldest[:, None, None] > 0)
    return np.where(is_stale & (np.arange(-estimate.shape[-1], 0) < _LEVEL), 0, estimate)


def worst_level(estimate: Any) -> Any:
    """Of each row's heads."""
    return estimate[..., _LEVEL].max(-1)


def levels_of(estimate: Any) -> np.ndarray:
    """On the host. Devices that share a KV head each rate their own queries."""
    return worst_level(largest_copy(estimate))

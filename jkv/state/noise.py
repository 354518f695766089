"""A running estimate of how far the keys' errors move the scores, as a share of the scores' own spread.

One sample is one query and the 16 keys up to it. A decode step takes one from the recent ring, as soon as token 0 has
left it and at every 64th token after that.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jkv.arrays import on_host, pick, where_rows
from jkv.calibration import Basis
from jkv.state import exact
from jkv.state.cache import KVCache, row_calibration

# Above this, `check` warns. docs/formats.md has the figures on either side. A calibration keeps sound keys far below
# its lower limit, so there it also catches a text that has drifted away from the sample.
LIMIT, CALIBRATED_LIMIT = 1.0, 0.4
_RUN, _PERIOD = 16, 64  # tokens
_KEPT = 0.75  # of the estimate, at each sample


def observed(cache: KVCache, q: Array, k: Array, count: Array, scale: Array) -> KVCache:
    """`cache` has just stored the first `count` of the keys, which are `[batch, tokens, heads, dim]` like `q`."""
    before, runs = cache._noise, q.shape[1] // _RUN
    if before is None or not (runs or cache._layout.recent_slots >= _RUN):
        return cache
    if runs:
        is_due = jnp.arange(1, runs + 1) * _RUN <= count[:, None]
    else:
        since = cache.lengths - (_RUN + 1)
        is_due = (since // _PERIOD > (since - count) // _PERIOD)[:, None]

    def updated() -> Array:
        queries = q[:, _RUN - 1 : runs * _RUN : _RUN] if runs else pick(q, count[:, None] - 1)
        keys = k[:, : runs * _RUN].reshape(len(k), runs, _RUN, *k.shape[2:]) if runs else _newest_keys(cache)[:, None]
        samples = _samples(cache, queries.astype(jnp.float32) * scale, keys)
        taken = is_due.sum(1, keepdims=True)
        mean = where_rows(~is_due, 0, jnp.nan_to_num(samples, posinf=0)).sum(1) / jnp.maximum(taken, 1)
        return jnp.where(before == 0, mean, mean + (before - mean) * _KEPT ** taken.astype(jnp.float32))

    # An accelerator would wait longer for the condition than for the work.
    noise = lax.platform_dependent(cpu=lambda: lax.cond(is_due.any(), updated, lambda: before + 0), default=updated)
    return dataclasses.replace(cache, _noise=noise)


def _newest_keys(cache: KVCache) -> Array:
    positions = cache.lengths[:, None] - _RUN + jnp.arange(_RUN, dtype=jnp.int32)
    keys, _ = cache._layout.record.join(exact.held(cache)[-1][0])
    return where_rows(positions < cache._oldest_exact[:, None], jnp.nan, pick(keys, positions % keys.shape[1]))


def _samples(cache: KVCache, q: Array, k: Array) -> Array:
    """`[batch, runs, heads]`, from `[batch, runs, query_heads, dim]` and `[batch, runs, 16, heads, dim]`."""
    format, q = cache.key_format, q.reshape(*q.shape[:2], k.shape[3], -1, k.shape[4]).swapaxes(2, 3)
    spread = jnp.sqrt((q[:, :, :, None] * k[:, :, None]).sum(-1).var(3).mean(2))
    if (calibration := jax.tree.map(lambda x: x[:, None], row_calibration(cache))) is not None:
        q, k = q * calibration.key_scale, (k - calibration.key_mean) / calibration.key_scale
        for harmful in Basis(format, calibration).harmful:  # the encoder leaves little error along these
            along = harmful * calibration.key_scale
            q -= along * (q * along).sum(-1, keepdims=True) / (1 + jnp.square(along).sum(-1, keepdims=True))
    size = jnp.sqrt(jnp.square(q).sum(-1).mean(2) * jnp.square(k).mean((2, 4)))
    # Where scores hardly differ, an error well below 1 still changes little.
    return format.encoding.relative_error(format.dtype) * size / jnp.maximum(spread, 1)


def level(cache: KVCache) -> np.ndarray:
    """On the host, the estimate of each row."""
    return np.zeros(cache.lengths.shape) if cache._noise is None else on_host(cache._noise).mean(-1)


def is_ruinous(cache: KVCache) -> np.ndarray:
    if (own := level(cache)).max() <= CALIBRATED_LIMIT or cache._calibration is None:
        return own > LIMIT
    return own > np.where(on_host(cache._calibration.key_mean).any((-2, -1)), CALIBRATED_LIMIT, LIMIT)


def forgotten(cache: KVCache, rows: Array) -> KVCache:
    return dataclasses.replace(cache, _noise=jax.tree.map(lambda x: where_rows(rows, 0, x), cache._noise))

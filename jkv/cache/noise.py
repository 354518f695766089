"""A running estimate of how far the keys' errors move the scores, as a share of the scores' own spread.

One sample is one token's queries and the 16 keys up to it. A decode step takes one from the recent ring, as soon as
token 0 has left it and at every 64th token after that.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jkv.arrays import on_host, pick, where_rows
from jkv.cache import exact
from jkv.cache.addressing import Row
from jkv.cache.kvcache import KVCache
from jkv.cache.storage import Storage
from jkv.encodings.base import spread
from jkv.spec.basis import Basis

# Above this, `check` warns. docs/fitting.md has the figures on either side. A calibration keeps sound keys far below
# its lower limit, so there it also catches a text that has drifted away from the sample.
LIMIT, CALIBRATED_LIMIT = 1.0, 0.4
RUN, PERIOD = 16, 64  # tokens
QUERY_HEADS = 8  # of a KV head, at most, in a sample
_KEPT = 0.75  # of the estimate, at each sample


def samples_the_ring(storage: Storage) -> bool:
    return storage.noise is not None and storage.layout.recent_cells >= RUN


def is_due(row: Row, count: Any) -> Array:
    """Whether to sample the ring of a row that has just written `count` tokens."""
    since = row.end - (RUN + 1)
    return (since // PERIOD > (since - count) // PERIOD) & (row.end - RUN >= row.oldest_exact)


def sample(basis: Basis, q: Array, variance: Array, key_size: Array, over_queries: Callable[[Array], Array]) -> Array:
    """For XLA and kernels alike.

    `variance` is that of each query's scores, `key_size` the mean square of the calibrated keys' elements, and
    `over_queries(x)` the mean of `x`.
    """
    calibration, format = basis.calibration, basis.format
    if calibration is not None:
        q *= calibration.key_scale
        for harmful in basis.harmful:  # the encoder leaves little error along these
            along = harmful * calibration.key_scale
            q -= along * spread((q * along).sum(-1) / (1 + jnp.square(along).sum(-1)), q)
    size = over_queries(jnp.square(q).sum(-1) * key_size)
    # Where scores hardly differ, an error well below 1 still changes little.
    found = format.encoding.relative_error(format.dtype) * jnp.sqrt(size / jnp.maximum(over_queries(variance), 1))
    return jnp.where(found < jnp.inf, found, 0)


def blend(before: Array, mean: Array, samples: Any) -> Array:
    """The estimate after some samples with that mean."""
    return jnp.where(before == 0, mean, mean + (before - mean) * _KEPT**samples)


def observe(storage: Storage, q: Array, keys: Array | None, valid: Array, scale: Array) -> Storage:
    """Samples a chunk that has just been written. `q` is `[batch, heads, tokens * group, dim]`.

    `keys` may be None for a chunk of fewer than `RUN`, whose sample comes from the ring.
    """
    before, (batch, size), count = storage.noise, valid.shape, valid.sum(1, jnp.int32, keepdims=True)
    if before is None or not (size >= RUN or samples_the_ring(storage)):
        return storage
    runs = size // RUN
    due = jnp.arange(1, runs + 1) * RUN <= count if runs else is_due(storage.rows.all(), count)

    def update() -> Array:
        # Both are [batch, runs, queries or 1, keys or 1, heads, dim].
        queries = jnp.moveaxis(q.reshape(*q.shape[:2], size, -1, q.shape[3])[:, :, :, :QUERY_HEADS], 1, 3)
        queries = (queries[:, RUN - 1 :: RUN] if runs else pick(queries, count - 1))[:, :, :, None]
        own = keys[:, : runs * RUN] if runs and keys is not None else _newest_keys(storage)
        own = own.reshape(batch, -1, 1, RUN, *own.shape[2:])
        calibration = jax.tree.map(lambda x: x[:, None, None, None], storage.calibration)
        basis, queries = Basis(storage.layout.spec.key_format, calibration), queries.astype(jnp.float32) * scale
        variance = (queries * own).sum(-1).var(3, keepdims=True)
        key_size = jnp.square(basis.calibrated(own)).mean(-1).mean(3, keepdims=True)
        samples = sample(basis, queries, variance, key_size, lambda x: x.mean((2, 3)))
        taken = due.sum(1, jnp.float32, keepdims=True)
        return blend(before, where_rows(~due, 0, samples).sum(1) / jnp.maximum(taken, 1), taken)

    # A GPU would wait longer for the condition than for the work.
    noise = lax.platform_dependent(cuda=update, default=lambda: lax.cond(due.any(), update, lambda: before + 0))
    return storage._replace(noise=noise)


def _newest_keys(storage: Storage) -> Array:
    keys, _ = storage.layout.record.join(exact.read(storage.rows, storage.buffers[0])[0])
    return pick(keys, storage.layout.recent_cell(storage.ends[:, None] - RUN + jnp.arange(RUN, dtype=jnp.int32)))


def level(cache: KVCache) -> np.ndarray:
    """On the host, the estimate of each row."""
    return np.zeros(cache.lengths.shape) if cache._noise is None else on_host(cache._noise).mean(-1)


def is_ruinous(cache: KVCache) -> np.ndarray:
    if (own := level(cache)).max() <= CALIBRATED_LIMIT or cache._calibration is None:
        return own > LIMIT
    return own > np.where(on_host(cache._calibration.key_mean).any((-2, -1)), CALIBRATED_LIMIT, LIMIT)

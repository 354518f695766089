"""What a quantized row makes of its own tokens: it learns a calibration from the first, and rates the noise of all."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jkv.arrays import on_host, where_rows
from jkv.cache import noise
from jkv.cache.kvcache import KVCache, Policy, Watch
from jkv.cache.layout import Layout
from jkv.spec.calibration import Calibration, is_neutral, neutral_like

# What a caller may ask for: a calibration, None for each row to learn its own, or False for none at all.
Wanted = Calibration | Literal[False] | None


def policy_for(wanted: Wanted) -> Any:
    """A neutral calibration is none, so one cache's `calibration` makes another that is like it."""
    if isinstance(wanted, Calibration):
        return jnp.where(is_neutral(wanted), jnp.int32(Policy.LEARNS), 0)
    return np.int32(Policy.LEARNS if wanted is None else Policy.ONLY_WARNS)


def policy_of(cache: KVCache) -> Array:
    """Each row's. A dense cache has nothing to watch, and counts as one that would learn."""
    return jnp.full_like(cache.lengths, Policy.LEARNS.value) if cache._watch is None else cache._watch.policy


def follows(cache: KVCache, bit: Policy) -> Array:
    return policy_of(cache) & bit.value != 0


def owns_calibration(cache: KVCache) -> Array:
    """For each row, whether its calibration comes and goes with its text. A pool's never does."""
    return follows(cache, Policy.LEARNS) & (cache._pages is None)


def is_learning(layout: Layout, policy: Any, end: Any, oldest_exact: Any) -> Array:
    """Whether a row has yet to fix its calibration. So long, it has exact copies of all its tokens, and shows no code.

    A row that was trimmed back further than those copies reach keeps what it has learned.
    """
    return (policy & Policy.LEARNS.value != 0) & (end < layout.sample_size) & (oldest_exact <= layout.exact.first)


def wanted_by(cache: KVCache) -> Wanted:
    """The `calibration` argument that gives another cache like this one. Under a trace, it cannot be False."""
    learns, only_warns = (follows(cache, bit).all() for bit in (Policy.LEARNS, Policy.ONLY_WARNS))
    if isinstance(learns, jax.core.Tracer):
        given = cache.calibration
        return given and jax.tree.map(lambda x, y: jnp.where(learns, x, y), neutral_like(given), given)
    return False if on_host(only_warns) else None if on_host(learns) else cache.calibration


def lenient(cache: KVCache, *, silent: bool = False) -> KVCache:
    """For measuring a format, however bad it is."""
    if cache._watch is None:
        return cache
    bits = Policy.ONLY_WARNS.value | Policy.IS_SILENT.value * silent
    return dataclasses.replace(cache, _watch=cache._watch._replace(policy=cache._watch.policy | bits))


def forget(cache: KVCache, rows: Array) -> KVCache:
    """Where `rows` is true, a row forgets what it has made of its tokens."""
    if (watch := cache._watch) is None:
        return cache
    estimate, queries = jax.tree.map(lambda x: where_rows(rows, 0, x), (watch.noise, watch.queries))
    policy = jnp.where(rows, watch.policy & ~Policy.HAS_LET_GO.value, watch.policy)
    learned, calibration = rows & owns_calibration(cache), cache._calibration
    if calibration is not None and cache._pages is None:
        calibration = jax.tree.map(lambda x, y: where_rows(learned, x, y), neutral_like(calibration), calibration)
    return dataclasses.replace(cache, _watch=Watch(policy, estimate, queries), _calibration=calibration)


def let_go(cache: KVCache, rows: Array) -> KVCache:
    """Records that the `rows` no longer hold all the tokens that they have met."""
    if (watch := cache._watch) is None:
        return cache
    return dataclasses.replace(cache, _watch=watch._replace(policy=watch.policy | rows * jnp.int32(Policy.HAS_LET_GO)))


def record_noise_above_limit(cache: KVCache, rehearsed: Watch | None) -> KVCache:
    """A call that stores nothing leaves its level of noise behind only if there is something to report."""
    if cache._watch is None or rehearsed is None:
        return cache
    old, new = cache._watch.noise[..., -1], rehearsed.noise[..., -1]
    estimate = cache._watch.noise.at[..., -1].set(jnp.where(jnp.maximum(old, new) > noise.LIMIT, new, old))
    return dataclasses.replace(cache, _watch=cache._watch._replace(noise=estimate))


def is_ruin(policy: Any, level: Any) -> Array:
    """Whether a head's level of noise is a fault. A flag would have to reach other devices, so the level is one."""
    return (level > noise.RUIN) & (policy & Policy.ONLY_WARNS.value == 0)


def is_ruined(watch: Watch) -> Array:
    """For each row, by the heads on this device."""
    return is_ruin(watch.policy, watch.noise[..., -1].max(-1))


def levels(estimate: Any) -> np.ndarray:
    """On the host, each row's level in its worst head. Devices that share a KV head each rate their own queries."""
    found = np.array(on_host(estimate)[..., -1])
    for shard in getattr(estimate, "addressable_shards", [])[1:]:
        found[shard.index[:-1]] = np.maximum(found[shard.index[:-1]], np.asarray(shard.data)[..., -1])
    return found.max(-1)


def estimate_of(cache: KVCache) -> Array | None:
    return cache._watch and cache._watch.noise

"""What a row's counters allow, the flag of a row that they have stopped, and going back to an earlier slot."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array

from jkv.arrays import where_rows
from jkv.cache import pages
from jkv.cache.kvcache import KVCache, ends_of
from jkv.cache.layout import Layout
from jkv.calibration.given import Calibration, is_usable
from jkv.errors import Fault


def faults_of(cache: KVCache) -> Array:
    return cache._faults


def is_flagged(cache: KVCache) -> Array:
    return cache._faults != 0


def gives_nan(cache: KVCache) -> Array:
    return is_flagged(cache) | (cache._layout.can_be_too_noisy and cache._calibration.is_too_noisy)


def flag(cache: KVCache, faults: Array) -> KVCache:
    """Records faults. A row keeps the first that it met."""
    return dataclasses.replace(cache, _faults=jnp.where(is_flagged(cache), cache._faults, faults))


def admit(cache: KVCache, count: Array, bad_arguments: Array, *obstacles: Array) -> KVCache:
    """Flags the rows that cannot go on.

    `obstacles` are faults that only matter to a row with tokens.
    """
    faults = jnp.where(count > 0, functools.reduce(jnp.maximum, obstacles), 0)
    return flag(cache, jnp.where(bad_arguments != 0, bad_arguments, faults))


def resume(cache: KVCache) -> KVCache:
    """Lifts the one flag that stops all the layers of a row at the same token."""
    return dataclasses.replace(cache, _faults=cache._faults * (cache._faults != Fault.BAD_STARTS.value))


def trim(cache: KVCache, n: Array) -> KVCache:
    """For an `n` that `trim_fault` allows. What has left a ring does not come back."""
    ends = ends_of(cache) - n
    return dataclasses.replace(
        pages.trim(cache, n),
        _calibration=cache._calibration.after_removal(n > 0, (n > 0) & (ends == 0)),
        lengths=cache.lengths - n,
        _oldest=jnp.minimum(cache._oldest, ends),
        _oldest_exact=jnp.minimum(cache._oldest_exact, ends),
    )


def reset(cache: KVCache, rows: Array) -> KVCache:
    """Where `rows` is true, a row forgets all but its pages, and any calibration that it was given."""
    cache = trim(cache, jnp.where(rows, ends_of(cache), 0))
    cache = dataclasses.replace(cache, _calibration=cache._calibration.after_removal(rows, rows))
    forgotten = {name: getattr(cache, name) for name in ("lengths", "_dropped", "_gapless")}
    faults = jnp.where(rows, calibration_fault(cache._calibration.given), cache._faults)
    return dataclasses.replace(cache, _faults=faults, **jax.tree.map(lambda x: where_rows(rows, 0, x), forgotten))


def oldest_of(cache: KVCache) -> Array:
    """Each row's oldest slot, the kept ones aside. It lies past any page that the row has given up."""
    if cache._pages is None:
        return cache._oldest
    return pages.oldest_listed(cache._layout, pages.held(cache), ends_of(cache), cache._oldest)


def calibration_fault(calibration: Calibration | None) -> Array:
    return Fault.BAD_CALIBRATION.where(calibration is not None and ~is_usable(calibration))


def read_fault(cache: KVCache, slot: Array, end: Array | None = None) -> Array:
    """Why each row cannot show its tokens, or those below `end`, to queries from `slot` on; 0 if it can."""
    low = cache._layout.oldest_needed(slot)
    lost = Fault.TOKENS_LOST.where(low < jnp.minimum(cache._oldest, ends_of(cache) if end is None else end))
    return jnp.maximum(lost, pages.read_fault(cache, low, end))


def trim_fault(cache: KVCache, n: Array) -> Array:
    """Why each row cannot drop its newest `n` tokens; 0 if it can."""
    layout, ends = cache._layout, ends_of(cache) - n
    newest = layout.oldest_query(ends)
    lost = read_fault(cache, newest, ends) != 0
    # `Full` may fall back on codes for tokens that have left the exact ring. A ring must be right or refuse.
    if layout.is_ring and layout.exact.recent:
        needed = jnp.maximum(layout.first_recent(newest), layout.exact.first)
        if not layout.keep:  # then nothing before the window is seen, exact or not
            needed = jnp.maximum(needed, layout.first_visible(newest))
        lost |= needed < jnp.minimum(cache._oldest_exact, ends)
    faults = gap_fault(cache, ends, Fault.DEEP_TRIM.where(lost & (n > 0)))
    return Fault.BAD_TRIM.where((n < 0) | (n > cache.lengths), faults)


def gap_fault(cache: KVCache, slot: Array, otherwise: Array) -> Array:
    """Flags the rows in which going back to a slot is not going back to a position."""
    return Fault.DROPPED.where((slot < cache._gapless) & (cache._dropped > 0), otherwise)


def misfit(cache: KVCache, layout: Layout) -> Array:
    """Rings and pages find a token by its position."""
    return Fault.HAS_GAPS.where((cache._dropped > 0) & bool(layout.is_ring or layout.page_size))

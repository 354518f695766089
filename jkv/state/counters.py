"""A row's counters and its fault: how they move, and what they allow."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jkv.calibration import Calibration, is_usable
from jkv.errors import Fault
from jkv.state import pages
from jkv.state.cache import KVCache
from jkv.state.layout import Layout


def is_flagged(cache: KVCache) -> Array:
    return cache._faults != 0


def flag(cache: KVCache, faults: Array) -> KVCache:
    """Records faults. A row keeps the first that it met."""
    return dataclasses.replace(cache, _faults=jnp.where(is_flagged(cache), cache._faults, faults))


def with_faults(cache: KVCache, faults: Array) -> KVCache:
    return dataclasses.replace(cache, _faults=faults)


def with_calibration(cache: KVCache, calibration: Calibration) -> KVCache:
    """Gives each row its copy of `calibration`."""
    copies = jax.tree.map(lambda x: jnp.broadcast_to(x, (len(cache.lengths), *x.shape[-2:])), calibration)
    return dataclasses.replace(cache, _calibration=copies)


def calibration_fault(calibration: Calibration | None) -> Array:
    return Fault.BAD_CALIBRATION.where(calibration is not None and ~is_usable(calibration))


class Counters(NamedTuple):
    lengths: Any
    oldest: Any
    oldest_exact: Any

    def after(self, layout: Layout, last: Array) -> "Counters":
        """Once a row has stored tokens up to the position `last`, over the oldest of its rings. -1 is none."""
        lengths = jnp.maximum(self.lengths, last + 1)
        oldest = jnp.maximum(self.oldest, layout.oldest_held(lengths))
        return Counters(lengths, oldest, jnp.maximum(self.oldest_exact, layout.oldest_exact_held(lengths)))


def counters_of(cache: KVCache) -> Counters:
    return Counters(cache.lengths, cache._oldest, cache._oldest_exact)


def with_counters(cache: KVCache, new: Counters) -> KVCache:
    return dataclasses.replace(cache, lengths=new.lengths, _oldest=new.oldest, _oldest_exact=new.oldest_exact)


def rewound(cache: KVCache, lengths: Array) -> KVCache:
    """With rows that end at `lengths`. What has left a ring does not come back."""
    return dataclasses.replace(
        pages.settled(cache, lengths),
        lengths=lengths,
        _oldest=jnp.minimum(cache._oldest, lengths),
        _oldest_exact=jnp.minimum(cache._oldest_exact, lengths),
    )


def without_lost_pages(cache: KVCache) -> KVCache:
    """With counters that claim no token of a page that a row has given up, for copying rows out of a pool."""
    if cache._pages is None:
        return cache
    oldest = pages.oldest_listed(cache._layout, cache._pages.table, cache.lengths, cache._oldest)
    return dataclasses.replace(cache, _oldest=oldest)


def view_fault(cache: KVCache, position: Array, end: Array) -> Array:
    """Why each row cannot show the tokens below `end` to queries from `position` on; 0 if it can."""
    low = cache._layout.oldest_needed(position)
    lost = Fault.TOKENS_LOST.where(low < jnp.minimum(cache._oldest, end))
    return jnp.maximum(lost, pages.view_fault(cache, low, end))


def write_fault(cache: KVCache, start: Array, end: Array) -> Array:
    """Why each row cannot store the positions `[start, end)`; 0 if it can."""
    wrapped = end < start
    return Fault.OVERFLOW.where((end > cache._layout.max_length) | wrapped, pages.write_fault(cache, start, end))


def trim_fault(cache: KVCache, n: Array) -> Array:
    """Why each row cannot drop its newest `n` tokens; 0 if it can."""
    layout, lengths = cache._layout, cache.lengths - n
    newest = lengths - 1
    lost = view_fault(cache, newest, lengths) != 0
    # `Full` may fall back on codes for tokens that have left the exact ring. A ring must be right or refuse.
    if layout.is_ring and layout.exact.recent:
        needed = jnp.maximum(layout.first_recent(newest), layout.exact.first)
        if not layout.keep:  # then nothing before the window is seen, exact or not
            needed = jnp.maximum(needed, layout.first_visible(newest))
        lost |= needed < jnp.minimum(cache._oldest_exact, lengths)
    return Fault.BAD_TRIM.where((n < 0) | (lengths < 0), Fault.DEEP_TRIM.where(lost & (n > 0)))

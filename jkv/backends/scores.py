"""The one definition of a score, for XLA and for the Pallas kernels. `cpu/native/attend.h` follows it in C++.

A coded vector is `(levels + offset) * gain`. Back ends multiply by the levels alone, and these functions supply the
rest. Their arguments are already broadcast as the back end's registers need.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jkv.cache.layout import Layout
from jkv.cache.record import Part
from jkv.spec.retention import at_least

# The score of a masked token. Finite, so that a query that sees nothing computes no NaN.
MASKED = -1e38


class Product(NamedTuple):
    """Of queries with one part of the keys."""

    with_levels: Array
    query_sums: Any
    gain: Array | None


def is_coded(layout: Layout, slots: Any, low: Any, high: Any, start: Any = 0) -> Any:
    """Whether each slot from `start` on is seen, and seen as a code."""
    start = at_least(start, layout.exact.first)
    if layout.keep:
        return layout.in_range(slots, low, high) & (slots >= start)
    return layout.in_range(slots, jnp.maximum(low, start), high)  # one comparison less for each score


def with_offset(part: Part, with_levels: Array, sums: Array) -> Array:
    """The product of some factors with `levels + offset`, given that with the levels, and the factors' sums."""
    offset = part.format.encoding.offset
    return with_levels + offset * sums if offset else with_levels


def with_gain(x: Array, gain: Array | None) -> Array:
    return x if gain is None else x * gain


def coded_scores(layout: Layout, products: Sequence[Product], bias: Array, softcap: Any, seen: Array) -> Array:
    scores, *others = (
        with_gain(with_offset(part, product.with_levels, product.query_sums), product.gain)
        for part, product in zip(layout.record.scored, products)
    )
    if layout.spec.key_format.encoding.rotated:  # only these have a calibration, which the bias comes from
        others.append(bias)
    return final_scores(sum(others, scores), softcap, seen)


def final_scores(scores: Array, softcap: Any, seen: Array) -> Array:
    capped = scores if softcap is None else jnp.tanh(scores * (1 / softcap)) * softcap
    return jnp.where(seen, capped, MASKED)


def weights_of(scores: Array, peak: Array, seen: Array) -> Array:
    return jnp.where(seen, jnp.exp(scores - peak), 0.0)

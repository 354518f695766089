"""What a row learns as it goes: a key mean for each run of 128 slots, and the directions in which errors do harm.

Both come from a run's own tokens, so its codes are the same in every row and page. Reading needs only the mean.
The rules are elementwise, with sums along a vector, so that XLA and the GPU's kernels share them.
`backends/cpu/native/learn.h` follows them in C++.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jkv.calibration.given import channel_mean
from jkv.encodings import RotatedInt
from jkv.spec.reach import Reach

RUN = 128
SAMPLE = 8  # the most keys that a run's mean comes from
HINTS = 4  # the most queries that guide the encoding of a key: its own, and those just before it
_DOUBT = 2.0  # a mean counts once its square is so many times its variance
_LARGE, _HUGE = 6.0, 1e15
_WEIGHT, _LEAST_REST = 0.5, 0.025


def sample_size(reach: Reach) -> int:
    """From how many of its first keys a run gets its mean; 0 if the keys' encoding has none.

    They stay exact until the last of them is written, and are then encoded again. Two keys tell no more than one.
    """
    size = min(SAMPLE, reach.exact.recent, reach.span)
    return (size if size > 2 else 1) * isinstance(reach.spec.key_format.encoding, RotatedInt)


def hint_count(reach: Reach) -> int:
    """A row remembers the queries of its exact recent tokens."""
    return max(1, min(HINTS, reach.exact.recent, reach.span))


def resumed(size: int, first: Any, count: Any, oldest_exact: Any) -> Array:
    """How many stored tokens a call encodes again, because its `count` tokens from the slot `first` complete a sample.

    If their exact copies are gone, the run keeps the mean that it has.
    """
    stored = first & RUN - 1
    return jnp.where((stored < size) & (stored + count >= size) & (oldest_exact <= first - stored), stored, 0)


def sampled(size: int, start: Any, end: Any) -> tuple[Array, Array]:
    """The range of slots that gives its mean to the run from `start`, in a row that ends at `end`.

    Until the sample is complete that is the first key alone. Token 0 is a sink, unlike any other.
    """
    is_complete = (start + size <= end) & (size > 1)
    return jnp.where(is_complete, jnp.maximum(start, 1), start), start + jnp.where(is_complete, size, 1)


def run_mean(total: Array, squares: Array, count: Array) -> Array:
    """From the sums over `count` calibrated keys. It leaves out what may be chance, as a lone key's small channels."""
    mean = total / count
    doubt = jnp.maximum(squares / count - mean * mean, 0) * _DOUBT / count
    is_believed = (mean * mean > jnp.where(count > 1, doubt, _LARGE**2)) & (jnp.abs(mean) < _HUGE)
    return jnp.where(is_believed, mean - jnp.where(count > 1, doubt, 0.0) / mean, 0.0)


def has_direction(query: Array) -> Array:
    """Along the vector. An absent query is all zeros."""
    return ((size := channel_mean(query * query)) > 0) & (size < _HUGE)


def directions(queries: Sequence[Array]) -> list[Array]:
    """From `HINTS` queries, the newest first. The nearer they are to one line, the surer it is that the next will be.

    So they are weighed against what is left of their squares beside that line. A lone query tells nothing of it.
    """
    queries = [jnp.where(has_direction(q), q, 0.0) for q in queries]
    sizes = [channel_mean(q * q) for q in queries]
    total = functools.reduce(jnp.add, sizes)
    products = (channel_mean(a * b) for a, b in itertools.combinations(queries, 2))
    along = jnp.sqrt(sum(jnp.square(x / total) for x in sizes) + 2 * sum(jnp.square(x / total) for x in products))
    rest = jnp.where(total > sizes[0], jnp.maximum(1 - along, 0) + _LEAST_REST, _WEIGHT)
    return [q * jnp.sqrt(_WEIGHT / (rest * total)) for q in queries]

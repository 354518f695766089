"""The products of `matmul` for a few queries on a CPU, with no decoded block.

XLA cannot fuse unpacking into a matrix product, but it compiles a sum that is written out term by term into
one vector loop, in which a plane of the words becomes floats in one or two instructions.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jkv.backends.xla.tiles import Block
from jkv.encodings import RotatedInt, floats
from jkv.format import DTYPES, Format
from jkv.state.record import Part

_LANES = 8
# Terms in one chain of multiply-adds. Longer chains wait for their own results.
_CHAIN = 8
# In a smaller tile the partial sums outweigh the terms.
_LEAST_TILE = 64


@dataclasses.dataclass(frozen=True)
class _Planes:
    """A level is `read(words ^ flips, selector) * step - bias`, with a selector, step and bias for each plane."""

    read: Callable[[Array, Any], Array]
    selectors: np.ndarray
    steps: np.ndarray
    biases: np.ndarray
    flips: int
    loops: int  # over values: one for all planes, unless `read` is cheaper with a constant selector
    most_queries: int  # each unpacks the words anew, so for more of them a decoded block is cheaper


def _integers(width: int) -> _Planes:
    """Masked where they lie. The top plane has the word's own sign; the others get a bias in place of theirs."""
    places = np.arange(0, 32, width)
    return _Planes(
        read=lambda words, mask: (words & mask).astype(jnp.float32),
        selectors=((2**width - 1) << places).astype(np.int32),
        steps=(0.5**places).astype(np.float32),
        biases=(2 ** (width - 1) * (places < places[-1])).astype(np.float32),
        flips=int((2 ** (places[1:] - 1)).sum()),
        loops=1,
        most_queries=7,
    )


_BFLOAT16 = _Planes(
    read=lambda words, shift: floats.from_bits(words >> shift, jnp.bfloat16),
    selectors=np.array([0, 16], np.int32),
    steps=np.ones(2, np.float32),
    biases=np.zeros(2, np.float32),
    flips=0,
    loops=2,
    most_queries=3 if jax.__version_info__ >= (0, 11) else 7,  # older matrix products are several times slower
)

_PLANES = {Format(dtype, RotatedInt(bits)): _integers(bits) for dtype in DTYPES for bits in (2, 4, 8)}
_PLANES[Format(jnp.bfloat16)] = _BFLOAT16


def suits(part: Part, queries: int, tile: int) -> bool:
    """Whether this is the faster way."""
    planes = _PLANES.get(part.format)
    return planes is not None and queries <= planes.most_queries and tile >= _LEAST_TILE and tile % _LANES == 0


def scores(keys: Block, vectors: Array) -> Array:
    (field,), planes = keys.part.fields, _PLANES[keys.part.format]
    rows, shrink = _divisor(field.words, _CHAIN), _shrink(jnp.abs(vectors).max(2, keepdims=True))
    vectors = jnp.pad(vectors / shrink, ((0, 0), (0, 0), (0, field.planes * field.words - field.dim)))
    vectors = vectors.reshape(*vectors.shape[:2], field.planes, -1, rows)

    def loop(words: Array, factors: Array) -> Array:
        """`[tiles, heads, runs of rows, queries, tile]`."""
        words = words.reshape(*words.shape[:2], -1, 1, rows, words.shape[-1])
        return _add(
            _add(planes.read(words[..., i, :], selector) * factors[..., plane, i, None] for i in range(rows)) * step
            for plane, (selector, step) in enumerate(zip(planes.selectors, planes.steps))
        )

    sums = _alone(keys, loop, keys.words(field) ^ planes.flips, jnp.moveaxis(vectors, 3, 1))
    return (_add(jnp.unstack(sums, axis=2)) - (vectors.sum((3, 4)) * planes.biases).sum(2)[..., None]) * shrink


def weighted(values: Block, weights: Array) -> Array:
    (field,), planes = values.part.fields, _PLANES[values.part.format]
    tiles, heads, queries, tile = weights.shape
    terms = _divisor(tile // _LANES, 4 * _CHAIN)

    def loop(words: Array, factors: Array) -> Array:
        """`[tiles, heads, words, planes, queries, runs of tokens, lanes]`."""
        words = words.reshape(tiles, heads, field.words, 1, 1, -1, terms, _LANES)
        factors = factors.reshape(tiles, heads, 1, 1, queries, -1, terms, _LANES)

        def over_tokens(selectors: np.ndarray) -> Array:
            each = [planes.read(words[..., i, :], selectors) * factors[..., i, :] for i in range(terms)]
            return _add(_add(each[i : i + _CHAIN]) for i in range(0, terms, _CHAIN))

        return jnp.concatenate([over_tokens(some) for some in planes.selectors.reshape(planes.loops, -1, 1, 1, 1)], 3)

    shrink = _shrink(weights.max(3).max(0))
    sums = _alone(values, loop, values.words(field) ^ planes.flips, weights / shrink[..., None])
    # XLA's own reductions are slower than written-out sums over such short axes.
    sums = _add(jnp.unstack(_add(jnp.unstack(sums)).sum(4), axis=-1))
    sums = sums * planes.steps[:, None] * shrink[:, None, None]
    sums -= weights.sum(3).sum(0)[:, None, None] * planes.biases[:, None]
    return sums.swapaxes(1, 2).reshape(heads, -1, queries)[:, : field.dim]


def _shrink(largest: Array) -> Array:
    """What to divide factors by, so that their products with a masked word, up to 2**31, cannot overflow."""
    return jnp.maximum(largest * 2.0**-64, 1)


def _alone(block: Block, loop: Callable[..., Array], *arrays: Array) -> Array:
    """The condition always holds. Without it XLA merges the loop with its neighbours, and runs ten times slower."""
    result = jax.eval_shape(loop, *arrays)
    return lax.cond(block.tiles[0] >= 0, loop, lambda *_: jnp.zeros(result.shape, result.dtype), *arrays)


def _add(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)


def _divisor(number: int, most: int) -> int:
    return max(i for i in range(1, most + 1) if number % i == 0)

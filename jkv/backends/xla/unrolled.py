"""The products of `matmul` for a few queries on a CPU, with no decoded block.

XLA cannot fuse unpacking into a matrix product, but it compiles a sum that is written out term by term into
one vector loop. A term costs three instructions: mask a plane of the words where it lies, convert, and
multiply-add. The plane's place value and its sign are settled afterwards, once for the whole sum.
"""

import functools
import operator
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jkv.backends.xla.tiles import Block
from jkv.encodings import RotatedInt
from jkv.state.record import Field, Part

_LANES = 8
# Terms in one chain of multiply-adds. Longer chains wait for their own results.
_CHAIN = 8
# Each query unpacks the codes anew, so for more of them a decoded block is cheaper.
_MOST_QUERIES = 7
# In a smaller tile the partial sums outweigh the terms.
_LEAST_TILE = 64


def suits(part: Part, queries: int, tile: int) -> bool:
    """Whether this is the faster way. It needs levels that are the signed numbers of one field."""
    is_plain = isinstance(part.format.encoding, RotatedInt) and len(part.fields) == 1
    return is_plain and queries <= _MOST_QUERIES and tile >= _LEAST_TILE and tile % _LANES == 0


def scores(keys: Block, vectors: Array) -> Array:
    (field,) = keys.part.fields
    (masks, steps, biases), rows = _planes(field), _divisor(field.words, _CHAIN)
    vectors = jnp.pad(vectors, ((0, 0), (0, 0), (0, field.planes * field.words - field.dim)))
    vectors = vectors.reshape(*vectors.shape[:2], field.planes, -1, rows)

    def loop(words: Array, factors: Array) -> Array:
        """`[tiles, heads, runs of rows, queries, tile]`."""
        words = words.reshape(*words.shape[:2], -1, 1, rows, words.shape[-1])
        return _add(
            _add(_term(words[..., i, :], mask, factors[..., plane, i, None]) for i in range(rows)) * step
            for plane, (mask, step) in enumerate(zip(masks, steps))
        )

    sums = _alone(loop, keys, jnp.moveaxis(vectors, 3, 1))
    return _add(jnp.unstack(sums, axis=2)) - (vectors.sum((3, 4)) * biases).sum(2)[..., None]


def weighted(values: Block, weights: Array) -> Array:
    (field,) = values.part.fields
    tiles, heads, queries, tile = weights.shape
    (masks, steps, biases), terms = _planes(field), _divisor(tile // _LANES, 4 * _CHAIN)

    def loop(words: Array, factors: Array) -> Array:
        """`[tiles, heads, words, planes, queries, runs of tokens, lanes]`."""
        words = words.reshape(tiles, heads, field.words, 1, 1, -1, terms, _LANES)
        factors = factors.reshape(tiles, heads, 1, 1, queries, -1, terms, _LANES)
        each = [_term(words[..., i, :], masks[:, None, None, None], factors[..., i, :]) for i in range(terms)]
        return _add(_add(each[i : i + _CHAIN]) for i in range(0, terms, _CHAIN))

    # A masked word reaches 2**31, so huge values would overflow.
    shrink = jnp.maximum(weights.max(3).max(0) * 2.0**-64, 1)
    sums = _alone(loop, values, weights / shrink[..., None])
    # XLA's own reductions are slower than written-out sums over such short axes.
    sums = _add(jnp.unstack(_add(jnp.unstack(sums)).sum(4), axis=-1))
    sums = sums * steps[:, None] * shrink[:, None, None] - weights.sum(3).sum(0)[:, None, None] * biases[:, None]
    return sums.swapaxes(1, 2).reshape(heads, -1, queries)[:, : field.dim]


def _planes(field: Field) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each plane: its mask, and the step and the bias with which `masked * step - bias` is the level.

    The top plane has the word's own sign. The others are biased, by flipping their sign bits.
    """
    places = np.arange(field.planes) * field.width
    masks = ((2**field.width - 1) << places).astype(np.int32)
    return masks, np.float32(0.5**places), np.float32(2 ** (field.width - 1) * (places < places[-1]))


def _alone(loop: Callable[[Array, Array], Array], block: Block, factors: Array) -> Array:
    """Runs `loop` on the block's biased words.

    The condition always holds. It keeps XLA from merging the loop with its neighbours, which is ten times slower.
    """
    (field,) = block.part.fields
    words = block.words(field) ^ sum(1 << plane * field.width - 1 for plane in range(1, field.planes))
    result = jax.eval_shape(loop, words, factors)
    return lax.cond(block.tiles[0] >= 0, loop, lambda *_: jnp.zeros(result.shape, result.dtype), words, factors)


def _term(words: Array, mask: np.ndarray, factor: Array) -> Array:
    return (words & mask).astype(jnp.float32) * factor


def _add(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)


def _divisor(number: int, most: int) -> int:
    return max(i for i in range(1, most + 1) if number % i == 0)

"""Attention of one chunk of queries.

A chunk attends before it is written, and meets its own tokens as floats. So a ring needs no room beyond its window,
and `write=False` copies nothing. A single token overwrites nothing that it sees, so kernels may write it first.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jkv.backends import backend_of
from jkv.backends.floats import joined, with_floats
from jkv.backends.interface import CHUNK, Partial, Queries, Unquantized
from jkv.encodings import Dense
from jkv.format import decode
from jkv.operations.arguments import Options
from jkv.operations.calls import chunk_at
from jkv.operations.writing import consecutive, zero_after
from jkv.state import noise
from jkv.state.cache import KVCache, row_calibration
from jkv.state.layout import Layout
from jkv.state.record import Parts


class Attended(NamedTuple):
    out: Array  # [batch, tokens, query_heads, value_dim]
    lse: Array  # [batch, tokens, query_heads]


class Own(NamedTuple):
    """A call's own tokens."""

    tokens: Parts  # rounded to their logical dtypes
    decoded: Parts | None  # what their codes will give; None where no query can tell the two apart
    positions: Array  # -1 for padding
    mask: Array | None = None  # [batch, query tokens, tokens]; None for the causal rule


def own_tokens(cache: KVCache, tokens: Parts, positions: Array) -> Own:
    layout, tokens = cache._layout, cache._layout.record.rounded(tokens)
    is_lossless = all(type(part.format.encoding) is Dense for part in layout.record.parts)
    if is_lossless or positions.shape[1] <= layout.exact.recent:
        return Own(tokens, None, positions)
    calibration, encode = row_calibration(cache), backend_of(layout).encode
    decoded = (
        part.basis(calibration).leave(decode(part.format, encode(part, x, calibration)))
        for part, x in zip(layout.record.parts, tokens)
    )
    return Own(tokens, tuple(decoded), positions)


def attend_and_store(
    cache: KVCache, q: Array, tokens: Parts, count: Array, options: Options
) -> tuple[Attended, KVCache]:
    """The usual step: each admitted row's first `count` tokens attend causally, and are stored."""
    layout, backend = cache._layout, backend_of(cache._layout)
    positions = consecutive(cache.lengths, count, q.shape[1])
    queries = _queries(cache, q, positions, options)
    # Unless XLA knows that the reads come first, the next write goes into a copy of the cache. Hence the barriers.
    if q.shape[1] == 1 and backend.decodes_in_kernels(layout):
        cache = backend.write(cache, tokens, positions)
        whole, cache = lax.optimization_barrier(backend.attend_newest(cache, queries))
        return _attended(queries.unpadded(whole), q), cache

    own = own_tokens(cache, tokens, positions)
    whole = backend.attend(cache, queries, _unquantized(layout, positions, own))
    whole, cache = lax.optimization_barrier((whole, cache))
    cache = backend.write(cache, tokens, positions + zero_after(whole.total)[:, None])
    keys, _ = layout.record.join(own.tokens)
    return _attended(whole, q), noise.observed(cache, queries.vectors, keys, positions, options.scale)


def attend_chunk(cache: KVCache, q: Array, positions: Array, own: Own | None, options: Options) -> Attended:
    """Stores nothing. The queries stand at `positions`, or at -1 if they are padding."""
    layout, queries = cache._layout, _queries(cache, q, positions, options)
    is_short = own is not None and own.positions.shape[1] <= CHUNK
    whole = backend_of(layout).attend(cache, queries, _unquantized(layout, positions, own) if own and is_short else [])
    return _attended(whole if own is None or is_short else _with_many(layout, whole, queries, own), q)


def _queries(cache: KVCache, q: Array, positions: Array, options: Options) -> Queries:
    (batch, tokens, _, dim), heads = q.shape, cache._codes.shape[-4]
    vectors = q.reshape(batch, tokens, heads, -1, dim).swapaxes(1, 2).reshape(batch, heads, -1, dim)
    sinks = None if options.sinks is None else jnp.tile(options.sinks.reshape(heads, -1), tokens)
    return Queries(vectors, positions, options.scale, options.softcap, sinks)


def _attended(whole: Partial, q: Array) -> Attended:
    def like_q(x: Array) -> Array:
        return x.reshape(*x.shape[:2], q.shape[1], -1, *x.shape[3:]).swapaxes(1, 2).reshape(*q.shape[:3], *x.shape[3:])

    out = whole.weighted / jnp.where(whole.total == 0, 1, whole.total)[..., None]
    return Attended(like_q(out).astype(q.dtype), like_q(whole.peak + jnp.log(whole.total)))


def _seen(layout: Layout, positions: Array, own: Own) -> Array:
    """`[batch, query tokens, own tokens]`."""
    queries, tokens = positions[:, :, None], own.positions[:, None]
    if own.mask is None:
        return (tokens >= 0) & layout.sees(queries, tokens)
    allowed = own.mask & (queries >= 0) & (tokens >= 0)
    return allowed & layout.in_range(tokens, layout.first_visible(queries), jnp.iinfo(jnp.int32).max)


def _unquantized(layout: Layout, positions: Array, own: Own) -> list[Unquantized]:
    seen = _seen(layout, positions, own)
    if own.decoded is None or layout.spec.exact is None:
        return [Unquantized(own.decoded or own.tokens, seen)]
    is_exact = layout.is_exact(positions[:, :, None], own.positions[:, None])
    return [Unquantized(own.decoded, seen & ~is_exact), Unquantized(own.tokens, seen & is_exact)]


def _with_many(layout: Layout, so_far: Partial, queries: Queries, own: Own) -> Partial:
    """Adds a long call's own tokens a chunk at a time, leaving out the chunks that none of these queries sees."""
    positions, queries = queries.positions, queries._replace(sinks=None)

    def add(i: Array, so_far: Partial) -> Partial:
        chunk = chunk_at(own._replace(mask=None), i * CHUNK)._replace(mask=chunk_at(own.mask, i * CHUNK, 2))
        return lax.cond(
            _seen(layout, positions, chunk).any(),
            lambda: with_floats(so_far, queries, joined(layout, queries, _unquantized(layout, positions, chunk))),
            lambda: so_far,
        )

    return lax.fori_loop(0, own.positions.shape[1] // CHUNK, add, so_far)

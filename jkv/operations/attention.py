"""Attention of one chunk of queries, before the call's own tokens are written.

The back end gets the tokens in two kinds: tiles of codes, and a few floats, which are the exact tokens and the call's
own. Writing afterwards means that a ring needs no room beyond its window, and that `write=False` copies nothing.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jkv.arrays import ceil_div
from jkv.backends import backend_of
from jkv.backends.interface import CHUNK, Floats, Partial, Queries, Visits, Writes
from jkv.backends.partial import normalized, with_floats
from jkv.encodings import Dense
from jkv.errors import MAX_LENGTH
from jkv.format import decode
from jkv.operations.arguments import Options
from jkv.operations.calls import chunk_at
from jkv.operations.writing import appended, logical, writes_of
from jkv.state import exact, noise
from jkv.state.addressing import visited_tiles
from jkv.state.cache import KVCache, row_calibration
from jkv.state.layout import Layout
from jkv.state.record import Parts

# Float tokens, and who sees them: `[batch, queries, tokens]`.
Group = tuple[Parts, Array]


class Attended(NamedTuple):
    out: Array  # [batch, tokens, query_heads, value_dim]
    lse: Array  # [batch, tokens, query_heads]


class Own(NamedTuple):
    """A call's own tokens."""

    tokens: Parts  # in their logical dtypes
    decoded: Parts | None  # what their codes will give; None where no query can tell the two apart
    positions: Array  # -1 for padding
    mask: Array | None  # [batch, query tokens, tokens]; None for the causal rule


def own_tokens(cache: KVCache, tokens: Parts, positions: Array, mask: Array | None = None) -> Own:
    layout, tokens = cache._layout, logical(cache._layout, tokens)
    is_lossless = all(type(part.format.encoding) is Dense for part in layout.record.parts)
    if is_lossless or positions.shape[1] <= layout.exact.recent:
        return Own(tokens, None, positions, mask)
    calibration, encode = row_calibration(cache), backend_of(layout).encode
    decoded = (
        part.basis(calibration).leave(decode(part.format, encode(part, x, calibration)))
        for part, x in zip(layout.record.parts, tokens)
    )
    return Own(tokens, tuple(decoded), positions, mask)


def consecutive(start: Array, count: Array, tokens: int) -> Array:
    """`[batch, tokens]`: `count` positions from `start`, then -1."""
    steps = jnp.arange(tokens, dtype=jnp.int32)
    return jnp.where(steps < count[:, None], jnp.maximum(start[:, None] + steps, -1), -1)


def attend_and_store(
    cache: KVCache, q: Array, tokens: Parts, count: Array, options: Options
) -> tuple[Attended, KVCache]:
    """The usual step: each admitted row's first `count` tokens attend causally, and are stored."""
    own = own_tokens(cache, tokens, consecutive(cache.lengths, count, q.shape[1]))
    attended, codes = attend_chunk(cache, q, own.positions, own, options, writes_of(cache, own.tokens, count))
    keys, _ = cache._layout.record.join(own.tokens)
    return attended, noise.observed(appended(cache, own.tokens, count, codes), q, keys, count, options.scale)


def attend_chunk(
    cache: KVCache, q: Array, positions: Array, own: Own | None, options: Options, writes: Writes | None = None
) -> tuple[Attended, Array]:
    """The result for queries that stand at `positions`, or at -1 if they are padding, and the codes after `writes`."""
    layout, (batch, tokens, query_heads, dim), heads = cache._layout, q.shape, cache._codes.shape[-4]
    # [batch, tokens * group, heads, dim]: the queries of a KV head, side by side.
    grouped = q.reshape(batch, tokens, heads, -1, dim).swapaxes(2, 3).reshape(batch, -1, heads, dim)
    grouped, positions = grouped.astype(jnp.float32) * options.scale, positions.repeat(query_heads // heads, 1)

    is_long = own is not None and own.positions.shape[1] > CHUNK
    groups = [(held, _seen(layout, positions, at) & _is_exact(layout, positions, at)) for held, at in exact.held(cache)]
    groups += [] if own is None or is_long else _own_groups(layout, positions, own)
    floats = _floats(layout, grouped, groups)._replace(
        sinks=None if options.sinks is None else jnp.tile(options.sinks.reshape(heads, -1), (batch, 1, tokens)),
        calibration=jax.tree.map(lambda x: x.swapaxes(1, 2), row_calibration(cache)),
    )
    coded = _coded(cache, grouped, positions, tokens, options.softcap)
    whole, codes = backend_of(layout).step(layout, cache._codes, *coded, floats, writes)
    if own is not None and is_long:
        whole = _with_many(layout, whole, grouped, positions, own, options.softcap)

    def ungrouped(x: Array) -> Array:
        return x.reshape(batch, heads, tokens, -1, *x.shape[3:]).swapaxes(1, 2).reshape(*q.shape[:3], *x.shape[3:])

    out, lse = map(ungrouped, normalized(whole))
    return Attended(out.astype(q.dtype), lse), codes


def _coded(cache: KVCache, q: Array, positions: Array, tokens: int, softcap: Array | None) -> tuple[Queries, Visits]:
    layout = cache._layout
    low, high = layout.first_visible(positions), exact.coded_end(cache, positions)
    row_low, row_high = jnp.where(positions >= 0, low, MAX_LENGTH).min(1), high.max(1)
    tiles, skip = visited_tiles(cache, jnp.minimum(row_low, row_high), layout.most_visits)
    visits = Visits(jnp.maximum(tiles, 0), ceil_div(row_high, layout.tile) - skip, skip, row_low, row_high)

    vectors, biases = zip(*(part.basis(row_calibration(cache)).query(part.of_key(q)) for part in layout.record.scored))
    bias = sum(biases[1:], biases[0]).swapaxes(1, 2)
    return Queries(tuple(x.swapaxes(1, 2) for x in vectors), bias, low, high, softcap, tokens), visits


def _seen(layout: Layout, queries: Array, tokens: Array, mask: Array | None = None) -> Array:
    """`[batch, queries, tokens]`, from the positions of each."""
    queries, tokens = queries[:, :, None], tokens[:, None]
    if mask is None:
        return (tokens >= 0) & layout.sees(queries, tokens)
    allowed = mask.repeat(queries.shape[1] // mask.shape[1], 1) & (queries >= 0) & (tokens >= 0)
    return allowed & layout.in_range(tokens, layout.first_visible(queries), jnp.iinfo(jnp.int32).max)


def _is_exact(layout: Layout, queries: Array, tokens: Array) -> Array:
    return layout.is_exact(queries[:, :, None], tokens[:, None])


def _own_groups(layout: Layout, positions: Array, own: Own) -> list[Group]:
    seen = _seen(layout, positions, own.positions, own.mask)
    if own.decoded is None or layout.spec.exact is None:
        return [(own.decoded or own.tokens, seen)]
    is_exact = _is_exact(layout, positions, own.positions)
    return [(own.decoded, seen & ~is_exact), (own.tokens, seen & is_exact)]


def _floats(layout: Layout, q: Array, groups: list[Group]) -> Floats:
    if not groups:  # one token that no query sees, so that back ends need no special case
        nothing = tuple(jnp.zeros((len(q), 1, q.shape[2], part.dim), jnp.float32) for part in layout.record.parts)
        groups = [(nothing, jnp.zeros((*q.shape[:2], 1), bool))]
    keys, values = layout.record.join([jnp.concatenate(xs, 1) for xs in zip(*(tokens for tokens, _ in groups))])
    seen = jnp.concatenate([mask for _, mask in groups], 2)
    # A stale NaN would survive a weight of zero.
    values = jnp.where(seen.any(1)[..., None, None], values, 0)
    return Floats(q.swapaxes(1, 2), keys.swapaxes(1, 2), values.swapaxes(1, 2), seen)


def _with_many(layout: Layout, so_far: Partial, q: Array, positions: Array, own: Own, softcap: Array | None) -> Partial:
    """Adds a long call's own tokens a chunk at a time, leaving out the chunks that none of these queries sees."""

    def add(i: Array, so_far: Partial) -> Partial:
        chunk = chunk_at(own._replace(mask=None), i * CHUNK)._replace(mask=chunk_at(own.mask, i * CHUNK, 2))
        return lax.cond(
            _seen(layout, positions, chunk.positions, chunk.mask).any(),
            lambda: with_floats(so_far, _floats(layout, q, _own_groups(layout, positions, chunk)), softcap),
            lambda: so_far,
        )

    return lax.fori_loop(0, own.positions.shape[1] // CHUNK, add, so_far)

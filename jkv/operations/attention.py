"""Attention of one chunk of queries, before the chunk's own tokens are written.

It has two parts that merge by log-sum-exp: the back end's, over the codes, and a small dense one over
the exact tokens and the chunk itself. Writing afterwards means that a ring needs no room beyond its
window, and that `write=False` copies nothing.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jkv.backends import backend_of
from jkv.backends.interface import MASKED, Partial, Queries, Visits, capped
from jkv.encodings import Dense
from jkv.errors import MAX_LENGTH
from jkv.operations import exact
from jkv.state.addressing import visited_tiles
from jkv.state.cache import KVCache, Tokens, bases
from jkv.state.layout import ceil_div


class Options(NamedTuple):
    scale: Array
    softcap: Array | None
    sinks: Array | None


def attend_chunk(cache: KVCache, q: Array, fresh: Tokens | None, start: Array, count: Array, options: Options) -> Array:
    """The first `count` queries of each row stand at `start` onwards; the others see nothing."""
    batch, tokens, query_heads, dim = q.shape
    heads = cache._codes.shape[1]
    # [batch, tokens * group, heads, dim]: the queries of a KV head, side by side.
    grouped = q.reshape(batch, tokens, heads, -1, dim).swapaxes(2, 3).reshape(batch, -1, heads, dim)
    grouped = grouped.astype(jnp.float32) * options.scale
    token = jnp.arange(grouped.shape[1], dtype=jnp.int32) // (query_heads // heads)
    positions = jnp.where(token < count[:, None], start[:, None] + token, -1)

    result = _over_codes(cache, grouped, positions, tokens, options.softcap)
    if nearby := _nearby(cache, fresh, positions, start):
        result = result.merge(_over_floats(grouped, nearby, options.softcap))
    if options.sinks is not None:
        sinks = jnp.tile(options.sinks.reshape(heads, -1), (batch, 1, tokens))
        result = result.merge(Partial(jnp.zeros(1, jnp.float32), jnp.float32(1), sinks))
    out = result.weighted / jnp.where(result.total == 0, 1, result.total)[..., None]
    return out.reshape(batch, heads, tokens, -1, out.shape[-1]).swapaxes(1, 2).reshape(*q.shape[:3], -1)


def _over_codes(cache: KVCache, q: Array, positions: Array, tokens: int, softcap: Array | None) -> Partial:
    layout = cache._layout
    key_basis, value_basis = bases(cache)
    low = layout.spec.retention.first_visible(positions)
    high = jnp.maximum(positions + 1 - layout.exact.recent, cache._oldest_exact[:, None])
    high = jnp.clip(high, 0, jnp.minimum(positions + 1, cache.lengths[:, None]))

    row_low, row_high = jnp.where(positions >= 0, low, MAX_LENGTH).min(1), high.max(1)
    tiles, skip = visited_tiles(cache, jnp.minimum(row_low, row_high), layout.most_visits)
    visits = Visits(jnp.maximum(tiles, 0), ceil_div(row_high, layout.tile) - skip, skip, row_low, row_high)

    vectors, bias = key_basis.query(q)
    queries = Queries(vectors.swapaxes(1, 2), bias.swapaxes(1, 2), low, high, softcap, tokens)
    result = backend_of(layout).attend(layout, cache._codes, queries, visits)
    return result._replace(weighted=value_basis.leave(result.weighted))


def _nearby(cache: KVCache, fresh: Tokens | None, positions: Array, start: Array) -> list[tuple[Tokens, Array]]:
    """Groups of float tokens, each with a mask `[batch, queries, tokens]` of who sees them."""
    layout, query = cache._layout, positions[..., None]
    first, recent = layout.exact.first, layout.exact.recent

    def masks(token: Array) -> tuple[Array, Array]:
        token = token[:, None]
        seen = (token >= 0) & layout.in_range(token, layout.spec.retention.first_visible(query), query + 1)
        is_exact = (token < first) | (query - token < recent)
        return seen & is_exact, seen & ~is_exact

    groups = [(tokens, masks(token)[0]) for tokens, token in exact.held(cache)]
    if fresh is None:
        return groups
    count = fresh.keys.shape[1]
    as_exact, as_codes = masks(start[:, None] + jnp.arange(count, dtype=jnp.int32))
    if count <= recent or all(isinstance(basis.format.encoding, Dense) for basis in bases(cache)):
        return [*groups, (fresh, as_exact | as_codes)]
    decoded = Tokens(*(basis.roundtrip(x) for basis, x in zip(bases(cache), fresh)))
    return [*groups, (decoded, as_codes), *([(fresh, as_exact)] if first or recent else [])]


def _over_floats(q: Array, groups: list[tuple[Tokens, Array]], softcap: Array | None) -> Partial:
    keys, values = jax.tree.map(lambda *xs: jnp.concatenate(xs, 1), *(tokens for tokens, _ in groups))
    seen = jnp.concatenate([mask for _, mask in groups], 2)
    # A stale NaN would survive a weight of zero.
    values = jnp.where(seen.any(1)[..., None, None], values, 0)
    scores = capped(jnp.einsum("bqhd,bthd->bhqt", q, keys, precision="highest"), softcap)
    scores = jnp.where(seen[:, None], scores, MASKED)
    peak = scores.max(-1)
    weights = jnp.where(seen[:, None], jnp.exp(scores - peak[..., None]), 0)
    return Partial(jnp.einsum("bhqt,bthd->bhqd", weights, values, precision="highest"), weights.sum(-1), peak)

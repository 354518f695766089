"""Attention of one chunk of queries, before the chunk's own tokens are written.

The back end gets the tokens in two kinds: tiles of codes, and a few floats, which are the exact tokens and
the chunk itself. Writing afterwards means that a ring needs no room beyond its window, and that
`write=False` copies nothing.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jkv.backends import backend_of
from jkv.backends.interface import Floats, Queries, Visits, Writes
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


def attend_chunk(
    cache: KVCache, q: Array, fresh: Tokens | None, start: Array, count: Array, options: Options, writes: Writes | None
) -> tuple[Array, Array]:
    """The output, and the codes after `writes`. A row's first `count` queries stand at `start` onwards."""
    batch, tokens, query_heads, dim = q.shape
    heads = cache._codes.shape[1]
    # [batch, tokens * group, heads, dim]: the queries of a KV head, side by side.
    grouped = q.reshape(batch, tokens, heads, -1, dim).swapaxes(2, 3).reshape(batch, -1, heads, dim)
    grouped = grouped.astype(jnp.float32) * options.scale
    token = jnp.arange(grouped.shape[1], dtype=jnp.int32) // (query_heads // heads)
    positions = jnp.where(token < count[:, None], start[:, None] + token, -1)

    sinks = None if options.sinks is None else jnp.tile(options.sinks.reshape(heads, -1), (batch, 1, tokens))
    floats = _floats(cache, grouped, _nearby(cache, fresh, positions, start), sinks)
    coded = _coded(cache, grouped, positions, tokens, options.softcap)
    out, codes = backend_of(cache._layout).attend(cache._layout, cache._codes, *coded, floats, writes)
    return out.reshape(batch, heads, tokens, -1, out.shape[-1]).swapaxes(1, 2).reshape(*q.shape[:3], -1), codes


def _coded(cache: KVCache, q: Array, positions: Array, tokens: int, softcap: Array | None) -> tuple[Queries, Visits]:
    layout = cache._layout
    low = layout.spec.retention.first_visible(positions)
    high = jnp.maximum(positions + 1 - layout.exact.recent, cache._oldest_exact[:, None])
    high = jnp.clip(high, 0, jnp.minimum(positions + 1, cache.lengths[:, None]))

    row_low, row_high = jnp.where(positions >= 0, low, MAX_LENGTH).min(1), high.max(1)
    tiles, skip = visited_tiles(cache, jnp.minimum(row_low, row_high), layout.most_visits)
    visits = Visits(jnp.maximum(tiles, 0), ceil_div(row_high, layout.tile) - skip, skip, row_low, row_high)

    vectors, bias = bases(cache)[0].query(q)
    return Queries(vectors.swapaxes(1, 2), bias.swapaxes(1, 2), low, high, softcap, tokens), visits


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


def _floats(cache: KVCache, q: Array, groups: list[tuple[Tokens, Array]], sinks: Array | None) -> Floats:
    if not groups:  # one token that no query sees, so that back ends need no special case
        nothing = jnp.zeros((len(q), 1, q.shape[2], cache._layout.record.values.dim), jnp.float32)
        groups = [(Tokens(q[:, :1], nothing), jnp.zeros((*q.shape[:2], 1), bool))]
    keys, values = jax.tree.map(lambda *xs: jnp.concatenate(xs, 1), *(tokens for tokens, _ in groups))
    seen = jnp.concatenate([mask for _, mask in groups], 2)
    # A stale NaN would survive a weight of zero.
    values = jnp.where(seen.any(1)[..., None, None], values, 0)
    return Floats(q.swapaxes(1, 2), keys.swapaxes(1, 2), values.swapaxes(1, 2), seen, sinks)

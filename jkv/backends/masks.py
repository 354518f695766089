"""The slower path, for a call with a mask or one that writes nothing: its queries meet its own tokens in XLA."""

import jax.numpy as jnp
from jax import Array, lax

from jkv.backends.floats import (
    CHUNK,
    Own,
    Queries,
    Unquantized,
    add_floats,
    by_head,
    chunk_at,
    each_chunk,
    join_floats,
    normalized,
    with_chunk,
)
from jkv.backends.interface import Attended, Call, Partial, Sight, flat
from jkv.backends.scores import MASKED
from jkv.cache.layout import Layout


def with_own_tokens(layout: Layout, call: Call, stored: Attended, own: Own, early: Own | None) -> Attended:
    """Joins them to the float32 attention over the `stored` ones, a chunk at a time."""
    (q, stored), heads = call.by_segment((call.q, stored)), call.tokens[0].shape[1]

    def run_chunk(result: Attended, offset: Array) -> Attended:
        own_q, slots, mask, (out, lse) = chunk_at((q, own.slots, call.mask, stored), offset)
        queries = Queries.of(own_q, heads, Sight.of(layout, slots, 0), call.options._replace(sinks=None))

        def add(so_far: Partial, groups: list[Unquantized]) -> Partial:
            return add_floats(so_far, queries, join_floats(layout, queries, groups))

        def add_chunk(so_far: Partial, offset: Array) -> Partial:
            groups = as_seen(layout, slots, chunk_at(own, offset), chunk_at(mask, offset, 2))
            if call.width <= CHUNK:
                return add(so_far, groups)
            return lax.cond(jnp.stack([x.seen for x in groups]).any(), lambda: add(so_far, groups), lambda: so_far)

        out, lse = by_head(out, heads), by_head(lse, heads)
        whole = Partial(out, jnp.float32(lse != -jnp.inf), jnp.maximum(lse, MASKED))
        whole = whole if early is None else add(whole, as_seen(layout, slots, early, None))
        return with_chunk(result, normalized(each_chunk(add_chunk, whole, own.slots), own_q), offset)

    return flat(each_chunk(run_chunk, Attended.blank(layout, q), own.slots))


def as_seen(layout: Layout, slots: Array, own: Own, mask: Array | None) -> list[Unquantized]:
    """Those tokens, as queries at those slots see them. No mask is causal."""
    queries, tokens = slots[:, :, None], own.slots[:, None]
    if mask is None:
        seen = layout.sees(queries, tokens)
    else:
        seen = mask & (queries >= 0) & layout.in_range(tokens, layout.first_visible(queries), 2**31 - 1)
    return own.as_seen(layout, seen & (tokens >= 0), layout.is_exact(queries, tokens))

"""Attention over one flat list of tokens, as serving engines hand it over.

The rows take turns in rounds of a few fixed shapes: many rows of one token, a few of several, or a chunk of one long
row. Each round is an ordinary step on a view of its rows, so the work follows the tokens.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jkv.arrays import ceil_div, standard_promotion, where_rows, without_gradient
from jkv.backends.interface import CHUNK
from jkv.errors import Fault
from jkv.inputs import Numbers, integers
from jkv.operations import buckets
from jkv.operations.arguments import Options, checked_layer, checked_options, checked_queries, checked_tokens
from jkv.operations.attend import like_queries
from jkv.operations.attention import attend_and_store
from jkv.operations.faults import raise_if_concrete
from jkv.operations.passes import blank_result
from jkv.operations.probes import refuse_probes
from jkv.operations.sharded import QueryHeads, batch_axes, first_row, per_shard
from jkv.operations.trees import batch_size
from jkv.operations.writing import admit, on_layer, range_faults
from jkv.state import counters
from jkv.state.cache import KVCache
from jkv.state.description import axes_of
from jkv.state.record import Parts
from jkv.state.views import rows_view, with_rows

# A round's rows, and the tokens of each. A row joins the narrowest round that holds it, or takes several of the last.
_ROUNDS = ((32, 1), (8, 8), (1, CHUNK))


@standard_promotion
def attend_packed(
    cache: KVCache,
    q: Numbers,
    k: Numbers,
    v: Numbers | None,
    query_starts: Numbers,
    *,
    scale: Numbers | None = None,
    softcap: Numbers | None = None,
    sinks: Numbers | None = None,
    layer: Numbers | None = None,
) -> tuple[Array, KVCache]:
    """`attend` for rows with different numbers of tokens, which lie one after another with no padding between them.

    One compilation serves every mix of prefill, drafts and decoding with the same total.

    Args:
        cache: One layer's cache, or with `layer` a stack of them.
        q: Queries `[tokens, query_heads, head_dim]`.
        k: Keys `[tokens, kv_heads, head_dim]`.
        v: Values `[tokens, kv_heads, value_dim]`, or None for a latent cache.
        query_starts: Integers `[batch + 1]`. Row `b` owns the tokens from `query_starts[b]` to `query_starts[b + 1]`,
            perhaps none. The other tokens are padding. Starts that decrease or pass the end are a fault of every row.
        scale: As in `attend`.
        softcap: As in `attend`.
        sinks: As in `attend`.
        layer: As in `attend`.

    Returns:
        The output `[tokens, query_heads, value_dim]`, with zeros for padding, and the new cache.
    """
    refuse_probes(cache, "attend_packed")
    batch = batch_size(cache, stacked=layer is not None)
    q = checked_queries(cache, q, ("tokens",))
    arrays = (q, *checked_tokens(cache, k, v, (len(q),)))
    starts = integers("query_starts", query_starts, (batch + 1,))
    options, layer = checked_options(cache, q.shape[1], scale, softcap, sinks), checked_layer(cache, layer)
    if (size := buckets.bucket(len(q), cache, arrays, starts, options, layer)) != len(q):
        arrays = jax.tree.map(lambda x: buckets.padded(x, size, 0), arrays)
    out, updated, faults = _attend_packed(cache, arrays, starts, len(q), options, layer)
    raise_if_concrete({"0": cache}, [faults])
    return like_queries(buckets.cut(out, len(q), 0), q, cache), updated


@jax.jit
def _attend_packed(
    cache: KVCache, arrays: Any, starts: Array, total: Array, options: Options, layer: Array | None
) -> tuple[Array, KVCache, Array]:
    layout, heads = cache._layout, QueryHeads(cache._layout, arrays[0].shape[1])

    def local(cache: KVCache, arrays: Any, starts: Array, total: Array, options: Options, layer: Array | None) -> Any:
        q, tokens = arrays[0], layout.record.split(*arrays[1:])
        is_bad = (starts[0] < 0) | (starts[-1] > total) | (starts[1:] < starts[:-1]).any()
        own = lax.dynamic_slice_in_dim(jnp.where(is_bad, 0, starts), first_row(cache), cache.lengths.shape[-1] + 1)
        fault = Fault.BAD_STARTS.where(is_bad, options.fault)
        out, *rest = on_layer(
            cache, layer, lambda cache: _attend_rows(cache, heads.filled(q), tokens, own, fault, options)
        )
        out = heads.own(jnp.where(is_bad, jnp.nan, out), q)
        # Each token belongs to one batch shard, and is zero on the others.
        return lax.psum(out, batch_axes(layout)) if batch_axes(layout) else out, *rest

    axes, like_q = axes_of(cache), jax.P(None, heads.axes or None)
    inputs = (axes, (like_q, ".h", ".h"), "", "", Options._make(["", "", "h"]), "")
    run = per_shard(layout, local, inputs, (like_q, axes, axes.lengths))
    out, updated, faults = run(cache, without_gradient(arrays), starts, total, without_gradient(options), layer)
    return heads.like(out, arrays[0]), updated, faults


def _attend_rows(
    cache: KVCache, q: Array, tokens: Parts, starts: Array, bad_arguments: Array, options: Options
) -> tuple[Array, KVCache, Array]:
    lengths, asked, batch = cache.lengths, jnp.diff(starts), len(cache.lengths)
    owners = _intervals(starts, jnp.arange(len(q))) - 1
    is_owned = (owners >= 0) & (owners < batch)
    obstacles = [counters.view_fault(cache, lengths, lengths), counters.write_fault(cache, lengths, lengths + asked)]
    if (too_large := range_faults(cache._layout, tokens)) is not None:
        obstacles.append(jnp.zeros_like(asked).at[owners].max(too_large * is_owned))
    cache, count, faults = admit(cache, asked, bad_arguments, *obstacles)

    def run_round(rows_each: int, width: int, pieces: Array, i: Array, carry: tuple[Array, KVCache]) -> Any:
        (out, cache), ends, piece = carry, jnp.cumsum(pieces), i * rows_each + jnp.arange(rows_each, dtype=jnp.int32)
        rows = _intervals(ends, piece)  # past the last row once the pieces run out
        offset = (piece - (ends - pieces)[rows]) * width
        own = jnp.where(rows < batch, jnp.clip(count[rows] - offset, 0, width), 0)
        steps = jnp.arange(width, dtype=jnp.int32)
        index = jnp.where(steps < own[:, None], (starts[rows] + offset)[:, None] + steps, len(q))
        queries, fresh = jax.tree.map(lambda x: x.at[index].get(mode="clip"), (q, tokens))
        attended, view = attend_and_store(rows_view(cache, rows), queries, fresh, own, options)
        return out.at[index].set(attended.out, mode="drop"), with_rows(cache, rows, view)

    carry, narrower = (blank_result(cache, q).out, cache), 0
    for rows_each, width in _ROUNDS:
        if len(q) > narrower:
            joins = (count > narrower) & ((count <= width) | (width == CHUNK))
            rows_each = min(rows_each, batch, len(q) // (narrower + 1))
            pieces = jnp.where(joins, ceil_div(count, width), 0)
            step = functools.partial(run_round, rows_each, min(width, len(q)), pieces)
            carry = lax.fori_loop(0, ceil_div(pieces.sum(dtype=jnp.int32), rows_each), step, carry)
        narrower = width
    out, cache = carry
    return where_rows(is_owned & counters.is_flagged(cache)[owners], jnp.nan, out), cache, faults


def _intervals(bounds: Array, points: Array) -> Array:
    """How many of the sorted bounds each point has reached."""
    return jnp.searchsorted(bounds, points, side="right", method="compare_all").astype(jnp.int32)

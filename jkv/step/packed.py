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
from jkv.cache import counters
from jkv.cache.faults import report_step
from jkv.cache.kvcache import KVCache, ends_of, layout_of
from jkv.cache.leaves import axes_of
from jkv.cache.probes import refuse_probes
from jkv.cache.record import Parts
from jkv.cache.sharding import QueryHeads, batch_axes, first_row, per_shard
from jkv.cache.storage import Storage, append
from jkv.cache.trees import batch_size
from jkv.cache.views import on_layer, on_rows
from jkv.cache.watch import estimate_of
from jkv.errors import Fault
from jkv.inputs import Numbers, integers
from jkv.step.call import Options, bucket, check_layer, check_options, check_queries, check_tokens, pad, unpad
from jkv.step.chunks import Attended, attend_and_write
from jkv.step.plan import consecutive, range_faults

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
    q = check_queries(cache, q, ("tokens",))
    arrays = (q, *check_tokens(cache, k, v, (len(q),)))
    starts = integers("query_starts", query_starts, (batch + 1,))
    options, layer = check_options(cache, q.shape[1], scale, softcap, sinks), check_layer(cache, layer)
    if (size := bucket(len(q), cache, arrays, starts, options, layer)) != len(q):
        arrays = jax.tree.map(lambda x: pad(x, size, 0), arrays)
    out, updated, faults = _attend_packed(cache, arrays, starts, len(q), options, layer)
    report_step(cache, faults, estimate_of(updated))
    return unpad(out, q, 0, cache), updated


@jax.jit
def _attend_packed(
    cache: KVCache, arrays: Any, starts: Array, total: Array, options: Options, layer: Array | None
) -> tuple[Array, KVCache, Array]:
    layout, heads = layout_of(cache), QueryHeads(layout_of(cache), arrays[0].shape[1])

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
    ends, asked, batch = ends_of(cache), jnp.diff(starts), len(cache.lengths)
    owners = _intervals(starts, jnp.arange(len(q))) - 1
    is_owned = (owners >= 0) & (owners < batch)
    obstacles = [counters.read_fault(cache, ends, ends), counters.write_fault(cache, ends, ends + asked)]
    if (too_large := range_faults(layout_of(cache), tokens)) is not None:
        obstacles.append(jnp.zeros_like(asked).at[owners].max(too_large * is_owned))
    cache, count, faults = counters.admit(cache, asked, bad_arguments, *obstacles)

    def run_round(rows_each: int, width: int, pieces: Array, i: Array, carry: tuple[Array, KVCache]) -> Any:
        (out, cache), bounds, piece = carry, jnp.cumsum(pieces), i * rows_each + jnp.arange(rows_each, dtype=jnp.int32)
        rows = _intervals(bounds, piece)  # past the last row once the pieces run out
        offset = (piece - (bounds - pieces)[rows]) * width
        own = jnp.where(rows < batch, jnp.clip(count[rows] - offset, 0, width), 0)
        steps = jnp.arange(width, dtype=jnp.int32)
        index = jnp.where(steps < own[:, None], (starts[rows] + offset)[:, None] + steps, len(q))
        queries, fresh = jax.tree.map(lambda x: x.at[index].get(mode="clip"), (q, tokens))

        def run(storage: Storage) -> tuple[Attended, Storage]:
            return attend_and_write(storage, queries, fresh, consecutive(storage.ends, own, width), options)

        attended, cache = on_rows(cache, rows, lambda view: append(view, run))
        return out.at[index].set(attended.out, mode="drop"), cache

    carry, narrower = (Attended.blank(layout_of(cache), q).out, cache), 0
    for rows_each, width in _ROUNDS:
        if len(q) > narrower:
            joins = (count > narrower) & ((count <= width) | (width == CHUNK))
            rows_each = min(rows_each, batch, len(q) // (narrower + 1))
            pieces = jnp.where(joins, ceil_div(count, width), 0)
            step = functools.partial(run_round, rows_each, min(width, len(q)), pieces)
            carry = lax.fori_loop(0, ceil_div(pieces.sum(dtype=jnp.int32), rows_each), step, carry)
        narrower = width
    out, cache = carry
    return where_rows(is_owned & counters.gives_nan(cache)[owners], jnp.nan, out), cache, faults


def _intervals(bounds: Array, points: Array) -> Array:
    """How many of the sorted bounds each point has reached."""
    return jnp.searchsorted(bounds, points, side="right", method="compare_all").astype(jnp.int32)

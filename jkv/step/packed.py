"""Attention over one flat list of tokens, as serving engines hand it over."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jkv.arrays import at_least_two, replicated, run_of, standard_promotion, without_gradient
from jkv.backends.interface import Call, Options, Segments
from jkv.cache import counters, probes
from jkv.cache.faults import report_step
from jkv.cache.kvcache import KVCache, calibration_state, layout_of
from jkv.cache.leaves import axes_of
from jkv.cache.sharding import QueryHeads, batch_axes, first_row, per_shard
from jkv.cache.trees import batch_size
from jkv.cache.views import named_rows, on_layer
from jkv.errors import Fault, KVCacheError
from jkv.inputs import Numbers, integers
from jkv.step import plan
from jkv.step.call import Mode, bucket, check_layer, check_options, check_queries, check_rows, check_tokens, pad, unpad


@standard_promotion
def attend_packed(
    cache: KVCache,
    q: Numbers,
    k: Numbers,
    v: Numbers | None,
    query_starts: Numbers,
    *,
    rows: Numbers | None = None,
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
        query_starts: Integers `[segments + 1]`. Segment `i` has the tokens from `query_starts[i]` to
            `query_starts[i + 1]`, perhaps none. The other tokens are padding. Starts that decrease or pass the end
            are a fault of every segment's row.
        rows: Integers `[segments]`: the row of each segment, or -1 for none. The other rows stay as they are, and
            cost nothing. By default there is a segment for each row, in order. If this and `query_starts` lead with
            an axis of batch shards, each shard has its own equal share of the tokens, and none leaves its devices.
        scale: As in `attend`.
        softcap: As in `attend`.
        sinks: As in `attend`.
        layer: As in `attend`.

    Returns:
        The output `[tokens, query_heads, value_dim]`, with zeros for padding, and the new cache.
    """
    batch = batch_size(cache, stacked=layer is not None)
    q = check_queries(cache, q, ("tokens",))
    arrays = (q, *check_tokens(cache, k, v, (len(q),)))
    rows = check_rows(cache, rows, "segments")
    if rows is not None and not rows.size:
        raise KVCacheError("rows must have at least one entry; -1 names no row", "rows")
    *shards, count = (batch,) if rows is None else rows.shape
    segments = _Packing(integers("query_starts", query_starts, (*shards, count + 1)), rows)
    if shards:
        probes.refuse_probes(cache, "tokens that are split over batch shards")
        if len(q) % shards[0]:
            raise KVCacheError(f"{len(q)} tokens do not split into {shards[0]} batch shards", "q")
    options, layer = check_options(cache, q.shape[1], scale, softcap, sinks), check_layer(cache, layer)

    def run(cache: KVCache) -> tuple[Array, KVCache, Any]:
        size = len(q) if shards else bucket(len(q), cache, arrays, segments, options, layer)
        padded = arrays if size == len(q) else jax.tree.map(lambda x: pad(x, size, 0), arrays)
        out, updated, faults = _attend_packed(cache, padded, segments, len(q) // math.prod(shards), options, layer)
        report_step(cache, faults, calibration_state(updated).noise)
        return unpad(out, q, 0, cache), updated, None

    if probes.probe_of(cache) is None:
        return run(cache)[:2]
    positions = segments.positions(cache.lengths if layer is None else cache.lengths[layer], len(q))
    tokens = probes.Tokens(q[None], arrays[1][None], None, layer, positions=positions[None])
    out, cache, _ = probes.attend(cache, tokens, lambda cache: ((result := run(cache))[0][None], *result[1:]))
    return out[0], cache


class _Packing(NamedTuple):
    starts: Array
    rows: Array | None

    def at_least_two(self) -> "_Packing":
        """For the reason that `arrays.at_least_two` gives."""
        if self.rows is None or len(self.rows) > 1:
            return self
        return _Packing(jnp.pad(self.starts, (0, 1), "edge"), at_least_two(self.rows, -1))

    def positions(self, lengths: Array, tokens: int) -> Array:
        """-1 for padding."""
        own = lengths if self.rows is None else jnp.where(self.rows < 0, -tokens, replicated(lengths)[self.rows])
        owners = run_of(self.starts, tokens)
        is_padding = (owners < 0) | (owners == len(own))
        return jnp.where(is_padding, -1, (replicated(own) - self.starts[:-1])[owners] + jnp.arange(tokens))


@jax.jit
def _attend_packed(
    cache: KVCache, arrays: Any, segments: _Packing, total: Array, options: Options, layer: Array | None
) -> tuple[Array, KVCache, Array]:
    layout, heads = layout_of(cache), QueryHeads(layout_of(cache), arrays[0].shape[1])
    split = batch_axes(layout) if segments.starts.ndim == 2 else ()

    def local(cache: KVCache, arrays: Any, segments: Any, total: Array, options: Options, layer: Array | None) -> Any:
        q, tokens = arrays[0], layout.record.split(*arrays[1:])
        starts, rows = jax.tree.map(jnp.ravel, segments).at_least_two()
        is_bad = ((starts < jnp.pad(starts[:-1], (1, 0))) | (starts > total)).any()
        starts, sizes = (jnp.where(is_bad, 0, x) for x in (starts[:-1], jnp.diff(starts)))
        fault = Fault.BAD_STARTS.where(is_bad, options.fault)

        def step(cache: KVCache) -> tuple[Array, KVCache, Array]:
            misnamed = jnp.zeros_like(cache.lengths)
            if rows is None:
                own = (lax.dynamic_slice_in_dim(x, first_row(cache), len(misnamed)) for x in (starts, sizes))
                segments = Segments(None, *own)
            else:
                named, misnamed = named_rows(cache, rows[None] if split else rows)
                segments = Segments(named, starts, sizes * (named < len(misnamed)))
            call = Call(segments, heads.filled(q), tokens, options)
            attended, cache, faults = plan.run(counters.flag(cache, misnamed), call, fault, Mode())
            return attended.out, cache, jnp.maximum(misnamed, faults)

        out, *rest = on_layer(cache, layer, step)
        out = heads.own(jnp.where(is_bad, jnp.nan, out), q)
        # Each token belongs to one batch shard, and is zero on the others.
        return lax.psum(out, batch_axes(layout)) if batch_axes(layout) and not split else out, *rest

    axes, like_q = axes_of(cache), jax.P(split or None, heads.axes or None)
    tokens, lists = ("bh", "b") if split else (".h", "")
    inputs = (axes, (like_q, tokens, tokens), lists, "", Options._make(["", "", "h"]), "")
    run = per_shard(layout, local, inputs, (like_q, axes, axes.lengths))
    out, updated, faults = run(cache, without_gradient(arrays), segments, total, without_gradient(options), layer)
    return heads.like(out, arrays[0]), updated, faults

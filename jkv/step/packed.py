"""Attention over one flat list of tokens, as serving engines hand it over.

The rows take turns in rounds of a few fixed shapes: many rows of one token, a few of several, or a chunk of one long
row. Each round is an ordinary step on a view of its rows, so the work follows the tokens.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jkv.arrays import at_least_two, ceil_div, standard_promotion, where_rows, without_gradient
from jkv.backends.interface import CHUNK
from jkv.backends.watch import Fresh
from jkv.cache import counters, pages, probes
from jkv.cache.faults import report_step
from jkv.cache.kvcache import KVCache, ends_of, layout_of
from jkv.cache.leaves import axes_of
from jkv.cache.record import Parts
from jkv.cache.sharding import QueryHeads, batch_axes, first_row, per_shard
from jkv.cache.storage import Storage, append
from jkv.cache.trees import batch_size
from jkv.cache.views import named_rows, on_layer, on_rows
from jkv.cache.watch import estimate_of
from jkv.errors import Fault, KVCacheError
from jkv.inputs import Numbers, integers
from jkv.step.call import Options, bucket, check_layer, check_options, check_queries, check_tokens, pad, unpad
from jkv.step.chunks import Attended, attend_and_write, watched
from jkv.step.plan import consecutive, range_faults

# A round's rows, and the tokens of each. A row joins the narrowest round that holds it, or takes several of the last.
_DECODES, _DRAFTS, _PREFILLS = (32, 1), (8, 8), (1, CHUNK)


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
            cost nothing. By default there is a segment for each row, in order.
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
    rows = None if rows is None else integers("rows", rows, ("segments",))
    if rows is not None and not len(rows):
        raise KVCacheError("rows must have at least one entry; -1 names no row", "rows")
    segments = _Segments(integers("query_starts", query_starts, ((batch if rows is None else len(rows)) + 1,)), rows)
    options, layer = check_options(cache, q.shape[1], scale, softcap, sinks), check_layer(cache, layer)

    def run(cache: KVCache) -> tuple[Array, KVCache, Any]:
        size = bucket(len(q), cache, arrays, segments, options, layer)
        padded = arrays if size == len(q) else jax.tree.map(lambda x: pad(x, size, 0), arrays)
        out, updated, faults = _attend_packed(cache, padded, segments, len(q), options, layer)
        report_step(cache, faults, estimate_of(updated))
        return unpad(out, q, 0, cache), updated, None

    if probes.probe_of(cache) is None:
        return run(cache)[:2]
    positions = segments.positions(cache.lengths if layer is None else cache.lengths[layer], len(q))
    tokens = probes.Tokens(q[None], arrays[1][None], None, layer, positions=positions[None])
    out, cache, _ = probes.attend(cache, tokens, lambda cache: ((result := run(cache))[0][None], *result[1:]))
    return out[0], cache


class _Segments(NamedTuple):
    starts: Array
    rows: Array | None

    def at_least_two(self) -> "_Segments":
        """For the reason that `arrays.at_least_two` gives."""
        if self.rows is None or len(self.rows) > 1:
            return self
        return _Segments(jnp.pad(self.starts, (0, 1), "edge"), at_least_two(self.rows, -1))

    def positions(self, lengths: Array, tokens: int) -> Array:
        """-1 for padding."""
        own = lengths if self.rows is None else jnp.where(self.rows < 0, -tokens, _replicated(lengths)[self.rows])
        owners = _owners(self.starts, tokens)
        return jnp.where(owners < 0, -1, (_replicated(own) - self.starts[:-1])[owners] + jnp.arange(tokens))


def _replicated(x: Array) -> Array:
    """An explicit mesh axis cannot be indexed."""
    sharding = jax.typeof(x).sharding
    return jax.sharding.reshard(x, sharding.update(spec=jax.P())) if any(sharding.spec) else x


@jax.jit
def _attend_packed(
    cache: KVCache, arrays: Any, segments: _Segments, total: Array, options: Options, layer: Array | None
) -> tuple[Array, KVCache, Array]:
    layout, heads = layout_of(cache), QueryHeads(layout_of(cache), arrays[0].shape[1])

    def local(cache: KVCache, arrays: Any, segments: Any, total: Array, options: Options, layer: Array | None) -> Any:
        q, tokens, (starts, rows) = arrays[0], layout.record.split(*arrays[1:]), segments.at_least_two()
        is_bad = (starts[0] < 0) | (starts[-1] > total) | (starts[1:] < starts[:-1]).any()
        starts, fault = jnp.where(is_bad, 0, starts), Fault.BAD_STARTS.where(is_bad, options.fault)
        attend = functools.partial(_attend_rows, heads.filled(q), tokens, fault, options)

        def step(cache: KVCache) -> tuple[Array, KVCache, Array]:
            if rows is None:
                own = lax.dynamic_slice_in_dim(starts, first_row(cache), len(cache.lengths) + 1)
                (out, faults), cache = attend(own, True, cache)
                return out, cache, faults
            named, misnamed = named_rows(cache, rows)
            run = functools.partial(attend, starts, named < len(misnamed))
            (out, faults), cache = on_rows(counters.flag(cache, misnamed), named, run)
            return out, cache, misnamed.at[named].max(faults, mode="drop")

        out, *rest = on_layer(cache, layer, step)
        out = heads.own(jnp.where(is_bad, jnp.nan, out), q)
        # Each token belongs to one batch shard, and is zero on the others.
        return lax.psum(out, batch_axes(layout)) if batch_axes(layout) else out, *rest

    axes, like_q = axes_of(cache), jax.P(None, heads.axes or None)
    inputs = (axes, (like_q, ".h", ".h"), "", "", Options._make(["", "", "h"]), "")
    run = per_shard(layout, local, inputs, (like_q, axes, axes.lengths))
    out, updated, faults = run(cache, without_gradient(arrays), segments, total, without_gradient(options), layer)
    return heads.like(out, arrays[0]), updated, faults


def _attend_rows(
    q: Array, tokens: Parts, bad_arguments: Array, options: Options, starts: Array, is_named: Any, cache: KVCache
) -> tuple[tuple[Array, Array], KVCache]:
    """For a cache with a row for each segment. Gives the output and the new faults."""
    ends, asked, batch = ends_of(cache), jnp.diff(starts) * is_named, len(cache.lengths)
    owners = _owners(starts, len(q))
    is_owned = (owners >= 0) & (asked[owners] > 0)
    slots = jnp.where(is_owned, (ends - starts[:-1])[owners] + jnp.arange(len(q), dtype=jnp.int32), -1)
    writes = pages.Writes.of_tokens(cache, ends, ends + asked, owners, slots)
    obstacles = [counters.read_fault(cache, ends, ends), counters.write_fault(cache, writes)]
    if (too_large := range_faults(layout_of(cache), tokens)) is not None:
        obstacles.append(jnp.zeros_like(asked).at[owners].max(too_large * is_owned))
    cache, count, faults = counters.admit(cache, asked, bad_arguments, *obstacles)

    def run_round(width: int, rows: Array, offsets: Array, i: Array, carry: tuple[Array, KVCache]) -> Any:
        (out, cache), rows, offset = carry, rows[i], offsets[i]
        own, steps = (
            jnp.where(rows < batch, jnp.minimum(count[rows] - offset, width), 0),
            np.arange(width, dtype=np.int32),
        )
        index = jnp.where(steps < own[:, None], (starts[rows] + offset)[:, None] + steps, len(q))
        queries, fresh = jax.tree.map(lambda x: x.at[index].get(mode="clip"), (q, tokens))

        def run(storage: Storage) -> tuple[Attended, Storage]:
            return attend_and_write(storage, queries, fresh, consecutive(storage.ends, own, width), options)

        attended, cache = on_rows(cache, rows, lambda view: append(view, run))
        return out.at[index].set(attended.out, mode="drop"), cache

    fresh = Fresh(
        q[None], options.scale, tuple(x[None] for x in tokens), consecutive(ends, count, 1), (starts[:-1], count)
    )
    _, cache = append(pages.record_writes(cache, writes), lambda storage: (None, watched(storage, fresh)))
    carry, narrower = (Attended.blank(layout_of(cache), q).out, cache), 0
    # Each shape takes time to compile. A call with room for many tokens a row is no step of drafts.
    for rows_each, width in (
        (_DECODES, _PREFILLS) if len(q) > 2 * _DRAFTS[1] * batch else (_DECODES, _DRAFTS, _PREFILLS)
    ):
        if most := len(q) // (narrower + 1):
            joins = (count > narrower) & ((count <= width) | (width == CHUNK))
            rows_each, pieces = min(rows_each, batch, most), jnp.where(joins, ceil_div(count, width), 0)
            firsts = jnp.pad(jnp.cumsum(pieces), (1, 0))
            rows = _owners(firsts, ceil_div(most, rows_each) * rows_each)
            offsets = (jnp.arange(len(rows), dtype=jnp.int32) - firsts[rows]) * width
            rows, offsets = (x.reshape(-1, rows_each) for x in (jnp.where(rows < 0, batch, rows), offsets))
            step = functools.partial(run_round, min(width, len(q)), rows, offsets)
            carry = lax.fori_loop(0, ceil_div(firsts[-1], rows_each), step, carry)
        narrower = width
    out, cache = carry
    return (where_rows(is_owned & counters.gives_nan(cache)[owners], jnp.nan, out), faults), cache


def _owners(starts: Array, count: int) -> Array:
    """For each of `count` items, which of the runs between those starts it lies in; -1 if none."""
    owners = jnp.zeros(count, jnp.int32).at[starts].add(1, mode="drop").cumsum() - 1
    return jnp.where(owners < len(starts) - 1, owners, -1)

"""Attention as a running softmax over one small block of tiles at a time."""

import dataclasses
from types import ModuleType

import jax
import jax.numpy as jnp
from jax import Array, lax

from jkv.backends.interface import MASKED, Floats, Queries, Visits, Writes, capped, is_coded, write_after
from jkv.backends.partial import Partial, finish
from jkv.backends.xla import matmul, unrolled
from jkv.backends.xla.tiles import Block, write
from jkv.state.layout import Layout, ceil_div

# The bytes of a block's keys, as the products read them. A CPU wants them to stay in its caches; an accelerator
# wants few steps.
_CPU_BYTES = 2**21
_ACCELERATOR_BYTES = 2**23
# Tokens in one block on a CPU, so that a short text in a large cache does not pay for many more.
_CPU_TOKENS = {matmul: 1024, unrolled: 2048}


def attend(
    layout: Layout, codes: Array, queries: Queries, visits: Visits, floats: Floats, writes: Writes | None
) -> tuple[Array, Array]:
    out = finish(layout, attend_codes(layout, codes, queries, visits), floats, queries.softcap)
    if writes is not None:
        # Always 0. On CPU, jax 0.10 drops the barrier of `write_after` too early, so the order needs real data.
        writes = writes._replace(start=writes.start + (out[:, 0, 0, 0] < -jnp.inf))
    return write_after(out, write, layout, codes, writes)


def attend_codes(layout: Layout, codes: Array, queries: Queries, visits: Visits) -> Partial:
    on_cpu = layout.backend == "xla" and jax.default_backend() == "cpu"
    parts, count = (layout.record.keys, layout.record.values), queries.bias.shape[-1]
    products = [unrolled if on_cpu and unrolled.suits(part, count, layout.tile) else matmul for part in parts]
    per_token = 4 * codes.shape[1] * (parts[0].dim if matmul in products else parts[0].fields[0].words)
    tokens = _ACCELERATOR_BYTES // per_token
    if on_cpu:
        tokens = min(_CPU_BYTES // per_token, *(_CPU_TOKENS[each] for each in products))
    block = max(1, min(tokens // layout.tile, visits.tiles.shape[1]))
    tiles = jnp.pad(visits.tiles, ((0, 0), (0, -visits.tiles.shape[1] % block)))

    def row(arguments: tuple) -> Partial:
        vectors, bias, low, high, visits = arguments
        own = dataclasses.replace(queries, vectors=vectors, bias=bias, low=low, high=high)
        return _attend_row(layout, codes, own, visits, block, products)

    rows = (queries.vectors, queries.bias, queries.low, queries.high, visits._replace(tiles=tiles))
    return lax.map(row, rows) if on_cpu else jax.vmap(row)(rows)


def _attend_row(
    layout: Layout, codes: Array, queries: Queries, visits: Visits, block: int, products: list[ModuleType]
) -> Partial:
    keys, values = layout.record.keys, layout.record.values
    key_encoding, value_encoding = keys.format.encoding, values.format.encoding
    key_products, value_products = products
    sums = queries.vectors.sum(-1, keepdims=True)
    slots = jnp.arange(block * layout.tile, dtype=jnp.int32).reshape(block, 1, 1, layout.tile)

    def step(i: Array, so_far: Partial) -> Partial:
        tiles = lax.dynamic_slice_in_dim(visits.tiles, i * block, block)
        positions = layout.visited_positions(slots + i * slots.size, visits.skip)
        seen = is_coded(layout, positions, queries.low[:, None], queries.high[:, None])

        coded = Block(keys, codes, tiles)
        scores = key_products.scores(coded, queries.vectors)
        if (gain := key_encoding.gain(coded.scales())) is not None:
            scores = (scores + key_encoding.offset * sums) * gain[:, :, None]
        scores = jnp.where(seen, capped(scores + queries.bias[..., None], queries.softcap), MASKED)
        peak = jnp.maximum(so_far.peak, scores.max(3).max(0))
        weights = jnp.where(seen, jnp.exp(scores - peak[..., None]), 0)
        total = weights.sum(3).sum(0)

        # A stale NaN would survive a weight of zero.
        coded = Block(values, codes, tiles, layout.in_range(positions, visits.low, visits.high))
        if (gain := value_encoding.gain(coded.scales())) is not None:
            weights *= gain[:, :, None]
        weighted = value_products.weighted(coded, weights)
        if value_encoding.offset:
            weighted += value_encoding.offset * weights.sum(3).sum(0)[:, None]
        decay = jnp.exp(so_far.peak - peak)
        return Partial(so_far.weighted * decay[:, None] + weighted, so_far.total * decay + total, peak)

    heads, count = queries.bias.shape
    zeros = jnp.zeros((heads, count), jnp.float32)
    nothing = Partial(jnp.zeros((heads, values.dim, count), jnp.float32), zeros, zeros + MASKED)
    result = lax.fori_loop(0, ceil_div(visits.needed, block), step, nothing)
    return result._replace(weighted=result.weighted.swapaxes(1, 2))

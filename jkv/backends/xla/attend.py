"""Attention as a running softmax over a few tiles at a time."""

import dataclasses
import functools

import jax.numpy as jnp
from jax import Array, lax

from jkv.arrays import ceil_div
from jkv.backends.interface import Partial, Queries, Visits
from jkv.backends.scores import MASKED, Product, coded_scores, is_coded, weights_of, with_gain, with_offset
from jkv.backends.xla.tiles import load
from jkv.state.layout import Layout
from jkv.state.record import Part

# The bytes of the decoded keys, or of the scores, that one turn of the loop works on. A CPU wants them to stay in its
# caches, and a short text not to pay for many more tokens. An accelerator wants few turns.
_CPU_BYTES, _CPU_TOKENS = 2**21, 1024
_ACCELERATOR_BYTES = 2**26


def attend(layout: Layout, codes: Array, queries: Queries, visits: Visits) -> Partial:
    blocks, heads, count = queries.bias.shape
    token_bytes = 4 * heads * max(layout.spec.head_dim, count)
    per_block = (dataclasses.replace(queries, softcap=None), visits)

    def attend_block(tokens: int, block: tuple[Queries, Visits]) -> Partial:
        turn = max(1, min(tokens // layout.tile, visits.tiles.shape[1]))
        return _attend_block(layout, codes, dataclasses.replace(block[0], softcap=queries.softcap), block[1], turn)

    def one_after_another() -> Partial:
        return lax.map(functools.partial(attend_block, min(_CPU_BYTES // token_bytes, _CPU_TOKENS)), per_block)

    def side_by_side() -> Partial:
        budget = min(_ACCELERATOR_BYTES, codes.size * 4 // 32)  # temporaries must stay small beside the cache
        most = max(1, budget // (token_bytes * layout.tile))
        together = max(n for n in range(1, min(most, blocks) + 1) if blocks % n == 0)
        return lax.map(
            functools.partial(attend_block, budget // (token_bytes * together)), per_block, batch_size=together
        )

    return lax.platform_dependent(cpu=one_after_another, default=side_by_side)


def _attend_block(layout: Layout, codes: Array, queries: Queries, visits: Visits, turn: int) -> Partial:
    """Scores are `[tiles, heads, queries, tile]`, for `turn` tiles."""
    record, tile_list = layout.record, jnp.pad(visits.tiles, (0, -len(visits.tiles) % turn))
    slots = jnp.arange(turn * layout.tile, dtype=jnp.int32).reshape(turn, 1, 1, layout.tile)

    def operand(part: Part, tiles: Array, live: Array | None = None) -> tuple[Array, Array | None]:
        encoding, encoded = part.format.encoding, load(part, codes, tiles, live)
        gain = encoding.gain(encoded.scales)
        return encoding.levels(encoded, part.format.dtype, -2), None if gain is None else gain[:, :, None]

    def product(part: Part, vectors: Array, tiles: Array) -> Product:
        levels, gain = operand(part, tiles)
        with_levels = _einsum("nhqd,nhdt->nhqt", jnp.broadcast_to(vectors, (turn, *vectors.shape)), levels)
        return Product(with_levels, vectors.sum(-1, keepdims=True), gain)

    def accumulate(i: Array, so_far: Partial) -> Partial:
        tiles = lax.dynamic_slice_in_dim(tile_list, i * turn, turn)
        positions = layout.visited_positions(slots + i * slots.size, visits.skip)
        seen = is_coded(layout, positions, queries.low[:, None], queries.high[:, None])
        products = [product(part, vectors, tiles) for part, vectors in zip(record.scored, queries.vectors)]
        scores = coded_scores(layout, products, queries.bias[..., None], queries.softcap, seen)
        peak = jnp.maximum(so_far.peak, scores.max(3).max(0))
        decay, weights = jnp.exp(so_far.peak - peak), weights_of(scores, peak[..., None], seen)
        total = so_far.total * decay + weights.sum(3).sum(0)

        # A stale NaN would survive a weight of zero.
        levels, gain = operand(record.values, tiles, layout.in_range(positions, visits.low, visits.high))
        weights = with_gain(weights, gain)
        weighted = _einsum("nhdt,nhqt->nhdq", levels, weights).sum(0)
        weighted = with_offset(record.values, weighted, weights.sum(3).sum(0)[:, None])
        return Partial(so_far.weighted * decay[:, None] + weighted, total, peak)

    heads, count = queries.bias.shape
    zeros = jnp.zeros((heads, count), jnp.float32)
    nothing = Partial(jnp.zeros((heads, record.values.dim, count), jnp.float32), zeros, zeros + MASKED)
    result = lax.fori_loop(0, ceil_div(visits.needed, turn), accumulate, nothing)
    return result._replace(weighted=result.weighted.swapaxes(1, 2))


_einsum = functools.partial(jnp.einsum, precision="highest")

"""The back end in plain JAX. Attention decodes one small block of tiles at a time."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jkv.backends.interface import MASKED, Floats, Queries, Visits, Writes, capped, is_coded, write_after
from jkv.backends.partial import Partial, finish
from jkv.encodings.base import Encoded
from jkv.format import decode
from jkv.state.cache import Tokens
from jkv.state.layout import Layout, ceil_div
from jkv.state.record import Part

# Decoded elements in one block. A CPU wants them to stay in its caches; an accelerator wants few steps.
_CPU_BLOCK = 2**19
_ACCELERATOR_BLOCK = 2**21
# Tokens in one block on a CPU, so that a short text in a large cache does not pay for many more.
_CPU_TOKENS = 1024
# Slices fuse into the unpacking, as a gather does not, but each is an operation to compile.
_MOST_SLICES = 4


def unsupported(layout: Layout) -> None:
    return None


def write(layout: Layout, codes: Array, writes: Writes) -> Array:
    record = layout.record
    records = record.pack(record.keys.encode(writes.keys, writes.direction), record.values.encode(writes.values))
    lanes = (writes.start[:, None] + jnp.arange(writes.tiles.shape[1], dtype=jnp.int32)) % layout.tile
    zeros = jnp.zeros_like(lanes)
    # Every axis is indexed, in order: given less, XLA transposes the whole array around the scatter.
    corners = jnp.stack([writes.tiles, zeros, zeros, zeros, lanes], -1).reshape(-1, 5)
    columns = records.reshape(-1, 1, *records.shape[2:], 1, 1)
    axes = lax.ScatterDimensionNumbers((1, 2, 3, 4, 5), (), (0, 1, 2, 3, 4))
    return lax.scatter(codes, corners, columns, axes, mode="drop")


def read(layout: Layout, codes: Array, tiles: Array) -> Tokens:
    parts = (layout.record.keys, layout.record.values)
    return Tokens(*(decode(part.format, _load(part, codes, tiles), -2).swapaxes(-1, -2) for part in parts))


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
    per_token = codes.shape[1] * layout.record.keys.dim
    tokens = min(_CPU_BLOCK // per_token, _CPU_TOKENS) if on_cpu else _ACCELERATOR_BLOCK // per_token
    block = max(1, min(tokens // layout.tile, visits.tiles.shape[1]))
    tiles = jnp.pad(visits.tiles, ((0, 0), (0, -visits.tiles.shape[1] % block)))

    def row(arguments: tuple) -> Partial:
        vectors, bias, low, high, visits = arguments
        own = dataclasses.replace(queries, vectors=vectors, bias=bias, low=low, high=high)
        return _attend_row(layout, codes, own, visits, block)

    rows = (queries.vectors, queries.bias, queries.low, queries.high, visits._replace(tiles=tiles))
    return lax.map(row, rows) if on_cpu else jax.vmap(row)(rows)


def _load(part: Part, codes: Array, tiles: Array, live: Array | None = None) -> Encoded:
    """Unpacks tiles to `[tiles, heads, dim, tile]`, with zeros in the lanes that are not `live`."""

    zero = np.uint32(0)

    def rows(first: int, count: int) -> Array:
        sizes = (1, codes.shape[1], count, 1, codes.shape[-1])
        if len(tiles) <= _MOST_SLICES:
            pieces = [
                lax.dynamic_slice(codes, (t, zero, zero + first, zero, zero), sizes) for t in tiles.view("uint32")
            ]
            words = jnp.concatenate(pieces)[:, :, :, 0]
        else:
            corners = jnp.stack([tiles, jnp.zeros_like(tiles), jnp.full_like(tiles, first)], -1)
            axes = lax.GatherDimensionNumbers((1, 2, 3), (0, 3), (0, 1, 2))
            words = lax.gather(codes, corners, axes, sizes, mode="promise_in_bounds")
        return words if live is None else jnp.where(live, words, 0)

    return part.load(lambda field: field.unpack(rows(field.row, field.words)), lambda i: rows(i, 1)[:, :, 0])


def _attend_row(layout: Layout, codes: Array, queries: Queries, visits: Visits, block: int) -> Partial:
    keys, values = layout.record.keys, layout.record.values
    key_encoding, value_encoding = keys.format.encoding, values.format.encoding
    vectors = jnp.broadcast_to(queries.vectors, (block, *queries.vectors.shape))
    sums = queries.vectors.sum(-1, keepdims=True)
    slots = jnp.arange(block * layout.tile, dtype=jnp.int32).reshape(block, 1, 1, layout.tile)

    def step(i: Array, so_far: Partial) -> Partial:
        tiles = lax.dynamic_slice_in_dim(visits.tiles, i * block, block)
        positions = layout.visited_positions(slots + i * slots.size, visits.skip)
        seen = is_coded(layout, positions, queries.low[:, None], queries.high[:, None])

        encoded = _load(keys, codes, tiles)
        levels = key_encoding.levels(encoded, keys.format.dtype, -2)
        scores = jnp.einsum("nhqd,nhdt->nhqt", vectors, levels, precision="highest")
        if (gain := key_encoding.gain(encoded.scales)) is not None:
            scores = (scores + key_encoding.offset * sums) * gain[:, :, None]
        scores = jnp.where(seen, capped(scores + queries.bias[..., None], queries.softcap), MASKED)
        peak = jnp.maximum(so_far.peak, scores.max(3).max(0))
        weights = jnp.where(seen, jnp.exp(scores - peak[..., None]), 0)
        total = weights.sum(3).sum(0)

        # A stale NaN would survive a weight of zero.
        encoded = _load(values, codes, tiles, layout.in_range(positions, visits.low, visits.high))
        if (gain := value_encoding.gain(encoded.scales)) is not None:
            weights *= gain[:, :, None]
        levels = value_encoding.levels(encoded, values.format.dtype, -2)
        weighted = jnp.einsum("nhdt,nhqt->nhdq", levels, weights, precision="highest").sum(0)
        if value_encoding.offset:
            weighted += value_encoding.offset * weights.sum(3).sum(0)[:, None]
        decay = jnp.exp(so_far.peak - peak)
        return Partial(so_far.weighted * decay[:, None] + weighted, so_far.total * decay + total, peak)

    heads, count = queries.bias.shape
    zeros = jnp.zeros((heads, count), jnp.float32)
    nothing = Partial(jnp.zeros((heads, values.dim, count), jnp.float32), zeros, zeros + MASKED)
    result = lax.fori_loop(0, ceil_div(visits.needed, block), step, nothing)
    return result._replace(weighted=result.weighted.swapaxes(1, 2))

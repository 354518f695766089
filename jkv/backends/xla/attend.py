"""A chunk's attention. That over the codes is a running softmax over a few tiles at a time."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jkv.arrays import ceil_div, largest_divisor
from jkv.backends.floats import Queries, Unquantized, add_floats, join_floats
from jkv.backends.interface import Partial, Visible
from jkv.backends.scores import MASKED, Product, coded_scores, is_coded, weights_of, with_gain, with_offset
from jkv.backends.xla.tiles import load
from jkv.cache import exact, means
from jkv.cache.record import Part, Parts
from jkv.cache.storage import Storage
from jkv.calibration.given import Calibration
from jkv.calibration.learning import RUN

# The bytes of the decoded keys, or of the scores, that one turn of the loop works on. A CPU wants them to stay in its
# caches, and a short text not to pay for many more tokens. An accelerator wants few turns.
_CPU_BYTES, _CPU_TOKENS = 2**21, 1024
_ACCELERATOR_BYTES = 2**26


class _RowQueries(NamedTuple):
    row: Array
    vectors: Array  # [heads, queries, dim]
    calibration: Calibration | None
    ranges: tuple[Array, Array]  # [queries]
    visible: Visible  # of any of them


def attend(storage: Storage, queries: Queries, own: Sequence[Unquantized]) -> Partial:
    layout, visible = storage.layout, Visible(*(x[..., None] for x in queries.visible))
    copies = (exact.read(storage.rows, buffer) for buffer in storage.buffers)
    held = [Unquantized(tokens, visible.sees_copy(layout, slots[:, None])) for tokens, slots in copies]
    basis = layout.record.values.basis(jax.tree.map(lambda x: x[:, :, None], storage.calibration.given))
    return add_floats(_over_codes(storage, queries), queries, join_floats(layout, queries, [*held, *own]), basis)


def _over_codes(storage: Storage, queries: Queries) -> Partial:
    """In the basis of the codes."""
    layout, (batch, heads, count, dim) = storage.layout, queries.vectors.shape
    token_bytes, index = 4 * heads * max(dim, count), jnp.arange(batch, dtype=jnp.int32)
    rows = _RowQueries(index, queries.vectors, storage.calibration.given, queries.coded_ranges, queries.of_rows)

    def attend_row(tokens: int, row: _RowQueries) -> Partial:
        turn = max(1, min(tokens // layout.tile, layout.most_visits))
        return _attend_row(storage, row, queries.scale, queries.softcap, turn)

    def one_after_another() -> Partial:
        return lax.map(functools.partial(attend_row, min(_CPU_BYTES // token_bytes, _CPU_TOKENS)), rows)

    def side_by_side() -> Partial:
        # A step is bound by its turns. A prefill's do more work, and it has large temporaries of its own.
        budget = _ACCELERATOR_BYTES if count <= dim else min(_ACCELERATOR_BYTES, storage.codes.size * 4 // 128)
        together = largest_divisor(batch, budget // (token_bytes * layout.tile))
        return lax.map(functools.partial(attend_row, budget // (token_bytes * together)), rows, batch_size=together)

    return lax.platform_dependent(cpu=one_after_another, default=side_by_side)


def _attend_row(storage: Storage, queries: _RowQueries, scale: Array, softcap: Array | None, turn: int) -> Partial:
    """Scores are `[tiles, heads, queries, tile]`, for `turn` tiles."""
    layout, record, row = storage.layout, storage.layout.record, storage.rows.at(queries.row)
    (low, high), visible = (x[:, None] for x in queries.ranges), queries.visible
    skip = layout.skipped_tiles(jnp.minimum(visible.low, visible.high))
    q = queries.vectors.astype(jnp.float32) * scale
    calibration = jax.tree.map(lambda x: x[:, None], queries.calibration)
    turned, biases = zip(*(part.basis(calibration).query(part.of_key(q)) for part in record.scored))
    cells = jnp.arange(turn * layout.tile, dtype=jnp.int32).reshape(turn, 1, 1, layout.tile)

    def operand(part: Part, tiles: Array, live: Array | None = None) -> tuple[Array, Array | None]:
        encoding, encoded = part.format.encoding, load(part, storage.codes, tiles, live)
        gain = encoding.gain(encoded.scales)
        return encoding.levels(encoded, part.format.dtype, -2), None if gain is None else gain[:, :, None]

    def product(part: Part, vectors: Array, tiles: Array) -> Product:
        levels, gain = operand(part, tiles)
        with_levels = _einsum("nhqd,nhdt->nhqt", jnp.broadcast_to(vectors, (turn, *vectors.shape)), levels)
        return Product(with_levels, vectors.sum(-1, keepdims=True), gain)

    def means_of(slots: Array) -> list[tuple[Array, Parts]]:
        """For each run that a tile may reach into, which slots lie in it, and its means `[tiles, heads, dim]`."""
        count = ceil_div(layout.tile + RUN - math.gcd(layout.tile, RUN), RUN) if layout.sample_size else 0
        starts = (slots[:, 0, 0, 0] // RUN * RUN + i * RUN for i in range(count))
        return [(slots - slots % RUN == x[:, None, None, None], means.read(storage.means, row.run(x))) for x in starts]

    def accumulate(i: Array, so_far: Partial) -> Partial:
        tiles = jnp.maximum(row.visited(i * turn + jnp.arange(turn, dtype=jnp.int32), skip), 0)
        slots = layout.visited_slots(cells + i * cells.size, skip)
        seen = is_coded(layout, slots, low, high)
        products = [product(part, vectors, tiles) for part, vectors in zip(record.scored, turned)]
        bias, own_means = sum(biases[1:], biases[0])[..., None], means_of(slots)
        for is_in, each in own_means:
            bias += jnp.where(is_in, sum(_einsum("hqd,nhd->nhq", *pair)[..., None] for pair in zip(turned, each)), 0)
        scores = coded_scores(layout, products, bias, softcap, seen)
        peak = jnp.maximum(so_far.peak, scores.max(3).max(0))
        decay, weights = jnp.exp(so_far.peak - peak), weights_of(scores, peak[..., None], seen)
        total = so_far.total * decay + weights.sum(3).sum(0)

        # A stale NaN would survive a weight of zero.
        levels, gain = operand(record.values, tiles, layout.in_range(slots, visible.low, visible.high))
        factors = with_gain(weights, gain)
        weighted = _einsum("nhdt,nhqt->nhdq", levels, factors).sum(0)
        weighted = with_offset(record.values, weighted, factors.sum(3).sum(0)[:, None])
        for is_in, each in own_means * layout.spec.latent:
            weighted += _einsum("nhd,nhq->hdq", each[0], jnp.where(is_in, weights, 0).sum(3))
        return Partial(so_far.weighted * decay[:, None] + weighted, total, peak)

    heads, count = q.shape[:2]
    zeros = jnp.zeros((heads, count), jnp.float32)
    nothing = Partial(jnp.zeros((heads, record.values.dim, count), jnp.float32), zeros, zeros + MASKED)
    result = lax.fori_loop(0, ceil_div(ceil_div(visible.high, layout.tile) - skip, turn), accumulate, nothing)
    return result._replace(weighted=result.weighted.swapaxes(1, 2))


_einsum = functools.partial(jnp.einsum, precision="highest")

"""Encodes records and moves them into and out of tiles, whose leading axes stay apart: on a CPU, a reshape copies."""

import jax.numpy as jnp
from jax import Array, lax

from jkv.arrays import ceil_div, only_if, pick, unraveled
from jkv.backends import learn
from jkv.backends.interface import Call
from jkv.cache import means
from jkv.cache.layout import Layout
from jkv.cache.record import Part, Parts
from jkv.cache.storage import Storage
from jkv.calibration import learning
from jkv.encodings.base import Encoded
from jkv.spec.format import decode

# Slices fuse into the unpacking, as a gather does not, but each is an operation to compile.
_MOST_SLICES = 4


def load(part: Part, codes: Array, tiles: Array, live: Array | None = None) -> Encoded:
    """One part of some tiles, with codes `[tiles, heads, dim, tile]`. Lanes that are not `live` hold zeros."""

    def rows(first: int, count: int) -> Array:
        sizes = (*[1] * (codes.ndim - 4), codes.shape[-4], count, 1, codes.shape[-1])
        corners = _corners(codes, tiles, first, 0)
        if len(tiles) <= _MOST_SLICES:
            words = jnp.stack([lax.dynamic_slice(codes, list(corner), sizes) for corner in corners.view("uint32")])
        else:
            axes = lax.GatherDimensionNumbers(tuple(range(1, codes.ndim + 1)), (), tuple(range(codes.ndim)))
            words = lax.gather(codes, corners, axes, sizes, mode="promise_in_bounds")
        words = words.reshape(len(tiles), -1, count, codes.shape[-1])
        return words if live is None else jnp.where(live, words, 0)

    return part.load(lambda field: field.unpack(rows(field.row, field.words)), lambda row: rows(row, 1)[:, :, 0])


def read(layout: Layout, codes: Array, tiles: Array) -> Parts:
    return tuple(decode(part.format, load(part, codes, tiles), -2).swapaxes(-1, -2) for part in layout.record.parts)


def _write(storage: Storage, encoded: list[Encoded], slots: Array) -> Array:
    """The codes, with a record at each slot."""
    records = storage.layout.record.pack(encoded)
    tiles = storage.rows.all().target(slots, slots.max(1, keepdims=True))
    return lax.platform_dependent(storage, records, tiles, slots, tpu=_write_tiles, default=_write_columns)


def _write_columns(storage: Storage, records: Array, tiles: Array, slots: Array) -> Array:
    columns = records.reshape(-1, *records.shape[2:], 1, 1)
    return _scatter(storage.codes, tiles.ravel(), (slots % storage.layout.tile).ravel(), columns)


def _write_tiles(storage: Storage, records: Array, tiles: Array, slots: Array) -> Array:
    """Rewrites whole tiles, since for a scatter along its lanes a TPU's compiler may copy the cache to another layout.

    A short ring may list a tile twice. Both then get all its new records, so the order does not matter.
    """
    codes, size = storage.codes, storage.layout.tile
    count = ceil_div(slots.shape[1] - 1, size) + 1
    touched = storage.rows.all().tile(jnp.maximum(slots[:, :1], 0) // size + jnp.arange(count, dtype=jnp.int32))
    in_lane = slots[:, None] % size == jnp.arange(size, dtype=jnp.int32)[:, None]
    lands = (tiles[:, None] == touched[..., None])[:, :, None] & in_lane[:, None]  # [batch, count, lanes, tokens]
    is_new, new = lands.any(3), jnp.moveaxis(pick(records, lands.argmax(3)), 2, -1)[..., None, :]
    old = codes[tuple(unraveled(jnp.maximum(touched, 0), codes.shape[:-4]))]
    merged = jnp.where(is_new[:, :, None, None, None], new, old)
    return _scatter(codes, jnp.where(is_new.any(2), touched, -1).ravel(), 0, lax.collapse(merged, 0, 2))


def _scatter(codes: Array, tiles: Array, lanes: Array | int, blocks: Array) -> Array:
    """Puts blocks `[heads, words, 1, some lanes]` into their tiles, except where that is -1."""
    blocks = blocks.reshape(len(tiles), *[1] * (codes.ndim - 4), *blocks.shape[1:])
    axes = lax.ScatterDimensionNumbers(tuple(range(1, codes.ndim + 1)), (), tuple(range(codes.ndim)))
    return lax.scatter(codes, _corners(codes, tiles, 0, lanes), blocks, axes, mode="drop")


def _corners(codes: Array, tiles: Array, word: int, lanes: Array | int) -> Array:
    """Every axis is indexed, in order: given less, XLA transposes the whole array around a scatter."""
    zeros = jnp.zeros_like(tiles)
    return jnp.stack([*unraveled(tiles, codes.shape[:-4]), zeros, zeros + word, zeros, zeros + lanes], -1)


class Encoder:
    """For a call with a segment of one width for each row."""

    def __init__(self, storage: Storage, call: Call) -> None:
        self.call, self.learned = call, learn.learn(storage, call)
        self.tokens = storage.layout.record.rounded(call.tokens)
        self.encoded = [basis.encode(x) for basis, x in zip(self.learned.bases, self.tokens)]

    def decoded(self) -> Parts:
        return tuple(basis.decode(x) for basis, x in zip(self.learned.bases, self.encoded))

    def write(self, storage: Storage, after: Array | None = None) -> Storage:
        """It waits for `after`, a zero for each row."""
        call, learned = self.call, self.learned
        if after is not None:
            call = call.having(first=call.segments.first + after)
            learned = learned if learned.ids is None else learned._replace(ids=learned.ids + after[0])
        codes = _write(storage, call.by_segment(self.encoded), call.slots)
        storage = learn.record(storage, call, learned, self.decoded)
        return storage.finish_write(codes, call.by_segment(self.tokens), call.slots)


def complete_samples(storage: Storage, call: Call) -> Storage:
    """Gives its final mean to each run whose sample the call completes, and encodes the run's stored tokens again."""
    if (size := storage.layout.sample_size) < 2:
        return storage
    segments = call.segments
    is_due = learning.resumed(size, segments.first, segments.counts, storage.rows.counters.oldest_exact) > 0

    def run(arrays: tuple[Array, Parts]) -> tuple[Array, Parts]:
        old = storage._replace(codes=arrays[0], means=arrays[1])
        sample, back = learn.from_sample_start(old, call, size)
        new = Encoder(old, sample := sample.having(sizes=size * is_due))
        slots = jnp.where(jnp.arange(size) < back[:, None], sample.slots, -1)
        return _write(old, sample.by_segment(new.encoded), slots), means.write(old.means, *new.learned[1:])

    codes, own = only_if(is_due.any(), run, (storage.codes, storage.means))
    return storage._replace(codes=codes, means=own)

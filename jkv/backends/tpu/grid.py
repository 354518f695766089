"""How the attention kernel's work is cut into grid steps, and shared among a chip's cores."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from jkv.arrays import ceil_div, largest_divisor
from jkv.backends.interface import CHUNK
from jkv.backends.pallas import KERNEL_TILE, holds_exact_tokens
from jkv.backends.tpu.memory import LEAST_VMEM, attention_bytes
from jkv.backends.tpu.tiles import SUBLANES
from jkv.cache.layout import Layout
from jkv.spec.placement import first_device

_MOST_TILES = 16  # in a block
_BUFFER_BYTES = 4 * 2**20  # of one of the two blocks in VMEM
_SHARED_BYTES = LEAST_VMEM * 3 // 4  # that heads may fill together; the rest is for spilled registers
_SCORES = 2**17  # computed at once
_QUERIES = 256  # of a grid step, over all its heads


class Place(NamedTuple):
    """A grid step's row, and which of its groups of heads and of queries it takes."""

    row: Any
    heads: Any
    queries: Any


class Grid(NamedTuple):
    places: Place  # how many there are of each
    heads: int  # in a group
    queries: int
    tiles: int  # in a block
    cores: int

    @property
    def shape(self) -> tuple[int, int]:
        """Each core takes one run of the steps, in order, so that it can fetch ahead."""
        return self.cores, ceil_div(self.places.row * self.places.heads * self.places.queries, self.cores)

    def place(self, core: Any, step: Any) -> Place:
        """Past the end, the last one again."""
        rows, heads, queries = self.places
        index = jnp.minimum(core * self.shape[1] + step, rows * heads * queries - 1)
        return Place(lax.div(index, heads * queries), lax.rem(lax.div(index, queries), heads), lax.rem(index, queries))


def cores(layout: Layout) -> int:
    """Two on v4 and v5p."""
    return getattr(first_device(layout.placement), "num_cores", None) or 1


def grid_for(layout: Layout, batch: int, heads: int, count: int, floats: int) -> Grid:
    """For `count` queries and `floats` unquantized tokens of each head."""
    queries, sharers = min(ceil_div(count, SUBLANES) * SUBLANES, _QUERIES), cores(layout)
    tiles = _block_tiles(layout, queries)
    most = min(heads, _QUERIES // queries, heads * batch // sharers)
    fitting = sum(attention_bytes(layout, n + 1, queries, tiles, floats) <= _SHARED_BYTES for n in range(most))
    group = largest_divisor(heads, fitting)
    places = Place(batch, heads // group, ceil_div(count, queries))
    return Grid(places, group, queries, tiles, min(sharers, batch * places.heads * places.queries))


def vmem_needed(layout: Layout) -> int:
    """By a single head, in the worst call. Its floats are the exact tokens, and a chunk both exact and decoded."""
    floats = layout.exact_cells + CHUNK * (2 if layout.spec.exact else 1) if holds_exact_tokens(layout) else 0
    counts = range(SUBLANES, _QUERIES + 1, SUBLANES)
    return max(attention_bytes(layout, 1, queries, _block_tiles(layout, queries), floats) for queries in counts)


def _block_tiles(layout: Layout, queries: int) -> int:
    fitting = _BUFFER_BYTES // (4 * layout.record.words * KERNEL_TILE)
    return max(1, min(_MOST_TILES, layout.most_visits, fitting, _SCORES // queries // KERNEL_TILE))

"""The pytree of one layer, and the one description that gives its shapes, shardings and first values."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jkv.calibration import Basis, Calibration
from jkv.format import Format
from jkv.placement import Placement, sharding
from jkv.spec import CacheSpec
from jkv.state.layout import Layout
from jkv.units import size_text, table_html


class Tokens(NamedTuple):
    keys: Any
    values: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class KVCache:
    """One layer's keys and values: an immutable pytree, made by `init`, `init_paged` or `load`.

    A row holds the codes of positions below `lengths` that are kept or at least `_oldest`, and exact
    copies of the first ones and of those from `_oldest_exact` on. Everything else in the arrays is
    stale, may be NaN, and is masked by whoever reads. A row with a fault takes no writes.
    """

    _layout: Layout = dataclasses.field(metadata={"static": True})
    lengths: Array  # int32 [batch]: the tokens seen, so the next position
    _oldest: Array
    _oldest_exact: Array
    _faults: Array
    _codes: Array
    # Exact tokens are [owners, slots, heads * dim], since a TPU pads a short last axis, and bit
    # patterns, since XLA on CPU cannot update bfloat16 in place.
    _first: Tokens | None  # owned by the row, or by its first page so that a shared prefix has them
    _recent: Tokens | None  # position t lies in slot t % slots
    _calibration: Calibration | None
    _table: Array | None  # int32 [batch, pages per row]
    _writable: Array | None  # whether that page appears only once in the table

    @property
    def spec(self) -> CacheSpec:
        return self._layout.spec

    @property
    def backend(self) -> str:
        return self._layout.backend

    @property
    def placement(self) -> Placement | None:
        return self._layout.placement

    @property
    def calibration(self) -> Calibration | None:
        """Neutral if none was given; None if the keys' encoding has no use for one."""
        return self._calibration

    @property
    def key_format(self) -> Format:
        return self.spec.key_format

    @property
    def value_format(self) -> Format:
        return self.spec.value_format

    @property
    def key_bytes_per_element(self) -> float:
        return self.key_format.bytes_per_element(self._layout.record.keys.dim)

    @property
    def value_bytes_per_element(self) -> float:
        return self.value_format.bytes_per_element(self._layout.record.values.dim)

    @property
    def nbytes(self) -> int:
        return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    def __repr__(self) -> str:
        spec, facts = self.spec, [f"backend={self.backend}"]
        if self._layout.page_size:
            facts.append(f"page_size={self._layout.page_size}")
        if hasattr(self.lengths, "dtype"):  # JAX also builds caches around shardings and placeholders
            facts += [f"batch={'x'.join(map(str, self.lengths.shape))}", size_text(self.nbytes)]
        exact = f"{spec.exact}, " if spec.exact else ""
        return (
            f"KVCache({spec.retention}, heads={spec.num_kv_heads}, dim={spec.head_dim}, "
            f"keys={spec.key_format}, values={spec.value_format}, {exact}{', '.join(facts)})"
        )

    def _repr_html_(self) -> str:
        facts = vars(self.spec) | {"backend": self.backend, "lengths": self.lengths, "size": size_text(self.nbytes)}
        return table_html([["KVCache", ""], *([name, str(x)] for name, x in facts.items() if x is not None)])


def bases(cache: KVCache) -> tuple[Basis, Basis]:
    return Basis(cache.key_format, cache._calibration), Basis(cache.value_format)


@dataclasses.dataclass(frozen=True)
class Leaf:
    """An array to be. `axes` says how each axis is sharded, as in `placement.partition`."""

    shape: tuple[int, ...]
    dtype: np.dtype
    axes: str
    fill: int = 0


def describe(layout: Layout, batch: int, num_pages: int = 0, row_pages: int = 0) -> KVCache:
    """A cache with a `Leaf` for each array."""
    spec, record, heads = layout.spec, layout.record, layout.spec.num_kv_heads
    paged, int32 = layout.page_size is not None, np.dtype("int32")

    def exact(owners: int, slots: int) -> Tokens | None:
        leaves = (
            Leaf((owners, slots, heads * part.dim), np.dtype(f"u{part.format.dtype.itemsize}"), "b.h")
            for part in (record.keys, record.values)
        )
        return Tokens(*leaves) if slots else None

    counter: Any = Leaf((batch,), int32, "b")
    tiles = num_pages * layout.page_tiles if paged else batch * layout.row_tiles
    codes: Any = Leaf((tiles, heads, record.words, 1, layout.tile), int32, "bh...")
    statistics: Any = [Leaf((heads, spec.head_dim), np.dtype("float32"), "h.", fill) for fill in (0, 1, 0)]
    table: Any = Leaf((batch, row_pages), int32, "b.", -1)
    writable: Any = Leaf((batch, row_pages), np.dtype(bool), "b.")
    return KVCache(
        _layout=layout,
        lengths=counter,
        _oldest=counter,
        _oldest_exact=counter,
        _faults=counter,
        _codes=codes,
        _first=exact(num_pages if paged else batch, layout.exact.first),
        _recent=exact(batch, layout.recent_slots),
        # Present even when neutral, so that calibrated and uncalibrated caches share a trace.
        _calibration=Calibration(*statistics) if spec.key_format.encoding.rotated else None,
        _table=table if paged else None,
        _writable=writable if paged else None,
    )


def description_of(cache: KVCache) -> KVCache:
    if cache._table is None:
        return describe(cache._layout, cache.lengths.shape[-1])
    return describe(cache._layout, cache.lengths.shape[-1], num_pages(cache), cache._table.shape[-1])


def num_pages(cache: KVCache) -> int:
    return cache._codes.shape[-5] // cache._layout.page_tiles


def leaf_sharding(layout: Layout, leaf: Leaf) -> Any:
    return layout.placement and sharding(layout.placement, layout.spec.num_kv_heads, leaf.axes)


def allocate(description: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.full(leaf.shape, leaf.fill, leaf.dtype), description)


def is_cache(node: Any) -> bool:
    return isinstance(node, KVCache)

"""An abstract cache: one account of its leaves, which gives their shapes, shardings and first values."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jkv.cache.counters import calibration_fault, flag
from jkv.cache.kvcache import KVCache, Pages
from jkv.cache.layout import Layout
from jkv.cache.pages import Facts
from jkv.calibration.given import QUERY_AXES, Calibration
from jkv.calibration.noise import Noise
from jkv.calibration.state import CalibrationState
from jkv.errors import MAX_LENGTH, KVCacheError
from jkv.spec.placement import sharding

_INT, _FLOAT, _BITS = map(np.dtype, ("int32", "float32", "uint16"))


@dataclasses.dataclass(frozen=True)
class Leaf:
    """An array to be."""

    shape: tuple[int, ...]
    dtype: np.dtype
    axes: str  # how each axis is sharded, as in `placement.partition`
    fill: int = 0


@functools.lru_cache(256)
def abstract_cache(layout: Layout, batch: int, num_pages: int = 0, row_pages: int = 0) -> KVCache:
    """A cache with a `Leaf` for each array."""
    spec, heads, paged = layout.spec, layout.spec.num_kv_heads, bool(layout.page_size)

    def exact(lead: tuple[int, ...], axes: str, cells: int) -> Any:
        parts = ((heads * x.dim, np.dtype(f"u{x.format.dtype.itemsize}")) for x in layout.record.parts)
        return tuple(Leaf((*lead, cells, size), bits, f"{axes}.h") for size, bits in parts) if cells else None

    # A pool leads with an axis of 1, so a `tree.map` over rows always shows in its shape.
    tiles, axes = ((1, num_pages * layout.page_tiles), ".b") if paged else ((batch, layout.row_tiles), "b.")
    codes: Any = Leaf((*tiles, heads, layout.record.words, 1, layout.tile), _INT, f"{axes}h...")
    counter: Any = Leaf((batch,), _INT, "b")
    zeros, ones = (Leaf((batch, heads, spec.head_dim), _FLOAT, "bh.", fill) for fill in (0, 1))
    neutral: Any = (zeros, ones, zeros, (zeros,) * QUERY_AXES)
    is_rotated, learns, cells = spec.key_format.encoding.rotated, layout.sample_size > 0, layout.recent_cells
    state = CalibrationState(
        # Present even when neutral, so that caches share a trace whether or not they were given one.
        given=Calibration(*neutral) if is_rotated else None,
        is_own=counter if is_rotated else None,
        queries=Leaf((batch, cells, heads * spec.head_dim), _BITS, "b.h") if learns and cells else None,
        noise=Leaf((batch, heads, Noise.places(spec).level.stop), _FLOAT, "bh.") if layout.is_lossy else None,
    )
    # A TPU would pad a row of 16-bit numbers to 32 bits, or copy them all for a kernel.
    runs, bits = num_pages * layout.runs.page_tiles or layout.runs.row_tiles, _INT if layout.backend == "tpu" else _BITS
    means: Any = tuple(Leaf((tiles[0], runs, heads, 1, part.dim), bits, f"{axes}h..") for part in layout.record.scored)
    table = Leaf((batch, row_pages), _INT, "b.", -1)
    facts, limit = Leaf((1, len(Facts._fields), num_pages), _INT, "..b"), Leaf((batch,), _INT, "b", MAX_LENGTH)
    pages = (table, table, counter, facts, limit, counter, counter, Leaf((batch, 4), _INT, "b.", -1))
    return KVCache(
        _layout=layout,
        lengths=counter,
        _dropped=counter,
        _gapless=counter,
        _oldest=counter,
        _oldest_exact=counter,
        _faults=counter,
        _codes=codes,
        _first=exact((1, num_pages) if paged else (batch,), axes if paged else "b", layout.exact.first),
        _recent=exact((batch,), "b", cells),
        _means=means if learns else None,
        _calibration=state,
        _pages=Pages._make(pages) if paged else None,
    )


def page_counts(cache: KVCache) -> tuple[int, int]:
    """The pages in the pool and the table's width; zeros for a contiguous cache."""
    return (0, 0) if cache._pages is None else (cache._pages.facts.shape[-1], cache._pages.table.shape[-1])


def abstract_like(cache: KVCache) -> KVCache:
    """Of one layer, if the cache is a stack."""
    return abstract_cache(cache._layout, cache.lengths.shape[-1], *page_counts(cache))


def stack_shape(cache: KVCache) -> tuple[int, ...]:
    """The axes before each layer's own. Raises if a caller's `tree.map` has left leaves that fit no cache."""
    leaves = jax.tree.leaves_with_path(dataclasses.replace(cache, _probe=None))
    hint = "only the rows of a contiguous cache can be mapped over; use jkv.take, jkv.insert and jkv.convert"
    if not all(getattr(leaf, "shape", ()) and 0 not in leaf.shape for _, leaf in leaves):
        raise KVCacheError(f"a leaf of this cache is no array with a batch axis: {hint}", "cache")
    stack, wanted = cache.lengths.shape[:-1], jax.tree.leaves(abstract_like(cache))
    if len(wanted) != len(leaves):
        raise KVCacheError(f"this cache lacks some of its leaves: {hint}", "cache")
    for (path, leaf), expected in zip(leaves, wanted):
        if (leaf.shape, leaf.dtype) != (shape := stack + expected.shape, expected.dtype):
            found = f"is {leaf.dtype} {leaf.shape}, where its layout has {expected.dtype} {shape}"
            raise KVCacheError(f"the leaf {jax.tree_util.keystr(path)} of this cache {found}: {hint}", "cache")
    return stack


def axes_of(cache: KVCache) -> KVCache:
    """The cache, real or abstract, with each array's axis letters in its place."""
    stack = "." * (len(cache.lengths.shape) - 1)
    return jax.tree.map(lambda leaf: stack + leaf.axes, abstract_like(cache))


def shardings_of(cache: KVCache) -> KVCache:
    """The placed cache, real or abstract, with each array's sharding in its place."""

    def of_axes(axes: str) -> NamedSharding:
        assert cache.placement is not None
        return sharding(cache.placement, cache.spec.num_kv_heads, axes)

    return jax.tree.map(of_axes, axes_of(cache))


def allocate(leaves: KVCache, calibration: Calibration | None) -> KVCache:
    """An empty cache from an abstract one. Each row gets the calibration, and a flag if that is not usable."""
    cache = jax.tree.map(lambda leaf: jnp.full(leaf.shape, leaf.fill, leaf.dtype), leaves)
    if calibration is None:
        return cache
    copies = jax.tree.map(lambda x, own: jnp.broadcast_to(x, own.shape), calibration, cache._calibration.given)
    cache = dataclasses.replace(cache, _calibration=cache._calibration._replace(given=copies))
    return flag(cache, calibration_fault(calibration))

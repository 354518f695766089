"""The pytree of one layer."""

import dataclasses
import math
from typing import Any, NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
from jax import Array

from jkv.arrays import is_traced, on_host, standard_promotion
from jkv.cache.layout import Layout
from jkv.cache.record import Parts
from jkv.calibration.given import Calibration, neutral
from jkv.calibration.state import CalibrationState
from jkv.errors import KVCacheError
from jkv.spec.format import Format, vector_bytes
from jkv.spec.layer import CacheSpec
from jkv.spec.placement import Placement
from jkv.units import size_text, table_html


class Pages(NamedTuple):
    """What a paged cache knows of its pages. `pages.py` keeps it true."""

    table: Array  # int32 [batch, pages per row]; -1 where the row has none
    generations: Array  # that of each page when the row took hold of it; -1 until it does
    missing: Array  # int32 [batch]: the row holds the pages of its slots from here on, and so a step looks at no others
    facts: Array  # int32 [1, fields of `Facts`, pages]
    # These three are [batch], from the `Terms` of a pool's table. A plain table sets no limit, and zeros.
    limit: Array
    serial: Array
    text: Array
    exact_owner: Array  # int32 [batch, 4]: a tag of the text whose exact tokens the row has, and the oldest of them


class Counters(NamedTuple):
    """Of each row. This is the one place where positions meet slots."""

    lengths: Any
    dropped: Any
    oldest: Any
    oldest_exact: Any

    @property
    def ends(self) -> Any:
        """The next slot."""
        return self.lengths - self.dropped

    def after(self, layout: Layout, last: Array) -> "Counters":
        """Once a row has written up to the slot `last`, over the oldest of its rings. -1 is none."""
        ends = jnp.maximum(self.ends, last + 1)
        oldest_exact = jnp.maximum(self.oldest_exact, layout.oldest_exact_held(ends))
        oldest = jnp.maximum(self.oldest, layout.oldest_held(ends))
        return Counters(ends + self.dropped, self.dropped, oldest, oldest_exact)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class KVCache:
    """One layer's keys and values: an immutable pytree, made by `init`, `init_paged` or `load`.

    A token has a position in its text, and a slot in its row. The next position is `lengths`, and the next slot
    `lengths - _dropped`. A row holds the codes of the slots below that which are kept or at least `_oldest`, and exact
    copies of the first ones and of those from `_oldest_exact` on. Everything else in the arrays is stale, may be NaN,
    and is masked by whoever reads. A row with a fault takes no writes.

    Every leaf of a contiguous cache leads with the batch axis, so a `jax.tree.map` may gather or repeat its rows.
    A stack's leaves lead with the layers instead. Only the modules of `jkv.cache` touch the private fields.
    """

    _layout: Layout = dataclasses.field(metadata={"static": True})
    lengths: Array  # int32 [batch]: the tokens seen, so the next position
    _dropped: Array  # positions that have no slot; 0 in rings and pages, which find a token by its position
    _gapless: Array  # from this slot on, every head has every position
    _oldest: Array
    _oldest_exact: Array
    _faults: Array
    _codes: Array
    # Exact tokens end in [cells, heads * dim], since a TPU pads a short last axis. They are bit
    # patterns, since XLA on CPU cannot update bfloat16 in place.
    _first: Parts | None  # of each row, or of each page, so that a shared prefix has them
    _recent: Parts | None  # slot t lies in cell t % cells
    _means: Parts | None  # see `means.py`
    _calibration: CalibrationState
    _pages: Pages | None
    _owners: Array | None = None  # only in a view: see `views.py`
    _probe: Any = None  # only during `fit`: see `probes.py`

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
        """That which it was given, in arrays `[kv_heads, head_dim]`. None if the keys' encoding has no use for one.

        It is neutral if none was given, and if rows have brought different ones along: `take` a row for its own.
        If they were given different ones it raises, or under a trace is NaN.
        """
        if isinstance(self.lengths, jax.ShapeDtypeStruct):
            return jax.eval_shape(_common, self._calibration)[0]
        calibration, differs = _common(self._calibration)
        if calibration is None or is_traced(calibration):
            return jax.tree.map(lambda x: jnp.where(differs, jnp.full_like(x, jnp.nan), x), calibration)
        if on_host(differs):
            raise KVCacheError("the rows of this cache have different calibrations; take one row first", "calibration")
        # Without the zeros that fill the cache's room for axes, it is as it was given.
        return dataclasses.replace(calibration, query_axes=tuple(x for x in calibration.query_axes if on_host(x).any()))

    @property
    def key_format(self) -> Format:
        return self.spec.key_format

    @property
    def value_format(self) -> Format:
        return self.spec.value_format

    @property
    def key_bytes_per_element(self) -> float:
        return sum(vector_bytes(part.format, part.dim) for part in self._layout.record.scored) / self.spec.head_dim

    @property
    def value_bytes_per_element(self) -> float:
        """Zero for a latent, whose values are stored as part of its keys."""
        return 0.0 if self.spec.latent else self.value_format.bytes_per_element(self._layout.record.values.dim)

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
        values = f"the first {self._layout.record.values.dim} of each key" if spec.latent else spec.value_format
        return (
            f"KVCache({spec.retention}, heads={spec.num_kv_heads}, dim={spec.head_dim}, "
            f"keys={spec.key_format}, values={values}, {exact}{', '.join(facts)})"
        )

    def _repr_html_(self) -> str:
        facts = vars(self.spec) | {"backend": self.backend, "lengths": self.lengths, "size": size_text(self.nbytes)}
        return table_html([["KVCache", ""], *([name, str(x)] for name, x in facts.items() if x is not None)])


@jax.jit
@standard_promotion
def _common(state: CalibrationState) -> tuple[Calibration | None, Array]:
    """The first row's, and whether another was given another. A sum, since an explicit axis cannot be indexed."""
    if (calibration := state.given) is None:
        return None, jnp.bool_(False)
    first = jax.tree.map(lambda x: jnp.where(jnp.arange(x.shape[-3])[:, None, None] == 0, x, 0).sum(-3), calibration)
    pairs = zip(jax.tree.leaves(calibration), jax.tree.leaves(first))
    differs = jnp.array([(abs(each - x[..., None, :, :]) > 0).any() for each, x in pairs], bool).any()
    is_own = differs & ~state.is_fixed.any()
    return jax.tree.map(lambda x, y: jnp.where(is_own, x, y), neutral(), first), differs & ~is_own


def layout_of(cache: KVCache) -> Layout:
    return cache._layout


def counters_of(cache: KVCache) -> Counters:
    return Counters(cache.lengths, cache._dropped, cache._oldest, cache._oldest_exact)


def ends_of(cache: KVCache) -> Array:
    """Each row's next slot."""
    return counters_of(cache).ends


def calibration_state(cache: KVCache) -> CalibrationState:
    return cache._calibration


def means_of(cache: KVCache) -> Parts:
    return cache._means or ()


def lenient(cache: KVCache) -> KVCache:
    """For measuring a format, however bad it is."""
    return dataclasses.replace(cache, _layout=dataclasses.replace(cache._layout, is_strict=not cache._layout.is_lossy))


def table_of(cache: KVCache) -> Any:
    """None unless the cache is paged."""
    return cache._pages and cache._pages.table


def is_cache(node: object) -> TypeGuard[KVCache]:
    return isinstance(node, KVCache)

"""Empty caches like a caller's, in other formats."""

import contextlib
from collections.abc import Sequence

import jax
import numpy as np

from jkv.arrays import is_traced, on_host
from jkv.cache import views
from jkv.cache.kvcache import KVCache, layout_of, table_of
from jkv.cache.leaves import blueprint, page_counts
from jkv.cache.trees import Tree, tree_of
from jkv.create.empty import choose_layout, create
from jkv.errors import KVCacheError
from jkv.paging.tables import set_pages
from jkv.spec.calibration import Calibration
from jkv.spec.layer import CacheSpec


def empty_tree(caches: object) -> Tree:
    tree = tree_of(caches)
    if not tree.caches:
        raise KVCacheError("there is no cache in caches", "caches")
    for name, cache in tree.caches.items():
        if isinstance(cache.lengths, jax.Array) and not is_traced(cache) and on_host(cache.lengths).any():
            raise KVCacheError(f"layer {name} holds tokens; pass empty caches", "caches")
    return tree


def emptied_like(
    cache: KVCache, spec: CacheSpec, calibrations: Sequence[Calibration | None] = (), *, abstract: bool = False
) -> KVCache:
    """With the rows, pages, placement and stacking of `cache`, and with one calibration for each layer, or none.

    It keeps the back end where that can run the spec. An `abstract` one has only the shapes of its arrays.
    """
    old, (*stack, batch) = layout_of(cache), cache.lengths.shape
    layout = choose_layout(spec, "xla", old.placement, old.page_size)
    with contextlib.suppress(KVCacheError):
        layout = choose_layout(spec, old.asked_for, old.placement, old.page_size)
    leaves = blueprint(layout, batch, *page_counts(cache))
    if abstract:
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((*stack, *leaf.shape), leaf.dtype), leaves)
    layers = []
    for place, calibration in zip(np.ndindex(*stack), [*calibrations] or [None] * int(np.prod(stack))):
        layers.append(create(leaves, calibration))
        if isinstance(table := table_of(cache), jax.Array):
            layers[-1] = set_pages(layers[-1], table[place])
    return views.stack(layers, tuple(stack))

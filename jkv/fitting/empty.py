"""Empty caches like a caller's, in other formats."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jkv.arrays import is_traced, on_host
from jkv.calibration import Calibration
from jkv.errors import KVCacheError
from jkv.operations.create import checked_layout, create
from jkv.operations.trees import Tree, tree_of
from jkv.paging.tables import set_pages
from jkv.spec import CacheSpec
from jkv.state.cache import KVCache
from jkv.state.description import describe, page_counts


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
    old, (*stack, batch) = cache._layout, cache.lengths.shape
    layout = checked_layout(spec, "xla", old.placement, old.page_size)
    with contextlib.suppress(KVCacheError):
        layout = checked_layout(spec, old.asked_for, old.placement, old.page_size)
    description = describe(layout, batch, *page_counts(cache))
    if abstract:
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((*stack, *leaf.shape), leaf.dtype), description)
    layers = []
    for place, calibration in zip(np.ndindex(*stack), [*calibrations] or [None] * int(np.prod(stack))):
        layers.append(create(description, calibration))
        if cache._pages is not None and isinstance(cache._pages.table, jax.Array):
            layers[-1] = set_pages(layers[-1], cache._pages.table[place])
    return stacked(layers, tuple(stack))


def stacked(layers: list[Any], stack: tuple[int, ...]) -> Any:
    return jax.tree.map(lambda *xs: jnp.stack(xs).reshape(*stack, *xs[0].shape), *layers) if stack else layers[0]

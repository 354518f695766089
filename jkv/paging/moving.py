"""Taking pages out of a pool, still encoded, and putting them into another."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jkv.arrays import is_traced, standard_promotion
from jkv.errors import KVCacheError, expect_type, integer
from jkv.inputs import Numbers, integers
from jkv.operations.sharded import batch_axes, per_shard
from jkv.operations.trees import Caches, Tree, tree_of
from jkv.saving.pages import PageFormat
from jkv.saving.validation import within
from jkv.state import contents
from jkv.state.cache import KVCache
from jkv.state.contents import Contents
from jkv.state.description import axes_of, page_counts


def export_pages(caches: object, pages: Numbers, *, label: str = "") -> list[bytes]:
    """Copies pages to the host, still encoded.

    Args:
        caches: A paged cache, or a pytree of them that share a table.
        pages: Page ids. With several batch shards, they count through the whole pool, one shard after another.
        label: Stored with the pages, for `import_pages` to compare. Name the model in it.

    Returns:
        One payload for each page, which holds that page of every layer.
    """
    expect_type("label", label, str, "a string")
    layers = paged_tree(caches).caches
    format = PageFormat(layers)
    return [format.write([page_of(cache, page) for cache in layers.values()], label) for page in _ids(pages, layers)]


def import_pages(caches: Caches, pages: Numbers, payloads: Sequence[bytes], *, label: str = "") -> Caches:
    """Puts exported pages into a pool, after validating all of them. Then `set_pages` can start rows on them.

    Args:
        caches: Paged caches with the names, specs, page size and calibrations of those that were exported.
        pages: The page that each payload goes to, counted as in `export_pages`. Rows that list one lose it.
        payloads: From `export_pages`.
        label: Must equal that of the export.

    Returns:
        A copy of the caches, with the pages.
    """
    tree = paged_tree(caches)
    ids, format, validated = _ids(pages, tree.caches), PageFormat(tree.caches), {}
    if not isinstance(payloads, list | tuple) or not len(payloads) == len(ids) == len(set(ids)):
        raise KVCacheError(f"payloads must be a list with one for each of {len(ids)} different pages", "payloads")
    for index, (page, payload) in enumerate(zip(ids, payloads)):
        with within(f"payload {index}"):
            validated[page] = format.read(payload, label)
    return tree.rebuilt(with_pages(jax.tree.map(jnp.copy, list(tree.caches.values())), validated))


def paged_tree(caches: object) -> Tree:
    tree = tree_of(caches)
    if not tree.caches or any(cache._pages is None for cache in tree.caches.values()):
        raise KVCacheError("this needs caches with pages; make them with init_paged", "caches")
    if is_traced(caches) or not all(isinstance(cache.lengths, Array) for cache in tree.caches.values()):
        raise KVCacheError("this runs on the host, and needs concrete caches", "caches")
    return tree


def _ids(pages: Numbers, layers: dict[str, KVCache]) -> list[int]:
    count = min(page_counts(cache)[0] for cache in layers.values())
    ids = [] if isinstance(pages, Sequence) and not pages else integers("pages", pages, ("pages",)).tolist()
    return [integer("pages", page, 0, count - 1) for page in ids]


def with_pages(layers: list[KVCache], pages: dict[int, list[Contents]]) -> list[KVCache]:
    """It donates the layers."""
    for page, each in pages.items():
        layers = [_with_page(cache, np.int32(page), own) for cache, own in zip(layers, each)]
    return layers


_AXES = Contents._make(["h", ".h", ""])


@jax.jit
@standard_promotion
def page_of(cache: KVCache, page: int) -> Contents:
    def local(cache: KVCache, page: Array) -> Contents:
        found, axes = contents.of_page(cache, _own(cache, page)), batch_axes(cache._layout)
        return lax.psum(found, axes) if axes else found

    return _each_layer(cache, lambda one: per_shard(one._layout, local, (axes_of(one), ""), _AXES)(one, page))


@functools.partial(jax.jit, donate_argnums=0)
@standard_promotion
def _with_page(cache: KVCache, page: Array, new: Contents) -> KVCache:
    def local(cache: KVCache, page: Array, new: Contents) -> KVCache:
        return contents.with_page(cache, _own(cache, page), new)

    def put(one: KVCache, new: Contents) -> KVCache:
        return per_shard(one._layout, local, (axes_of(one), "", _AXES), axes_of(one))(one, page, new)

    return _each_layer(cache, put, new)


def _each_layer(cache: KVCache, function: Callable[..., Any], *arguments: Any) -> Any:
    for _ in cache.lengths.shape[:-1]:
        function = jax.vmap(function)
    return function(cache, *arguments)


def _own(cache: KVCache, page: Array) -> Array:
    """The id within this batch shard, or -1."""
    count, axes = page_counts(cache)[0], batch_axes(cache._layout)
    page = page - (lax.axis_index(axes) * count if axes else 0)
    return jnp.where((page >= 0) & (page < count), page, -1).astype(jnp.int32)

"""Taking pages out of a pool, still encoded, and putting them into another."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jkv.arrays import standard_promotion
from jkv.cache.contents import Contents, read_page, write_page
from jkv.cache.kvcache import KVCache, layout_of
from jkv.cache.leaves import axes_of, page_counts
from jkv.cache.sharding import batch_axes, per_shard
from jkv.cache.trees import Caches
from jkv.cache.views import each_layer
from jkv.errors import KVCacheError, expect_type, integer
from jkv.inputs import integers
from jkv.paging.tables import ByRetention, by_retention, of_retention, paged_tree
from jkv.saving.pages import PageFormat
from jkv.saving.validation import within
from jkv.spec.retention import Retention

Payloads = Sequence[bytes] | Mapping[Retention, Sequence[bytes]]


def export_pages(caches: object, pages: ByRetention, *, label: str = "") -> Any:
    """Copies pages to the host, still encoded.

    Args:
        caches: A paged cache, or a pytree of them.
        pages: Page ids. With several batch shards, they count through the whole pool, one shard after another.
            Layers of different retentions need a mapping from retention to ids.
        label: Stored with the pages, for `import_pages` to compare. Name the model in it.

    Returns:
        A list of bytes, with a payload for each page that holds it in every layer. For a mapping, a mapping of lists.
    """
    expect_type("label", label, str, "a string")
    payloads = {}
    for retention, layers, ids in _selected(caches, pages):
        format = PageFormat(layers)
        payloads[retention] = [format.write([page_of(cache, page) for cache in layers.values()], label) for page in ids]
    return payloads if isinstance(pages, Mapping) else payloads.popitem()[1]


def import_pages(caches: Caches, pages: ByRetention, payloads: Payloads, *, label: str = "") -> Caches:
    """Puts exported pages into a pool, after validating all of them. Then `set_pages` can start rows on them.

    Args:
        caches: Paged caches with the names, specs, page size and calibrations of those that were exported.
        pages: The page that each payload goes to, given as in `export_pages`. Rows that list one lose it.
        payloads: From `export_pages`.
        label: Must equal that of the export.

    Returns:
        A copy of the caches, with the pages.
    """
    tree = paged_tree(caches)
    filled: dict[str, KVCache] = {}
    for retention, layers, ids in _selected(caches, pages):
        own, format, validated = of_retention("payloads", payloads, retention), PageFormat(layers), {}
        if not isinstance(own, list | tuple) or not len(own) == len(ids) == len(set(ids)):
            raise KVCacheError(f"payloads must be a list with one for each of {len(ids)} different pages", "payloads")
        for index, (page, payload) in enumerate(zip(ids, own)):
            with within(f"payload {index}"):
                validated[page, 0] = format.read(payload, label)
        filled |= fill_pages({name: jax.tree.map(jnp.copy, cache) for name, cache in layers.items()}, validated)
    return tree.rebuilt(filled[name] for name in tree.caches)


def _selected(caches: object, pages: ByRetention) -> Iterator[tuple[Retention, dict[str, KVCache], list[int]]]:
    """Each retention, with its layers and its page ids."""
    groups = by_retention(caches)
    if len(groups) > 1 and not isinstance(pages, Mapping):
        raise KVCacheError(f"each of {list(groups)} has its own page ids; pass a mapping by retention", "pages")
    for retention, layers in groups.items():
        own, count = of_retention("pages", pages, retention), min(page_counts(cache)[0] for cache in layers.values())
        ids = [] if isinstance(own, Sequence) and not own else integers("pages", own, ("pages",)).tolist()
        yield retention, layers, [integer("pages", page, 0, count - 1) for page in ids]


def fill_pages(layers: dict[str, KVCache], pages: dict[tuple[int, int], list[Contents]]) -> dict[str, KVCache]:
    """The contents go by page and stamp. It donates the layers."""
    # A list such as `[cache] * 2` holds one cache twice, which can be donated only once.
    owners = {id(cache): name for name, cache in layers.items()}
    caches = [cache if owners[id(cache)] == name else jax.tree.map(jnp.copy, cache) for name, cache in layers.items()]
    for place, each in pages.items():
        caches = [_write_page(cache, *np.array(place, np.int32), own) for cache, own in zip(caches, each)]
    return dict(zip(layers, caches))


_AXES = Contents._make(["h", ".h", "", "h"])


@jax.jit
@standard_promotion
def page_of(cache: KVCache, page: int, stamp: int = 0) -> Contents:
    def local(cache: KVCache, page: Array, stamp: Array) -> Contents:
        found, axes = read_page(cache, _own(cache, page), stamp), batch_axes(layout_of(cache))
        return lax.psum(found, axes) if axes else found

    def get(one: KVCache) -> Contents:
        return per_shard(layout_of(one), local, (axes_of(one), "", ""), _AXES)(one, page, jnp.int32(stamp))

    return each_layer(cache, get)


@functools.partial(jax.jit, donate_argnums=0)
@standard_promotion
def _write_page(cache: KVCache, page: Array, stamp: Array, new: Contents) -> KVCache:
    def local(cache: KVCache, page: Array, stamp: Array, new: Contents) -> KVCache:
        return write_page(cache, _own(cache, page), stamp, new)

    def put(one: KVCache, new: Contents) -> KVCache:
        return per_shard(layout_of(one), local, (axes_of(one), "", "", _AXES), axes_of(one))(one, page, stamp, new)

    return each_layer(cache, put, new)


def _own(cache: KVCache, page: Array) -> Array:
    """The id within this batch shard, or -1."""
    count, axes = page_counts(cache)[0], batch_axes(layout_of(cache))
    page = page - (lax.axis_index(axes) * count if axes else 0)
    return jnp.where((page >= 0) & (page < count), page, -1).astype(jnp.int32)

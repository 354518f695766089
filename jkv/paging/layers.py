"""A model's paged layers. Those of one retention share a table, and so their page ids."""

import collections
from collections.abc import Mapping
from typing import Any

from jax import Array

from jkv.arrays import is_traced
from jkv.cache.kvcache import KVCache, table_of
from jkv.cache.leaves import page_counts
from jkv.cache.table import Table
from jkv.cache.trees import Tree, tree_of
from jkv.errors import KVCacheError
from jkv.inputs import Numbers
from jkv.spec.placement import batch_shards
from jkv.spec.retention import Retention

# One array for all the layers, or one for each retention.
ByRetention = Numbers | Table | Mapping[Retention, Numbers | Table]


def paged_tree(caches: object) -> Tree:
    tree = tree_of(caches)
    if not tree.caches:
        raise KVCacheError("this needs caches with pages; make them with init_paged", "caches")
    for name, cache in tree.caches.items():
        if table_of(cache) is None:
            raise KVCacheError(f"layer {name} has no pages; make it with init_paged, or leave it out", "caches")
    return tree


def by_retention(caches: object) -> dict[Retention, dict[str, KVCache]]:
    """The named layers of each retention, for work on the host."""
    groups: dict[Retention, dict[str, KVCache]] = collections.defaultdict(dict)
    for name, cache in paged_tree(caches).caches.items():
        if is_traced(cache) or not isinstance(cache.lengths, Array):
            raise KVCacheError("this runs on the host, and needs concrete caches", "caches")
        groups[cache.spec.retention][name] = cache
    return groups


def shard_pages(cache: KVCache) -> int:
    return page_counts(cache)[0] // batch_shards(cache.placement)


def of_retention(field: str, value: Any, retention: Retention) -> Any:
    """A retention's entry, or the value itself if it is no mapping."""
    if isinstance(value, Mapping) and retention not in value:
        raise KVCacheError(f"{field} has no entry for {retention}", field)
    return value[retention] if isinstance(value, Mapping) else value

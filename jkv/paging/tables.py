"""Paged caches on the device. Column `i` of a table is the page for positions from `i * page_size`."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
from jax import Array

from jkv.arrays import ceil_div, is_traced, standard_promotion
from jkv.cache import probes
from jkv.cache.contents import copy_last_pages
from jkv.cache.faults import raise_if_concrete
from jkv.cache.kvcache import KVCache, layout_of, table_of
from jkv.cache.layers import assign_to_layers, kind_of
from jkv.cache.leaves import abstract_cache, axes_of, page_counts
from jkv.cache.sharding import per_shard
from jkv.cache.table import Table
from jkv.cache.trees import Caches, Tree, tree_of
from jkv.calibration.state import Wanted
from jkv.create.empty import choose_layout, create, divisible
from jkv.errors import KVCacheError, integer
from jkv.inputs import Numbers, integers
from jkv.spec.layer import CacheSpec
from jkv.spec.placement import Placement, batch_shards
from jkv.spec.retention import Retention
from jkv.step.call import check_rows

# One array for all the layers, or one for each retention.
ByRetention = Numbers | Table | Mapping[Retention, Numbers | Table]


def init_paged(
    spec: CacheSpec,
    batch_size: int,
    *,
    num_pages: int,
    page_size: int = 128,
    max_length: int | None = None,
    backend: str = "auto",
    calibration: Wanted = None,
    placement: Placement | None = None,
) -> KVCache:
    """An empty cache for one layer, whose rows share a pool of pages. No row has a page until `set_pages`.

    Args:
        spec: What the layer stores, and how.
        batch_size: The number of rows.
        num_pages: The pages in the pool. Each batch shard has an equal share of them, numbered from 0.
        page_size: The tokens in a page.
        max_length: The longest text that the table of a `Window` or `Chunked` cache covers at first.
            By default, that is as many tokens as the shard's pages hold.
        backend: As in `init`.
        calibration: As in `init`. A pool calibrates itself only if `page_size` is a multiple of 128.
        placement: As in `init`.

    Returns:
        The cache.
    """
    page_size = integer("page_size", page_size, 1)
    layout = choose_layout(spec, backend, placement, page_size).calibrating(calibration is not False)
    pages = divisible("num_pages", num_pages, placement)
    held = pages // batch_shards(placement) * page_size
    longest = held if max_length is None else integer("max_length", max_length, 1)
    row_pages = ceil_div(longest if layout.is_ring else layout.span, page_size)
    return create(abstract_cache(layout, divisible("batch_size", batch_size, placement), pages, row_pages), calibration)


@standard_promotion
def set_pages(
    caches: Caches, table: ByRetention, lengths: Numbers | None = None, *, rows: Numbers | None = None
) -> Caches:
    """Gives rows their pages. A row that gets the length 0 starts afresh, and loses its flag.

    Give it all of a model's layers at once, and it checks the table once for all that have the same retention.

    Args:
        caches: A paged cache, a stack, or a pytree of them. Any recurrent state stays as it is.
        table: A pool's table, which also has the lengths and the copies that are due. Or plain integers
            `[lines, pages per row]`, with -1 for no page. Ids that a row does not come to need are ignored.
            Layers of different retentions may get different tables, as a mapping from retention to table.
        lengths: Integers `[lines]`: how many tokens the pages hold already. A plain table needs them, unless its rows
            are empty.
        rows: Integers `[lines]`: the row for each line, or -1 for none. The other rows stay as they are, and cost
            nothing. By default there is a line for each row, in order. As `[batch shards, lines of each]`, every
            shard gets only its own lines.

    Returns:
        The caches. It is a fault if the pages do not hold a row's tokens.
    """
    if probes.are_in(caches):
        return probes.edit(caches, lambda bare: set_pages(bare, table, lengths, rows=rows))
    tree = paged_tree(caches)
    rows = check_rows(next(iter(tree.caches.values())), rows, "lines")
    lines = tree.rows if rows is None else rows.size
    kinds = collections.defaultdict(list)
    for name, cache in tree.caches.items():
        kinds[kind_of(cache) or name].append(name)
    firsts = (tree.caches[names[0]] for names in kinds.values())
    tables = [_checked(of_retention("table", table, cache.spec.retention), cache, lines) for cache in firsts]
    lengths = None if lengths is None else integers("lengths", lengths, (lines,))
    if not lines:
        return caches
    results: dict[str, tuple[KVCache, Array]] = {}
    for names, own in zip(kinds.values(), tables):
        results |= dict(zip(names, zip(*_set_pages([tree.caches[name] for name in names], own, lengths, rows))))
    updated, faults = zip(*(results[name] for name in tree.caches))
    raise_if_concrete(tree.caches, faults)
    return tree.rebuilt(updated)


def _checked(table: Table | Numbers, cache: KVCache, lines: int) -> Table | Array:
    if not isinstance(table, Table):
        return integers("table", table, (lines, "pages per row"))
    if table.page_size != (size := layout_of(cache).page_size) or table.num_pages > shard_pages(cache):
        raise KVCacheError(
            f"the pool has {table.num_pages} pages of {table.page_size} tokens, and a shard of the cache has "
            f"{shard_pages(cache)} of {size}; PagePools(caches) takes both from the caches",
            "page_size" if table.page_size != size else "num_pages",
        )
    return dataclasses.replace(table, ids=integers("table", table.ids, (lines, "pages per row")))


@jax.jit
def _set_pages(
    layers: list[KVCache], table: Table | Array, lengths: Array | None, rows: Array | None
) -> tuple[list[KVCache], list[Array]]:
    axes, lines = list(map(axes_of, layers)), "b" if rows is None or rows.ndim == 2 else ""
    run = per_shard(layout_of(layers[0]), assign_to_layers, (axes, *[lines] * 3), (axes, [x.lengths for x in axes]))
    return run(layers, table, lengths, rows)


@standard_promotion
def copy_pages(caches: Caches, pages: ByRetention) -> Caches:
    """Copy-on-write: gives rows their own copy of the page that their next token goes in.

    It is for plain tables, and comes before `set_pages`. A pool's table brings its own copies.

    Args:
        caches: A paged cache, a stack, or a pytree of them.
        pages: Integers `[batch]`: each row's new page, or -1 to leave the row alone.
            Like a table, it may be a mapping by retention.

    Returns:
        The caches.
    """
    if probes.are_in(caches):
        return probes.edit(caches, lambda bare: copy_pages(bare, pages))
    tree = paged_tree(caches)
    own = (of_retention("pages", pages, cache.spec.retention) for cache in tree.caches.values())
    targets = [integers("pages", each, (tree.rows,)) for each in own]
    updated, faults = zip(*map(_copy_pages, tree.caches.values(), targets))
    raise_if_concrete(tree.caches, faults)
    return tree.rebuilt(updated)


@jax.jit
def _copy_pages(cache: KVCache, targets: Array) -> tuple[KVCache, Array]:
    axes = axes_of(cache)
    return per_shard(layout_of(cache), copy_last_pages, (axes, "b"), (axes, axes.lengths))(cache, targets)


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

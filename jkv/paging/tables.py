"""Paged caches on the device. Column `i` of a table is the page for positions from `i * page_size`."""

import collections
import dataclasses

import jax
from jax import Array

from jkv.arrays import ceil_div, standard_promotion
from jkv.cache import probes
from jkv.cache.contents import copy_last_pages
from jkv.cache.faults import raise_if_concrete
from jkv.cache.kvcache import KVCache, layout_of
from jkv.cache.layers import assign_to_layers, kind_of
from jkv.cache.leaves import axes_of, blueprint
from jkv.cache.sharding import per_shard
from jkv.cache.table import Table
from jkv.cache.trees import Caches
from jkv.cache.watch import Wanted
from jkv.create.empty import choose_layout, create, divisible
from jkv.errors import KVCacheError, integer
from jkv.inputs import Numbers, integers
from jkv.paging.layers import ByRetention, of_retention, paged_tree, shard_pages
from jkv.spec.layer import CacheSpec
from jkv.spec.placement import Placement, batch_shards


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
        calibration: From `calibrate` or `fit`. A pool learns none, since a page must mean the same to every request.
        placement: As in `init`.

    Returns:
        The cache.
    """
    page_size = integer("page_size", page_size, 1)
    layout = choose_layout(spec, backend, placement, page_size)
    pages = divisible("num_pages", num_pages, placement)
    longest = (
        pages // batch_shards(placement) * page_size if max_length is None else integer("max_length", max_length, 1)
    )
    row_pages = ceil_div(longest if layout.is_ring else layout.span, page_size)
    return create(blueprint(layout, divisible("batch_size", batch_size, placement), pages, row_pages), calibration)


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
            nothing. By default there is a line for each row, in order.

    Returns:
        The caches. It is a fault if the pages do not hold a row's tokens.
    """
    if probes.are_in(caches):
        return probes.edit(caches, lambda bare: set_pages(bare, table, lengths, rows=rows))
    tree = paged_tree(caches)
    rows = None if rows is None else integers("rows", rows, ("lines",))
    lines = tree.rows if rows is None else len(rows)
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
    axes, lines = list(map(axes_of, layers)), "b" if rows is None else ""
    outputs = axes, [own.lengths for own in axes]
    return per_shard(layout_of(layers[0]), assign_to_layers, (axes, lines, lines, ""), outputs)(
        layers, table, lengths, rows
    )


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
    targets = [
        integers("pages", of_retention("pages", pages, c.spec.retention), (tree.rows,)) for c in tree.caches.values()
    ]
    updated, faults = zip(*map(_copy_pages, tree.caches.values(), targets))
    raise_if_concrete(tree.caches, faults)
    return tree.rebuilt(updated)


@jax.jit
def _copy_pages(cache: KVCache, targets: Array) -> tuple[KVCache, Array]:
    axes = axes_of(cache)
    return per_shard(layout_of(cache), copy_last_pages, (axes, "b"), (axes, axes.lengths))(cache, targets)

"""Paged caches on the device. Column `i` of a table is the page for positions from `i * page_size`."""

import jax
from jax import Array

from jkv.arrays import ceil_div, standard_promotion
from jkv.cache import probes, remap
from jkv.cache.faults import raise_if_concrete
from jkv.cache.kvcache import KVCache, layout_of
from jkv.cache.leaves import axes_of, blueprint, blueprint_of
from jkv.cache.sharding import per_shard
from jkv.cache.trees import Caches, Tree
from jkv.cache.views import each_layer
from jkv.cache.watch import Wanted
from jkv.create.empty import choose_layout, create, divisible
from jkv.errors import integer
from jkv.inputs import Numbers, Shape, integers
from jkv.paging.layers import ByRetention, of_retention, paged_tree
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


def _per_layer(field: str, value: ByRetention, tree: Tree, shape: Shape) -> list[Array]:
    return [integers(field, of_retention(field, value, cache.spec.retention), shape) for cache in tree.caches.values()]


@standard_promotion
def set_pages(caches: Caches, table: ByRetention, lengths: Numbers | None = None) -> Caches:
    """Gives the rows their pages.

    Args:
        caches: A paged cache, a stack, or a pytree of them. Any recurrent state stays as it is.
        table: Integers `[batch, pages per row]`, with -1 where a row has no page. Layers of different retentions
            may get different tables, as a mapping from retention to table.
        lengths: Integers `[batch]`, to start rows on pages that are already filled. A row whose length or newest page
            changes drops its recent exact tokens, which belonged to another text.

    Returns:
        The caches. It is a fault if a page was never filled with tokens that its row needs.
    """
    if probes.are_in(caches):
        return probes.edit(caches, lambda bare: set_pages(bare, table, lengths))
    tree = paged_tree(caches)
    tables = _per_layer("table", table, tree, (tree.rows, "pages per row"))
    lengths = None if lengths is None else integers("lengths", lengths, (tree.rows,))
    updated, faults = zip(*(_set_pages(cache, own, lengths) for cache, own in zip(tree.caches.values(), tables)))
    raise_if_concrete(tree.caches, faults)
    return tree.rebuilt(updated)


@jax.jit
def _set_pages(cache: KVCache, table: Array, lengths: Array | None) -> tuple[KVCache, Array]:
    axes = axes_of(blueprint_of(cache))
    run = per_shard(layout_of(cache), remap.assign_pages, (axes, "b", "b"), (axes, "b"))
    return each_layer(cache, lambda one: run(one, table, one.lengths if lengths is None else lengths))


@standard_promotion
def copy_pages(caches: Caches, pages: ByRetention) -> Caches:
    """Copy-on-write: gives rows their own copy of the page that their next token goes in. Call it before `set_pages`.

    Args:
        caches: A paged cache, a stack, or a pytree of them.
        pages: Integers `[batch]`: each row's new page, as `PagePool.reserve` returns it, or -1 to leave the row alone.
            Like a table, it may be a mapping by retention.

    Returns:
        The caches.
    """
    if probes.are_in(caches):
        return probes.edit(caches, lambda bare: copy_pages(bare, pages))
    tree = paged_tree(caches)
    targets = _per_layer("pages", pages, tree, (tree.rows,))
    updated, faults = zip(*map(_copy_pages, tree.caches.values(), targets))
    raise_if_concrete(tree.caches, faults)
    return tree.rebuilt(updated)


@jax.jit
def _copy_pages(cache: KVCache, targets: Array) -> tuple[KVCache, Array]:
    axes = axes_of(cache)
    return per_shard(layout_of(cache), remap.copy_last_pages, (axes, "b"), (axes, axes.lengths))(cache, targets)

"""What caches cost, to the byte, worked out from the description that `init` allocates from."""

import bisect
import collections
import dataclasses
import html
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jkv.errors import MAX_LENGTH, KVCacheError, expect_type, integer
from jkv.format import Format, vector_bytes
from jkv.operations.create import checked_layout, divisible
from jkv.placement import Placement, batch_shards, head_axes, shards
from jkv.retention import Full
from jkv.spec import CacheSpec
from jkv.state.cache import KVCache, describe, is_cache, leaf_sharding, num_pages
from jkv.state.layout import Layout, ceil_div
from jkv.units import parse_bytes, size_text, table_html, table_text


def kv_bytes_for(format: Format, shape: Sequence[int]) -> int:
    """The bytes of an array of vectors in `format`. The last axis of `shape` is the head dim."""
    expect_type("format", format, Format, "a Format")
    expect_type("shape", shape, tuple | list, "a tuple of sizes")
    if not shape:
        raise KVCacheError("shape must end in the head dim, got ()", "shape")
    return math.prod(integer("shape", n, 0, 2**63) for n in shape[:-1]) * vector_bytes(format, shape[-1])


@dataclasses.dataclass(frozen=True)
class _Layer:
    layout: Layout
    batch: int
    pages: int = 0
    row_pages: int = 0

    def nbytes(self, *, per_device: bool = False) -> int:
        total = 0
        for leaf in jax.tree.leaves(describe(self.layout, self.batch, self.pages, self.row_pages)):
            sharding = per_device and leaf_sharding(self.layout, leaf)
            total += math.prod(sharding.shard_shape(leaf.shape) if sharding else leaf.shape) * leaf.dtype.itemsize
        return total

    def columns(self) -> tuple[int, ...]:
        """Bytes of keys, of values, in all, and of the same tokens unencoded."""
        layout, parts = self.layout, (self.layout.record.keys, self.layout.record.values)
        tokens = self.pages * (layout.page_size or 0) or self.batch * (layout.keep + layout.spec.retention.span)
        vectors = tokens * layout.spec.num_kv_heads
        stored = (kv_bytes_for(part.format, (vectors, part.dim)) for part in parts)
        return *stored, self.nbytes(), sum(vectors * part.dim * part.format.dtype.itemsize for part in parts)

    def holding(self, tokens: int) -> "_Layer":
        """With room in each row for a text of this length."""
        layout = self.layout
        if not layout.is_ring:
            layout = dataclasses.replace(layout, spec=dataclasses.replace(layout.spec, retention=Full(tokens)))
        if layout.page_size is None:
            return _Layer(layout, self.batch)
        row_pages = ceil_div(tokens, layout.page_size)
        held = ceil_div(layout.keep, layout.page_size) + ceil_div(layout.span, layout.page_size) + 1
        return _Layer(layout, self.batch, self.batch * min(row_pages, held), row_pages)

    def with_rows(self, rows: int) -> "_Layer":
        """A pool of pages grows in proportion."""
        split = batch_shards(self.layout.placement)
        return dataclasses.replace(self, batch=rows, pages=ceil_div(self.pages * rows, self.batch * split) * split)


@dataclasses.dataclass(frozen=True, repr=False)
class MemoryPlan:
    """The memory of a model's caches. It prints as a table; budgets are bytes on each device."""

    _layers: tuple[_Layer, ...]

    @property
    def total_bytes(self) -> int:
        """The sum of every leaf's `nbytes`."""
        return sum(layer.nbytes() for layer in self._layers)

    @property
    def bytes_per_device(self) -> int:
        return sum(layer.nbytes(per_device=True) for layer in self._layers)

    @property
    def logical_bytes(self) -> int:
        """What the same tokens would take unencoded."""
        return sum(layer.columns()[-1] for layer in self._layers)

    def max_tokens(self, budget: int | str) -> int:
        """The largest capacity of the `Full` layers that fits: 0 if none does, 2**31 - 2**20 at most."""
        return self._largest(budget, MAX_LENGTH, _Layer.holding)

    def max_rows(self, budget: int | str) -> int:
        """The largest batch size that fits."""
        step = math.lcm(*(batch_shards(layer.layout.placement) for layer in self._layers))
        return step * self._largest(budget, MAX_LENGTH // step, lambda layer, n: layer.with_rows(n * step))

    def _largest(self, budget: int | str, most: int, resize: Callable[[_Layer, int], _Layer]) -> int:
        budget = parse_bytes(budget) if isinstance(budget, str) else budget
        budget = integer(
            "budget", int(budget) if isinstance(budget, float) and 0 <= budget < 2**63 else budget, 0, 2**63
        )
        kinds = collections.Counter(self._layers)

        def nbytes(n: int) -> int:
            return sum(resize(layer, n).nbytes(per_device=True) * count for layer, count in kinds.items())

        return bisect.bisect(range(1, most + 1), budget, key=nbytes)

    def _rows(self) -> list[list[str]]:
        def sizes(layers: Sequence[_Layer]) -> list[str]:
            keys, values, total, logical = map(sum, zip(*(layer.columns() for layer in layers)))
            return [*map(size_text, (keys, values, total - keys - values, total)), f"{total / logical:.3f}"]

        rows = [["layers", "retention", "formats", "keys", "values", "overhead", "total", "of logical"]]
        for layer, count in collections.Counter(self._layers).items():
            spec = layer.layout.spec
            formats = " / ".join(map(str, dict.fromkeys((spec.key_format, spec.value_format))))
            rows.append([str(count), str(spec.retention), formats, *sizes([layer] * count)])
        return [*rows, [str(len(self._layers)), "in all", "", *sizes(self._layers)]]

    def _notes(self) -> list[str]:
        notes = []
        for layout in (layer.layout for layer in self._layers):
            if placement := layout.placement:
                heads = layout.spec.num_kv_heads
                notes.append(f"{size_text(self.bytes_per_device)} on each of {placement.mesh.size} devices")
                if (copies := shards(placement, placement.heads) // shards(placement, head_axes(placement, heads))) > 1:
                    notes.append(f"{heads} KV heads do not split over {placement.heads}: replicated {copies} times")
        return list(dict.fromkeys(notes))

    def __repr__(self) -> str:
        return "\n".join([table_text(self._rows(), left=3), *self._notes()])

    def _repr_html_(self) -> str:
        return table_html(self._rows()) + "".join(f"<p>{html.escape(note)}</p>" for note in self._notes())


def plan(
    specs_or_caches: Any, batch_size: int | None = None, *, backend: str = "auto", placement: Placement | None = None
) -> MemoryPlan:
    """Plans a pytree of specs, as `init` would make them, or of caches, real or from `eval_shape`.

    Caches keep their own back end, placement and batch size, unless another is given.
    """
    layers: list[_Layer] = []
    for node in jax.tree.leaves(specs_or_caches, is_leaf=is_cache):
        expect_type("specs_or_caches", node, CacheSpec | KVCache, "specs or caches")
        if isinstance(node, CacheSpec):
            if batch_size is None:
                raise KVCacheError("planning a CacheSpec needs a batch_size", "batch_size")
            layout = checked_layout(node, backend, placement)
            layers.append(_Layer(layout, divisible("batch_size", batch_size, placement)))
            continue
        *stack, batch = node.lengths.shape
        layout = node._layout
        if backend != "auto" or placement is not None:
            chosen = node.backend if backend == "auto" else backend
            layout = checked_layout(node.spec, chosen, placement or node.placement, layout.page_size)
        batch = divisible("batch_size", batch if batch_size is None else batch_size, layout.placement)
        pages = (
            ()
            if node._table is None
            else (divisible("num_pages", num_pages(node), layout.placement), node._table.shape[-1])
        )
        layers += [_Layer(layout, batch, *pages)] * math.prod(stack)
    if not layers:
        raise KVCacheError("there is nothing to plan: no spec and no cache", "specs_or_caches")
    return MemoryPlan(tuple(layers))

"""What caches cost, to the byte, worked out from the description that `init` allocates from."""

import bisect
import collections
import dataclasses
import html
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jkv.arrays import ceil_div
from jkv.cache.kvcache import KVCache, is_cache, layout_of
from jkv.cache.layout import Layout
from jkv.cache.leaves import abstract_cache, page_counts, shardings_of, stack_shape
from jkv.cache.trees import is_state, tree_of
from jkv.create.empty import choose_layout, divisible
from jkv.errors import MAX_LENGTH, KVCacheError, expect_type, integer
from jkv.spec.format import Format, vector_bytes
from jkv.spec.layer import CacheSpec
from jkv.spec.placement import Placement, batch_shards, head_axes, shards
from jkv.spec.retention import Full
from jkv.units import parse_bytes, size_text, table_html, table_text


def kv_bytes_for(format: Format, shape: Sequence[int]) -> int:
    """The bytes that an array of vectors takes, scales included.

    Args:
        format: How the vectors are stored.
        shape: The array's shape, whose last axis is the head dim.
    """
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

    @property
    def row_step(self) -> int:
        return batch_shards(self.layout.placement)

    def nbytes(self, *, per_device: bool = False) -> int:
        description = abstract_cache(self.layout, self.batch, self.pages, self.row_pages)
        if not (per_device and self.layout.placement):
            return description.nbytes
        pairs = zip(jax.tree.leaves(description), jax.tree.leaves(shardings_of(description)))
        return sum(math.prod(sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf, sharding in pairs)

    def columns(self) -> tuple[int, ...]:
        """Bytes of keys, of values, in all, and of the same tokens unencoded."""
        layout, record = self.layout, self.layout.record
        tokens = self.pages * layout.page_size or self.batch * (layout.keep + layout.spec.retention.span)
        vectors = tokens * layout.spec.num_kv_heads
        stored = [kv_bytes_for(part.format, (vectors, part.dim)) for part in record.parts]
        keys = sum(stored[: len(record.scored)])
        logical = (part.dim * part.format.dtype.itemsize for part in record.parts)
        return keys, sum(stored) - keys, self.nbytes(), vectors * sum(logical)

    def labels(self) -> list[str]:
        spec = self.layout.spec
        formats = " / ".join(map(str, dict.fromkeys((spec.key_format, spec.value_format))))
        return [str(spec.retention), f"{formats}, latent" if spec.latent else formats]

    def holding(self, tokens: int) -> "_Layer":
        """With room in each row for a text of this length."""
        layout = self.layout
        if not layout.is_ring:
            layout = dataclasses.replace(layout, spec=dataclasses.replace(layout.spec, retention=Full(tokens)))
        if not layout.page_size:
            return _Layer(layout, self.batch)
        row_pages = ceil_div(tokens, layout.page_size)
        held = ceil_div(layout.keep, layout.page_size) + ceil_div(layout.span, layout.page_size) + 1
        return _Layer(layout, self.batch, self.batch * min(row_pages, held), row_pages)

    def with_rows(self, rows: int) -> "_Layer":
        """A pool of pages grows in proportion."""
        split = self.row_step
        return dataclasses.replace(self, batch=rows, pages=ceil_div(self.pages * rows, self.batch * split) * split)


@dataclasses.dataclass(frozen=True)
class _State:
    """Recurrent state, which grows with the rows and not with the text."""

    batch: int
    row_bytes: int
    shards: int
    row_step: int

    def nbytes(self, *, per_device: bool = False) -> int:
        return self.batch * self.row_bytes // (self.shards if per_device else 1)

    def columns(self) -> tuple[int, ...]:
        return 0, 0, self.nbytes(), self.nbytes()

    def labels(self) -> list[str]:
        return ["recurrent state", ""]

    def holding(self, tokens: int) -> "_State":
        return self

    def with_rows(self, rows: int) -> "_State":
        return dataclasses.replace(self, batch=rows)


@dataclasses.dataclass(frozen=True, repr=False)
class MemoryPlan:
    """The memory of a model's caches. It prints as a table; budgets are bytes on each device."""

    _layers: tuple[_Layer | _State, ...]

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
        return self._largest(budget, MAX_LENGTH, lambda layer, n: layer.holding(n))

    def max_rows(self, budget: int | str) -> int:
        """The largest batch size that fits."""
        step = math.lcm(*(layer.row_step for layer in self._layers))
        return step * self._largest(budget, MAX_LENGTH // step, lambda layer, n: layer.with_rows(n * step))

    def _largest(self, budget: int | str, most: int, resize: Callable[[Any, int], Any]) -> int:
        budget = parse_bytes(budget) if isinstance(budget, str) else budget
        budget = int(budget) if isinstance(budget, float) and 0 <= budget < 2**63 else budget
        budget = integer("budget", budget, 0, 2**63)
        kinds = collections.Counter(self._layers)

        def nbytes(n: int) -> int:
            return sum(resize(layer, n).nbytes(per_device=True) * count for layer, count in kinds.items())

        return bisect.bisect(range(1, most + 1), budget, key=nbytes)

    def _rows(self) -> list[list[str]]:
        def sizes(layers: Sequence[_Layer | _State]) -> list[str]:
            keys, values, total, logical = map(sum, zip(*(layer.columns() for layer in layers)))
            return [*map(size_text, (keys, values, total - keys - values, total)), f"{total / max(logical, 1):.3f}"]

        rows = [["layers", "retention", "formats", "keys", "values", "overhead", "total", "of logical"]]
        for layer, count in collections.Counter(self._layers).items():
            rows.append([str(count), *layer.labels(), *sizes([layer] * count)])
        return [*rows, [str(len(self._layers)), "in all", "", *sizes(self._layers)]]

    def _notes(self) -> list[str]:
        notes = []
        for layout in (layer.layout for layer in self._layers if isinstance(layer, _Layer)):
            if layout.spec.latent:
                notes.append("a latent is stored once, and counted under keys")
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
    specs_or_caches: object, batch_size: int | None = None, *, backend: str = "auto", placement: Placement | None = None
) -> MemoryPlan:
    """What a model's caches take, to the byte, without allocating them.

    Args:
        specs_or_caches: A pytree of specs, or of caches that are real or from `jax.eval_shape`. It may also hold
            recurrent state: arrays, real or abstract, that lead with the batch axis.
        batch_size: The number of rows. Caches keep their own unless it is given.
        backend: As in `init`. Caches keep their own unless it is named.
        placement: As in `init`. Caches keep their own unless it is given.

    Returns:
        The plan, which prints as a table.
    """
    nodes, layers = jax.tree.leaves(specs_or_caches, is_leaf=is_cache), []
    for node in (node for node in nodes if not is_state(node)):
        expect_type("specs_or_caches", node, CacheSpec | KVCache, "specs or caches, with any recurrent state")
        layers += (_of_cache if is_cache(node) else _of_spec)(node, batch_size, backend, placement)
    if not layers:
        raise KVCacheError("there is nothing to plan: no spec and no cache", "specs_or_caches")
    caches = [node for node in nodes if is_cache(node)]
    if len(caches) == sum(not is_state(node) for node in nodes):
        tree_of(specs_or_caches)  # refuses an array that does not lead with their batch axis
    states = [_of_state(node, caches, batch_size) for node in nodes if is_state(node)]
    return MemoryPlan((*layers, *states))


def _of_spec(spec: Any, batch_size: int | None, backend: str, placement: Placement | None) -> list[_Layer]:
    if batch_size is None:
        raise KVCacheError("planning a CacheSpec needs a batch_size", "batch_size")
    return [_Layer(choose_layout(spec, backend, placement), divisible("batch_size", batch_size, placement))]


def _of_cache(cache: Any, batch_size: int | None, backend: str, placement: Placement | None) -> list[_Layer]:
    stack, layout, (pages, row_pages) = stack_shape(cache), layout_of(cache), page_counts(cache)
    if backend != "auto" or placement is not None:
        chosen = layout.asked_for if backend == "auto" else backend
        other = choose_layout(cache.spec, chosen, placement or cache.placement, layout.page_size)
        layout = other.calibrating(layout.calibrates)
    batch = divisible("batch_size", cache.lengths.shape[-1] if batch_size is None else batch_size, layout.placement)
    layer = _Layer(layout, batch, pages and divisible("num_pages", pages, layout.placement), row_pages)
    return [layer] * math.prod(stack)


def _of_state(array: Any, caches: list[KVCache], batch_size: int | None) -> _State:
    shape, sharding = array.shape, getattr(array, "sharding", None)
    stacked = (cache.lengths.ndim - 1 for cache in caches if cache.lengths.shape == shape[: cache.lengths.ndim])
    axis, local = next(stacked, 0), sharding.shard_shape(shape) if sharding else shape
    row_bytes = math.prod(shape[:axis] + shape[axis + 1 :]) * jax.dtypes.canonicalize_dtype(array.dtype).itemsize
    splits = [size // max(own, 1) or 1 for size, own in zip(shape, local)]
    return _State(shape[axis] if batch_size is None else int(batch_size), row_bytes, math.prod(splits), splits[axis])

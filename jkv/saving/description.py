"""What a file says of its caches, and the tensors that follow from it."""

import dataclasses
import json
from typing import Any

import jax
import numpy as np

from jkv.calibration import Calibration
from jkv.errors import KVCacheError
from jkv.saving.container import Tensor
from jkv.spec import CacheSpec
from jkv.state.cache import is_cache
from jkv.state.record import Part, record_of

VERSION = 1
CHECKSUMS = "checksums"
STATISTICS = tuple(field.name for field in dataclasses.fields(Calibration))


@dataclasses.dataclass(frozen=True)
class Layer:
    """One saved cache: its spec, and each row's counters as in `KVCache`."""

    name: str
    spec: CacheSpec
    lengths: list[int]
    oldest: list[int]
    oldest_exact: list[int]

    @property
    def parts(self) -> dict[str, Part]:
        record = record_of(self.spec)
        return {"keys": record.keys, "values": record.values}

    def coded(self, row: int) -> tuple[range, range]:
        """The positions that a row holds: kept ones, and the others."""
        keep, length = self.spec.retention.keep, self.lengths[row]
        return range(min(keep, length)), range(max(keep, self.oldest[row]), length)

    def exact(self, row: int) -> list[range]:
        """Those of them that also have exact copies."""
        if (exact := self.spec.exact) is None:
            return []
        recent = max(exact.first, self.oldest_exact[row]) if exact.recent else self.lengths[row]
        first = [range(run.start, min(run.stop, exact.first)) for run in self.coded(row)]
        return first + [range(max(run.start, recent), run.stop) for run in self.coded(row)]

    def tensors(self) -> dict[str, Tensor]:
        """Under names that follow the layer's index and a dot. Rows follow each other along the token axis."""
        rows, heads = range(len(self.lengths)), self.spec.num_kv_heads
        coded, exact = (sum(len(run) for row in rows for run in runs(row)) for runs in (self.coded, self.exact))
        tensors = {}
        for side, part in self.parts.items():
            tensors[f"{side}.codes"] = Tensor(np.dtype("uint32"), (heads, part.rows.stop - part.rows.start, coded))
            if part.scales:
                tensors[f"{side}.scales"] = Tensor(np.dtype("uint16"), (heads, len(part.scales), coded))
            if self.spec.exact:
                tensors[f"{side}.exact"] = Tensor(part.format.dtype, (heads, exact, part.dim))
        if self.spec.key_format.encoding.rotated:
            statistic = Tensor(np.dtype("float32"), (heads, self.spec.head_dim))
            tensors |= {f"calibration.{name}": statistic for name in STATISTICS}
        return tensors


@dataclasses.dataclass(frozen=True)
class Description:
    """`tree` is the pytree with each layer's index in its place; None if it has to come from `like`."""

    layers: list[Layer]
    tree: Any
    metadata: dict[str, Any]

    def tensors(self) -> dict[str, Tensor]:
        return {f"{i}.{name}": t for i, layer in enumerate(self.layers) for name, t in layer.tensors().items()}

    def to_json(self) -> str:
        try:
            lossless = (
                isinstance(self.metadata, dict)
                and json.loads(json.dumps(self.metadata, allow_nan=False)) == self.metadata
            )
        except (TypeError, ValueError, RecursionError):
            lossless = False
        if not lossless:
            raise KVCacheError(
                "metadata must be a dict that JSON keeps as it is: string keys, and values that are strings, "
                f"finite numbers, booleans, None, lists or such dicts; got {self.metadata!r:.80}",
                "metadata",
            )
        layers = [vars(layer) | {"spec": _spec_json(layer.spec)} for layer in self.layers]
        return json.dumps({"layers": layers, "tree": _tree_json(self.tree), "metadata": self.metadata})


def _spec_json(spec: CacheSpec) -> dict[str, Any]:
    def tagged(value: Any) -> dict[str, Any]:
        return {"kind": type(value).__name__, **vars(value)}

    formats = {"key_format": spec.key_format, "value_format": spec.value_format}
    return (
        vars(spec)
        | {name: {"dtype": f.dtype.name, "encoding": tagged(f.encoding)} for name, f in formats.items()}
        | {"retention": tagged(spec.retention), "exact": spec.exact and vars(spec.exact)}
    )


def _tree_json(node: Any) -> Any:
    if isinstance(node, dict):
        return {"dict": {key: _tree_json(child) for key, child in node.items()}}
    return {type(node).__name__: list(map(_tree_json, node))} if isinstance(node, list | tuple) else node


def plain_tree(caches: Any) -> Any:
    """The `Description.tree` of some caches."""

    def is_plain(node: Any) -> bool:
        if type(node) is dict:
            return all(type(key) is str and is_plain(child) for key, child in node.items())
        if type(node) in (list, tuple):
            return all(map(is_plain, node))
        return node is None or (is_cache(node) and node.lengths.ndim == 1)

    structure: Any = jax.tree.structure(caches, is_leaf=is_cache)
    return jax.tree.unflatten(structure, range(structure.num_leaves)) if is_plain(caches) else None

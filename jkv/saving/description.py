"""What a file says of its caches, and the tensors that follow from it."""

import dataclasses
import json
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jkv.arrays import ceil_div
from jkv.cache.kvcache import is_cache
from jkv.cache.record import Part, record_of
from jkv.cache.trees import is_state
from jkv.calibration.given import Calibration, statistics
from jkv.calibration.learning import RUN
from jkv.calibration.noise import Noise
from jkv.encodings import ENCODINGS, RotatedInt
from jkv.errors import KVCacheError, one_of
from jkv.saving import migration
from jkv.saving.container import DTYPES, Tensor
from jkv.saving.registry import encoding_json
from jkv.spec.format import Format
from jkv.spec.layer import CacheSpec, value_dim_of
from jkv.spec.retention import RETENTIONS

VERSIONS = (1, 2, 3, 4)
CHECKSUMS = "checksums"
_BITS = np.dtype("uint16")
_NEW_ENCODINGS = (RotatedInt(5), RotatedInt(6))


@dataclasses.dataclass(frozen=True)
class Layer:
    """One saved cache: its spec, and each row's counters as in `KVCache`. Its `lengths` count slots."""

    name: str
    spec: CacheSpec
    lengths: list[int]
    oldest: list[int]
    oldest_exact: list[int]
    query_axes: int = 0  # how many its calibration has
    row_calibrations: bool = False  # whether each row has its own
    gaps: list[list[int]] | None = None  # if a row has dropped tokens: how many each has, and its first gapless slot
    own_calibrations: list[int] | None = None  # 1 for each row whose calibration came with its text, if any did
    uncalibrated: bool = False  # whether it was made with `calibration=False`
    # Whether it has these tensors. They are left out if they are all zeros.
    means: bool = False
    hints: bool = False
    noise: bool = False
    # Only in version 3. See `migration.py`.
    policies: list[int] | None = None
    queries: bool = False

    @property
    def parts(self) -> dict[str, Part]:
        return {part.name: part for part in record_of(self.spec).parts}

    @property
    def counters(self) -> tuple[list[int], ...]:
        zeros = [0] * len(self.lengths)
        gaps = map(list, zip(*self.gaps)) if self.gaps else (zeros, zeros)
        return self.lengths, self.oldest, self.oldest_exact, self.own_calibrations or zeros, *gaps

    @property
    def version(self) -> int:
        """The oldest file version that can hold it."""
        encodings = [part.format.encoding for part in self.parts.values()]
        is_new = any(type(each) not in ENCODINGS.values() or each in _NEW_ENCODINGS for each in encodings)
        if self.own_calibrations or self.uncalibrated or self.means or self.hints or self.noise:
            return 4
        if self.row_calibrations or self.policies or self.gaps:
            return 3
        return 2 if is_new or self.spec.latent or self.query_axes else 1

    def to_json(self) -> dict[str, Any]:
        members = vars(self) | {"spec": spec_json(self.spec)}
        return {name: x for name, x in members.items() if x or name not in LATER_FIELDS}

    def coded(self, row: int) -> tuple[range, range]:
        """The slots that a row holds: kept ones, and the others."""
        keep, length = self.spec.retention.keep, self.lengths[row]
        return range(min(keep, length)), range(max(keep, self.oldest[row]), length)

    def exact(self, row: int) -> list[range]:
        """Those of them that also have exact copies."""
        if (exact := self.spec.exact) is None:
            return []
        recent = max(exact.first, self.oldest_exact[row]) if exact.recent else self.lengths[row]
        first = [range(run.start, min(run.stop, exact.first)) for run in self.coded(row)]
        return first + [range(max(run.start, recent), run.stop) for run in self.coded(row)]

    def runs(self, row: int) -> list[range]:
        """The runs that those lie in."""
        kept, others = (range(x.start // RUN, ceil_div(x.stop, RUN) if x else 0) for x in self.coded(row))
        return [kept, range(max(others.start, kept.stop), others.stop)]

    def recent(self, row: int) -> range:
        """The slots whose queries a row may remember."""
        return range(max(self.oldest[row], self.oldest_exact[row]), self.lengths[row])

    def tensors(self) -> dict[str, Tensor]:
        """Under names that follow the layer's index and a dot. Rows follow each other along the token axis."""
        rows, heads, dim = range(len(self.lengths)), self.spec.num_kv_heads, self.spec.head_dim
        kinds = self.coded, self.exact, self.runs
        coded, exact, runs = (sum(len(x) for row in rows for x in of(row)) for of in kinds)
        tensors = {}
        for side, part in self.parts.items():
            tensors[f"{side}.codes"] = Tensor(np.dtype("uint32"), (heads, part.rows.stop - part.rows.start, coded))
            if part.scales:
                tensors[f"{side}.scales"] = Tensor(_BITS, (heads, len(part.scales), coded))
            if self.spec.exact:
                tensors[f"{side}.exact"] = Tensor(part.format.dtype, (heads, exact, part.dim))
            if self.means and part.start is not None:
                tensors[f"{side}.means"] = Tensor(_BITS, (heads, runs, part.dim))
        if self.hints:
            tensors["queries.exact"] = Tensor(_BITS, (heads, sum(len(self.recent(row)) for row in rows), dim))
        if self.spec.key_format.encoding.rotated:
            each: Any = Tensor(np.dtype("float32"), (heads, *[len(rows)] * self.row_calibrations, dim))
            named = statistics(Calibration(each, each, each, (each,) * self.query_axes))
            tensors |= {f"calibration.{name}": each for name in named}
        if self.noise:
            size = Noise.places(self.spec).level.stop
            tensors["estimate.noise"] = Tensor(np.dtype("float32"), (heads, len(rows), size))
        return tensors | migration.tensors(self)


# Of a layer, with their values in the files that lack them.
LATER_FIELDS = {x.name: x.default for x in dataclasses.fields(Layer) if x.default is not dataclasses.MISSING}


@dataclasses.dataclass(frozen=True)
class State:
    """A saved plain array: a hybrid model's recurrent state."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    version: ClassVar[int] = 2

    @classmethod
    def of(cls, name: str, array: Any) -> "State":
        dtype = one_of(f"the dtype of layer {name}", jax.dtypes.canonicalize_dtype(array.dtype).name, DTYPES)
        return cls(name, jnp.dtype(dtype), tuple(array.shape))

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"dtype": self.dtype.name}

    def tensors(self) -> dict[str, Tensor]:
        return {"state": Tensor(self.dtype, self.shape)}


@dataclasses.dataclass(frozen=True)
class Description:
    """`tree` is the pytree with each layer's index in its place; None if it has to come from `like`."""

    layers: list[Layer | State]
    tree: Any
    metadata: dict[str, Any]

    def tensors(self) -> dict[str, Tensor]:
        return {f"{i}.{name}": t for i, layer in enumerate(self.layers) for name, t in layer.tensors().items()}

    def to_json(self) -> str:
        try:
            copy = json.loads(json.dumps(self.metadata, allow_nan=False))
            lossless = isinstance(self.metadata, dict) and copy == self.metadata
        except (TypeError, ValueError, RecursionError):
            lossless = False
        if not lossless:
            raise KVCacheError(
                "metadata must be a dict that JSON keeps as it is: string keys, and values that are strings, "
                f"finite numbers, booleans, None, lists or such dicts; got {self.metadata!r:.80}",
                "metadata",
            )
        layers = [layer.to_json() for layer in self.layers]
        return json.dumps({"layers": layers, "tree": _tree_json(self.tree), "metadata": self.metadata})


def is_statistic(name: str) -> bool:
    """Whether a layer's tensor holds what rows know of their tokens, and not the tokens."""
    return name.startswith(("calibration.", "estimate.", "watch."))


def spec_json(spec: CacheSpec) -> dict[str, Any]:
    def of_format(format: Format, dim: int) -> dict[str, Any]:
        return {"dtype": format.dtype.name, "encoding": encoding_json(format, dim)}

    retention = next(name for name, kind in RETENTIONS.items() if isinstance(spec.retention, kind))
    if type(spec.retention) is not RETENTIONS[retention]:
        raise KVCacheError(f"a subclass of {retention} cannot be saved", "retention")
    members = vars(spec) | {
        "key_format": of_format(spec.key_format, spec.head_dim),
        "value_format": of_format(spec.value_format, value_dim_of(spec)),
        "retention": {"kind": retention, **vars(spec.retention)},
        "exact": spec.exact and {"first": spec.exact.first, "recent": spec.exact.recent},
    }
    return {name: value for name, value in members.items() if name != "latent" or value}  # version 1 has no such field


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
        return node is None or is_state(node) or (is_cache(node) and node.lengths.ndim == 1)

    structure: Any = jax.tree.structure(caches, is_leaf=is_cache)
    return jax.tree.unflatten(structure, range(structure.num_leaves)) if is_plain(caches) else None

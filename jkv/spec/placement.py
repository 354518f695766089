"""Where a cache lives on a device mesh."""

import dataclasses
import math
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jkv.errors import KVCacheError, expect_type, freeze

Axes = str | tuple[str, ...] | None


@dataclasses.dataclass(frozen=True)
class Placement:
    """Shards a cache's rows over the mesh axes `batch` and its KV heads over `heads`.

    Heads are split over as many leading axes of `heads` as divide them, and replicated over the rest.
    """

    mesh: Mesh
    batch: Axes = None
    heads: Axes = None

    def __post_init__(self) -> None:
        expect_type("mesh", self.mesh, Mesh, "a jax.sharding.Mesh")
        for field in ("batch", "heads"):
            value = getattr(self, field)
            expect_type(field, value, str | tuple | list | None, "an axis name or a tuple of them")
            axes = names(value)
            if unknown := [name for name in axes if name not in self.mesh.axis_names]:
                raise KVCacheError(f"{field}: {unknown} is not among the axes {self.mesh.axis_names}", field)
            freeze(self, **{field: axes[0] if len(axes) == 1 else axes or None})
        used = names(self.batch) + names(self.heads)
        if len(set(used)) < len(used):
            raise KVCacheError(f"a mesh axis can be used only once, got {used}", "heads")


def names(axes: Axes) -> tuple[str, ...]:
    return (axes,) if isinstance(axes, str) else tuple(axes or ())


def shards(placement: Placement, axes: Axes) -> int:
    return math.prod(placement.mesh.shape[name] for name in names(axes))


def first_device(placement: Placement | None) -> Any:
    return jax.devices()[0] if placement is None else placement.mesh.devices.flat[0]


def batch_shards(placement: Placement | None) -> int:
    return 1 if placement is None else shards(placement, placement.batch)


def head_axes(placement: Placement, heads: int) -> tuple[str, ...]:
    """The axes that this many heads are split over."""
    axes = names(placement.heads)
    while heads % shards(placement, axes):
        axes = axes[:-1]
    return axes


def partition(placement: Placement, heads: int, axes: str) -> PartitionSpec:
    """For an array with one letter an axis: `b` is split as rows are, `h` as heads, `.` not at all."""
    choices = {"b": placement.batch, "h": head_axes(placement, heads) or None, ".": None}
    return jax.P(*(choices[axis] for axis in axes))


def sharding(placement: Placement, heads: int, axes: str) -> NamedSharding:
    return NamedSharding(placement.mesh, partition(placement, heads, axes))

"""Which tokens a query sees: one at p sees t <= p if `t >= first_visible(p)` or `t < keep`."""

import dataclasses
from typing import ClassVar, TypeVar

import numpy as np
from jax import Array

from jkv.arrays import div
from jkv.errors import freeze, integer

# The rules about positions serve the host and the device alike.
Integers = TypeVar("Integers", int, np.ndarray, Array)


def at_least(x: Integers, least: int) -> Integers:
    return max(x, least) if isinstance(x, int) else x.clip(least)


class _Sortable:
    """JAX sorts a dict's keys, and tables for `set_pages` go into `jit` as a dict by retention."""

    def __lt__(self, other: object) -> bool:
        return repr(self) < repr(other)


@dataclasses.dataclass(frozen=True)
class Full(_Sortable):
    """Every earlier token, up to `capacity` of them."""

    capacity: int
    keep: ClassVar[int] = 0

    def __post_init__(self) -> None:
        freeze(self, capacity=integer("capacity", self.capacity, 1))

    @property
    def span(self) -> int:
        return self.capacity

    def first_visible(self, position: Integers) -> Integers:
        return position * 0


@dataclasses.dataclass(frozen=True)
class Window(_Sortable):
    """The newest `size` tokens, the query's own included, and the first `keep` of the text."""

    size: int
    keep: int = 0

    def __post_init__(self) -> None:
        freeze(self, size=integer("size", self.size, 1), keep=integer("keep", self.keep))

    @property
    def span(self) -> int:
        return self.size

    def first_visible(self, position: Integers) -> Integers:
        return at_least(position - self.size + 1, 0)


@dataclasses.dataclass(frozen=True)
class Chunked(_Sortable):
    """The earlier tokens of the query's own block of `size`."""

    size: int
    keep: ClassVar[int] = 0

    def __post_init__(self) -> None:
        freeze(self, size=integer("size", self.size, 1))

    @property
    def span(self) -> int:
        return self.size

    def first_visible(self, position: Integers) -> Integers:
        return div(at_least(position, 0), self.size) * self.size


# Each has `span`, the most tokens that a query sees beyond the kept ones, and `first_visible`.
Retention = Full | Window | Chunked

# Saved files name a retention by its key here.
RETENTIONS: dict[str, type[Retention]] = {kind.__name__: kind for kind in (Full, Window, Chunked)}

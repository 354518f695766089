"""The engine's KV pool: its size and its formats."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jkv.arrays import ceil_div
from jkv.cache.kvcache import KVCache
from jkv.errors import MAX_LENGTH
from jkv.fitting.fitted import Fitted
from jkv.paging.tables import init_paged
from jkv.planning import plan
from jkv.spec.layer import CacheSpec
from jkv.spec.placement import Placement

# Each row has exact tokens, a calibration and a table in every layer, so the engine's thousands would crowd out pages.
_MOST_ROWS, _ROWS_SHARE = 256, 0.05


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Pool:
    """With the names that the engine asks a pool for."""

    caches: list[KVCache]
    size: int = dataclasses.field(metadata={"static": True})
    kv_sharding = None

    @property
    def mem_usage(self) -> float:
        return sum(cache.nbytes for cache in self.caches) / 2**30

    def replace_buffer(self, caches: Sequence[KVCache]) -> None:
        self.caches = list(caches)


@dataclasses.dataclass(frozen=True)
class Design:
    """All of a pool but its size."""

    specs: Sequence[CacheSpec]
    calibrations: Sequence[Any]
    page_size: int
    context: int
    placement: Placement | None = None

    def caches(self, rows: int, tokens: int) -> list[KVCache]:
        """The engine counts its pages from 1."""
        pages = {"num_pages": ceil_div(tokens, self.page_size) + 1, "page_size": self.page_size}
        return [
            init_paged(spec, rows, **pages, max_length=self.context, calibration=own, placement=self.placement)
            for spec, own in zip(self.specs, self.calibrations)
        ]

    def shapes(self, rows: int, tokens: int) -> list[KVCache]:
        return jax.eval_shape(lambda: self.caches(rows, tokens))

    def bytes_per_device(self, rows: int, tokens: int) -> int:
        return plan(self.shapes(rows, tokens)).bytes_per_device

    def most_rows(self, budget: int) -> int:
        each = self.bytes_per_device(2, 0) - self.bytes_per_device(1, 0)
        return int(np.clip(_ROWS_SHARE * budget // each, 1, _MOST_ROWS))

    def most_tokens(self, rows: int, budget: int) -> int:
        none, one = (self.bytes_per_device(rows, tokens) for tokens in (0, self.page_size))
        return min(max(budget - none, 0) // (one - none), MAX_LENGTH // self.page_size - 1) * self.page_size

    def with_fitted(self, fitted: Fitted) -> "Design":
        caches = fitted.apply(self.shapes(1, 0))
        specs, calibrations = zip(*((cache.spec, cache.calibration) for cache in caches))
        return dataclasses.replace(self, specs=specs, calibrations=calibrations)

    def with_preset(self, preset: str) -> "Design":
        return dataclasses.replace(self, specs=[spec.with_preset(preset) for spec in self.specs])

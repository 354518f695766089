"""The engine's KV pool: its size and its formats. Rows and tokens count for each data-parallel rank."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jkv.cache.kvcache import KVCache
from jkv.errors import MAX_LENGTH
from jkv.fitting.fitted import Fitted
from jkv.paging.tables import init_paged
from jkv.planning import plan
from jkv.spec.layer import CacheSpec
from jkv.spec.placement import Placement, batch_shards
from jkv.spec.retention import Window

# Each row has exact tokens, a calibration and a table in every layer, so the engine's thousands would crowd out pages.
_MOST_ROWS, _ROWS_SHARE = 256, 0.05
_MANY_PAGES = 2**14


@dataclasses.dataclass(frozen=True)
class Design:
    """All of a pool but its size."""

    specs: Sequence[CacheSpec]
    calibrations: Sequence[Any]
    page_size: int
    context: int
    placement: Placement | None = None
    window_share: float = 1.0  # of the tokens, that a sliding layer has room for

    def caches(self, rows: int, tokens: int, window_tokens: int | None = None) -> list[KVCache]:
        """The engine counts each rank's pages from 1."""
        ranks, in_windows = batch_shards(self.placement), window_tokens or int(tokens * self.window_share)
        options: Any = {"page_size": self.page_size, "max_length": self.context, "placement": self.placement}
        pages = ((in_windows if isinstance(x.retention, Window) else tokens) // self.page_size + 1 for x in self.specs)
        return [
            init_paged(spec, rows * ranks, num_pages=count * ranks, calibration=own, **options)
            for spec, own, count in zip(self.specs, self.calibrations, pages)
        ]

    def shapes(self, rows: int, tokens: int) -> list[KVCache]:
        return jax.eval_shape(lambda: self.caches(rows, tokens))

    def bytes_per_device(self, rows: int, tokens: int) -> int:
        return plan(self.shapes(rows, tokens)).bytes_per_device

    def most_rows(self, budget: int) -> int:
        each = self.bytes_per_device(2, 0) - self.bytes_per_device(1, 0)
        return int(np.clip(_ROWS_SHARE * budget // each, 1, _MOST_ROWS))

    def most_tokens(self, rows: int, budget: int) -> int:
        none, many = (self.bytes_per_device(rows, pages * self.page_size) for pages in (0, _MANY_PAGES))
        pages = max(budget - none, 0) * _MANY_PAGES // (many - none)
        return min(pages, MAX_LENGTH // self.page_size // batch_shards(self.placement) - 1) * self.page_size

    def with_preset(self, preset: str) -> "Design":
        return dataclasses.replace(self, specs=[spec.with_preset(preset) for spec in self.specs])

    def with_fitted(self, fitted: Fitted) -> "Design":
        """With more devices than KV heads, the engine repeats each head."""
        copies = max(1, min(x.num_kv_heads for x in self.specs) // min(x.spec.num_kv_heads for x in fitted.layers))
        specs = [dataclasses.replace(x, num_kv_heads=x.num_kv_heads // copies) for x in self.specs]
        caches = fitted.apply(dataclasses.replace(self, specs=specs, placement=None).shapes(1, 0))
        return dataclasses.replace(
            self,
            specs=[dataclasses.replace(x.spec, num_kv_heads=x.spec.num_kv_heads * copies) for x in caches],
            calibrations=jax.tree.map(lambda x: np.repeat(np.asarray(x), copies, 0), [x.calibration for x in caches]),
        )

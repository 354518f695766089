"""The kernel's two jobs, as `native/job.h` declares them."""

import ctypes
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jkv.arrays import ceil_div
from jkv.backends.cpu.geometry import geometry, grid
from jkv.backends.floats import floats_of
from jkv.backends.interface import Partial, Queries, Unquantized
from jkv.backends.scores import merge
from jkv.cache.layout import Layout
from jkv.cache.record import Part
from jkv.cache.storage import Storage
from jkv.encodings import Encoded, RotatedInt
from jkv.encodings.rotation import signs
from jkv.spec.calibration import Calibration

_ITEMS_A_THREAD = 4  # so that threads finish together though rows differ
_ITEM_QUERIES = 64  # kItemQueries in native/job.h
_LEAST_SPLIT = 512  # tokens
_NOTHING = np.zeros(0, np.float32)


class Job(NamedTuple):
    target: str
    description: ctypes.Structure
    inputs: list[Any]
    results: list[jax.ShapeDtypeStruct]

    def run(self) -> Any:
        description = np.frombuffer(bytes(self.description), np.uint8)
        return jax.ffi.ffi_call(self.target, self.results)(*self.inputs, description=description)


def attend(layout: Layout, storage: Storage, queries: Queries, own: Sequence[Unquantized]) -> Partial:
    (blocks, heads, count, key_dim), value_dim = queries.vectors.shape, layout.record.values.dim
    wanted = ceil_div(_ITEMS_A_THREAD * (os.cpu_count() or 1), blocks * heads * ceil_div(count, _ITEM_QUERIES))
    splits, calibration = max(1, min(wanted, layout.span // _LEAST_SPLIT)), storage.calibration
    codes, row, floats = storage.codes, storage.rows.all(), floats_of(storage, queries, own)
    skip = row.visits(*(x[:, None] for x in queries.of_rows[:2])).skip
    tiles = jnp.maximum(row.visited(jnp.arange(layout.most_visits, dtype=jnp.int32), skip), 0)
    sizes = {"blocks": blocks, "queries": count, "visits": layout.most_visits, "floats": floats.seen.shape[2]}
    inputs = [
        *(codes, tiles, skip, queries.scaled, *queries.coded_ranges),
        jnp.float32(0 if queries.softcap is None else queries.softcap),
        signs(max(key_dim, value_dim)),
        *((_NOTHING, _NOTHING) if calibration is None else (calibration.key_mean, calibration.key_scale)),
        *(floats.keys, floats.values, floats.seen.astype(jnp.int32)),
        jnp.full((blocks, heads, count), -jnp.inf if queries.sinks is None else queries.sinks, jnp.float32),
    ]
    results = [
        jax.ShapeDtypeStruct((splits, blocks, heads, count, *rest), jnp.float32) for rest in ([value_dim], [], [])
    ]
    each = Partial(*Job("jkv_attend", geometry(layout, codes.shape, splits=splits, **sizes), inputs, results).run())
    return merge(each, 0) if splits > 1 else Partial(*(x[0] for x in each))


def encode(part: Part, x: Array, calibration: Calibration | None) -> Encoded:
    """Of vectors `[blocks, tokens, heads, dim]` in the true basis."""
    basis, encoding = part.basis(calibration), part.format.encoding
    assert isinstance(encoding, RotatedInt)
    statistics = [] if (own := basis.calibration) is None else [own.key_mean, own.key_scale, *basis.harmful]
    inputs = [x, signs(part.dim), jnp.stack(statistics, -2) if statistics else _NOTHING]
    results = [jax.ShapeDtypeStruct(shape, jnp.int32) for shape in (x.shape, x.shape[:-1])]
    codes, gains = Job("jkv_encode", grid(encoding, x.shape, len(statistics)), inputs, results).run()
    return Encoded(codes, [gains])

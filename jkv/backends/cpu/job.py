"""One call of the kernel, with its arrays in the order of `bind` in `native/job.cc`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jkv.backends.base import loadable
from jkv.backends.cpu.geometry import Geometry, Kind, geometry_of
from jkv.backends.floats import Queries, Unquantized, join_floats
from jkv.backends.interface import Partial
from jkv.cache import exact
from jkv.cache.layout import Layout
from jkv.cache.record import Parts
from jkv.cache.storage import Storage
from jkv.encodings.rotation import signs

_NO_CALIBRATION = [np.zeros(0, np.float32)] * 6


class Job(NamedTuple):
    """With `tokens` it encodes them, with `slots` it writes them too, and with `queries` it attends."""

    storage: Storage
    queries: Queries | None = None
    own: Sequence[Unquantized] = ()
    tokens: Parts = ()
    slots: Array | None = None


class Done(NamedTuple):
    whole: Partial
    records: Array  # of the tokens, [batch, heads, words, tokens]
    storage: Storage


def run(layout: Layout, job: Job) -> Done:
    storage, queries, own, tokens, slots = job
    row, tokens, calibration = storage.rows.all(), tuple(map(loadable, tokens)), storage.calibration
    geometry = geometry_of(layout, storage.codes.shape, len(row.index), tokens)
    arrays: list[Any] = [signs(max(layout.spec.head_dim, layout.record.values.dim))]
    arrays += jax.tree.leaves(calibration) or _NO_CALIBRATION
    if queries is not None:
        arrays += _to_attend(storage, queries, own, geometry)
    arrays += tokens
    if slots is not None:
        geometry.writes = True
        arrays += [slots, row.target(slots, slots.max(1, keepdims=True))]
    held, structure = jax.tree.flatten((storage.codes, storage.buffers))
    if queries is not None or slots is not None:
        for buffer in exact.by_owner(storage.buffers):
            if isinstance(buffer, exact.First):
                geometry.first_owners = len(buffer.bits[0])
                arrays.append(buffer.owner(row))
        arrays += held

    lead, count = (geometry.blocks, geometry.heads), geometry.query_tokens * geometry.group
    results = [
        jax.ShapeDtypeStruct((*lead, count, *rest), jnp.float32) for rest in ([layout.record.values.dim], [], [])
    ]
    results.append(jax.ShapeDtypeStruct((*lead, geometry.words, geometry.tokens), jnp.int32))
    weighted, total, peak, records, *held = call(geometry, arrays, results, len(held) * geometry.writes)
    if slots is not None:
        codes, buffers = jax.tree.unflatten(structure, held)
        storage = storage.after_write(codes, buffers, storage.rows.counters.after(layout, slots.max(1)))
    return Done(Partial(weighted, total, peak), records, storage)


def _to_attend(storage: Storage, queries: Queries, own: Sequence[Unquantized], geometry: Geometry) -> list[Any]:
    layout, row, vectors = storage.layout, storage.rows.all(), loadable(queries.vectors)
    geometry.query_tokens, geometry.group = queries.tokens, vectors.shape[2] // queries.tokens
    geometry.query_dtype = Kind.of(vectors.dtype)
    low, high, _ = (x[:, None] for x in queries.of_rows)
    skip = row.visits(low, jnp.minimum(high, row.end)).skip
    arrays = [
        vectors,
        queries.scale,
        np.float32(0) if queries.softcap is None else queries.softcap,
        np.full(vectors.shape[1:3], -np.inf, np.float32) if queries.sinks is None else queries.sinks,
        *queries.sight,
        jnp.maximum(row.visited(jnp.arange(layout.most_visits, dtype=jnp.int32), skip), 0),
        skip,
    ]
    if own:
        keys, values, seen = join_floats(layout, queries, own)
        geometry.floats = seen.shape[2]
        arrays += [keys, values, seen.astype(jnp.int32)]
    return arrays


def call(geometry: Geometry, arrays: list[Any], results: list[jax.ShapeDtypeStruct], in_place: int) -> Sequence[Array]:
    """The last `in_place` of the arrays are written, and follow the results."""
    written = range(len(arrays) - in_place, len(arrays))
    aliases = {index: len(results) + i for i, index in enumerate(written)}
    results = results + [jax.ShapeDtypeStruct(arrays[i].shape, arrays[i].dtype) for i in written]
    kernel = jax.ffi.ffi_call("jkv_step", results, input_output_aliases=aliases)
    return kernel(*arrays, geometry=np.frombuffer(bytes(geometry), np.uint8))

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
from jkv.backends.learn import teaches
from jkv.backends.xla.chunks import Chunk
from jkv.cache.layout import Layout
from jkv.cache.record import Parts
from jkv.cache.storage import Storage
from jkv.encodings.rotation import signs

_NOTHING = np.zeros(0, np.float32)


class Done(NamedTuple):
    whole: Partial
    decoded: Parts
    storage: Storage


def run(
    storage: Storage,
    queries: Queries | None = None,
    own: Sequence[Unquantized] = (),
    chunk: Chunk | None = None,
    *,
    writes: bool = False,
) -> Done:
    """With `queries` it attends. It encodes any `chunk`, and either writes it or gives what its codes decode to."""
    layout, rows, state, row = storage.layout, storage.rows, storage.calibration, storage.rows.all()
    q, tokens = jax.tree.map(loadable, (chunk.q, chunk.tokens) if chunk else (None, ()))
    geometry, table = geometry_of(row, storage.codes.shape, tokens), _NOTHING if rows.table is None else rows.table
    geometry.writes, geometry.columns = writes, table.shape[-1]
    arrays: list[Any] = [signs(max(layout.spec.head_dim, layout.record.values.dim))]
    arrays += [*(jax.tree.leaves(state.given) or [_NOTHING] * 6), row.owner, row.oldest_exact, table]
    if queries is not None:
        arrays += [queries.scale, *_to_attend(layout, queries, own, geometry)]
    elif chunk and q is not None:
        arrays.append(chunk.options.scale if writes else np.float32(1))
    if chunk:
        arrays += [*tokens, chunk.slots, *jax.tree.leaves(q)]
    if q is not None:
        geometry.group, geometry.query_dtype = q.shape[2] // storage.heads, Kind.of(q.dtype)
        geometry.teaches = teaches(layout, geometry.group)
    held, structure = jax.tree.flatten((storage.codes, storage.buffers, storage.means, state.queries, state.noise))

    lead = (geometry.blocks, geometry.heads, geometry.query_tokens * geometry.group)
    shapes = [(*lead, layout.record.values.dim), lead, lead, *(x.shape for x in tokens if not writes)]
    results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    weighted, total, peak, *others = call(geometry, arrays + held, results, len(held) * writes)
    if chunk and writes:
        codes, buffers, means, held_queries, noise = jax.tree.unflatten(structure, others)
        storage = storage.after_write(codes, buffers, rows.counters.after(layout, chunk.slots.max(1)))
        storage = storage._replace(means=means, calibration=state._replace(queries=held_queries, noise=noise))
    return Done(Partial(weighted, total, peak), tuple(others), storage)


def _to_attend(layout: Layout, queries: Queries, own: Sequence[Unquantized], geometry: Geometry) -> list[Any]:
    vectors = loadable(queries.vectors)
    geometry.query_tokens, geometry.group = queries.tokens, vectors.shape[2] // queries.tokens
    geometry.query_dtype = Kind.of(vectors.dtype)
    sinks = np.full(vectors.shape[1:3], -np.inf, np.float32) if queries.sinks is None else queries.sinks
    arrays = [vectors, np.float32(0) if queries.softcap is None else queries.softcap, sinks, *queries.visible]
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

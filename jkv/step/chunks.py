"""Runs a planned step on a back end, 128 tokens at a time.

A chunk attends before it is written, and meets its own tokens as floats. So a ring needs no room beyond its window,
and `write=False` copies nothing. A single token overwrites nothing that it sees, so kernels may write it first.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jkv.arrays import ceil_div
from jkv.backends import backend_of
from jkv.backends.floats import add_floats, join_floats
from jkv.backends.interface import CHUNK, Partial, Queries, Sight, Unquantized
from jkv.cache import noise
from jkv.cache.layout import Layout
from jkv.cache.record import Parts
from jkv.cache.storage import Storage
from jkv.encodings import Dense
from jkv.spec.format import decode
from jkv.step.call import Options
from jkv.step.plan import sees_own, sight_of

Carry = TypeVar("Carry")


class Attended(NamedTuple):
    out: Array  # [batch, tokens, query_heads, value_dim]
    lse: Array  # [batch, tokens, query_heads]

    @classmethod
    def blank(cls, layout: Layout, q: Array) -> "Attended":
        """That of padding."""
        out = jnp.zeros((*q.shape[:-1], layout.record.values.dim), q.dtype)
        return cls(out, jnp.full(q.shape[:-1], -jnp.inf, jnp.float32))


class _Own(NamedTuple):
    """A call's own tokens."""

    tokens: Parts  # rounded to their logical dtypes
    decoded: Parts | None  # what their codes will give; None where no query can tell the two apart
    slots: Array


def attend_and_write(
    storage: Storage, q: Array, tokens: Parts, slots: Array, options: Options
) -> tuple[Attended, Storage]:
    """The usual step: causal, with each chunk written before the next attends."""
    layout, backend = storage.layout, backend_of(storage.layout)

    # Unless XLA knows that the reads come first, the next write goes into a copy of the cache. Hence the barriers.
    if q.shape[1] == 1 and backend.decodes_in_kernels(layout):
        queries = _queries(storage, q, sight_of(storage, slots, once_written=True), options)
        storage = backend.write(storage, tokens, slots)
        whole, storage = lax.optimization_barrier(backend.attend_newest(storage, queries))
        return _normalize(queries.unpadded(whole), q), storage

    def run_chunk(carry: tuple[Attended, Storage], offset: Array) -> tuple[Attended, Storage]:
        (result, storage), (own_q, fresh, at) = carry, _chunk_at((q, tokens, slots), offset)
        queries, own = _queries(storage, own_q, sight_of(storage, at), options), _own_tokens(storage, fresh, at)
        whole = backend.attend(storage, queries, _unquantized(layout, at, own, None))
        whole, storage = lax.optimization_barrier((whole, storage))
        storage = backend.write(storage, fresh, at + zero_after(whole.total)[:, None])
        keys, _ = layout.record.join(own.tokens)
        storage = noise.observe(storage, queries.vectors, keys, at >= 0, options.scale)
        return _fill_in(result, _normalize(whole, own_q), offset), storage

    return _each_chunk(run_chunk, (Attended.blank(layout, q), storage), slots)


def attend_only(
    storage: Storage, q: Array, tokens: Parts | None, slots: Array, mask: Array | None, options: Options
) -> Attended:
    """Any other step. Each chunk of queries meets all the call's tokens as floats, under a mask that broadcasts."""
    layout, backend = storage.layout, backend_of(storage.layout)
    own = None if tokens is None else _own_tokens(storage, tokens, slots)

    def run_chunk(result: Attended, offset: Array) -> Attended:
        own_q, at, allowed = _chunk_at((q, slots, mask), offset)
        queries = _queries(storage, own_q, sight_of(storage, at), options)
        if own is None or q.shape[1] <= CHUNK:
            whole = backend.attend(storage, queries, [] if own is None else _unquantized(layout, at, own, allowed))
        else:
            whole = _add_many(layout, backend.attend(storage, queries, []), queries, at, own, allowed)
        return _fill_in(result, _normalize(whole, own_q), offset)

    return _each_chunk(run_chunk, Attended.blank(layout, q), slots)


def write_only(storage: Storage, tokens: Parts, slots: Array) -> Storage:
    def run_chunk(storage: Storage, offset: Array) -> Storage:
        return backend_of(storage.layout).write(storage, *_chunk_at((tokens, slots), offset))

    return _each_chunk(run_chunk, storage, slots)


def zero_after(read: Array) -> Array:
    """A zero for each row, which XLA cannot know before it has computed `read`. On a CPU, a barrier is not enough."""
    return (read.reshape(len(read), -1)[:, 0] < -jnp.inf).astype(jnp.int32)


def _each_chunk(run: Callable[[Carry, Any], Carry], carry: Carry, slots: Array) -> Carry:
    """Calls `run(carry, offset)` for the chunks in which some row has a token."""
    if slots.shape[1] <= CHUNK:
        return run(carry, 0)
    count = ceil_div((slots >= 0).sum(1, jnp.int32).max(), CHUNK)
    return lax.fori_loop(0, count, lambda i, carry: run(carry, jnp.int32(i) * CHUNK), carry)


def _chunk_at(arrays: Any, offset: Array | int, axis: int = 1) -> Any:
    return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, offset, min(CHUNK, x.shape[axis]), axis), arrays)


def _fill_in(result: Attended, chunk: Attended, offset: Array) -> Attended:
    return jax.tree.map(lambda whole, part: lax.dynamic_update_slice_in_dim(whole, part, offset, 1), result, chunk)


def _queries(storage: Storage, q: Array, sight: Sight, options: Options) -> Queries:
    (batch, tokens, _, dim), heads = q.shape, storage.codes.shape[-4]
    vectors = q.reshape(batch, tokens, heads, -1, dim).swapaxes(1, 2).reshape(batch, heads, -1, dim)
    sinks = None if options.sinks is None else jnp.tile(options.sinks.reshape(heads, -1), tokens)
    return Queries(vectors, sight, options.scale, options.usable_softcap, sinks)


def _normalize(whole: Partial, q: Array) -> Attended:
    def like_q(x: Array) -> Array:
        return x.reshape(*x.shape[:2], q.shape[1], -1, *x.shape[3:]).swapaxes(1, 2).reshape(*q.shape[:3], *x.shape[3:])

    out = whole.weighted / jnp.where(whole.total == 0, 1, whole.total)[..., None]
    return Attended(like_q(out).astype(q.dtype), like_q(whole.peak + jnp.log(whole.total)))


def _own_tokens(storage: Storage, tokens: Parts, slots: Array) -> _Own:
    layout, tokens = storage.layout, storage.layout.record.rounded(tokens)
    is_lossless = all(type(part.format.encoding) is Dense for part in layout.record.parts)
    if is_lossless or slots.shape[1] <= layout.exact.recent:
        return _Own(tokens, None, slots)
    calibration, encode = storage.token_calibration, backend_of(layout).encode
    decoded = (
        part.basis(calibration).leave(decode(part.format, encode(part, x, calibration)))
        for part, x in zip(layout.record.parts, tokens)
    )
    return _Own(tokens, tuple(decoded), slots)


def _unquantized(layout: Layout, slots: Array, own: _Own, mask: Array | None) -> list[Unquantized]:
    seen = sees_own(layout, slots, own.slots, mask)
    if own.decoded is None or layout.spec.exact is None:
        return [Unquantized(own.decoded or own.tokens, seen)]
    is_exact = layout.is_exact(slots[:, :, None], own.slots[:, None])
    return [Unquantized(own.decoded, seen & ~is_exact), Unquantized(own.tokens, seen & is_exact)]


def _add_many(
    layout: Layout, so_far: Partial, queries: Queries, slots: Array, own: _Own, mask: Array | None
) -> Partial:
    """Adds a long call's own tokens a chunk at a time, leaving out the chunks that none of these queries sees."""
    queries = queries._replace(sinks=None)

    def add(so_far: Partial, offset: Array) -> Partial:
        chunk, allowed = _chunk_at(own, offset), _chunk_at(mask, offset, 2)
        return lax.cond(
            sees_own(layout, slots, chunk.slots, allowed).any(),
            lambda: add_floats(
                so_far, queries, join_floats(layout, queries, _unquantized(layout, slots, chunk, allowed))
            ),
            lambda: so_far,
        )

    return _each_chunk(add, so_far, own.slots)

"""Runs a planned step on a back end, 128 tokens at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jkv.arrays import ceil_div
from jkv.backends import backend_of, watch
from jkv.backends.floats import add_floats, join_floats
from jkv.backends.interface import CHUNK, Own, Partial, Queries, Sight, Unquantized
from jkv.backends.watch import Fresh
from jkv.cache.layout import Layout
from jkv.cache.record import Parts
from jkv.cache.storage import Storage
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


def attend_and_write(
    storage: Storage, q: Array, tokens: Parts, slots: Array, options: Options
) -> tuple[Attended, Storage]:
    """The usual step, on `watched` storage: causal, with each chunk written before the next attends."""

    def run_chunk(carry: tuple[Attended, Storage], offset: Array) -> tuple[Attended, Storage]:
        (result, storage), (own_q, fresh, at) = carry, _chunk_at((q, tokens, slots), offset)
        queries = _queries(storage, own_q, sight_of(storage, at), options)
        whole, storage = backend_of(storage.layout).step(storage, queries, fresh, at)
        return _fill_in(result, _normalize(whole, own_q), offset), storage

    return _each_chunk(run_chunk, (Attended.blank(storage.layout, q), storage), slots)


def watched(storage: Storage, fresh: Fresh) -> Storage:
    """Ready to write those tokens."""
    return storage if storage.watch is None else backend_of(storage.layout).watch(storage, fresh)


def rehearsed(storage: Storage, fresh: Fresh) -> tuple[Storage, Own | None]:
    """The same for a call that writes nothing, and so encodes nothing again.

    A row that would learn its calibration gets that, and its stored tokens as they would then be.
    """
    layout, early = storage.layout, None
    if layout.sample_size and fresh.tokens is not None:
        tokens, slots = watch.earlier(storage, fresh)

        def learn() -> tuple[Any, Parts]:
            learned = storage._replace(calibration=watch.learned(storage, fresh)[0])
            return learned.calibration, backend_of(layout).decoded(learned, tokens) if slots.size else tokens

        calibration, decoded = lax.cond(
            watch.completes(storage, fresh).any(), learn, lambda: (storage.calibration, tokens)
        )
        storage, early = storage._replace(calibration=calibration), Own(tokens, decoded, slots) if slots.size else None
    return storage if storage.watch is None else watch.observe(storage, fresh, always=True), early


def attend_only(storage: Storage, fresh: Fresh, mask: Array | None, options: Options, early: Own | None) -> Attended:
    """Any other step. Each chunk of queries meets all the call's tokens as floats, under a mask that broadcasts.

    A row that has `early` tokens meets those in place of what it has stored.
    """
    layout, backend, (q, _, tokens, slots, _) = storage.layout, backend_of(storage.layout), fresh
    assert q is not None
    own = None if tokens is None else backend.own(storage, tokens, slots)
    ends = storage.ends if early is None else jnp.where(early.slots[:, 0] >= 0, 0, storage.ends)

    def run_chunk(result: Attended, offset: Array) -> Attended:
        own_q, at, allowed = _chunk_at((q, slots, mask), offset)
        queries = _queries(storage, own_q, sight_of(storage, at), options).before(ends)
        floats = [] if early is None else _unquantized(layout, at, early, None)
        if own is not None and q.shape[1] <= CHUNK:
            floats += _unquantized(layout, at, own, allowed)
        whole = backend.attend(storage, queries, floats)
        if own is not None and q.shape[1] > CHUNK:
            whole = _add_many(layout, whole, queries, at, own, allowed)
        return _fill_in(result, _normalize(whole, own_q), offset)

    return _each_chunk(run_chunk, Attended.blank(layout, q), slots)


def write_only(storage: Storage, tokens: Parts, slots: Array) -> Storage:
    def run_chunk(storage: Storage, offset: Array) -> Storage:
        return backend_of(storage.layout).write(storage, *_chunk_at((tokens, slots), offset))

    return _each_chunk(run_chunk, storage, slots)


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


def _unquantized(layout: Layout, slots: Array, own: Own, mask: Array | None) -> list[Unquantized]:
    is_exact = layout.is_exact(slots[:, :, None], own.slots[:, None])
    return own.as_seen(layout, sees_own(layout, slots, own.slots, mask), is_exact)


def _add_many(layout: Layout, so_far: Partial, queries: Queries, slots: Array, own: Own, mask: Array | None) -> Partial:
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

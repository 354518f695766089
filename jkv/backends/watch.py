"""Learns calibrations and rates noise, in XLA. `jkv/spec/learning.py` and `jkv/cache/noise.py` have the rules.

Few steps have anything to do here, so the work stands behind a condition.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jkv.arrays import only_if, where_rows
from jkv.backends.floats import Own
from jkv.backends.interface import Call, Segments, flat
from jkv.cache import exact, noise
from jkv.cache.layout import Layout
from jkv.cache.record import Parts
from jkv.cache.sharding import QueryHeads
from jkv.cache.storage import Storage
from jkv.cache.watch import is_learning
from jkv.spec.calibration import Calibration
from jkv.spec.learning import from_first_tokens, sampled_queries

_ROWS = 16  # whose noise is rated at a time


def watch(storage: Storage, call: Call, write: Callable[[Storage, Call], Storage]) -> Storage:
    """Before the tokens are written. A row that they bring to its sample's end encodes its earlier ones again."""

    def run(view: Storage) -> tuple[None, Storage]:
        return None, _observe(_learn(view, call, write) if view.layout.sample_size else view, call)

    return storage.on_rows(call.segments.rows, run)[1]


def rehearsed(storage: Storage, call: Call, decode: Callable[[Storage, Parts], Parts]) -> tuple[Storage, Own | None]:
    """The same for a call that writes nothing, and so encodes nothing again.

    A row that would learn its calibration gets that, and its stored tokens as they would then be.
    """
    early = None
    if storage.layout.sample_size and call.tokens is not None:
        tokens, slots = _earlier(storage, call)

        def learn() -> tuple[Any, Parts]:
            learned = storage._replace(calibration=_learned(storage, call)[0])
            return learned.calibration, decode(learned, tokens) if slots.size else tokens

        calibration, decoded = lax.cond(_completes(storage, call).any(), learn, lambda: (storage.calibration, tokens))
        storage, early = storage._replace(calibration=calibration), Own(tokens, decoded, slots) if slots.size else None
    return storage if storage.watch is None else _observe(storage, call), early


def teaches(layout: Layout, call: Call, heads: int) -> bool:
    """Whether a row may learn from these queries. Devices that share a KV head each lack some, and must agree."""
    group = 0 if call.q is None else call.q.shape[1] // heads
    return group > 0 and not QueryHeads(layout, group * layout.spec.num_kv_heads).are_apart


def _learn(storage: Storage, call: Call, write: Callable[[Storage, Call], Storage]) -> Storage:
    def run(state: Any) -> Any:
        old = storage._replace(codes=state[0], buffers=state[1], calibration=state[2], watch=state[3])
        calibration, queries = _learned(old, call)
        new = old._replace(calibration=calibration, watch=old.watch._replace(queries=queries))
        if width := storage.layout.sample_size - 1:
            (tokens, slots), zeros = _earlier(old, call), jnp.zeros_like(storage.ends)
            starts = jnp.arange(len(zeros), dtype=jnp.int32) * width
            again = Segments(None, starts, (slots >= 0).sum(1, jnp.int32), zeros, zeros)
            new = write(new.emptied(zeros == 0), Call(again, tokens=flat(tokens), width=width))
        return new.codes, new.buffers, new.calibration, new.watch

    state = (storage.codes, storage.buffers, storage.calibration, storage.watch)
    codes, buffers, calibration, watch = only_if((_learns(storage) & (call.segments.counts > 0)).any(), run, state)
    return storage._replace(codes=codes, buffers=buffers, calibration=calibration, watch=watch)


def _completes(storage: Storage, call: Call) -> Array:
    """For each row, whether these tokens complete its sample."""
    return _learns(storage) & (storage.ends + call.segments.counts >= storage.layout.sample_size)


def _earlier(storage: Storage, call: Call) -> tuple[Parts, Array]:
    """The tokens of those rows that are already stored, and their slots."""
    slots = jnp.arange(storage.layout.sample_size - 1, dtype=jnp.int32)
    is_held = _completes(storage, call)[:, None] & (slots < storage.ends[:, None])
    return _held(storage, len(slots)), jnp.where(is_held, slots, -1)


def _learned(storage: Storage, call: Call) -> tuple[Calibration, Array | None]:
    """Each row's calibration after this call, and the queries of its sample."""
    layout, (batch, heads, _), size = storage.layout, storage.watch.noise.shape, storage.layout.sample_size
    index = jnp.arange(size, dtype=jnp.int32) - storage.ends[:, None]
    is_new = _learns(storage)[:, None] & (index >= 0) & (index < call.segments.counts[:, None])
    own = layout.record.rounded(call.at(call.tokens, index))
    keys, values = layout.record.join([where_rows(is_new, x, y) for x, y in zip(own, _held(storage, size))])

    groups = jnp.zeros((batch, size, heads, 1, keys.shape[-1]), jnp.float32)
    if teaches(layout, call, heads):
        groups = call.at(call.q, index).reshape(batch, size, heads, -1, keys.shape[-1])
    queries = sampled_queries(groups, 1.0 if call.q is None else call.options.scale)
    if (bits := storage.watch.queries) is not None:
        new = queries.swapaxes(1, 2).astype(jnp.bfloat16).view(jnp.uint16)
        bits = jnp.where(is_new[:, None, 1:, None], new, bits.reshape(new.shape))
        queries, bits = bits.view(jnp.bfloat16).astype(jnp.float32).swapaxes(1, 2), bits.reshape(batch, heads, -1)
    calibration = from_first_tokens(keys, values, queries, jnp.full(batch, size))
    done = _completes(storage, call)
    return jax.tree.map(lambda new, old: where_rows(done, new, old), calibration, storage.calibration), bits


def _observe(storage: Storage, call: Call) -> Storage:
    """With the noise rated again, by a few of each row's tokens and queries. A call that writes nothing always is."""
    estimate, rate = storage.watch.noise, functools.partial(_rated, storage.layout, min(call.most, noise.KEYS))
    last = call.segments.last if call.depths is None else call.slots.max(1)
    due = noise.is_due(estimate[:, 0, -2], call.segments.first, last) if call.writes else last > 0

    def rate_some(state: tuple[Array, Array]) -> tuple[Array, Array]:
        """In a large batch some row is due at nearly every step, so the work must follow those rows."""
        (rows,) = jnp.nonzero(state[0], size=_ROWS, fill_value=len(due))
        rated = rate(call.only(rows), *jax.tree.map(lambda x: x[rows], (last, storage.calibration, *state)))
        return state[0].at[rows].set(False, mode="drop"), state[1].at[rows].set(rated, mode="drop")

    if not call.writes:
        estimate = rate(call, last, storage.calibration, due, estimate)
    elif len(due) <= _ROWS:
        estimate = only_if(due.any(), functools.partial(rate, call, last, storage.calibration, due), estimate)
    else:
        estimate = lax.while_loop(lambda state: state[0].any(), rate_some, (due, estimate))[1]
    return storage._replace(watch=storage.watch._replace(noise=estimate))


def _rated(layout: Layout, size: int, call: Call, last: Array, calibration: Any, due: Array, estimate: Array) -> Array:
    (batch, heads, _), counts = estimate.shape, call.segments.counts
    index = noise.sampled(counts, size)
    counted = due[:, None] & (call.slots_at(index) > 0)
    if call.tokens is not None:
        estimate = noise.with_tokens(layout, estimate, call.at(call.tokens, index), counted)
    if call.q is None:
        return estimate
    # All are [batch, tokens or 1, heads, group or 1, dim].
    q = call.at(call.q, index).astype(jnp.float32).reshape(batch, size, heads, -1, call.q.shape[-1])
    own, calibration = jax.tree.map(lambda x: x[:, None, :, None], (estimate, calibration))
    own, weights = noise.unpacked(layout.spec, own), counted / jnp.maximum(counted.sum(1, jnp.float32)[:, None], 1)
    variances = own.of_scores(layout.record, calibration, q * call.options.scale)
    share = own.shares(layout.record, *((x * weights[..., None, None]).sum(1, keepdims=True) for x in variances))
    count = noise.queries_rated(layout, due, last, counts)[:, None, None, None, None]
    return estimate.at[..., -1].set(own.rated(count, share.max(-1)[..., None, None])[:, 0, :, 0, 0])


def _learns(storage: Storage) -> Array:
    return is_learning(storage.layout, storage.watch.policy, storage.ends, storage.rows.counters.oldest_exact)


def _held(storage: Storage, count: int) -> Parts:
    """The exact copies of each row's first tokens, and zeros for the others."""
    batch, heads, _ = storage.watch.noise.shape
    zeros = tuple(jnp.zeros((batch, count, heads, part.dim), jnp.float32) for part in storage.layout.record.parts)
    slots = jnp.broadcast_to(jnp.arange(count, dtype=jnp.int32), (batch, count))
    return exact.overlay(storage.rows, storage.buffers, zeros, slots, slack=True)

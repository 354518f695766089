"""Learns calibrations and rates noise, in XLA. `jkv/spec/learning.py` and `jkv/cache/noise.py` have the rules.

Few steps have anything to do here, so the work stands behind a condition.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jkv.arrays import only_if, pick, where_rows
from jkv.cache import exact, noise
from jkv.cache.layout import Layout
from jkv.cache.record import Parts
from jkv.cache.sharding import QueryHeads
from jkv.cache.storage import Storage
from jkv.cache.watch import is_learning
from jkv.spec.calibration import Calibration
from jkv.spec.learning import from_first_tokens, sampled_queries

_ROWS = 16  # whose noise is rated at a time


class Fresh(NamedTuple):
    """What a call brings, `[batch, tokens, ...]`, with each row's valid tokens first.

    A packed call has one row of all the tokens. Then `runs` gives each row's start and count, and `slots` its first.
    """

    q: Array | None
    scale: Any
    tokens: Parts | None
    slots: Array
    runs: tuple[Array, Array] | None = None

    @property
    def lengths(self) -> Array:
        return (self.slots >= 0).sum(1, jnp.int32) if self.runs is None else self.runs[1]

    @property
    def last(self) -> Array:
        return self.slots.max(1) if self.runs is None else self.slots[:, 0] + jnp.maximum(self.lengths - 1, 0)

    @property
    def most(self) -> int:
        """Tokens that a row may have."""
        return jax.tree.leaves((self.q, self.tokens))[0].shape[1]

    def only(self, rows: Array) -> "Fresh":
        """Those rows, as a packed call."""
        starts = jnp.arange(len(self.slots), dtype=jnp.int32) * self.most if self.runs is None else self.runs[0]
        q, tokens = jax.tree.map(lambda x: x.reshape(1, -1, *x.shape[2:]), (self.q, self.tokens))
        return Fresh(q, self.scale, tokens, self.slots[rows, :1], (starts[rows], self.lengths[rows]))

    def slots_at(self, index: Array) -> Array:
        return pick(self.slots, index) if self.runs is None else self.slots + index

    def at(self, x: Array, index: Array) -> Array:
        """Some of each row's queries or tokens."""
        return pick(x, index) if self.runs is None else x[0].at[self.runs[0][:, None] + index].get(mode="clip")


def teaches(layout: Layout, fresh: Fresh, heads: int) -> bool:
    """Whether a row may learn from these queries. Devices that share a KV head each lack some, and must agree."""
    group = 0 if fresh.q is None else fresh.q.shape[2] // heads
    return group > 0 and not QueryHeads(layout, group * layout.spec.num_kv_heads).are_apart


def learn(storage: Storage, fresh: Fresh, write: Callable[[Storage, Parts, Array], Storage]) -> Storage:
    """Before the tokens are written. A row that they bring to its sample's end encodes its earlier ones again."""

    def run(state: Any) -> Any:
        old = storage._replace(codes=state[0], buffers=state[1], calibration=state[2], watch=state[3])
        calibration, queries = learned(old, fresh)
        new = old._replace(calibration=calibration, watch=old.watch._replace(queries=queries))
        if storage.layout.sample_size > 1:
            empty = dataclasses.replace(new.rows, counters=jax.tree.map(jnp.zeros_like, new.rows.counters))
            new = write(new._replace(rows=empty), *earlier(old, fresh))
        return new.codes, new.buffers, new.calibration, new.watch

    state = (storage.codes, storage.buffers, storage.calibration, storage.watch)
    codes, buffers, calibration, watch = only_if((_learns(storage) & (fresh.slots[:, 0] >= 0)).any(), run, state)
    return storage._replace(codes=codes, buffers=buffers, calibration=calibration, watch=watch)


def completes(storage: Storage, fresh: Fresh) -> Array:
    """For each row, whether these tokens complete its sample."""
    return _learns(storage) & (storage.ends + fresh.lengths >= storage.layout.sample_size)


def earlier(storage: Storage, fresh: Fresh) -> tuple[Parts, Array]:
    """The tokens of those rows that are already stored, and their slots."""
    slots = jnp.arange(storage.layout.sample_size - 1, dtype=jnp.int32)
    is_held = completes(storage, fresh)[:, None] & (slots < storage.ends[:, None])
    return _held(storage, len(slots)), jnp.where(is_held, slots, -1)


def learned(storage: Storage, fresh: Fresh) -> tuple[Calibration, Array | None]:
    """Each row's calibration after this call, and the queries of its sample."""
    layout, (batch, heads, _), size = storage.layout, storage.watch.noise.shape, storage.layout.sample_size
    assert fresh.tokens is not None
    slots = jnp.arange(size, dtype=jnp.int32)
    index = slots - storage.ends[:, None]
    is_new = _learns(storage)[:, None] & (index >= 0) & (index < fresh.lengths[:, None])
    own = layout.record.rounded(tuple(fresh.at(x, index) for x in fresh.tokens))
    keys, values = layout.record.join([where_rows(is_new, x, y) for x, y in zip(own, _held(storage, size))])

    groups = jnp.zeros((batch, size, heads, 1, keys.shape[-1]), jnp.float32)
    if fresh.q is not None and teaches(layout, fresh, heads):
        groups = fresh.at(fresh.q, index).reshape(batch, size, heads, -1, keys.shape[-1])
    queries = sampled_queries(groups, 1.0 if fresh.scale is None else fresh.scale)
    if (bits := storage.watch.queries) is not None:
        new = queries.swapaxes(1, 2).astype(jnp.bfloat16).view(jnp.uint16)
        bits = jnp.where(is_new[:, None, 1:, None], new, bits.reshape(new.shape))
        queries, bits = bits.view(jnp.bfloat16).astype(jnp.float32).swapaxes(1, 2), bits.reshape(batch, heads, -1)
    calibration = from_first_tokens(keys, values, queries, jnp.full(batch, size))
    done = completes(storage, fresh)
    return jax.tree.map(lambda new, old: where_rows(done, new, old), calibration, storage.calibration), bits


def observe(storage: Storage, fresh: Fresh, *, always: bool = False) -> Storage:
    """With the noise rated again, by a few of each row's tokens and queries."""
    estimate, rate = storage.watch.noise, functools.partial(_rated, storage.layout, min(fresh.most, noise.KEYS))
    due = fresh.last > 0 if always else noise.is_due(estimate[:, 0, -2], fresh.slots[:, 0], fresh.last)

    def rate_some(state: tuple[Array, Array]) -> tuple[Array, Array]:
        """In a large batch some row is due at nearly every step, so the work must follow those rows."""
        (rows,) = jnp.nonzero(state[0], size=_ROWS, fill_value=len(due))
        rated = rate(fresh.only(rows), *jax.tree.map(lambda x: x[rows], (storage.calibration, *state)))
        return state[0].at[rows].set(False, mode="drop"), state[1].at[rows].set(rated, mode="drop")

    if always:
        estimate = rate(fresh, storage.calibration, due, estimate)
    elif len(due) <= _ROWS:
        estimate = only_if(due.any(), functools.partial(rate, fresh, storage.calibration, due), estimate)
    else:
        estimate = lax.while_loop(lambda state: state[0].any(), rate_some, (due, estimate))[1]
    return storage._replace(watch=storage.watch._replace(noise=estimate))


def _rated(layout: Layout, size: int, fresh: Fresh, calibration: Any, due: Array, estimate: Array) -> Array:
    (batch, heads, _), index = estimate.shape, noise.sampled(fresh.lengths, size)
    counted = due[:, None] & (index >= 0) & (fresh.slots_at(index) > 0)
    if fresh.tokens is not None:
        estimate = noise.with_tokens(layout, estimate, tuple(fresh.at(x, index) for x in fresh.tokens), counted)
    if fresh.q is None:
        return estimate
    # All are [batch, tokens or 1, heads, group or 1, dim].
    q = fresh.at(fresh.q, index).astype(jnp.float32).reshape(batch, size, heads, -1, fresh.q.shape[-1]) * fresh.scale
    own, calibration = jax.tree.map(lambda x: x[:, None, :, None], (estimate, calibration))
    own = noise.unpacked(layout.spec, own)
    weights = counted / jnp.maximum(counted.sum(1, jnp.float32, keepdims=True), 1)
    means = ((x * weights[..., None, None]).sum(1, keepdims=True) for x in own.of_scores(layout.record, calibration, q))
    share = own.shares(layout.record, *means).max(-1, keepdims=True)[..., None]
    count = jnp.where(due & layout.shows_codes(fresh.last), jnp.minimum(fresh.lengths, 2 * noise.KEYS), 0)
    return estimate.at[..., -1].set(own.rated(count[:, None, None, None, None], share)[:, 0, :, 0, 0])


def _learns(storage: Storage) -> Array:
    return is_learning(storage.layout, storage.watch.policy, storage.ends, storage.rows.counters.oldest_exact)


def _held(storage: Storage, count: int) -> Parts:
    """The exact copies of each row's first tokens, and zeros for the others."""
    batch, heads, _ = storage.watch.noise.shape
    zeros = tuple(jnp.zeros((batch, count, heads, part.dim), jnp.float32) for part in storage.layout.record.parts)
    slots = jnp.broadcast_to(jnp.arange(count, dtype=jnp.int32), (batch, count))
    return exact.overlay(storage.rows, storage.buffers, zeros, slots, slack=True)

"""Learning and the rating of noise, in XLA. `jkv/calibration/` has the rules. A storage has a row for each segment."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jkv.arrays import ceil_div, pick, run_of, where_rows
from jkv.backends.interface import Call, Segments, flat
from jkv.cache import exact, means
from jkv.cache.layout import Layout
from jkv.cache.record import Parts
from jkv.cache.sharding import QueryHeads
from jkv.cache.storage import Storage
from jkv.calibration import learning, noise
from jkv.calibration.basis import Basis
from jkv.calibration.learning import RUN
from jkv.encodings import floats

_ROWS = 16  # whose noise is rated at a time


class Learned(NamedTuple):
    """From a call."""

    bases: list[Basis]  # for each part of its tokens
    ids: Any = None  # of the runs that begin in it, or -1
    means: Any = None


def teaches(layout: Layout, group: int) -> bool:
    """Whether such groups of queries guide the encoder. Devices that share a KV head each lack some, and must agree."""
    return not QueryHeads(layout, group * layout.spec.num_kv_heads).are_apart


def learn(storage: Storage, call: Call) -> Learned:
    """For a call that completes no stored token's sample. See `from_sample_start`."""
    layout, segments, given = storage.layout, call.segments, storage.calibration.given
    bases = [part.basis(call.per_token(given)) for part in layout.record.parts]
    if not layout.sample_size:
        return Learned(bases)
    # A run that begins in the call is numbered by its segment, plus the multiples of 128 before its first token.
    indices, count = jnp.arange(len(segments.sizes), dtype=jnp.int32), ceil_div(call.size, RUN) + len(segments.sizes)
    members = jnp.maximum(run_of(segments.starts // RUN + indices, count), 0)
    own, row = segments.at(members), storage.rows.at(members)
    shift = own.starts - own.first
    starts = (jnp.arange(count, dtype=jnp.int32) - members) * RUN + shift % RUN - shift
    low, high = learning.sampled(layout.sample_size, starts, own.last + 1)
    slots = starts[:, None] + jnp.arange(min(layout.sample_size, call.most), dtype=jnp.int32)
    sample = layout.record.rounded(jax.tree.map(lambda x: x.at[slots + shift[:, None]].get(mode="clip"), call.tokens))
    is_sampled, of_runs = (slots >= low[:, None]) & (slots < high[:, None]), jax.tree.map(lambda x: x[members], given)
    new = [part.basis(of_runs).mean_of(x.swapaxes(0, 1), is_sampled.T) for part, x in zip(layout.record.scored, sample)]

    first, segment = call.per_token((segments.first, indices))
    offsets = call.offsets
    place = (first + offsets) % RUN
    runs = (jnp.arange(call.size, dtype=jnp.int32) - place) // RUN + segment
    stored = call.per_token(means.read(storage.means, storage.rows.at(indices).run(segments.first)))
    queries = _sampled_queries(storage, call)
    hints = [queries]
    for age in range(1, learning.hint_count(layout)):
        held = _held_queries(storage, segment, first + offsets - age)
        hints.append(where_rows(age > place, 0, where_rows(age <= offsets, jnp.roll(queries, age, 0), held)))
    for i, part in enumerate(layout.record.scored):
        mean = where_rows(place <= offsets, new[i].at[runs].get(mode="clip"), stored[i])
        bases[i] = dataclasses.replace(bases[i], mean=mean, hints=tuple(map(part.of_key, hints)))
    ids = row.runs.target(jnp.where(starts <= own.last, starts, -1), own.last - own.last % RUN)
    return Learned(bases, jnp.where(starts >= own.first, ids, -1), means.to_bits(new))


def from_sample_start(storage: Storage, call: Call, width: int) -> tuple[Call, Array]:
    """The call, led by the stored tokens whose sample it completes, in segments of that width. Also gives how many."""
    layout, segments = storage.layout, call.segments
    back = learning.resumed(layout.sample_size, segments.first, segments.counts, storage.rows.counters.oldest_exact)
    index, rows = jnp.arange(width, dtype=jnp.int32) - back[:, None], jnp.arange(len(back), dtype=jnp.int32)
    slots, (q, tokens) = segments.first[:, None] + index, call.at((_sampled_queries(storage, call), call.tokens), index)
    q = where_rows(index < 0, _held_queries(storage, rows[:, None], slots), q)
    tokens = exact.overlay(storage.rows, storage.buffers, layout.record.rounded(tokens), slots, slack=True)
    longer = Segments(None, rows * width, jnp.minimum(segments.counts + back, width), segments.first - back, 0 * back)
    return Call(longer, flat(q), flat(tokens), width=width), back


def record(storage: Storage, call: Call, learned: Learned, decoded: Callable[[], Parts]) -> Storage:
    """With what a call that writes has taught. `decoded` gives its tokens as their codes will."""
    layout, state = storage.layout, storage.calibration
    if layout.sample_size:
        storage = storage._replace(means=means.write(storage.means, learned.ids, learned.means))
    if state.queries is not None:
        index = call.segments.counts[:, None] - 1 - jnp.arange(min(layout.recent_cells, call.most), dtype=jnp.int32)
        cells = jnp.where(index < 0, -1, layout.recent_cell(call.segments.first[:, None] + index))
        bits = call.at(_sampled_queries(storage, call), index).astype(jnp.bfloat16).view(jnp.uint16)
        ring = state.queries.at[jnp.arange(len(cells))[:, None], cells]
        state = state._replace(queries=ring.set(lax.collapse(bits, 2), mode="drop", wrap_negative_indices=False))
    return observe(storage._replace(calibration=state), call, decoded)


def _sampled_queries(storage: Storage, call: Call) -> Array:
    """One for each token and KV head, in bfloat16. The heads of a group take turns."""
    if call.q is None or not teaches(storage.layout, call.q.shape[1] // storage.heads):
        return jnp.zeros((call.size, storage.heads, storage.layout.spec.head_dim), jnp.float32)
    groups = call.q.reshape(call.size, storage.heads, -1, call.q.shape[-1]).swapaxes(1, 2)
    own = pick(groups, (call.per_token(call.segments.first) + call.offsets) % groups.shape[1])
    return floats.round_to(own.astype(jnp.float32), jnp.bfloat16)


def _held_queries(storage: Storage, rows: Array, slots: Array) -> Array:
    bits = storage.calibration.queries[rows, storage.layout.recent_cell(slots)].reshape(*slots.shape, storage.heads, -1)
    return where_rows(slots < storage.rows.counters.oldest_exact[rows], 0, bits.view(jnp.bfloat16).astype(jnp.float32))


def observe(storage: Storage, call: Call, decoded: Callable[[], Parts] | None) -> Storage:
    """Rates a few of a call's queries, and samples a few of any `decoded` tokens. Few steps have anything to do."""
    if (estimate := storage.calibration.noise) is None:
        return storage
    layout, counts = storage.layout, call.segments.counts
    last = call.segments.last if call.depths is None else call.slots.max(1)
    old = noise.unpacked(layout.spec, estimate[:, 0])._replace(keys=None, errors=None, value_squares=None)
    old = jax.tree.map(lambda x: x[:, 0], old)
    samples = (counts > 0) & old.samples_from(last, counts) & (decoded is not None)
    rates = (counts > 0) & old._replace(ratings=old.ratings * call.writes).rates(layout, last, counts)
    rates &= call.q is not None

    def observe_some(state: tuple[Array, Array]) -> tuple[Array, Array]:
        """In a large batch some row is due at nearly every step, so the work must follow those rows."""
        (rows,) = jnp.nonzero(state[0], size=min(_ROWS, len(counts)), fill_value=len(counts))
        own = _observed(layout, call.only(rows), decoded, state[1][rows], samples[rows], rates[rows])
        return state[0].at[rows].set(False, mode="drop"), state[1].at[rows].set(own, mode="drop")

    estimate = lax.while_loop(lambda state: state[0].any(), observe_some, (samples | rates, estimate))[1]
    return storage._replace(calibration=storage.calibration._replace(noise=estimate))


def _observed(layout: Layout, call: Call, decoded: Any, estimate: Array, samples: Array, rates: Array) -> Array:
    """The queries meet the earlier samples, and then also the call's own, unless it is one token."""
    counts = call.segments.counts
    index = noise.pick(counts[:, None], jnp.arange(min(noise.KEYS, call.most), dtype=jnp.int32))

    def rated(estimate: Array, due: Array) -> Array:
        if call.q is None:
            return estimate
        q = call.at(call.q, index).astype(jnp.float32).reshape(*index.shape, estimate.shape[1], -1, call.q.shape[-1])
        samples = noise.unpacked(layout.spec, estimate[:, None, :, None])
        shares = samples.share(layout.spec, q * call.options.scale).max(-1)
        share = where_rows(index < 0, 0, shares).sum(1) / jnp.clip(counts, 1, noise.KEYS)[:, None]
        counted = (counts * due)[:, None, None]
        return noise.packed(noise.unpacked(layout.spec, estimate).rated(counted, share[..., None]))

    estimate = rated(estimate, rates)
    if decoded is None:
        return estimate
    keys, values = layout.record.join(layout.record.rounded(call.at(call.tokens, index)))
    errors = layout.record.join(call.at(decoded(), index))[0] - keys
    counted = samples[:, None] & noise.can_sample(layout.sample_size, call.slots_at(index))
    estimate = noise.with_samples(layout.spec, estimate, counted, keys, errors, values)
    return rated(estimate, rates & (counts > 1)) if index.shape[1] > 1 else estimate

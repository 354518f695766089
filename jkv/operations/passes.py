"""One `attend` call on one device's rows: which of them may go on, and the pass over their chunks."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jkv.arrays import where_rows
from jkv.backends.interface import CHUNK
from jkv.operations.arguments import Options
from jkv.operations.attention import Attended, attend_and_store, attend_chunk, own_tokens
from jkv.operations.calls import Call, chunk_at, compact, each_chunk, expand, with_booleans
from jkv.operations.writing import admit, consecutive, row_range_faults, stored, zero_after
from jkv.state import counters
from jkv.state.cache import KVCache
from jkv.state.record import Parts


def attend_rows(
    cache: KVCache, given: Call, options: Options, causal: bool, write: bool
) -> tuple[Attended, KVCache, Array]:
    """The result, the cache, and the faults that are new."""
    given, bad_masks = with_booleans(given)
    call, asked = compact(given)
    layout, lengths, (batch, size) = cache._layout, cache.lengths, call.shape
    most = given.shape[1] if given.valid is None else asked.max()
    tokens = None if call.k is None else layout.record.split(call.k, call.v)

    start = lengths if tokens else lengths - asked if causal else lengths - 1
    obstacles = [counters.view_fault(cache, start, lengths)]
    if tokens:
        obstacles.append(row_range_faults(layout, tokens, asked))
        if write or call.mask is None:  # a tree need not fit the cache; only its accepted path must
            obstacles.append(counters.write_fault(cache, start, start + asked))
    cache, count, faults = admit(cache, asked, jnp.maximum(bad_masks, options.fault), *obstacles)

    assert call.q is not None
    if tokens and write and causal and call.mask is None:
        attended, cache = _storing_pass(cache, call.q, tokens, count, most, options)
    else:
        positions = consecutive(start, count, size)
        if call.depths is not None or not (tokens or causal):
            steps = 0 if call.depths is None else call.depths
            positions = jnp.where(jnp.arange(size) < count[:, None], start[:, None] + steps, -1)
        mask = jnp.ones((batch, size, size), bool) if tokens and not causal and call.mask is None else call.mask
        attended = _reading_pass(cache, call.q, positions, tokens, mask, most, options)
        # Whatever writes to the returned cache now waits for these reads, and so can write in place.
        after = zero_after(attended.out)
        cache = stored(cache, tokens, count + after, most) if tokens and write else counters.flag(cache, after)

    out, lse = (where_rows(counters.is_flagged(cache), jnp.nan, x) for x in attended)
    return Attended(expand(out, given, 0), expand(lse, given, -jnp.inf)), cache, faults


def _storing_pass(
    cache: KVCache, q: Array, tokens: Parts, count: Array, most: Array | int, options: Options
) -> tuple[Attended, KVCache]:
    """Each chunk is stored before the next attends to it."""

    def step(carry: tuple[Attended, KVCache], offset: Array) -> tuple[Attended, KVCache]:
        own, (queries, fresh) = jnp.clip(count - offset, 0, CHUNK), chunk_at((q, tokens), offset)
        attended, cache = attend_and_store(carry[1], queries, fresh, own, options)
        return _filled_in(carry[0], attended, offset), cache

    return each_chunk(step, (blank_result(cache, q), cache), q.shape[1], most)


def _reading_pass(
    cache: KVCache,
    q: Array,
    positions: Array,
    tokens: Parts | None,
    mask: Array | None,
    most: Array | int,
    options: Options,
) -> Attended:
    """The cache stays as it is, and each chunk of queries meets the call's own tokens as floats."""
    own = None if tokens is None else own_tokens(cache, tokens, positions)

    def step(result: Attended, offset: Array) -> Attended:
        masked = None if own is None else own._replace(mask=chunk_at(mask, offset))
        attended = attend_chunk(cache, chunk_at(q, offset), chunk_at(positions, offset), masked, options)
        return _filled_in(result, attended, offset)

    return each_chunk(step, blank_result(cache, q), q.shape[1], most)


def blank_result(cache: KVCache, q: Array) -> Attended:
    """That of padding."""
    out = jnp.zeros((*q.shape[:-1], cache._layout.record.values.dim), q.dtype)
    return Attended(out, jnp.full(q.shape[:-1], -jnp.inf, jnp.float32))


def _filled_in(result: Attended, chunk: Attended, offset: Array) -> Attended:
    return jax.tree.map(lambda whole, part: lax.dynamic_update_slice_in_dim(whole, part, offset, 1), result, chunk)

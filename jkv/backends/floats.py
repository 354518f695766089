"""Attention in XLA over a chunk of queries, and over tokens that they see as floats: exact ones, and a call's own."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jkv.arrays import ceil_div, largest_divisor
from jkv.backends.interface import Attended, Call, Options, Partial, Visible, flat
from jkv.backends.scores import MASKED, final_scores, weights_of
from jkv.cache.layout import Layout
from jkv.cache.record import Parts
from jkv.calibration.basis import Basis
from jkv.calibration.given import Calibration
from jkv.errors import MAX_LENGTH

Carry = TypeVar("Carry")

CHUNK = 128  # the most tokens of a row that XLA and the CPU's kernel work on at once
_SCORES = 2**22  # computed at once, so that a prefill's temporaries stay small beside the cache


def each_chunk(run: Callable[[Carry, Any], Carry], carry: Carry, slots: Array) -> Carry:
    """Calls `run(carry, offset)` for the chunks in which some row has a token. `slots` are `[batch, tokens]`."""
    if slots.shape[1] <= CHUNK:
        return run(carry, 0)
    count = ceil_div((slots >= 0).sum(1, jnp.int32).max(), CHUNK)
    return lax.fori_loop(0, count, lambda i, carry: run(carry, jnp.int32(i) * CHUNK), carry)


def chunk_at(arrays: Any, offset: Array | int, axis: int = 1) -> Any:
    return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, offset, min(CHUNK, x.shape[axis]), axis), arrays)


def with_chunk(result: Attended, chunk: Attended, offset: Array) -> Attended:
    return jax.tree.map(lambda whole, part: lax.dynamic_update_slice_in_dim(whole, part, offset, 1), result, chunk)


def by_head(x: Array, heads: int) -> Array:
    """From `[batch, tokens, query_heads, ...]` to `[batch, heads, tokens * group, ...]`."""
    return x.reshape(*x.shape[:2], heads, -1, *x.shape[3:]).swapaxes(1, 2).reshape(len(x), heads, -1, *x.shape[3:])


def normalized(whole: Partial, q: Array) -> Attended:
    """In the shape and the dtype of `q`, which is `[batch, tokens, query_heads, dim]`."""

    def like_q(x: Array) -> Array:
        return x.reshape(*x.shape[:2], q.shape[1], -1, *x.shape[3:]).swapaxes(1, 2).reshape(*q.shape[:3], *x.shape[3:])

    out = whole.weighted / jnp.where(whole.total == 0, 1, whole.total)[..., None]
    return Attended(like_q(out).astype(q.dtype), like_q(whole.peak + jnp.log(whole.total)))


class Queries(NamedTuple):
    """The queries of each KV head lie side by side, token after token."""

    vectors: Array  # [batch, heads, tokens * group, dim], in the caller's dtype and not yet scaled
    visible: Visible  # [batch, tokens]; padding sees nothing
    scale: Array
    softcap: Array | None
    sinks: Array | None  # [heads, tokens * group]

    @classmethod
    def of(cls, q: Array, heads: int, visible: Visible, options: Options) -> "Queries":
        sinks = None if options.sinks is None else jnp.tile(options.sinks.reshape(heads, -1), q.shape[1])
        return cls(by_head(q, heads), visible, options.scale, options.usable_softcap, sinks)

    @property
    def tokens(self) -> int:
        return self.visible.low.shape[1]

    @property
    def of_rows(self) -> Visible:
        """`[batch]`: what any of a row's queries sees."""
        if self.tokens == 1:
            return Visible(*(x[:, 0] for x in self.visible))
        low, high, end = self.visible
        return Visible(jnp.where(end > 0, low, MAX_LENGTH).min(1), high.max(1), end.max(1))

    @property
    def coded_ranges(self) -> tuple[Array, Array]:
        """`low` and `high`, for each query."""
        return self.for_each(self.visible.low), self.for_each(self.visible.high)

    def before(self, ends: Array) -> "Queries":
        """Seeing only the slots below each row's end."""
        return self._replace(visible=self.visible.before(ends[:, None]))

    def for_each(self, per_token: Array) -> Array:
        """From `[batch, tokens, ...]` to `[batch, queries, ...]`."""
        return per_token.repeat(self.vectors.shape[2] // self.tokens, 1)


class Unquantized(NamedTuple):
    """Tokens that queries see as float32."""

    tokens: Parts  # [batch, tokens, heads, dim]
    seen: Array  # [batch, query tokens, tokens]


class Own(NamedTuple):
    """Tokens that are not in the cache, or not yet."""

    tokens: Parts  # rounded to their logical dtypes
    decoded: Parts | None  # what their codes will give; None where no query can tell the two apart
    slots: Array

    @staticmethod
    def shows_codes(layout: Layout, width: int) -> bool:
        return layout.is_lossy and width > layout.exact.recent

    def as_seen(self, layout: Layout, seen: Array, is_exact: Array) -> list[Unquantized]:
        """Both masks are `[batch, query tokens, tokens]`."""
        if self.decoded is None or layout.spec.exact is None:
            return [Unquantized(self.decoded or self.tokens, seen)]
        return [Unquantized(self.decoded, seen & ~is_exact), Unquantized(self.tokens, seen & is_exact)]


class Floats(NamedTuple):
    keys: Array  # [batch, heads, tokens, dim]
    values: Array
    seen: Array  # [batch, queries, tokens]


def join_floats(layout: Layout, queries: Queries, groups: Sequence[Unquantized]) -> Floats:
    if not groups:  # one token that no query sees, so that back ends need no special case
        batch, heads = queries.vectors.shape[:2]
        nothing = tuple(jnp.zeros((batch, 1, heads, part.dim), jnp.float32) for part in layout.record.parts)
        groups = [Unquantized(nothing, jnp.zeros((batch, queries.tokens, 1), bool))]
    keys, values = layout.record.join([jnp.concatenate(xs, 1) for xs in zip(*(group.tokens for group in groups))])
    seen = jnp.concatenate([group.seen for group in groups], 2)
    # A stale NaN would survive a weight of zero.
    values = jnp.where(seen.any(1)[..., None, None], values, 0)
    return Floats(keys.swapaxes(1, 2), values.swapaxes(1, 2), queries.for_each(seen))


def add_floats(so_far: Partial, queries: Queries, floats: Floats, basis: Basis | None = None) -> Partial:
    """`so_far`, joined by the floats and the sinks. If it is attention over codes, it comes with their `basis`."""
    sinks = queries.sinks

    def add(so_far: Partial, q: Array, floats: Floats, calibration: Calibration | None) -> Partial:
        (weighted, total, old_peak), (keys, values, seen) = so_far, floats
        if basis is not None:
            weighted = Basis(basis.format, calibration).leave(weighted, total[..., None])
        products = jnp.einsum("hqd,htd->hqt", q.astype(jnp.float32) * queries.scale, keys, precision="highest")
        scores = final_scores(products, queries.softcap, seen)
        peak = jnp.maximum(old_peak, scores.max(-1))
        peak = peak if sinks is None else jnp.maximum(peak, sinks)
        decay, weights = jnp.exp(old_peak - peak), weights_of(scores, peak[..., None], seen)
        total = total * decay + weights.sum(-1) + (0 if sinks is None else jnp.exp(sinks - peak))
        weighted = weighted * decay[..., None] + jnp.einsum("hqt,htd->hqd", weights, values, precision="highest")
        return Partial(weighted, total, peak)

    batch, others = len(so_far.total), (queries.vectors, floats, None if basis is None else basis.calibration)
    size = largest_divisor(batch, _SCORES // (so_far.total[0].size * floats.seen.shape[2]))

    def turn(i: Array, so_far: Partial) -> Partial:
        done = jax.vmap(add)(*jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, i * size, size), (so_far, *others)))
        return jax.tree.map(lambda old, new: lax.dynamic_update_slice_in_dim(old, new, i * size, 0), so_far, done)

    return jax.vmap(add)(so_far, *others) if size == batch else lax.fori_loop(0, batch // size, turn, so_far)


def with_own_tokens(layout: Layout, call: Call, stored: Attended, own: Own, early: Own | None) -> Attended:
    """For a call with a mask, or that writes nothing: joins them to the float32 attention over the `stored` ones."""
    (q, stored), heads = call.by_segment((call.q, stored)), call.tokens[0].shape[1]

    def run_chunk(result: Attended, offset: Array) -> Attended:
        own_q, slots, mask, (out, lse) = chunk_at((q, own.slots, call.mask, stored), offset)
        queries = Queries.of(own_q, heads, Visible.of(layout, slots, 0), call.options._replace(sinks=None))

        def add(so_far: Partial, groups: list[Unquantized]) -> Partial:
            return add_floats(so_far, queries, join_floats(layout, queries, groups))

        def add_chunk(so_far: Partial, offset: Array) -> Partial:
            groups = as_seen(layout, slots, chunk_at(own, offset), chunk_at(mask, offset, 2))
            if call.width <= CHUNK:
                return add(so_far, groups)
            return lax.cond(jnp.stack([x.seen for x in groups]).any(), lambda: add(so_far, groups), lambda: so_far)

        out, lse = by_head(out, heads), by_head(lse, heads)
        whole = Partial(out, jnp.float32(lse != -jnp.inf), jnp.maximum(lse, MASKED))
        whole = whole if early is None else add(whole, as_seen(layout, slots, early, None))
        return with_chunk(result, normalized(each_chunk(add_chunk, whole, own.slots), own_q), offset)

    return flat(each_chunk(run_chunk, Attended.blank(layout, q), own.slots))


def as_seen(layout: Layout, slots: Array, own: Own, mask: Array | None) -> list[Unquantized]:
    """Those tokens, as queries at those slots see them. No mask is causal."""
    queries, tokens = slots[:, :, None], own.slots[:, None]
    if mask is None:
        seen = layout.sees(queries, tokens)
    else:
        seen = mask & (queries >= 0) & layout.in_range(tokens, layout.first_visible(queries), 2**31 - 1)
    return own.as_seen(layout, seen & (tokens >= 0), layout.is_exact(queries, tokens))

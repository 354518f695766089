"""The tokens that queries see besides codes, which are the exact ones and a call's own, and attention over them."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jkv.arrays import largest_divisor
from jkv.backends.interface import Partial, Queries, Sight, Unquantized
from jkv.backends.scores import final_scores, weights_of
from jkv.cache import exact
from jkv.cache.layout import Layout
from jkv.cache.storage import Storage
from jkv.spec.basis import Basis
from jkv.spec.calibration import Calibration

_SCORES = 2**22  # computed at once, so that a prefill's temporaries stay small beside the cache


class Floats(NamedTuple):
    keys: Array  # [batch, heads, tokens, dim]
    values: Array
    seen: Array  # [batch, queries, tokens]


def floats_of(storage: Storage, queries: Queries, own: Sequence[Unquantized]) -> Floats:
    sight, copies = (
        Sight(*(x[..., None] for x in queries.sight)),
        (exact.read(storage.rows, x) for x in storage.buffers),
    )
    held = [Unquantized(tokens, sight.sees_copy(storage.layout, slots[:, None])) for tokens, slots in copies]
    return join_floats(storage.layout, queries, [*held, *own])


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


def complete(storage: Storage, coded: Partial, queries: Queries, own: Sequence[Unquantized]) -> Partial:
    """Whole attention, from that over the codes."""
    basis = storage.layout.record.values.basis(jax.tree.map(lambda x: x[:, :, None], storage.calibration))
    return add_floats(coded, queries, floats_of(storage, queries, own), basis)

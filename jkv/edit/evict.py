"""Dropping tokens: `importance` scores them, and `evict` keeps each head's best."""

import dataclasses
import functools
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
from jax import Array, lax

from jkv.arrays import ceil_div, is_traced, on_host, standard_promotion, where_rows, without_gradient
from jkv.cache.counters import gives_nan
from jkv.cache.eviction import drop_tokens, least_kept
from jkv.cache.faults import raise_if_concrete
from jkv.cache.kvcache import KVCache, ends_of, layout_of
from jkv.cache.layout import Layout
from jkv.cache.leaves import abstract_cache, axes_of
from jkv.cache.probes import refuse_probes
from jkv.cache.sharding import per_shard
from jkv.cache.storage import storage_of
from jkv.cache.trees import batch_size
from jkv.create.empty import choose_layout_like
from jkv.errors import KVCacheError, expect_type, integer
from jkv.inputs import Numbers, floating, integers
from jkv.spec.retention import Full
from jkv.step.call import check_options, check_queries
from jkv.step.read import read_shard

_TURN = 512  # slots that are decoded at a time


def _evictable(cache: KVCache, name: str) -> Layout:
    batch_size(cache)
    refuse_probes(cache, name)
    if (layout := layout_of(cache)).page_size:
        raise KVCacheError(f"{name} takes contiguous caches, and this one is paged; take a row out first", "cache")
    if layout.is_ring:
        raise KVCacheError(f"{name} takes a Full cache, and this one is a {cache.spec.retention}", "retention")
    return layout


@standard_promotion
def importance(cache: KVCache, q: Numbers, *, scale: Numbers | None = None) -> Array:
    """The mean attention that some queries give to each token, times the norm of its value.

    Args:
        cache: One layer's contiguous `Full` cache.
        q: Queries `[batch, tokens, query_heads, head_dim]`. Each sees every token that its row holds.
        scale: As in `attend`.

    Returns:
        float32 `[batch, kv_heads, slots]`, in the order of `read`, with `-inf` for an empty slot.
    """
    _evictable(cache, "importance")
    q = check_queries(cache, q, (len(cache.lengths), "tokens"))
    if not q.shape[1]:
        raise KVCacheError("q must have at least one token", "q")
    return _importance(cache, q, check_options(cache, q.shape[2], scale, None, None).scale)


@jax.jit
def _importance(cache: KVCache, q: Array, scale: Array) -> Array:
    run = per_shard(layout_of(cache), _score, (axes_of(cache), "b.h", ""), "bh")
    return run(cache, *without_gradient((q, scale)))


def _score(cache: KVCache, q: Array, scale: Array) -> Array:
    """In two passes over the tokens, of which the first finds each softmax's denominator."""
    span = layout_of(cache).span
    size, (batch, tokens, _, dim) = min(_TURN, span), q.shape
    heads = storage_of(cache).codes.shape[-4]
    q = (q.astype(jnp.float32) * scale).reshape(batch, tokens, heads, -1, dim).swapaxes(1, 2)
    q, turns = q.reshape(batch, heads, -1, dim), ceil_div(ends_of(cache).max(), size)

    def scores_and_norms(turn: Array) -> tuple[Array, Array]:
        keys, values, positions = read_shard(cache, jnp.int32(turn * size), size)
        scores = jnp.einsum("bhqd,bthd->bhqt", q, keys.astype(jnp.float32), precision="highest")
        norms = jnp.linalg.norm(values.astype(jnp.float32), axis=-1).swapaxes(1, 2)
        return jnp.where(positions[:, None, None] < 0, -jnp.inf, scores), norms

    def add_up(turn: Array, lse: Array) -> Array:
        return jnp.logaddexp(lse, jax.nn.logsumexp(scores_and_norms(turn)[0], -1, keepdims=True))

    def fill_in(turn: Array, result: Array) -> Array:
        scores, norms = scores_and_norms(turn)
        return lax.dynamic_update_slice_in_dim(result, jnp.exp(scores - lse).mean(2) * norms, turn * size, 2)

    lse = lax.fori_loop(0, turns, add_up, jnp.full((*q.shape[:3], 1), -jnp.inf, jnp.float32))
    result = lax.fori_loop(0, turns, fill_in, jnp.zeros((batch, heads, ceil_div(span, size) * size), jnp.float32))
    result = where_rows(gives_nan(cache), jnp.nan, result[..., :span])
    return jnp.where(jnp.arange(span) < ends_of(cache)[:, None, None], result, -jnp.inf)


@overload
def evict(
    cache: KVCache, scores: Numbers, keep: Numbers, *, capacity: int | None = None, return_slots: Literal[True]
) -> tuple[KVCache, Array]: ...
@overload
def evict(cache: KVCache, scores: Numbers, keep: Numbers, *, capacity: int | None = None) -> KVCache: ...
@standard_promotion
def evict(
    cache: KVCache, scores: Numbers, keep: Numbers, *, capacity: int | None = None, return_slots: bool = False
) -> Any:
    """Leaves `keep` tokens in each KV head: the exact ones, and then that head's best. They stay in their order.

    `lengths` stays the next position. A key that calibrates itself may be encoded again, and other codes only move.

    Args:
        cache: One layer's contiguous `Full` cache.
        scores: Floats `[batch, kv_heads, slots]`, from `importance` or a rule of your own. Infinities are allowed, and
            the scores of empty slots are ignored. Of equal scores, the newer token wins.
        keep: One integer, or `[batch]`. A row with no more tokens than that stays as it is.
        capacity: The slots of the new cache. By default the shapes stay, so that a loop under `jit` may evict.
        return_slots: Whether to return which tokens each head has kept.

    Returns:
        The new cache. With `return_slots`, also int32 `[batch, kv_heads, new slots]`: the slot that each token had
        before, or -1 where the new one is empty.
    """
    layout, batch = _evictable(cache, "evict"), len(cache.lengths)
    expect_type("return_slots", return_slots, bool, "True or False, and static under jit")
    scores = floating("scores", scores, (batch, cache.spec.num_kv_heads, layout.span))
    keeps = integers("keep", keep)
    keeps = integers("keep", keeps, (batch,)) if keeps.ndim else keeps
    if not is_traced(keep) and (least := on_host(keep).min()) < least_kept(layout):
        raise KVCacheError(f"keep is {least}, and must be at least {least_kept(layout)}, with the exact tokens", "keep")
    if capacity is not None:
        retention = Full(integer("capacity", capacity, least_kept(layout), layout.span))
        layout = choose_layout_like(layout, dataclasses.replace(cache.spec, retention=retention))
    evicted, slots, faults = _evict(cache, scores, keeps, layout)
    raise_if_concrete({"0": cache}, [faults])
    return (evicted, slots) if return_slots else evicted


@functools.partial(jax.jit, static_argnames="layout")
def _evict(cache: KVCache, scores: Array, keep: Array, layout: Layout) -> tuple[KVCache, Array, Array]:
    axes, after = axes_of(cache), axes_of(abstract_cache(layout, len(cache.lengths)))
    run = per_shard(layout, functools.partial(drop_tokens, layout=layout), (axes, "bh", "b"), (after, "bh", "b"))
    return run(cache, lax.stop_gradient(scores), jnp.broadcast_to(keep, cache.lengths.shape))

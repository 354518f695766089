"""`trim`, `reset` and `resume`, which change a row's counters and touch no token."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jkv.arrays import standard_promotion
from jkv.cache import counters, probes
from jkv.cache.faults import raise_if_concrete
from jkv.cache.kvcache import KVCache, layout_of
from jkv.cache.leaves import axes_of
from jkv.cache.sharding import per_shard
from jkv.cache.trees import Caches, tree_of
from jkv.edit.rows import replaced_state
from jkv.inputs import Numbers, booleans, integers


@standard_promotion
def trim(caches: Caches, n: Numbers) -> Caches:
    """Drops each row's newest tokens, such as rejected drafts, in all the layers or in none.

    Args:
        caches: A cache, or a pytree of them. Recurrent state cannot be trimmed, and raises.
        n: How many tokens: one integer, or `[batch]`. A `Window` or a `Chunked` cache can take back `spec.rollback`,
            and one after any write.

    Returns:
        The caches as they were before those tokens were written.
    """
    if probes.are_in(caches):
        return probes.edit(caches, lambda bare: trim(bare, n))
    tree = tree_of(caches)
    tree.refuse_state("trim")
    batch, n = tree.batch_size, integers("n", n)
    trimmed, faults = _trim(list(tree.caches.values()), integers("n", n, (batch,)) if n.ndim else jnp.full(batch, n))
    raise_if_concrete(tree.caches, faults)
    return tree.rebuilt(trimmed)


@jax.jit
def _trim(layers: list[KVCache], n: Array) -> tuple[list[KVCache], list[Array]]:
    def shorten(cache: KVCache, n: Array, refusal: Array) -> KVCache:
        return counters.flag(counters.trim(cache, n), refusal)

    # A row that has a fault in any layer stays as it is in all of them.
    n = jnp.where(functools.reduce(jnp.logical_or, map(counters.is_flagged, layers)), 0, n)
    faults = [per_shard(layout_of(c), counters.trim_fault, (axes_of(c), "b"), "b")(c, n) for c in layers]
    refusal = functools.reduce(jnp.maximum, faults)
    n = jnp.where(refusal == 0, n, 0)
    return [per_shard(layout_of(c), shorten, (axes_of(c), "b", "b"), axes_of(c))(c, n, refusal) for c in layers], faults


@standard_promotion
def reset(caches: Caches, mask: Numbers) -> Caches:
    """Empties some rows, and clears their faults.

    Args:
        caches: A cache, or a pytree of caches and recurrent state. The state's rows become zeros.
        mask: Booleans `[batch]`, true for the rows to empty. Integers are refused, since they could be row numbers.

    Returns:
        The caches, with those rows ready for a new text.
    """
    if probes.are_in(caches):
        return probes.edit(caches, lambda bare: reset(bare, mask))
    tree = tree_of(caches)
    mask = booleans("mask", mask, (tree.batch_size,))
    return tree.rebuilt(_reset(list(tree.caches.values()), mask), lambda _, x: replaced_state(x, mask, 0))


@jax.jit
def _reset(layers: list[KVCache], mask: Array) -> list[KVCache]:
    return [per_shard(layout_of(c), counters.reset, (axes_of(c), "b"), axes_of(c))(c, mask) for c in layers]


@standard_promotion
def resume(caches: Caches) -> Caches:
    """Lifts the flags that bad `query_starts` left, so that every row goes on from its `lengths`.

    Other faults stay, since they may have stopped a row in some layers and not in the others.

    Args:
        caches: A cache, or a pytree of them. Recurrent state has taken in the refused step, and raises.

    Returns:
        The caches as they were before that step.
    """
    tree = tree_of(caches)
    tree.refuse_state("resume")
    return tree.rebuilt(map(counters.resume, tree.caches.values()))

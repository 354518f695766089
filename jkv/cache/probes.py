"""The seam through which `jkv.fit` follows a model: the caches that it hands out carry a `Probe`."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
from jax import Array

from jkv.cache.kvcache import KVCache, is_cache
from jkv.cache.trees import Caches
from jkv.errors import KVCacheError

# A call with all of its arguments but the cache. A probe may repeat it on caches of its own.
Attend = Callable[[KVCache], tuple[Array, KVCache, Array]]  # gives the output, the cache and the log-sum-exp
Change = Callable[[KVCache], KVCache]


class Tokens(NamedTuple):
    """What a call brings, once it has been checked. A packed call counts as one row, with its `positions`."""

    q: Array | None
    k: Array | None
    valid: Array | None
    layer: Array | None
    causal: bool = True
    write: bool = True
    positions: Array | None = None


class Probe(Protocol):
    """A pytree that rides on a cache. Each method is told of a call, and gives the probe that rides on afterwards."""

    def attended(self, before: KVCache, tokens: Tokens, out: Array, repeat: Attend) -> tuple[Array, "Probe"]:
        """Also gives the output that the model goes on with."""

    def updated(self, before: KVCache, tokens: Tokens, repeat: Change) -> "Probe": ...

    def edited(self, repeat: Change) -> "Probe":
        """For a call that keeps the rows and brings no tokens, such as `trim` or `reset`."""


def attend(cache: KVCache, tokens: Tokens, run: Attend) -> tuple[Array, KVCache, Array]:
    """`run(cache)`, of which the cache's probe is told if it has one."""
    if (probe := probe_of(cache)) is None:
        return run(cache)
    out, after, lse = run(before := attach(cache, None))
    out, probe = probe.attended(before, tokens, out, run)
    return out, attach(after, probe), lse


def update(cache: KVCache, tokens: Tokens, run: Change) -> KVCache:
    """As `attend`."""
    if (probe := probe_of(cache)) is None:
        return run(cache)
    before = attach(cache, None)
    return attach(run(before), probe.updated(before, tokens, run))


def edit(caches: Caches, run: Callable[[Any], Any]) -> Caches:
    """For a pytree with probes. `run` takes it without them, and takes single caches too."""

    def follow(old: Any, new: Any) -> Any:
        return new if (probe := probe_of(old)) is None else attach(new, probe.edited(run))

    bare = jax.tree.map(lambda x: attach(x, None) if is_cache(x) else x, caches, is_leaf=is_cache)
    return jax.tree.map(follow, caches, run(bare), is_leaf=is_cache)


def attach(cache: KVCache, probe: Any) -> KVCache:
    """None takes the probe off."""
    return dataclasses.replace(cache, _probe=probe)


def probe_of(node: object) -> Any:
    return node._probe if is_cache(node) else None


def are_in(caches: object) -> bool:
    return any(probe_of(node) is not None for node in jax.tree.leaves(caches, is_leaf=is_cache))


def refuse_probes(caches: object, name: str) -> None:
    if are_in(caches):
        raise KVCacheError(f"fit cannot follow {name}; give it a forward that attends to plain rows", "forward")

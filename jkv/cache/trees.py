"""Finds the caches in a caller's pytree, and any recurrent state beside them."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jkv.cache.kvcache import KVCache, is_cache
from jkv.cache.leaves import stack_shape
from jkv.errors import KVCacheError, expect_type

# A cache, or any pytree of them.
Caches = TypeVar("Caches")


@dataclasses.dataclass(frozen=True)
class Tree:
    """A pytree's caches and plain arrays, in order. A name is a dotted path, such as `3` or `local.0`."""

    nodes: dict[str, Any]
    structure: Any

    @property
    def caches(self) -> dict[str, KVCache]:
        return {name: node for name, node in self.nodes.items() if is_cache(node)}

    @property
    def arrays(self) -> dict[str, Array]:
        return {name: node for name, node in self.nodes.items() if not is_cache(node)}

    @property
    def batch_size(self) -> int:
        """That which all share. A stack raises."""
        for cache in self.caches.values():
            batch_size(cache)
        return self.rows

    @property
    def rows(self) -> int:
        """The same, for functions that take stacks too."""
        sizes = {cache.lengths.shape[-1] for cache in self.caches.values()}
        if len(sizes) != 1:
            raise KVCacheError(f"expected caches of one batch size, got sizes {sorted(sizes)}", "caches")
        return sizes.pop()

    def refuse_state(self, function: str) -> None:
        """For a function that goes back to an earlier step."""
        if name := next(iter(self.arrays), None):
            raise KVCacheError(
                f"{function} cannot undo the recurrent state of layer {name}; pass the caches alone", "caches"
            )

    def rebuilt(self, caches: Iterable[KVCache], change: Callable[[str, Array], Array | None] = lambda _, x: x) -> Any:
        """The pytree with other caches, and with each plain array changed."""
        nodes = dict(zip(self.caches, caches)) | {name: change(name, x) for name, x in self.arrays.items()}
        return jax.tree.unflatten(self.structure, [nodes[name] for name in self.nodes])


def name_of(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".") or "0"


def tree_of(caches: object) -> Tree:
    leaves, structure = jax.tree.flatten_with_path(caches, is_leaf=is_cache)
    nodes: dict[str, Any] = {}
    for path, leaf in leaves:
        name = name_of(path)
        if is_cache(leaf):
            stack_shape(leaf)
        elif not is_state(leaf):
            expected = "a KVCache, or an array of numbers that leads with the batch axis"
            raise KVCacheError(f"layer {name} must be {expected}, got {type(leaf).__name__}", "caches")
        while name in nodes:  # as for the key "a.b" beside a nested one
            name += "'"
        nodes[name] = leaf
    tree = Tree(nodes, structure)
    # Beside a stack of caches, the state may be stacked too.
    leads = {lead for cache in tree.caches.values() for lead in (cache.lengths.shape, cache.lengths.shape[-1:])}
    for name, array in tree.arrays.items():
        if not any(array.shape[: len(lead)] == lead for lead in leads):
            expected = "a KVCache, or an array beside caches that leads with their batch axis"
            raise KVCacheError(f"layer {name} must be {expected}, got shape {array.shape}", "caches")
    return tree


def is_state(leaf: object) -> bool:
    """Whether a leaf can be recurrent state."""
    if not isinstance(leaf, Array | np.ndarray | jax.ShapeDtypeStruct) or not leaf.shape:
        return False
    return jnp.issubdtype(leaf.dtype, jnp.number) or leaf.dtype == bool


def batch_size(cache: KVCache, *, stacked: bool = False) -> int:
    """Of one layer's cache, or with `stacked` of a stack of layers. Anything else raises."""
    expect_type("cache", cache, KVCache, "one layer's KVCache")
    stack = stack_shape(cache)
    if stacked and not stack:
        raise KVCacheError("layer needs a stack of caches, with the layers leading every leaf", "layer")
    if len(stack) > stacked:
        hint = "map the call over it with jax.vmap, or pass layer= where the function takes it"
        raise KVCacheError(f"this cache is a stack of {stack} layers; {hint}", "cache")
    return cache.lengths.shape[-1]

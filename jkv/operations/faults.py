"""Turns the faults that rows carry into errors, and finds the caches in a caller's pytree."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jkv.errors import Fault, KVCacheError, expect_type
from jkv.state.cache import KVCache, is_cache


def layer_name(path: jax.tree_util.KeyPath) -> str:
    """Such as `layer 3` or `layer local.0`."""
    return f"layer {jax.tree_util.keystr(path, simple=True, separator='.') or 0}"


def named_layers(caches: Any) -> dict[str, KVCache]:
    layers: dict[str, KVCache] = {}
    for path, leaf in jax.tree.leaves_with_path(caches, is_leaf=is_cache):
        name = layer_name(path)
        if not is_cache(leaf):
            raise KVCacheError(f"{name} must be a KVCache, got {type(leaf).__name__}", "caches")
        layers[name + "'" * len(layers) * (name in layers)] = leaf
    return layers


def batch_size(cache: KVCache) -> int:
    """Of one layer's cache; anything else raises."""
    expect_type("cache", cache, KVCache, "one layer's KVCache")
    if cache.lengths.ndim != 1:
        raise KVCacheError(
            f"this cache is a stack of {cache.lengths.shape[:-1]} layers; map the call over it with jax.vmap", "cache"
        )
    return cache.lengths.shape[0]


def flatten(caches: Any) -> tuple[list[KVCache], Any, int]:
    """The layers of a pytree, its structure, and the batch size that they share."""
    layers = named_layers(caches)
    sizes = {batch_size(cache) for cache in layers.values()}
    if len(sizes) != 1:
        raise KVCacheError(f"expected caches of one batch size, got sizes {sorted(sizes)}", "caches")
    return list(layers.values()), jax.tree.structure(caches, is_leaf=is_cache), sizes.pop()


def flag(cache: KVCache, faults: Array) -> KVCache:
    """Records faults. A row keeps the first that it met."""
    return dataclasses.replace(cache, _faults=jnp.where(cache._faults != 0, cache._faults, faults))


def on_host(array: Array) -> np.ndarray:
    if getattr(array, "is_fully_addressable", True):
        return np.asarray(array)
    from jax.experimental import multihost_utils

    return np.asarray(multihost_utils.process_allgather(array, tiled=True))


def raise_if_concrete(caches: Any, faults: Sequence[Array]) -> None:
    """Raises the faults that one call met in each layer, unless the call is being traced."""
    if any(isinstance(codes, jax.core.Tracer) for codes in faults):
        return
    for (name, cache), codes in zip(named_layers(caches).items(), faults):
        if len(found := np.argwhere(host := on_host(codes))):
            *stack, row = found[0]
            where = f"{name}{''.join(f'[{i}]' for i in stack)}, row {row}"
            if codes.shape == cache.lengths.shape and not isinstance(cache.lengths, jax.core.Tracer):
                where += f" (length {on_host(cache.lengths)[tuple(found[0])]}, {cache.spec.retention})"
            raise Fault(host[tuple(found[0])]).error(where)


def check(caches: Any) -> None:
    """Raises `KVCacheError` naming the layer, row and cause if a traced call flagged a row."""
    faults = [cache._faults for cache in named_layers(caches).values()]
    if any(isinstance(codes, jax.core.Tracer | jax.ShapeDtypeStruct) for codes in faults):
        raise KVCacheError("check needs concrete caches; call it outside jit", "caches")
    raise_if_concrete(caches, faults)

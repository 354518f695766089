"""Turns the faults that rows carry into errors."""

from collections.abc import Iterable

import jax
import numpy as np
from jax import Array

from jkv.arrays import is_traced, on_host
from jkv.errors import Fault, KVCacheError
from jkv.operations.trees import tree_of
from jkv.state.cache import KVCache


def raise_if_concrete(caches: dict[str, KVCache], faults: Iterable[Array]) -> None:
    """Raises the faults that one call met in each named layer, unless the call is being traced."""
    if is_traced(faults := list(faults)):
        return
    for (name, cache), codes in zip(caches.items(), map(on_host, faults)):
        if codes.any():
            *stack, row = index = tuple(np.argwhere(codes)[0])
            where = f"layer {name}{''.join(f'[{i}]' for i in stack)}, row {row}"
            if codes.shape == cache.lengths.shape and not is_traced(cache.lengths):
                where += f" (length {on_host(cache.lengths)[index]}, {cache.spec.retention})"
            raise Fault(codes[index]).error(where)


def check(caches: object) -> None:
    """Reports what went wrong in traced calls, which flag a row where an eager call would raise.

    Args:
        caches: A cache, or a pytree of caches and recurrent state. Call it outside `jit`.

    Raises:
        KVCacheError: Naming the layer, the row and the cause of the first fault.
    """
    layers = tree_of(caches).caches
    faults = [cache._faults for cache in layers.values()]
    if any(isinstance(codes, jax.core.Tracer | jax.ShapeDtypeStruct) for codes in faults):
        raise KVCacheError("check needs concrete caches; call it outside jit", "caches")
    raise_if_concrete(layers, faults)

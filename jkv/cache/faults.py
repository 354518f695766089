"""Turns the faults that rows carry into errors, and ruinous noise into a warning."""

import warnings
from collections.abc import Iterable

import jax
import numpy as np
from jax import Array

from jkv.arrays import is_traced, on_host
from jkv.cache import noise
from jkv.cache.kvcache import KVCache
from jkv.cache.trees import tree_of
from jkv.errors import Fault, KVCacheError
from jkv.spec.layer import CacheSpec

_warned_of: set[CacheSpec] = set()


def raise_if_concrete(caches: dict[str, KVCache], faults: Iterable[Array]) -> None:
    """Raises the faults that one call met in each named layer, unless the call is being traced."""
    if is_traced(faults := list(faults)):
        return
    for (name, cache), codes in zip(caches.items(), map(on_host, faults)):
        if codes.any():
            *stack, row = index = tuple(np.argwhere(codes)[0])
            where = f"{_layer(name, stack)}, row {row}"
            if codes.shape == cache.lengths.shape and not is_traced(cache.lengths):
                where += f" (length {on_host(cache.lengths)[index]}, {cache.spec.retention})"
            raise Fault(codes[index]).error(where)


def check(caches: object) -> None:
    """Reports what went wrong in traced calls, which flag a row where an eager call would raise.

    It also warns, once, if a layer's key format is so coarse for this model that it wrecks attention.

    Args:
        caches: A cache, or a pytree of caches and recurrent state. Call it outside `jit`.

    Raises:
        KVCacheError: Naming the layer, the row and the cause of the first fault.
    """
    raise_faults(layers := tree_of(caches).caches)
    for name, cache in layers.items():
        if cache.spec not in _warned_of and (ruined := noise.is_ruinous(cache)).any():
            _warned_of.update(each.spec for each in layers.values())
            warnings.warn(
                f"{_layer(name, np.argwhere(ruined)[0][:-1])}: the errors of {cache.key_format} are large enough to "
                "wreck attention on this model. jkv.fit calibrates every layer and chooses formats that suit it.",
                stacklevel=2,
            )


def warn_again_of(spec: CacheSpec) -> None:
    """A new cache may be another model's, or have another calibration."""
    _warned_of.discard(spec)


def raise_faults(layers: dict[str, KVCache]) -> None:
    faults = [cache._faults for cache in layers.values()]
    if any(isinstance(codes, jax.core.Tracer | jax.ShapeDtypeStruct) for codes in faults):
        raise KVCacheError("check needs concrete caches; call it outside jit", "caches")
    raise_if_concrete(layers, faults)


def _layer(name: str, stack: Iterable[int]) -> str:
    return f"layer {name}{''.join(f'[{i}]' for i in stack)}"

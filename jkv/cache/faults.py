"""Turns the faults that rows carry into errors, and their noise into a warning or an error."""

import warnings
from collections.abc import Iterable

import jax
import numpy as np
from jax import Array

from jkv.arrays import is_traced, on_host
from jkv.cache.kvcache import KVCache
from jkv.cache.trees import tree_of
from jkv.calibration import noise
from jkv.calibration.state import levels_of
from jkv.errors import NOISE_REMEDY, Fault, KVCacheError
from jkv.spec.layer import CacheSpec

_warned_of: set[CacheSpec] = set()


def raise_if_concrete(caches: dict[str, KVCache], faults: Iterable[Array | np.ndarray]) -> None:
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


def report_step(before: KVCache, faults: Array, estimate: Array | None) -> None:
    """Raises or warns of what a step has newly met, unless it is being traced. `estimate` is its noise afterwards."""
    raise_if_concrete({"0": before}, [faults])
    if estimate is not None and not is_traced(estimate) and (levels := levels_of(estimate)).max() > noise.LIMIT:
        levels *= levels_of(before._calibration.noise) <= noise.RUIN
        raise_if_concrete({"0": before}, [_ruin(before, levels)])
        _warn("0", before, levels)


def check(caches: object) -> None:
    """Reports what went wrong in traced calls, which flag a row where an eager call would raise.

    It also warns, once, if a layer's format is so coarse for this model that it blurs attention.

    Args:
        caches: A cache, or a pytree of caches and recurrent state. Call it outside `jit`.

    Raises:
        KVCacheError: Naming the layer, the row and the cause of the first fault.
    """
    raise_faults(layers := tree_of(caches).caches)
    for name, cache in layers.items():
        if cache._layout.is_lossy and _warn(name, cache, levels_of(cache._calibration.noise)):
            _warned_of.update(each.spec for each in layers.values())


def warn_again_of(spec: CacheSpec) -> None:
    """A new cache may be another model's, or have another calibration."""
    _warned_of.discard(spec)


def raise_faults(layers: dict[str, KVCache]) -> None:
    faults = [cache._faults for cache in layers.values()]
    if any(isinstance(codes, jax.core.Tracer | jax.ShapeDtypeStruct) for codes in faults):
        raise KVCacheError("check needs concrete caches; call it outside jit", "caches")
    raise_if_concrete(layers, faults)
    for name, cache in layers.items():
        if cache._layout.is_lossy:
            raise_if_concrete({name: cache}, [_ruin(cache, levels_of(cache._calibration.noise))])


def _ruin(cache: KVCache, levels: np.ndarray) -> np.ndarray:
    return (levels > noise.RUIN) * cache._layout.is_strict * Fault.RUIN.value


def _warn(name: str, cache: KVCache, levels: np.ndarray) -> bool:
    is_loud = levels > noise.LIMIT
    if cache.spec in _warned_of or not is_loud.any():
        return False
    _warned_of.add(cache.spec)
    warnings.warn(
        f"{_layer(name, np.argwhere(is_loud)[0][:-1])}: the errors of {cache.key_format} keys and {cache.value_format} "
        f"values are large enough to blur attention on this model (noise {levels.max():.2g}); {NOISE_REMEDY}",
        stacklevel=3,
    )
    return True


def _layer(name: str, stack: Iterable[int]) -> str:
    return f"layer {name}{''.join(f'[{i}]' for i in stack)}"

"""Turns the faults that rows carry into errors, and their noise into a warning or an error."""

import functools
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jkv.arrays import is_traced, largest_copy, on_host
from jkv.cache.kvcache import KVCache
from jkv.cache.layout import Layout
from jkv.cache.leaves import axes_of
from jkv.cache.sharding import per_shard
from jkv.cache.trees import tree_of
from jkv.calibration import noise
from jkv.calibration.state import levels_of, worst_level
from jkv.errors import NOISE_REMEDY, Fault, KVCacheError
from jkv.spec.layer import CacheSpec
from jkv.spec.placement import names

_warned_of: set[CacheSpec] = set()


class _Health(NamedTuple):
    """Of a layer's rows, each in its worst head."""

    faults: Any
    levels: Any  # of noise; None without codes
    lengths: Any

    @classmethod
    def of(cls, cache: KVCache) -> "_Health":
        return (cls.on_devices if cache.placement or is_traced(cache) else cls.of_shard)(cache)

    @classmethod
    def of_shard(cls, cache: KVCache, get: Any = on_host) -> "_Health":
        estimate = cache._calibration.noise
        return cls(get(cache._faults), None if estimate is None else worst_level(get(estimate)), get(cache.lengths))

    @staticmethod
    @jax.jit
    def on_devices(cache: KVCache) -> "_Health":
        """Devices that share a row may each have met a fault, or rated queries, of their own."""
        axes, heads = axes_of(cache), names(cache.placement.heads) if cache.placement else ()

        def local(cache: KVCache) -> _Health:
            found = _Health.of_shard(cache, jnp.asarray)
            return lax.pmax(found, heads) if heads else found

        return per_shard(cache._layout, local, (axes,), axes.lengths)(cache)


def raise_if_concrete(caches: dict[str, KVCache], faults: Iterable[Array | np.ndarray]) -> None:
    """Raises the faults that one call met in each named layer, unless the call is being traced."""
    if is_traced(faults := list(faults)):
        return
    for (name, cache), codes in zip(caches.items(), faults):
        if (codes := largest_copy(codes)).any():
            has_lengths = codes.shape == cache.lengths.shape and not is_traced(cache.lengths)
            _raise(name, cache._layout, codes, on_host(cache.lengths) if has_lengths else None)


def report_step(before: KVCache, faults: Array, estimate: Array | None) -> None:
    """Raises or warns of what a step has newly met, unless it is being traced. `estimate` is its noise afterwards."""
    raise_if_concrete({"0": before}, [faults])
    if estimate is not None and not is_traced(estimate) and (levels := levels_of(estimate)).max() > noise.WARNING_LEVEL:
        levels *= levels_of(before._calibration.noise) <= noise.FAULT_LEVEL
        raise_if_concrete({"0": before}, [_noise_faults(before._layout, levels)])
        _warn("0", before._layout, levels)


def check(caches: object) -> None:
    """Reports what went wrong in traced calls, which flag a row where an eager call would raise.

    It also warns, once, if a layer's format is so coarse for this model that it blurs attention.

    Under `jit`, `scan` or `while_loop` it adds a test on the device, which calls the host only if there is something to
    report. The program then fails with a `JaxRuntimeError` that has the same message.

    Args:
        caches: A cache, or a pytree of caches and recurrent state.

    Raises:
        KVCacheError: Naming the layer, the row and the cause of the first fault.
    """
    layers = tree_of(caches).caches
    report = functools.partial(_report, {name: cache._layout for name, cache in layers.items()})
    found = list(map(_Health.of, _concrete_or_traced(layers)))
    if not is_traced(found):
        report(found)
        return

    def test(found: list[_Health]) -> None:
        are_due = [x.faults.any() | (x.levels is not None and (x.levels > noise.WARNING_LEVEL).any()) for x in found]
        lax.cond(jnp.stack(are_due).any(), lambda: jax.debug.callback(report, found), lambda: None)

    # On every device, so that every host hears of it.
    placed = next((cache for cache in layers.values() if cache.placement), None)
    (per_shard(placed._layout, test, ("",), None) if placed else test)(found)


def raise_faults(layers: dict[str, KVCache]) -> None:
    if is_traced(_concrete_or_traced(layers)):
        raise KVCacheError("this needs concrete caches; call it outside jit", "caches")
    _report({name: cache._layout for name, cache in layers.items()}, list(map(_Health.of, layers.values())), False)


def warn_again_of(spec: CacheSpec) -> None:
    """A new cache may be another model's, or have another calibration."""
    _warned_of.discard(spec)


def _concrete_or_traced(layers: dict[str, KVCache]) -> list[KVCache]:
    if any(isinstance(cache.lengths, jax.ShapeDtypeStruct) for cache in layers.values()):
        raise KVCacheError("this needs concrete caches, and not their shapes", "caches")
    return list(layers.values())


def _report(layouts: dict[str, Layout], found: list[_Health], warns: bool = True) -> None:
    """Any fault gives later layers NaN to store, so that one is told last."""
    layers = [(name, layout, jax.tree.map(on_host, x)) for (name, layout), x in zip(layouts.items(), found)]
    lossy = [(name, layout, x) for name, layout, x in layers if x.levels is not None]
    for name, layout, x in layers:
        _raise(name, layout, x.faults * (x.faults != Fault.NOT_FINITE), x.lengths)
    for name, layout, x in lossy:
        _raise(name, layout, _noise_faults(layout, x.levels), x.lengths)
    for name, layout, x in layers:
        _raise(name, layout, x.faults, x.lengths)
    if warns and any(_warn(name, layout, x.levels) for name, layout, x in lossy):
        _warned_of.update(layout.spec for layout in layouts.values())


def _raise(name: str, layout: Layout, codes: np.ndarray, lengths: np.ndarray | None) -> None:
    if codes.any():
        *stack, row = index = tuple(np.argwhere(codes)[0])
        facts = "" if lengths is None else f" (length {lengths[index]}, {layout.spec.retention})"
        raise Fault(codes[index]).error(f"{_layer(name, stack)}, row {row}{facts}")


def _noise_faults(layout: Layout, levels: np.ndarray) -> np.ndarray:
    return (levels > noise.FAULT_LEVEL) * layout.is_strict * Fault.TOO_NOISY.value


def _warn(name: str, layout: Layout, levels: np.ndarray) -> bool:
    is_noisy, spec = levels > noise.WARNING_LEVEL, layout.spec
    if spec in _warned_of or not is_noisy.any():
        return False
    _warned_of.add(spec)
    warnings.warn(
        f"{_layer(name, np.argwhere(is_noisy)[0][:-1])}: the errors of {spec.key_format} keys and {spec.value_format} "
        f"values are large enough to blur attention on this model (noise {levels.max():.2g}); {NOISE_REMEDY}",
        stacklevel=5,
    )
    return True


def _layer(name: str, stack: Iterable[int]) -> str:
    return f"layer {name}{''.join(f'[{i}]' for i in stack)}"

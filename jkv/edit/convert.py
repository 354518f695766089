"""Changing a filled cache's formats, capacity or retention."""

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jkv.arrays import on_host, standard_promotion
from jkv.cache import counters
from jkv.cache.faults import raise_if_concrete
from jkv.cache.kvcache import KVCache, layout_of
from jkv.cache.layout import Layout
from jkv.cache.leaves import abstract_cache, axes_of
from jkv.cache.recode import recode
from jkv.cache.sharding import on_any_head, per_shard
from jkv.cache.trees import Caches, batch_size, name_of, tree_of
from jkv.calibration.given import Calibration, neutral
from jkv.calibration.state import Wanted
from jkv.create.empty import choose_layout_like, usable_calibration
from jkv.encodings import Encoding
from jkv.errors import KVCacheError, expect_type, integer, one_of
from jkv.spec.layer import PRESETS, SHAPE_FIELDS, CacheSpec, Preset


@standard_promotion
def convert(cache: KVCache, spec: CacheSpec, *, calibration: Wanted = None) -> KVCache:
    """The same tokens under another spec. Keys or values whose format stays keep their codes.

    Args:
        cache: One layer's cache.
        spec: It may differ from the cache's in formats, capacity, retention, exact tokens and rollback.
        calibration: A new one, or False for none, with which the keys are encoded again. By default each row keeps
            its own. Keys that calibrate themselves learn their means, but lack the queries that `attend` would have.

    Returns:
        The new cache. It is a fault if that needs tokens which the old one no longer holds.
    """
    batch_size(cache)
    layout = choose_layout_like(layout_of(cache), spec)
    for field in SHAPE_FIELDS:
        if (old := getattr(cache.spec, field)) != (new := getattr(spec, field)):
            raise KVCacheError(f"convert cannot change {field} from {old} to {new}", field)
    wanted = usable_calibration(spec, calibration)
    if wanted is not None:
        layout = layout.calibrating(wanted is not False)
    if wanted is False and spec.key_format.encoding.rotated:
        wanted = neutral(spec.num_kv_heads, spec.head_dim)
    converted, faults = _convert(cache, wanted or None, layout)
    raise_if_concrete({"0": cache}, [faults])
    return converted


@functools.partial(jax.jit, static_argnames="layout")
def _convert(cache: KVCache, calibration: Calibration | None, layout: Layout) -> tuple[KVCache, Array]:
    pairs = zip(layout_of(cache).record.parts, layout.record.parts)
    narrows = any(jnp.finfo(new.format.dtype).maxexp < jnp.finfo(old.format.dtype).maxexp for old, new in pairs)

    def local(cache: KVCache, calibration: Calibration | None, bad_calibration: Array) -> tuple[KVCache, Array]:
        converted, faults = recode(cache, layout, cache.lengths >= 0 if calibration else None, calibration)
        faults = jnp.maximum(on_any_head(layout, faults) if narrows else faults, bad_calibration)
        return counters.flag(converted, faults), faults

    # With one page, an abstract cache has the axes of any paged cache.
    run = per_shard(layout, local, (axes_of(cache), "h", ""), (axes_of(abstract_cache(layout, 1, 1, 1)), "b"))
    return run(cache, calibration, counters.calibration_fault(calibration))


def maybe_quantize(caches: Caches, to: str | Encoding, *, after: int = 0, calibration: Any = None) -> Caches:
    """Converts the layers that have grown long enough. It runs on the host, between steps.

    A layer that the format does not fit is left as it is, with a warning that says why.

    Args:
        caches: A cache, or a pytree of caches and recurrent state.
        to: A preset's name, or an encoding for both keys and values.
        after: A layer is converted once its longest row has this many tokens.
        calibration: As in `convert`: one for all the layers, or a pytree like `caches` with one for each.

    Returns:
        The caches, converted or as they were.
    """
    if not isinstance(to, Encoding):
        one_of("to", to, PRESETS)
    after, tree, results = integer("after", after), tree_of(caches), []
    for (name, cache), own in zip(tree.caches.items(), _one_a_layer(calibration, list(tree.caches))):
        batch_size(cache)
        if isinstance(cache.lengths, jax.core.Tracer | jax.ShapeDtypeStruct):
            raise KVCacheError("maybe_quantize runs on the host; use convert under jit", "caches")
        spec = cache.spec
        if on_host(cache.lengths).max() >= after:
            try:
                spec = choose_layout_like(layout_of(cache), _quantized(spec, to)).spec
            except KVCacheError as error:
                warnings.warn(f"layer {name} is left as it is: {error}", stacklevel=2)
        results.append(cache if spec == cache.spec else convert(cache, spec, calibration=own))
    return tree.rebuilt(results)


def _one_a_layer(calibration: Any, names: list[str]) -> list[Wanted]:
    if isinstance(calibration, Calibration | None) or calibration is False:
        return [calibration] * len(names)
    leaves = jax.tree.leaves_with_path(calibration, is_leaf=lambda node: isinstance(node, Calibration | None))
    given = {name_of(path): leaf for path, leaf in leaves}
    for name in names:
        if name not in given:
            raise KVCacheError(f"calibration has no entry for layer {name}; arrange it like the caches", "calibration")
        if given[name] is not False:
            expect_type("calibration", given[name], Calibration | None, "a Calibration")
    return [given[name] for name in names]


def _quantized(spec: CacheSpec, to: str | Encoding) -> CacheSpec:
    return spec.with_preset(to) if isinstance(to, str) else Preset(to, to, spec.exact).applied(spec)

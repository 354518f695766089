"""Giving an existing NNX model jkv caches, in place."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

import jkv
from jkv.errors import KVCacheError, expect_type
from jkv.flax.cached import CachedAttentionFn, CachedMultiHeadAttention, cached_class, rope_of
from jkv.flax.library import nnx
from jkv.inputs import Numbers, binary
from jkv.spec.retention import Retention


def attach(
    model: nnx.Module,
    *,
    batch_size: int,
    retention: Retention,
    preset: str | jkv.Fitted = "dense",
    calibration: Literal[False] | None = None,
    dtype: DTypeLike | None = None,
    rollback: int = 0,
    backend: str = "auto",
    placement: jkv.Placement | None = None,
    skip: Callable[[str], bool] | None = None,
    assume_causal: bool = False,
) -> None:
    """Gives every `nnx.MultiHeadAttention` an empty cache, replacing any that `attach` gave before.

    Calls then append their tokens and attend causally, and each module's `init_cache` empties its cache.

    Args:
        model: It is changed in place; its parameters stay as they are.
        batch_size: The rows of each cache.
        retention: Which tokens a query sees, in every layer.
        preset: A name in `jkv.PRESETS`, or the result of `jkv.fit` on this model's `caches`.
        calibration: False keeps a preset's caches from calibrating themselves.
        dtype: The caches' logical dtype; by default each module's own.
        rollback: As in `CacheSpec`.
        backend: As in `jkv.init`.
        placement: As in `jkv.init`.
        skip: Gets each module's dotted path, and returns true for those to leave out, such as an encoder's.
        assume_causal: Makes a call causal that Flax would have attended both ways. Without it, such a call raises.
    """
    chosen = {path: module for path, module in _attentions(model).items() if not (skip and skip(path))}
    if not chosen:
        raise KVCacheError("the model has no nnx.MultiHeadAttention to attach a cache to", "model")
    for paths in nnx.find_duplicates(model):
        if (path := _dotted(paths[0])) in chosen or any(own.startswith(f"{path}.") for own in chosen):
            raise KVCacheError(f"{path} is also {_dotted(paths[1])}, and two layers cannot share a cache", "model")
    if calibration is not None and (calibration is not False or isinstance(preset, jkv.Fitted)):
        raise KVCacheError("calibration can only be False, with a preset; jkv.fit gives calibrations", "calibration")
    empty = []
    for path, module in chosen.items():
        kernel = module.key.kernel
        logical = dtype if dtype is not None else kernel.dtype if module.dtype is None else module.dtype
        try:
            rope_of(_original_fn(module))
            heads = kernel.shape[-2]
            spec = jkv.CacheSpec(num_kv_heads=heads, head_dim=module.head_dim, retention=retention, rollback=rollback)
            spec = spec.with_preset("dense" if isinstance(preset, jkv.Fitted) else preset, logical)
            cache = jkv.init(spec, batch_size, backend=backend, calibration=calibration, placement=placement)
        except KVCacheError as error:
            raise KVCacheError(f"{path or 'the model'}: {error}", error.field) from None
        empty.append(_repeated(cache, kernel.shape[:-3]))
    for (path, module), cache in zip(chosen.items(), preset.apply(empty) if isinstance(preset, jkv.Fitted) else empty):
        name = None if assume_causal else path or "the model"
        module.attention_fn = nnx.data(CachedAttentionFn(cache, _original_fn(module), name))
        if not isinstance(module, CachedMultiHeadAttention):
            object.__setattr__(module, "__class__", cached_class(module.__class__))


def detach(model: nnx.Module) -> None:
    """Drops the caches, leaving the model as it was before `attach`."""
    for module in _attached(model):
        module.attention_fn = nnx.static(_original_fn(module))
        object.__setattr__(module, "__class__", type(module).__bases__[0])


def caches(model: nnx.Module) -> list[jkv.KVCache]:
    """The caches, in the order of the modules' paths. Layers stacked for `nnx.scan` have one stacked cache."""
    return [module.attention_fn.cache.get_value() for module in _attached(model)]


def set_caches(model: nnx.Module, caches: Sequence[jkv.KVCache]) -> None:
    """Replaces the caches, for instance with trimmed, converted or loaded ones."""
    modules = _attached(model)
    if not isinstance(caches, Sequence) or len(caches) != len(modules):
        raise KVCacheError(f"caches must be a list of {len(modules)}, got {caches!r:.80}", "caches")
    for index, (module, cache) in enumerate(zip(modules, caches)):
        expect_type("caches", cache, jkv.KVCache, "a list of caches")
        shape = module.key.kernel.shape
        expected = (shape[:-3], *shape[-2:], None)
        actual = (cache.lengths.shape[:-1], cache.spec.num_kv_heads, cache.spec.head_dim, cache.spec.value_dim)
        if cache.spec.latent:
            raise KVCacheError(f"layer {index}: MultiHeadAttention has values of its own, so no latent cache", "caches")
        if actual != expected:
            raise KVCacheError(f"layer {index}: expected stack, heads and dims {expected}, got {actual}", "caches")
    for module, cache in zip(modules, caches):
        module.attention_fn.cache.set_value(cache)


@contextlib.contextmanager
def padding(model: nnx.Module, valid: Numbers) -> Iterator[None]:
    """Within the block, calls store only the tokens where `valid`, `[batch, tokens]`, is true."""
    valid, modules = binary("valid", valid, ("batch", "tokens")), _attached(model)
    previous = [module.attention_fn.valid for module in modules]
    for module in modules:
        # A copy each, since a donated step cannot take one array twice.
        module.attention_fn.valid = nnx.Cache(_repeated(jnp.copy(valid), module.key.kernel.shape[:-3]))
    try:
        yield
    finally:
        for module, outer in zip(modules, previous):
            module.attention_fn.valid = outer


def _repeated(tree: Any, stack: tuple[int, ...]) -> Any:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (*stack, *x.shape)), tree) if stack else tree


def _dotted(path: Sequence[Any]) -> str:
    return ".".join(map(str, path))


def _attentions(model: nnx.Module) -> dict[str, Any]:
    expect_type("model", model, nnx.Module, "an nnx.Module")
    return {_dotted(path): node for path, node in nnx.iter_graph(model) if isinstance(node, nnx.MultiHeadAttention)}


def _attached(model: nnx.Module) -> list[Any]:
    if not (modules := [m for m in _attentions(model).values() if isinstance(m, CachedMultiHeadAttention)]):
        raise KVCacheError("the model has no caches; call jkv.flax.attach first", "model")
    return modules


def _original_fn(module: Any) -> Any:
    function = module.attention_fn
    return function.original if isinstance(function, CachedAttentionFn) else function

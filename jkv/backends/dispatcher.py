"""Chooses between a back end and XLA, by one rule, when a cache is made and again for each program.

Only at lowering is it known where a program will run, so an operation goes into it as a primitive that has both.
"""

import functools
import importlib
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax._src import config
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import mlir

from jkv.arrays import standard_promotion
from jkv.backends.base import Backend, Target
from jkv.backends.pallas import PallasBackend, is_interpreted
from jkv.cache.layout import Layout
from jkv.errors import KVCacheError

Result = TypeVar("Result")

PALLAS = ("tpu", "gpu")


def named(name: str) -> Backend:
    return importlib.import_module(f"jkv.backends.{name}").BACKEND


def gives_way(name: str, is_auto: bool, reason: str | None, field: str = "backend") -> bool:
    """Whether XLA stands in for a back end, given why that cannot run, if it cannot.

    One that the caller named raises instead. On an accelerator XLA is far slower, so there it warns.
    """
    if reason and not is_auto:
        raise KVCacheError(f'backend "{name}" cannot run this cache: {reason}', field)
    if reason and name in PALLAS:
        warn_once(name, reason)
    return bool(reason)


@functools.cache
def warn_once(backend: str, reason: str) -> None:
    warnings.warn(f'jkv\'s "auto" takes XLA, which is slower, in place of "{backend}": {reason}', stacklevel=2)


def _takes_xla(layout: Layout, target: Target | None) -> bool:
    is_auto = layout.is_auto or layout.backend not in PALLAS  # a cache does not record that "cpu" was named
    if target and is_auto and target.platform != layout.backend:  # such as a cache that was put on the host
        return True
    reason = named(layout.backend).unsupported(layout, target)
    return gives_way(layout.backend, is_auto, reason, "placement" if target else "backend")


def dispatch(layout: Layout, operation: Callable[..., Result], *arguments: Any) -> Result:
    """`operation(backend, *arguments)`, for pytrees of arrays. XLA takes any layout, and is traced only if needed."""
    backend = named(layout.backend)
    if isinstance(backend, PallasBackend) and is_interpreted():  # on any device
        return _one_by_one(functools.partial(operation, backend))(*arguments)
    if layout.backend == "xla" or _takes_xla(layout, None):  # 64-bit mode may have begun since `init`
        return operation(named("xla"), *arguments)
    return _one_by_one(functools.partial(_either, layout, operation))(*arguments)


def _one_by_one(function: Callable[..., Result]) -> Callable[..., Result]:
    """Makes `vmap` loop over a kernel, whose own batching rule knows nothing of its copies."""
    return jax.custom_batching.sequential_vmap(standard_promotion(function))


def _either(layout: Layout, operation: Callable[..., Result], *arguments: Any) -> Result:
    leaves, structure = jax.tree.flatten(arguments)
    # Bare types, since a GPU kernel refuses an array that is known to vary over a caller's `shard_map`.
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type), arguments)
    native, shapes = jax.make_jaxpr(functools.partial(operation, named(layout.backend)), return_shape=True)(*types)

    @standard_promotion  # a lowering runs outside the public function
    def portable(*leaves: Any) -> list[Any]:
        return jax.tree.leaves(operation(named("xla"), *jax.tree.unflatten(structure, leaves)))

    results = _choice.bind(*leaves, layout=layout, native=native, portable=portable)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _is_partitioned(axes: Any) -> bool:
    """Mosaic's rule. `axes` has a mesh inside a `shard_map`, and a count of devices outside."""
    if hasattr(axes, "mesh"):
        return {*axes.manual_axes, *axes.mesh.manual_axes} != set(axes.mesh.axis_names)
    return getattr(axes, "num_devices", 1) != 1


def _lower(platform: str | None, context: Any, *leaves: Any, layout: Layout, native: Any, portable: Any) -> Any:
    module = context.module_context
    target = Target(platform, module.lowering_parameters.for_export, _is_partitioned(module.axis_context))
    function = portable if _takes_xla(layout, target) else jaxpr_as_fun(native)
    with config._check_vma(False):  # as when it was traced
        return mlir.lower_fun(function)(context.replace(avals_in=native.in_avals), *leaves)


_choice = Primitive("jkv_native_or_portable")
_choice.multiple_results = True
_choice.is_high = lambda *_, **__: False  # type: ignore[method-assign]  # its own lowering sees to the jaxpr inside
_choice.def_impl(lambda *leaves, native, **_: jaxpr_as_fun(native)(*leaves))
_choice.def_abstract_eval(lambda *_, native, **__: native.out_avals)
mlir.register_lowering(_choice, functools.partial(_lower, None))
for _lowered_as, _platform in {"cpu": "cpu", "tpu": "tpu", "cuda": "gpu"}.items():
    mlir.register_lowering(_choice, functools.partial(_lower, _platform), platform=_lowered_as)

"""Chooses between a back end's own code and XLA at lowering, since only then is it known where a program will run."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax._src import config
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import mlir

from jkv.arrays import standard_promotion
from jkv.backends.base import one_by_one
from jkv.backends.interface import Target

Result = TypeVar("Result")


def native_or_portable(
    native: Callable[..., Result], portable: Callable[..., Result], is_native: Callable[[Target], bool]
) -> Callable[..., Result]:
    """Both take a static argument and then pytrees of arrays, and give the same result.

    `portable` is traced only if it is needed.
    """

    @one_by_one
    def run(static: Any, *arguments: Any) -> Result:
        leaves, structure = jax.tree.flatten(arguments)
        # Bare types, since a GPU kernel refuses an array that is known to vary over a caller's `shard_map`.
        types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type), arguments)
        traced, shapes = jax.make_jaxpr(functools.partial(native, static), return_shape=True)(*types)

        @standard_promotion  # a lowering runs outside the public function
        def flat(*leaves: Any) -> list[Any]:
            return jax.tree.leaves(portable(static, *jax.tree.unflatten(structure, leaves)))

        results = _choice.bind(*leaves, native=traced, portable=flat, is_native=is_native)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return run


def _is_partitioned(axes: Any) -> bool:
    """Mosaic's rule. `axes` has a mesh inside a `shard_map`, and a count of devices outside."""
    if hasattr(axes, "mesh"):
        return {*axes.manual_axes, *axes.mesh.manual_axes} != set(axes.mesh.axis_names)
    return getattr(axes, "num_devices", 1) != 1


def _lower(platform: str | None, context: Any, *leaves: Any, native: Any, portable: Any, is_native: Any) -> Any:
    module = context.module_context
    target = Target(platform, module.lowering_parameters.for_export, _is_partitioned(module.axis_context))
    function = jaxpr_as_fun(native) if is_native(target) else portable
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

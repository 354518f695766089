"""Chooses between native code and XLA once the platform is known. An export takes XLA, since it must run anywhere."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jkv.arrays import standard_promotion
from jkv.backends.base import one_by_one

Result = TypeVar("Result")


def native_or_portable(native: Callable[..., Result], portable: Callable[..., Result]) -> Callable[..., Result]:
    """Both take a static argument and then pytrees of arrays, and give the same result."""

    @one_by_one
    def run(static: Any, *arguments: Any) -> Result:
        leaves, structure = jax.tree.flatten(arguments)
        types, result_structure = jax.tree.flatten(jax.eval_shape(functools.partial(native, static), *arguments))
        parameters = {"static": static, "structure": structure, "types": tuple((x.shape, x.dtype) for x in types)}
        return jax.tree.unflatten(
            result_structure, _choice.bind(*leaves, native=native, portable=portable, **parameters)
        )

    return run


@standard_promotion  # a lowering runs outside the public function
def _call(which: str, *leaves: Any, static: Any, structure: Any, **parameters: Any) -> list[Any]:
    return jax.tree.leaves(parameters[which](static, *jax.tree.unflatten(structure, leaves)))


def _result_types(first: Any, *_: Any, types: tuple, **__: Any) -> list[Any]:
    return [
        first.update(shape=shape, dtype=dtype, sharding=first.sharding.update(spec=jax.P())) for shape, dtype in types
    ]


def _lower(context: Any, *leaves: Any, is_cpu: bool, **parameters: Any) -> Any:
    is_native = is_cpu and not context.module_context.lowering_parameters.for_export
    function = functools.partial(_call, "native" if is_native else "portable", **parameters)
    return mlir.lower_fun(function, multiple_results=True)(context, *leaves)


_choice = Primitive("jkv_native_or_portable")
_choice.multiple_results = True
_choice.def_impl(functools.partial(_call, "native"))
_choice.def_abstract_eval(_result_types)
mlir.register_lowering(_choice, functools.partial(_lower, is_cpu=False))
mlir.register_lowering(_choice, functools.partial(_lower, is_cpu=True), platform="cpu")

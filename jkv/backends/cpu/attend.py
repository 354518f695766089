"""Calls the kernel. Lowered for another platform, or for `jax.export`, the same operation becomes XLA's attention."""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jkv.arrays import ceil_div
from jkv.backends import xla
from jkv.backends.base import one_by_one
from jkv.backends.cpu import library
from jkv.backends.cpu.geometry import geometry
from jkv.backends.interface import Partial, Queries, Visits
from jkv.backends.partial import merged
from jkv.state.layout import Layout

_ITEMS_A_THREAD = 4  # so that threads finish together though rows differ
_ITEM_QUERIES = 64  # kItemQueries in native/job.h
_LEAST_SPLIT = 512  # tokens


@one_by_one
def attend(layout: Layout, codes: Array, queries: Queries, visits: Visits) -> Partial:
    leaves, structure = jax.tree.flatten((codes, queries, visits))
    return Partial(*_attend.bind(*leaves, layout=layout, structure=structure))


def operands(
    layout: Layout, codes: Array, queries: Queries, visits: Visits, splits: int
) -> tuple[np.ndarray, list[Array]]:
    """The geometry and the input arrays of a `Job`."""
    (blocks, _, count), softcap = queries.bias.shape, 0 if queries.softcap is None else queries.softcap
    vectors = jnp.concatenate(queries.vectors, -1)
    arrays = [codes, visits.tiles, visits.skip, vectors, queries.bias, queries.low, queries.high, jnp.float32(softcap)]
    return geometry(layout, codes.shape, blocks, count, visits.tiles.shape[1], splits), arrays


def _natively(layout: Layout, codes: Array, queries: Queries, visits: Visits) -> Partial:
    blocks, heads, count = queries.bias.shape
    wanted = ceil_div(_ITEMS_A_THREAD * (os.cpu_count() or 1), blocks * heads * ceil_div(count, _ITEM_QUERIES))
    splits = max(1, min(wanted, layout.span // _LEAST_SPLIT))
    described, arrays = operands(layout, codes, queries, visits, splits)
    results = [jax.ShapeDtypeStruct((splits, *shape), jnp.float32) for shape in _shapes(layout, queries)]
    each = Partial(*jax.ffi.ffi_call(library.TARGET, results)(*arrays, geometry=described))
    return merged(each, 0) if splits > 1 else Partial(*(x[0] for x in each))


def _shapes(layout: Layout, queries: Queries) -> list[tuple[int, ...]]:
    return [(*queries.bias.shape, layout.record.values.dim), queries.bias.shape, queries.bias.shape]


def _on_leaves(function: Callable[..., Any], *leaves: Any, layout: Layout, structure: Any) -> list[Any]:
    return list(function(layout, *jax.tree.unflatten(structure, leaves)))


def _result_types(layout: Layout, codes: Any, queries: Any, visits: Any) -> list[Any]:
    sharding = queries.bias.sharding.update(spec=jax.P())
    return [queries.bias.update(shape=shape, sharding=sharding) for shape in _shapes(layout, queries)]


def _lower(context: Any, *leaves: Any, is_cpu: bool, **parameters: Any) -> Any:
    is_native = is_cpu and not context.module_context.lowering_parameters.for_export
    function = functools.partial(_on_leaves, _natively if is_native else xla.BACKEND.attend, **parameters)
    return mlir.lower_fun(function, multiple_results=True)(context, *leaves)


_attend = Primitive("jkv_cpu_attend")
_attend.multiple_results = True
_attend.def_impl(functools.partial(_on_leaves, _natively))
_attend.def_abstract_eval(functools.partial(_on_leaves, _result_types))
mlir.register_lowering(_attend, functools.partial(_lower, is_cpu=False))
mlir.register_lowering(_attend, functools.partial(_lower, is_cpu=True), platform="cpu")

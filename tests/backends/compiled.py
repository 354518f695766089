"""What the TPU's and the GPU's compiler must both make of a step."""

import jax
import jax.numpy as jnp
from jax.extend import core

import jkv
from benchmarks.chips import backend_for, compile_for, scanned, step_shapes
from tests.support import make_spec

SPEC = make_spec(jkv.Full(32768), "4bit", "bfloat16", heads=8, dim=128)


def launches(jaxpr, depth=0):
    """Of each kernel in a program, how many of XLA's loops and conditions it stands in, and its parameters."""
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("pallas_call", "mpmd_map"):
            yield depth, equation.params
        else:
            for inner in core.jaxprs_in_params(equation.params):
                yield from launches(inner, depth + (equation.primitive.name in ("while", "scan", "cond")))


def assert_scans_in_place(chip):
    shapes = step_shapes(SPEC, backend_for(chip))
    stacked = jax.tree.map(lambda x: jax.ShapeDtypeStruct((32, *x.shape), x.dtype), shapes)
    assert compile_for(chip, scanned, *stacked).memory_analysis().temp_size_in_bytes < shapes[0].nbytes


def assert_packs_in_place(chip):
    cache = jax.eval_shape(lambda: jkv.init_paged(SPEC, 256, num_pages=16384, backend=backend_for(chip)))
    tokens = (jax.ShapeDtypeStruct((1024, heads, 128), jnp.bfloat16) for heads in (32, 8, 8))
    compiled = compile_for(chip, jkv.attend_packed, cache, *tokens, jax.ShapeDtypeStruct((257,), jnp.int32))
    assert compiled.memory_analysis().temp_size_in_bytes < 0.1 * cache.nbytes

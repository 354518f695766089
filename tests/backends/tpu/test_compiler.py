"""The TPU kernels lowered to Mosaic, which needs only JAX, and through the real TPU compiler, which needs libtpu."""

import re

import jax
import numpy as np
import pytest

import jkv
from benchmarks.chips import HAS_LIBTPU, calls_of, compile_for, devices, step_shapes
from jkv.cache.leaves import shardings_of
from tests.backends.compiled import SPEC, assert_packs_in_place, assert_scans_in_place, launches
from tests.support import COLLECTIVES, FORMAT_NAMES, make_spec, needs, spec_named

CHIPS = ["v5e", "v6e"]


@pytest.fixture
def libtpu():
    needs(HAS_LIBTPU, "jax[tpu]")


def compiles(test):
    return pytest.mark.tpu_compiler(pytest.mark.usefixtures("libtpu")(test))


@pytest.mark.parametrize("tokens", [1, 8])
@pytest.mark.parametrize(
    "spec",
    [
        make_spec(jkv.Window(1024, keep=4), "3bit", heads=2, dim=80),
        make_spec(jkv.Full(1024), "4bit", "bfloat16", heads=8, dim=128),
        make_spec(jkv.Chunked(4096), "fp8", "float16", heads=3, exact=jkv.Exact()),
        make_spec(jkv.Full(1024), "4bit", "bfloat16", dim=576, value_dim=512, latent=True),
    ],
    ids=["3bit", "4bit", "fp8", "latent"],
)
def test_the_kernels_lower(spec, tokens):
    cache, *arrays = step_shapes(spec, "tpu", tokens=tokens)
    text = jax.jit(jkv.attend).trace(cache, *arrays[: 3 - spec.latent]).lower(lowering_platforms=("tpu",)).as_text()
    assert text.count("@tpu_custom_call") == 3


@pytest.mark.parametrize(("call", "kernels"), [("prefill", 3), ("packed, paged, with rows", 4)])
def test_a_long_call_is_a_few_kernels_in_no_loop(call, kernels):
    function, *arguments = calls_of(SPEC, "tpu")[call]
    traced = jax.jit(function).trace(*arguments)
    assert [depth for depth, _ in launches(traced.jaxpr)] == [0] * kernels
    assert traced.lower(lowering_platforms=("tpu",)).as_text().count("@tpu_custom_call") == kernels


def test_fp8_takes_the_native_cast():
    step = jax.jit(jkv.attend).trace(*step_shapes(make_spec(jkv.Full(128), "fp8", "bfloat16"), "tpu"))
    assert re.search(r":f8_e4m3fn\[64,128\] = bitcast", str(step.jaxpr))


def assert_in_place(compiled, nbytes):
    memory = compiled.memory_analysis()
    assert memory.temp_size_in_bytes < 0.02 * nbytes
    assert memory.alias_size_in_bytes == pytest.approx(nbytes, rel=0.02)


@compiles
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("name", FORMAT_NAMES)
def test_the_step_is_in_place_and_as_large_as_planned(name, dim, chip):
    spec = spec_named(name, jkv.Full(8192), "bfloat16", heads=8, dim=dim)

    def step(cache, *tokens):
        out, cache = jkv.attend(cache, *tokens)
        return out, cache, jkv.read(cache, size=8)

    compiled = compile_for(chip, step, *step_shapes(spec, "tpu", batch=8, tokens=1 if chip == "v5e" else 8))
    assert_in_place(compiled, jkv.plan(spec, 8, backend="tpu").total_bytes)
    assert "jkv_attend" in compiled.as_text() and "jkv_read" in compiled.as_text()


@compiles
@pytest.mark.parametrize(
    ("preset", "dtype", "dim"),
    [("dense", "float32", 96), ("dense", "float16", 256), ("3bit", "float16", 80), ("4bit", "bfloat16", 192)],
)
@pytest.mark.parametrize("paged", [False, True])
def test_32_layers_copy_no_cache(preset, dtype, dim, paged):
    spec = make_spec(jkv.Window(16384, keep=4), preset, dtype, heads=3, dim=dim)
    cache, *tokens = step_shapes(spec, "tpu", batch=4)
    if paged:
        cache = jax.eval_shape(lambda: jkv.init_paged(spec, 4, num_pages=601, backend="tpu"))

    def step(caches, q, k, v):
        for i, cache in enumerate(caches):
            q, caches[i] = jkv.attend(cache, q, k, v)
        return q, caches

    compiled = compile_for("v5e", step, [cache] * 32, *tokens)
    assert compiled.memory_analysis().temp_size_in_bytes < cache.nbytes
    assert not re.search(r"s32\[[\d,]+,3,\d+,1,128\]\S* copy\(", compiled.as_text())


@compiles
@pytest.mark.parametrize("chip", CHIPS)
def test_a_sharded_serving_step_stays_in_the_kernels_and_has_no_collective(chip):
    mesh = jax.sharding.Mesh(np.reshape(devices(chip), (2, 2)), ("data", "model"))
    spec = make_spec(jkv.Full(8192), "4bit", "bfloat16", heads=8, dim=128)
    cache = jax.eval_shape(
        lambda: jkv.init_paged(spec, 4, num_pages=8192, placement=jkv.Placement(mesh, "data", "model"))
    )
    assert cache.backend == "tpu"

    def on(x, *axes):
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, jax.P(*axes)))

    def step(cache, table, pages, *tokens):
        return jkv.attend(jkv.set_pages(jkv.copy_pages(cache, pages), table, cache.lengths), *tokens)

    cache = jax.tree.map(lambda x, sharding: on(x, *sharding.spec), cache, shardings_of(cache))
    tokens = [on(x, "data", None, "model") for x in step_shapes(spec, "tpu", tokens=256)[1:]]
    compiled = jax.jit(step, donate_argnums=0).lower(cache, cache._pages.table, cache.lengths, *tokens).compile()
    assert "jkv_attend" in compiled.as_text() and not re.search(COLLECTIVES, compiled.as_text())
    assert compiled.memory_analysis().temp_size_in_bytes < 0.1 * jkv.plan(cache).bytes_per_device


@compiles
def test_a_scan_over_32_layers_copies_no_layer():
    assert_scans_in_place("v5e")


@compiles
def test_a_packed_step_of_256_rows_copies_no_pool():
    assert_packs_in_place("v5e")

"""The interpreter accepts kernels that cannot compile, so they are also lowered, and compiled for each kind of GPU."""

import dataclasses
import re

import jax
import pytest

import jkv
from benchmarks.chips import GPUS, HAS_CUDA, calls_of, compile_for, operations, step_shapes
from benchmarks.compilers import counts
from tests.backends.compiled import SPEC, assert_packs_in_place, assert_scans_in_place
from tests.support import HAS_GPU_KERNELS, make_spec, needs

pytestmark = pytest.mark.skipif(not HAS_GPU_KERNELS, reason="the GPU kernels need jax 0.11.2")


@pytest.fixture
def cuda():
    needs(HAS_CUDA, "jax-cuda13-plugin")


def compiles(test):
    return pytest.mark.gpu_compiler(pytest.mark.usefixtures("cuda")(test))


def step(cache, *tokens):
    out, cache = jkv.attend(cache, *tokens, softcap=30.0, sinks=tokens[0][0, 0, :, 0])
    return out, cache, jkv.read(cache, size=8)


def kernels_in(*arguments):
    return jax.jit(step).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu")


def test_a_step_lowers_with_odd_numbers_of_splits_and_exact_tokens():
    assert kernels_in(*step_shapes(make_spec(jkv.Full(7 * 512), exact=jkv.Exact(5, 3), rollback=3), "gpu", 1)) == 3


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_the_kernels_lower_under_shard_map():
    spec = make_spec(jkv.Full(256), "8bit", heads=2)
    placement = jkv.Placement(jax.make_mesh((2, 2), ("data", "model")), "data", "model")
    assert kernels_in(jkv.init(spec, 4, backend="gpu", placement=placement), *step_shapes(spec, "gpu")[1:]) == 3


@compiles
@pytest.mark.parametrize(
    ("chip", "presets", "dim", "dtype"),
    [
        ("h100", list(jkv.PRESETS), 128, "bfloat16"),
        ("h100", ["dense", "k8v4"], 64, "bfloat16"),
        ("h100", ["dense", "fp8", "k8v4"], 128, "float32"),
        *((chip, ["dense", "k8v4"], 128, "bfloat16") for chip in GPUS if chip != "h100"),
    ],
)
def test_a_step_is_four_launches_with_no_spill_and_no_barrier_in_its_loop(chip, presets, dim, dtype):
    for preset, found in counts(chip, presets, dim, dtype).items():
        assert (found["spilled bytes"], found["loop I2F"], found["loop barriers"]) == (0, 0, 0), preset
        assert chip == "rtx5090" or found["operations"] <= 4, preset
        assert found["blocks planned"] <= found["blocks that fit"], preset
        if (chip, preset) == ("h100", "4bit"):
            assert found["loop instructions"] <= 380 and found["blocks planned"] == found["blocks that fit"]


@compiles
@pytest.mark.parametrize(("batch", "width", "most"), [(1, 0, 5), (1, 8, 7), (256, 1024, 6)])
def test_padding_and_a_pool_add_few_launches(batch, width, most):
    spec = make_spec(jkv.Full(128 * (width or 64)), "dense", "bfloat16", heads=8, dim=128, exact=jkv.Exact())
    cache, *tokens = step_shapes(spec, "gpu", batch)
    if width:
        cache = jax.eval_shape(lambda: jkv.init_paged(spec, batch, num_pages=4096, backend="gpu"))

    def step(cache, valid, *tokens):
        return jkv.attend(cache, *tokens, valid=valid)

    assert len(operations(compile_for("h100", step, cache, jax.ShapeDtypeStruct((batch, 1), bool), *tokens))) <= most


@compiles
@pytest.mark.parametrize(
    ("call", "preset", "tokens", "most"),
    [
        ("prefill", "4bit", 8192, 10),
        ("packed, paged, with rows", "4bit", 2**17, 27),
        ("packed, paged", "dense", 512, 21),
    ],
)
def test_a_long_call_is_a_few_launches_in_no_loop_and_in_place(call, preset, tokens, most):
    function, cache, *others = calls_of(SPEC.with_preset(preset), "gpu", tokens)[call]
    compiled = compile_for("h100", function, cache, *others)
    found = operations(compiled)
    assert len(found) <= most and not {"while", "conditional", "copy"} & set(found), found


@compiles
def test_a_prefills_scratch_does_not_grow_with_the_capacity():
    def scratch(retention):
        shapes = step_shapes(make_spec(retention, "dense", "bfloat16", heads=8, dim=128), "gpu", 1, 2048)
        return compile_for("h100", jkv.attend, *shapes).memory_analysis().temp_size_in_bytes

    assert scratch(jkv.Full(2**20)) <= 1.01 * scratch(jkv.Window(512))


@compiles
@pytest.mark.parametrize(("preset", "dtype", "tokens"), [("4bit", "bfloat16", 1), ("dense", "float32", 8)])
def test_two_steps_in_a_row_are_in_place(preset, dtype, tokens):
    cache, *qkv = step_shapes(make_spec(jkv.Full(32768), preset, dtype, heads=8, dim=128), "gpu", 16, tokens)

    def steps(cache, *tokens):
        first, cache = jkv.attend(cache, *tokens)
        return first, *jkv.attend(cache, *tokens)

    memory = compile_for("h100", steps, cache, *qkv).memory_analysis()
    assert memory.temp_size_in_bytes < 0.02 * cache.nbytes <= 0.02 * memory.alias_size_in_bytes


@compiles
def test_a_scan_over_32_layers_copies_no_layer():
    assert_scans_in_place("h100")


@compiles
def test_a_packed_step_of_256_rows_copies_no_pool():
    assert_packs_in_place("h100")


@compiles
@pytest.mark.parametrize("preset", ["dense", "4bit"])
def test_deepseeks_latent_compiles(preset):
    spec = make_spec(jkv.Full(32768), preset, "bfloat16", dim=576, value_dim=512, latent=True)
    cache, _, k, _ = step_shapes(spec, "gpu", 16)
    compiled = compile_for("h100", jkv.attend, cache, jax.ShapeDtypeStruct((16, 1, 128, 576), k.dtype), k)
    assert "mosaic_gpu" in compiled.as_text() and compiled.memory_analysis().temp_size_in_bytes < 0.25 * cache.nbytes


@compiles
@pytest.mark.parametrize(
    ("backend", "batch", "capacity", "tokens"),
    [("xla", 128, 8192, 1), ("xla", 16, 32768, 128), ("gpu", 16, 32768, 128)],
)
def test_temporaries_stay_under_a_quarter_of_the_cache(backend, batch, capacity, tokens):
    cache, *qkv = step_shapes(dataclasses.replace(SPEC, retention=jkv.Full(capacity)), backend, batch, tokens)
    assert compile_for("h100", jkv.attend, cache, *qkv).memory_analysis().temp_size_in_bytes < 0.25 * cache.nbytes


@compiles
def test_a_dense_cache_rounds_when_xla_drops_the_models_cast():
    """The write keeps a number's top 16 bits. So XLA's step must round it, and a kernel must get it rounded."""

    def write(cache, k):
        return jkv.update(cache, *[k.astype("bfloat16")] * 2)

    def compiled(backend):
        cache, _, k, _ = step_shapes(make_spec(jkv.Full(256), "dense", "bfloat16"), backend)
        return compile_for("h100", write, cache, jax.ShapeDtypeStruct(k.shape, "float32")).as_text()

    assert "constant(32767)" in compiled("xla")
    assert re.search(r"= bf16\S* convert\(", compiled("gpu"))

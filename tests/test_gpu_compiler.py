"""The interpreter accepts kernels that cannot compile, so they are also lowered, and compiled for an H100."""

import jax
import pytest

import jkv
from benchmarks.compilers import HAS_CUDA, compile_for, counts, step_shapes
from tests.support import FORMAT_NAMES, HAS_GPU_KERNELS, make_spec, needs, spec_named

pytestmark = pytest.mark.skipif(not HAS_GPU_KERNELS, reason="the GPU kernels need jax 0.11.2")


def step(cache, *tokens):
    out, cache = jkv.attend(cache, *tokens, softcap=30.0)
    return out, cache, jkv.read(cache, size=8)


@pytest.mark.parametrize(("name", "dim"), [(name, dim) for name in FORMAT_NAMES for dim in (64, 128)] + [("4bit", 80)])
def test_the_kernels_lower_for_cuda(name, dim):
    dtype, tokens = ("bfloat16", 1) if dim == 128 else ("float16", 8)
    shapes = step_shapes(spec_named(name, jkv.Window(1024, keep=4), dtype, heads=2, dim=dim), "gpu", tokens=tokens)
    assert jax.jit(step).trace(*shapes).lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu") == 3


@pytest.mark.parametrize(("dtype", "dim"), [("float32", 144), ("float16", 256)])
def test_the_widest_records_fit_shared_memory(dtype, dim):
    shapes = step_shapes(make_spec(jkv.Full(1024), "dense", dtype, dim=dim), "gpu", tokens=8)
    assert "@mosaic_gpu" in jax.jit(step).trace(*shapes).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_the_kernels_lower_under_shard_map():
    spec = make_spec(jkv.Full(256), "8bit", heads=2)
    placement = jkv.Placement(jax.make_mesh((2, 2), ("data", "model")), "data", "model")
    traced = jax.jit(step).trace(jkv.init(spec, 4, backend="gpu", placement=placement), *step_shapes(spec, "gpu")[1:])
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu") == 3


@pytest.mark.gpu_compiler
@pytest.mark.parametrize(("dim", "dtype"), [(64, "bfloat16"), (128, "bfloat16"), (128, "float32")])
def test_attention_never_spills_and_the_write_only_for_error_feedback(dim, dtype):
    needs(HAS_CUDA, "jax-cuda13-plugin")
    for preset, found in counts("h100", list(jkv.PRESETS), dim, dtype).items():
        assert (found["kernels"], found["spilled bytes"]) == (2, 0), preset
        assert found["spilled by the write"] <= 2048 * jkv.PRESETS[preset].keys.refines, preset
        assert not (isinstance(jkv.PRESETS[preset].keys, jkv.RotatedInt) and found["loop I2F"]), preset


@pytest.mark.gpu_compiler
@pytest.mark.parametrize(("preset", "dtype", "tokens"), [("4bit", "bfloat16", 1), ("dense", "float32", 8)])
def test_the_step_is_in_place(preset, dtype, tokens):
    needs(HAS_CUDA, "jax-cuda13-plugin")
    cache, *qkv = step_shapes(make_spec(jkv.Full(32768), preset, dtype, heads=8, dim=128), "gpu", 16, tokens)
    memory = compile_for("h100", jkv.attend, cache, *qkv).memory_analysis()
    assert memory.temp_size_in_bytes < 0.02 * cache.nbytes <= 0.02 * memory.alias_size_in_bytes


@pytest.mark.gpu_compiler
@pytest.mark.parametrize("preset", ["dense", "4bit"])
def test_deepseeks_latent_compiles(preset):
    needs(HAS_CUDA, "jax-cuda13-plugin")
    spec = make_spec(jkv.Full(32768), preset, "bfloat16", dim=576, value_dim=512, latent=True)
    cache, _, k, _ = step_shapes(spec, "gpu", 16)
    compiled = compile_for("h100", jkv.attend, cache, jax.ShapeDtypeStruct((16, 1, 128, 576), k.dtype), k)
    assert "mosaic_gpu" in compiled.as_text() and compiled.memory_analysis().temp_size_in_bytes < 0.25 * cache.nbytes


@pytest.mark.gpu_compiler
def test_xlas_temporaries_stay_small_at_a_large_batch():
    needs(HAS_CUDA, "jax-cuda13-plugin")
    cache, *qkv = step_shapes(make_spec(jkv.Full(8192), "4bit", "bfloat16", heads=8, dim=128), "xla", 128)
    assert compile_for("h100", jkv.attend, cache, *qkv).memory_analysis().temp_size_in_bytes < 0.25 * cache.nbytes


@pytest.mark.gpu_compiler
def test_a_dense_cache_rounds_when_xla_drops_the_models_cast():
    """The write keeps a number's top 16 bits, so the sum that rounds it must be in the compiled step."""
    needs(HAS_CUDA, "jax-cuda13-plugin")
    cache, _, k, _ = step_shapes(make_spec(jkv.Full(256), "dense", "bfloat16"), "gpu")

    def write(cache, k):
        return jkv.update(cache, *[k.astype("bfloat16")] * 2)

    assert "constant(32767)" in compile_for("h100", write, cache, jax.ShapeDtypeStruct(k.shape, "float32")).as_text()

import contextlib
import gc
import importlib.metadata
import os

os.environ["TPU_SKIP_MDS_QUERY"] = "1"
if os.environ.setdefault("JAX_PLATFORMS", "cpu") == "cpu":
    # The suite's time goes into compiling, not into running.
    os.environ["XLA_FLAGS"] = (
        "--xla_force_host_platform_device_count=4 --xla_backend_optimization_level=0 "
        "--xla_llvm_disable_expensive_passes=true --xla_cpu_parallel_codegen_split_count=1"
    )
    if importlib.metadata.version("jaxlib").startswith("0.10."):  # later ones lack the flag
        os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
    if os.environ.get("JKV_CPU_PATH") == "avx2":  # so that all rounds as on a processor that has no more
        os.environ["XLA_FLAGS"] += " --xla_cpu_max_isa=AVX2"

import jax
import pytest

import jkv
from jkv.backends import BACKENDS, interpreted
from jkv.backends.cpu import library
from tests import tiny
from tests.support import HAS_GPU_KERNELS, needs

gc.set_threshold(100_000)  # tracing makes many small objects


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        backend = item.callspec.params.get("backend", "cpu") if hasattr(item, "callspec") else "cpu"
        if backend != "cpu" and "backend" in item.fixturenames and not item.get_closest_marker("everywhere"):
            item.add_marker("slow")
        if item.path.parent.name in ("models", "cli") or "tiny_folder" in item.fixturenames:
            item.add_marker("reads_models")


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Each back end in turn: on its device if that is present, else interpreted with race detection."""
    name = request.param
    if name == "gpu" and not HAS_GPU_KERNELS:
        pytest.skip("the GPU kernels need jax 0.11.2")
    if name == "cpu":
        needs(not library.missing(), "the CPU kernel")
    with contextlib.nullcontext() if name == jax.default_backend() else interpreted(name, detect_races=True):
        yield name
    if name == "tpu" and jax.default_backend() != "tpu":
        from jax._src.pallas.mosaic.interpret import interpret_pallas_call

        assert not (interpret_pallas_call.races and interpret_pallas_call.races.races_found)
    if name == "gpu" and jax.default_backend() != "gpu":
        assert "RACE DETECTED" not in request.getfixturevalue("printed")()


@pytest.fixture
def unrated(monkeypatch):
    """For a test that needs no estimate of noise, which takes long to compile."""
    monkeypatch.setattr("jkv.backends.learn.observe", lambda storage, *_: storage)
    if HAS_GPU_KERNELS:
        monkeypatch.setattr("jkv.backends.gpu.encode.observe", lambda *_: None)
    with jax.threefry_partitionable(False):  # any setting that keeps these traces from other tests
        yield


@pytest.fixture
def stores_nan(monkeypatch, unrated):
    """As a file of an earlier release may hold it."""
    find = jkv.step.plan._not_finite
    monkeypatch.setattr("jkv.step.plan._not_finite", lambda call: (x := find(call))._replace(faults=x.faults * 0))
    with jax.default_prng_impl("rbg"):  # again, traces of their own
        yield


@pytest.fixture(autouse=True)
def printed(capsys):
    return lambda: capsys.readouterr().out


@pytest.fixture(autouse=True, scope="module")
def drop_executables():
    """Thousands of live executables would exhaust the process's memory maps."""
    yield
    jax.clear_caches()


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_model(tiny_folder):
    return jkv.models.load(tiny_folder, dtype="float32")

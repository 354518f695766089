"""The native kernel on each of its vector paths, beyond what the suite for all back ends asks of it."""

import os
import pickle
import runpy
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import jkv
from jkv.backends.cpu import job, library
from tests.model import Model
from tests.support import (
    ROOT,
    assert_close,
    assert_reads_like,
    make_spec,
    needs,
    numbered,
    pair,
    random_calibration,
    random_qkv,
)

PATHS = ("vnni", "avx512", "avx2", "neon", "plain")
Int = jkv.RotatedInt
# A spec, the page size, and the query heads for each KV head.
CASES = {
    "4 and 8 bits": (make_spec(jkv.Full(1100), "4bit", heads=2, dim=128, **pair(Int(4), Int(8), "float16")), 0, 4),
    "widened": (make_spec(jkv.Window(70, keep=3), "4bit", **pair(Int(3), Int(5), "float16")), 0, 3),
    "widened floats": (make_spec(jkv.Chunked(90), dim=96, **pair(Int(6), jkv.TurboQuantPolar(2))), 24, 1),
    "odd dims": (make_spec(jkv.Full(200), dim=21, value_dim=42, **pair(Int(8), Int(2), "float16")), 7, 2),
    "decoded": (make_spec(jkv.Full(200), dim=80, value_dim=32, **pair(Int(3), jkv.Affine(5, 32), "float16")), 0, 9),
    "short floats": (make_spec(jkv.Window(99), dim=33, value_dim=15, **pair(jkv.Dense(), jkv.Fp8(), "float16")), 0, 5),
    "bfloat16": (make_spec(jkv.Full(600), **pair(jkv.Dense(), jkv.TurboQuantPolar(8), "bfloat16")), 512, 2),
    "bytes": (make_spec(jkv.Full(700), "4bit", dim=72, **pair(Int(3), Int(4), "bfloat16")), 1, 3),
    "split bytes": (
        make_spec(jkv.Full(700), "4bit", dim=128, value_dim=72, **pair(Int(3), Int(4), "bfloat16")),
        40,
        13,
    ),
    "latent": (make_spec(jkv.Full(200), "4bit", "float16", dim=96, value_dim=64, latent=True), 0, 70),
}


@pytest.fixture(autouse=True)
def kernel():
    needs(not library.missing(), "the CPU kernel")
    fastest = library.vector_path()
    yield
    library.use_vector_path(fastest)


def each_path():
    return (path for path in PATHS if library.use_vector_path(path))


def session(spec, page_size, group, check=True):
    rng, tokens = np.random.default_rng(0), min(spec.retention.span, 1100) - 9
    calibration = random_calibration(rng, spec)
    cache, model = jkv.init(spec, 2, backend="cpu", calibration=calibration), Model(spec, 2, calibration, page_size)
    if page_size:
        pages = -(-(tokens + 9) // page_size)
        cache = jkv.init_paged(
            spec, 2, num_pages=2 * pages, page_size=page_size, backend="cpu", calibration=calibration
        )
        cache = jkv.set_pages(cache, rng.permutation(2 * pages).reshape(2, -1))
    _, *kv = random_qkv(rng, spec, 2, tokens)
    cache = jkv.update(cache, *kv, valid=(valid := np.arange(tokens) < np.array([[tokens], [37]])))
    model.update(*kv, valid=valid)
    arrays, options = random_qkv(rng, spec, 2, 1, group), {"softcap": 9.0, "sinks": np.ones(group * spec.num_kv_heads)}
    out, cache = jkv.attend(cache, *arrays, **options)
    if check:
        assert_close(out, model.attend(*arrays, **options), spec)
        assert_reads_like(cache, model)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_every_path_agrees_with_the_model(case):
    for _ in each_path():
        session(*CASES[case])


def test_the_plain_path_is_always_there():
    assert list(each_path())[-1] in ("plain", "neon") and not library.use_vector_path("mmx")


@pytest.mark.parametrize("preset", ["dense", "8bit", "4bit"])
@pytest.mark.usefixtures("stores_nan")
def test_magnitudes_long_tails_and_stale_nan(preset):
    spec, rng = make_spec(jkv.Full(2048), preset, "bfloat16", exact=None), np.random.default_rng(0)
    q, k, v = random_qkv(rng, spec, 4, 2048)
    q, v, sizes = q[:, :1], v + 1, np.float32([2.0**-90, 2.0**105, 1, 1])[:, None, None, None]
    # Here one key takes two thirds of the weight, and each of the others a share that 8 bits would round to zero.
    k[2], k[2, 700], v[2, 700], q[2] = 0, 1, 0, 8.3 / 8
    k[3, 2000:] = v[3, 2000:] = np.nan
    model = Model(spec, 4, False)
    model.update(k * sizes, v * sizes)
    model.trim(48)
    expected = model.attend(q / sizes) / sizes
    for _ in each_path():
        cache = jkv.trim(jkv.update(jkv.init(spec, 4, backend="cpu", calibration=False), k * sizes, v * sizes), 48)
        np.testing.assert_allclose(jkv.attend(cache, q / sizes)[0] / sizes, expected, atol=0.01)


def test_a_flat_tail_beside_a_large_weight_keeps_its_sum():
    """Each small weight is a fifth of a step of the bytes that it shares with the large one."""
    spec = make_spec(jkv.Full(64), "4bit", "bfloat16", exact=None)
    k, v, q = np.zeros((1, 64, 1, 64), np.float32), np.ones((1, 64, 1, 64), np.float32), np.ones((1, 1, 1, 64))
    k[0, 0], v[0, 0] = np.log(5 * 255) / 8, 1e-3
    v[0, 0, 0, 0], model = 8, Model(spec, 1)  # a gain like the others'
    model.update(k, v)
    for _ in each_path():
        out, _ = jkv.attend(jkv.update(jkv.init(spec, 1, backend="cpu"), k, v), q)
        assert out[..., 1:].mean() == pytest.approx(model.attend(q)[..., 1:].mean(), abs=0.005)


def test_half_a_million_small_weights_all_count():
    size = 500_000
    k, q = np.zeros((1, size, 8, 1), np.float32), np.full((1, 1, 8, 1), 16.5, np.float32)
    k[:, 0] = 1
    cache = jkv.update(jkv.init(make_spec(jkv.Full(size), heads=8, dim=1), 1, backend="cpu"), k, np.ones_like(k))
    for _ in each_path():
        np.testing.assert_allclose(jkv.attend(cache, q)[0], 1, atol=1e-4)


def test_a_cache_attends_in_the_process_that_unpickles_it():
    code = "import pickle, sys, jkv; print(jkv.attend(*pickle.load(sys.stdin.buffer))[0].mean())"
    given = pickle.dumps((jkv.init(make_spec(jkv.Full(8)), 1, backend="cpu"), *numbered([3])))
    assert float(subprocess.check_output([sys.executable, "-c", code], input=given)) == 3


@pytest.mark.parametrize("preset", ["8bit", "4bit"])
@pytest.mark.usefixtures("stores_nan")
def test_nan_survives_integer_products(preset):
    spec = make_spec(jkv.Full(64), preset, "bfloat16", exact=None)
    q, k, v = random_qkv(np.random.default_rng(0), spec, 4, 32)
    q[0, 0, :, 3] = k[1, 5, 0, 3] = v[2, 5, 0, 3] = np.nan
    for _ in each_path():
        out, _ = jkv.attend(jkv.update(jkv.init(spec, 4, backend="cpu"), k, v), q[:, :1])
        assert np.isnan(out).all((1, 2, 3)).tolist() == [True, True, True, False]


@pytest.mark.parametrize(
    ("index", "value", "message"),
    [(7, 99, "owner"), (7, -1, "owner"), (14, -1, "length"), (16, 9999, "length"), (19, 2**31 - 9, "length")],
)
def test_the_kernel_checks_every_owner_and_length(index, value, message):
    def spoiled(geometry, arrays, *rest, call=job.call):
        arrays[index] = 0 * arrays[index] + value
        return call(geometry, arrays, *rest)

    spec = make_spec(jkv.Full(300 + index + value % 7))
    tokens = random_qkv(np.random.default_rng(0), spec, 1, 8)
    cache = jkv.update(jkv.init(spec, 1, backend="cpu"), *tokens[1:])
    with mock.patch.object(job, "call", spoiled), pytest.raises(Exception, match=f"jkv: .*{message}"):
        jkv.attend(cache, *tokens)[0].block_until_ready()


@pytest.mark.slow
def test_auto_is_native_but_exports_and_lowers_for_other_platforms():
    spec = make_spec(jkv.Full(64), "4bit", "bfloat16")
    q, k, v = random_qkv(np.random.default_rng(0), spec, 2, 32)
    cache, step = jkv.update(jkv.init(spec, 2), k, v), jax.jit(lambda *arguments: jkv.attend(*arguments)[0])
    traced = step.trace(cache, q, k, v)
    assert cache.backend == "cpu" and "jkv_step" in traced.lower().as_text()
    assert "jkv_step" not in traced.lower(lowering_platforms=("tpu",)).as_text()
    assert_close(jax.export.export(step)(cache, q, k, v).call(cache, q, k, v), step(cache, q, k, v), spec)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_decode_step_is_one_native_call(dtype):
    spec = make_spec(jkv.Full(64), "4bit", dtype)
    cache, tokens = jkv.init_paged(spec, 1, num_pages=1), random_qkv(np.random.default_rng(0), spec, 1, 1)
    text = jax.jit(jkv.attend).lower(cache, *tokens).as_text()
    assert text.count("@jkv_step") == 1 and "dot_general" not in text


def test_without_the_kernel_auto_takes_xla_and_says_so():
    with mock.patch.object(library, "_load", lambda: "its kernel was not built"):
        assert jkv.init(make_spec(jkv.Full(8)), 1).backend == "xla" and "not built" in library.status()
        with pytest.raises(jkv.KVCacheError, match="not built"):
            jkv.init(make_spec(jkv.Full(8)), 1, backend="cpu")


@pytest.mark.cpu_compilers
def test_without_a_compiler_the_build_succeeds(tmp_path):
    command = [sys.executable, "setup.py", "build_ext", "-b", tmp_path, "-t", tmp_path]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"CC": "/nonexistent", "CXX": "/nonexistent"}, check=True)
    assert not list(tmp_path.rglob("*.so"))


@pytest.fixture(scope="module")
def recorded():
    """Every job of every case: its geometry, how many of its results are new, its arrays, and its results."""
    found = []

    def recording(geometry, arrays, *rest, call=job.call):
        head, results = (bytes(geometry), len(rest[0])), call(geometry, arrays, *rest)
        jax.debug.callback(lambda *both: found.append((*head, *jax.tree.map(np.array, both))), arrays, results)
        return results

    jax.clear_caches()
    with mock.patch.object(job, "call", recording):
        for case in CASES.values():
            session(*case, check=False)
        jax.effects_barrier()
    jax.clear_caches()
    return found


def built(folder, compiler, paths, flags):
    needs(shutil.which(compiler), compiler)
    native = ROOT / "jkv/backends/cpu/native"
    commands = [
        ["-c", native / "path.cc", f"-DJKV_PATH={name}", *own, "-o", folder / name] for name, own in paths.items()
    ]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda own: subprocess.run([compiler, *flags, *own], check=True), commands))
    sources = [Path(__file__).with_name("replay.cc"), native / "job.cc", *(folder / name for name in paths)]
    subprocess.run([compiler, *flags, "-I", native, *sources, "-o", folder / "replay"], check=True)
    return folder / "replay"


def assert_replays(command, recorded):
    for geometry, count, arrays, results in recorded:
        fresh, written = results[:count], results[count:]
        strings = [geometry, *(x.tobytes() for x in arrays), *(bytes(x.nbytes) for x in fresh)]
        stream = np.uint64(len(strings)).tobytes() + b"".join(np.uint64(len(x)).tobytes() + x for x in strings)
        output = subprocess.run(command, input=stream, stdout=subprocess.PIPE, check=True).stdout
        start, found = sum(x.nbytes for x in arrays[: len(arrays) - len(written)]), []
        for like in [*written, *fresh]:
            found.append(np.frombuffer(output, like.dtype, like.size, start).reshape(like.shape))
            start += like.nbytes
        stored, (weighted, total, peak) = found[: len(written)], found[len(written) :][:3]
        for actual, expected in zip(stored, written):
            assert not expected.size or (~np.isclose(actual, expected, 1e-3 * (actual.dtype.kind == "f"))).mean() < 0.02
        # A path that multiplies bytes finds a slightly different peak, and its sums are relative to that.
        (out, lse), (expected_out, expected_lse) = normalized(weighted, total, peak), normalized(*fresh[:3])
        np.testing.assert_allclose(out, expected_out, atol=2e-2 * np.abs(expected_out).max(initial=0))
        np.testing.assert_allclose(lse, expected_lse, atol=1e-2)


def normalized(weighted, total, peak):
    return weighted / total[..., None], peak + np.log(total)


@pytest.fixture(scope="module")
def build():
    with mock.patch("setuptools.setup"), mock.patch("pathlib.Path.iterdir", lambda _: []):
        return runpy.run_path(str(ROOT / "setup.py"))


@pytest.mark.cpu_compilers
def test_under_the_sanitizers(build, recorded, tmp_path):
    flags = [*build["FLAGS"], "-O1", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
    replay = built(tmp_path, "g++", build["PATHS"], flags)
    for path in each_path():
        assert_replays([replay, path], recorded)


@pytest.mark.cpu_compilers
def test_neon_under_emulation(build, recorded, tmp_path):
    needs(shutil.which("qemu-aarch64"), "qemu-user")
    replay = built(tmp_path, "aarch64-linux-gnu-g++", {"neon": []}, [*build["FLAGS"], "-static"])
    assert_replays(["qemu-aarch64", replay, "neon"], recorded)

"""The paths that only some devices or shapes take through the back ends."""

import re

import jax
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

import jkv
from benchmarks.chips import as_default
from jkv.backends import interpreted
from jkv.backends.interface import Call, Segments
from jkv.cache.storage import storage_of
from tests.model import Model
from tests.support import HAS_GPU_KERNELS, assert_close, make_spec, pair, random_qkv, refused, slow


def assert_goes_on_like_the_model(spec, backend, lengths, *sizes, **options):
    rng, model = np.random.default_rng(0), Model(spec, len(lengths), False)
    _, k, v = random_qkv(rng, spec, len(lengths), max(lengths))
    valid = np.arange(max(lengths)) < np.c_[lengths]
    model.update(k, v, valid)
    cache, _ = jkv.restore(
        jkv.to_payload(jkv.update(jkv.init(spec, len(lengths), calibration=False), k, v, valid=valid)), backend=backend
    )
    for size in sizes:
        tokens = random_qkv(rng, spec, len(lengths), size)
        out, cache = jkv.attend(cache, *tokens, **options)
        assert_close(out, model.attend(*tokens, **options), spec)


@pytest.mark.skipif(not HAS_GPU_KERNELS or jax.default_backend() != "cpu", reason="interprets the GPU kernels")
@pytest.mark.usefixtures("unrated")
@pytest.mark.slow
def test_a_gpu_without_wgmma():
    with interpreted("gpu", detect_races=True), as_default("a100"):
        assert_goes_on_like_the_model(make_spec(jkv.Window(1100, keep=2), "k8v4", dim=80), "gpu", [1300, 9], 1, 12)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="interprets the TPU kernels")
@pytest.mark.parametrize(("heads", "lengths"), [(2, [300]), (1, [140, 0, 600])])
@pytest.mark.usefixtures("unrated")
@pytest.mark.slow
def test_a_tpu_with_two_cores(heads, lengths, monkeypatch):
    """One row is shared by its heads, and three rows leave a core a step to spare."""
    from jax._src.pallas.mosaic.interpret import interpret_pallas_call

    monkeypatch.setattr("jkv.backends.tpu.grid.cores", lambda _: 2)
    with pltpu.force_tpu_interpret_mode(pltpu.InterpretParams(detect_races=True, num_cores_or_threads=2)):
        assert_goes_on_like_the_model(make_spec(jkv.Full(1001), "4bit", heads=heads), "tpu", lengths, 1)
    assert not interpret_pallas_call.races.races_found


@pytest.mark.slow
@pytest.mark.skipif(not HAS_GPU_KERNELS or jax.default_backend() != "cpu", reason="interprets the GPU kernels")
@pytest.mark.usefixtures("unrated")
def test_a_gpus_splits_follow_the_rows_lengths():
    from jkv.backends.gpu import chip
    from jkv.backends.gpu.decode import Splits
    from jkv.backends.gpu.work import Refs

    storage, ends = storage_of(jkv.init(make_spec(jkv.Full(32768)), 4, backend="gpu")), np.int32([100, 32767, 0, 8192])
    splits = Splits.of(storage.layout, 4, 24)

    def run():
        refs = Refs.of(storage, Call(Segments(None, None, np.ones(4, np.int32), ends, 0 * ends), width=1))

        def body(split, out, _):
            out[split] = splits.around(refs, split).segment

        return chip.launch("rows", (splits.size,), body, np.zeros(24, np.int32))

    with interpreted("gpu"):
        owners = jax.jit(run)()
    assert np.bincount(owners)[:3].tolist() == [1, 16, 1] and owners.tolist() == sorted(owners.tolist())


@pytest.mark.usefixtures("unrated")
def test_more_exact_tokens_than_a_tile_holds(backend):
    spec = make_spec(jkv.Full(160), "8bit", exact=jkv.Exact(2, 130))
    assert_goes_on_like_the_model(spec, backend, [140, 3], 1, 3, sinks=np.float32([2, -1]))


def test_a_large_prefill_meets_its_floats_a_few_rows_at_a_time(monkeypatch):
    monkeypatch.setattr("jkv.backends.floats._SCORES", 1)
    assert_goes_on_like_the_model(make_spec(jkv.Full(77), "8bit", dim=16), "xla", [40, 3, 0], 8)


@pytest.mark.usefixtures("unrated")
def test_codes_of_five_and_two_bits(backend):
    spec = make_spec(jkv.Full(40), **pair(jkv.RotatedInt(5), jkv.RotatedInt(2), "float16"))
    assert_goes_on_like_the_model(spec, backend, [30], 1)


@pytest.mark.usefixtures("unrated")
def test_fp8_keeps_its_zeros_and_subnormals(backend):
    values = np.float32([448, 0, 2**-9, -3 * 2**-9, 7 * 2**-9, 2**-6, -(2**-5), 0.3125] * 8).reshape(1, 1, 1, 64)
    out, _ = jkv.attend(jkv.init(make_spec(jkv.Full(8), "fp8"), 1, backend=backend), 0 * values, values, values)
    np.testing.assert_array_equal(out, values)


@pytest.mark.parametrize(
    "spec",
    [
        make_spec(jkv.Full(24), "4bit", exact=jkv.Exact(2, 3)),
        slow(make_spec(jkv.Full(24), "8bit", "bfloat16", heads=2)),
        slow(make_spec(jkv.Window(9), "4bit", dim=48, value_dim=32, latent=True, exact=jkv.Exact(0, 4))),
    ],
    ids=["sample", "one_token", "latent"],
)
@pytest.mark.slow
def test_every_back_end_learns_and_rates_noise_token_by_token(spec, backend):
    tokens, model = random_qkv(np.random.default_rng(0), spec, 2, 10, group=9 if spec.latent else 3), Model(spec, 2)
    tokens[1][..., :2] += 40
    caches = [jkv.init(spec, 2, backend=name) for name in ("xla", backend)]
    for i in range(10):
        own, valid = [x[:, i : i + 1] for x in tokens], np.array([[True], [i != 2]])
        (_, plain), (out, cache) = (jkv.attend(each, *own, valid=valid) for each in caches)
        assert_close(out, model.attend(*own, valid=valid), spec, tipped=0.2)
        caches = [plain, cache]
    expected, actual = (np.asarray(each._calibration.noise) for each in caches)
    assert (expected[..., -1] > 0).all()
    np.testing.assert_allclose(actual, expected, rtol=1e-3)


def test_a_token_touches_one_slot_of_the_ring():
    cache = jkv.init(make_spec(jkv.Full(64), "4bit", exact=jkv.Exact(1, 23)), 3, backend="xla")
    text = jax.jit(jkv.update).lower(cache, *random_qkv(np.random.default_rng(0), cache.spec, 3, 1)[1:]).as_text("hlo")
    assert set(re.findall(r"= u32\[3,23,64\]\S* ([a-z-]+)\(", text)) - {"get-tuple-element"} == {"parameter", "scatter"}


def test_64_bit_mode_is_refused_by_name():
    with jax.enable_x64(), refused("jax_enable_x64", "backend"):
        jkv.init(make_spec(jkv.Full(8)), 1, backend="tpu")

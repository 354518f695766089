import dataclasses

import jax
import numpy as np
import pytest

import jkv
from tests.support import assert_close, assert_same, held, make_spec, numbered, random_calibration, random_qkv, refused


def written(spec, count=50, **options):
    _, k, v = random_qkv(np.random.default_rng(0), spec, 2, count)
    return jkv.update(jkv.init(spec, 2, **options), k, v, valid=np.arange(count) < np.array([[count], [7]]))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (jkv.Full(60), jkv.Full(300)),
        (jkv.Full(60), jkv.Window(20, keep=2)),
        (jkv.Window(24, keep=2), jkv.Window(20, keep=1)),
        (jkv.Window(24), jkv.Chunked(20)),
        (jkv.Chunked(30), jkv.Chunked(30)),
    ],
)
@pytest.mark.slow
def test_converting_a_dense_cache_equals_writing_the_new_one(before, after):
    spec = make_spec(after, "4bit")
    calibration, tokens = (
        random_calibration(np.random.default_rng(1), spec),
        random_qkv(np.random.default_rng(2), spec, 2, 3),
    )
    converted = jkv.convert(written(make_spec(before)), spec, calibration=calibration)
    direct = written(spec, calibration=calibration)
    assert jax.tree.structure(converted) == jax.tree.structure(direct)
    # A ring that has lost a run's first keys learns its mean from others, and so gets other codes.
    tipped = 0.0 if isinstance(before, jkv.Full) else 0.5
    assert_close(jkv.attend(converted, *tokens)[0], jkv.attend(direct, *tokens)[0], spec, tipped)


def test_growing_keeps_the_codes_and_the_calibration(backend):
    spec = make_spec(jkv.Full(60), "3bit", "bfloat16")
    cache = written(spec, calibration=random_calibration(np.random.default_rng(1), spec))
    cache, _ = jkv.restore(jkv.to_payload(cache), backend=backend)
    grown = jkv.convert(cache, dataclasses.replace(spec, retention=jkv.Full(400)))
    assert grown.backend == backend and jkv.to_payload(jkv.convert(grown, spec)) == jkv.to_payload(cache)


def test_decoding_gives_what_read_gives():
    cache = written(make_spec(jkv.Window(30, keep=1), "4bit", "float16"))
    for actual, expected in zip(jkv.read(jkv.convert(cache, cache.spec.with_preset("dense"))), jkv.read(cache)):
        np.testing.assert_allclose(actual, expected, atol=2e-3)


def test_an_unchanged_side_keeps_its_codes():
    cache = written(make_spec(jkv.Full(60), "turbo4"))
    converted = jkv.convert(cache, dataclasses.replace(cache.spec, value_format=jkv.Format("float32", jkv.Fp8())))
    assert_same(jkv.read(converted)[0], jkv.read(cache)[0])


@pytest.mark.parametrize(
    ("after", "message"),
    [(jkv.Full(64), "lost"), (jkv.Window(21), "lost"), (jkv.Window(8, keep=1), "lost"), (jkv.Full(10), "overflow")],
)
def test_losing_needed_tokens_is_refused(after, message):
    with refused(f"row 0.*{message}"):
        jkv.convert(written(make_spec(jkv.Window(20))), make_spec(after))


def test_a_ring_that_has_not_wrapped_becomes_anything():
    cache = jkv.update(jkv.init(make_spec(jkv.Window(2, keep=2)), 1), *numbered([1, 2, 3])[1:])
    assert held(jkv.convert(cache, make_spec(jkv.Full(3)))) == [[1, 2, 3]]
    with refused("head_dim from 64 to 32"):
        jkv.convert(cache, make_spec(jkv.Full(3), dim=32))


def test_maybe_quantize_leaves_short_and_unfit_layers():
    caches = {"fits": written(make_spec(jkv.Full(60))), "odd": written(make_spec(jkv.Full(60), dim=80))}
    caches["short"] = jkv.trim(caches["fits"], [45, 0])
    with pytest.warns(UserWarning, match="layer odd.*64 does not divide head_dim 80") as caught:
        result = jkv.maybe_quantize(caches, jkv.Affine(4), after=10)
    assert len(caught) == 1 and result["odd"] is caches["odd"] and result["short"] is caches["short"]
    assert result["fits"].key_format.encoding == jkv.Affine(4)
    quantized = jkv.maybe_quantize(caches["fits"], "4bit")
    assert quantized.spec.exact == jkv.Exact() and jkv.maybe_quantize(quantized, "4bit") is quantized
    with refused("dense, fp8"):
        jkv.maybe_quantize(caches, "4 bits")


def test_maybe_quantize_pairs_calibrations_with_layers_by_name():
    cache = written(make_spec(jkv.Full(60)))
    calibration = random_calibration(np.random.default_rng(0), cache.spec)
    result = jkv.maybe_quantize([None, cache, cache], "4bit", calibration=(None, calibration, None))
    assert_same(result[1].calibration, calibration)
    assert not result[2].calibration.key_mean.any()
    with refused("no entry for layer l10", "calibration"):
        jkv.maybe_quantize({"l2": cache, "l10": cache}, "4bit", calibration=[calibration, None])

"""In the real engine: `pytest -m engine`, where it is installed."""

import functools
import re

import numpy as np
import pytest

import jkv
from tests.sglang.serve import prompts, serve, tiny_model
from tests.support import assert_same, make_spec, peer, refused

pytestmark = pytest.mark.engine
DENSE = {"preset": "dense"}


@pytest.fixture(autouse=True)
def engine():
    return peer("sgl_jax")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return functools.cache(lambda *kind: tiny_model(tmp_path_factory.mktemp("model"), *kind))


@functools.cache
def native(folder):
    return serve(folder, None, prompts())["tokens"]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"page_size": 1, "disable_overlap_schedule": True}),
        ("llama", {"page_size": 16, "tp_size": 2, "enable_mixed_chunk": True}),
        ("llama", {"page_size": 16, "tp_size": 4, "enable_single_process": False}),
        ("llama", {"page_size": 16, "log_level": "info", "environment": {"SGLANG_TEST_RETRACT": "1"}}),
        ("gemma2", {"page_size": 16}),
    ],
)
def test_dense_gives_the_native_tokens(model, family, options):
    found = serve(model(family), DENSE, prompts(), **options)
    assert found["tokens"] == native(model(family)) and len(found["tokens"]) == 9
    assert max(found["cached"]) >= 128
    assert "environment" not in options or re.search(r"#retracted_reqs: [1-9]", found["log"])


def test_each_start_finds_the_same_calibration_which_saves_a_model_with_large_keys(model):
    folder, waves = model("llama", 3000.0), [[prompts()[0][1]]]
    options = {"new_tokens": 1, "disable_overlap_schedule": True}
    first, second, dense = (serve(folder, each, waves, **options, tp_size=2) for each in ({}, {}, DENSE))
    assert_same(first["calibrations"], second["calibrations"])
    assert np.corrcoef(first["logits"][0][-1], dense["logits"][0][-1])[0, 1] > 0.98


def test_a_wrecked_request_gets_an_error_and_the_engine_goes_on(model):
    long, short = prompts()[0][1], [7]
    found = serve(model("llama", 3000.0), {"preset": "turbo4"}, [[long], [long], [short]], new_tokens=2, page_size=16)
    assert len(found["errors"]) >= 2 and all("jkv.fit" in error for error in found["errors"])
    assert len(found["errors"]) + len(found["tokens"]) == 3


def test_fitted_formats_in_bfloat16_with_sliding_layers_and_pre_emption(model, tmp_path):
    q, k, v = np.random.default_rng(0).normal(size=(3, 1, 64, 2, 128)).astype(np.float32)

    def forward(caches):
        return q[:, :, 0], [jkv.attend(cache, q, k, v)[1] for cache in caches]

    caches = [jkv.init(make_spec(jkv.Full(64), heads=2, dim=128), 1, backend="xla")] * 2
    jkv.fit(forward, caches, preset="k8v4").save(path := tmp_path / "fitted.safetensors")
    options = {"dtype": "bfloat16", "page_size": 16, "environment": {"SGLANG_TEST_RETRACT": "1"}}
    found = serve(model("gemma2"), {"fitted": path}, prompts(), **options)
    assert not found["errors"] and np.isfinite(np.concatenate(found["logits"])).all()
    assert np.equal(found["tokens"], native(model("gemma2")))[:, 0].sum() >= 7


def test_what_is_not_covered_is_refused_by_name(model):
    with pytest.raises(RuntimeError, match="does not cover dp_size=2"):
        serve(model("llama"), DENSE, [], dp_size=2, tp_size=2)


def test_an_unknown_engine_is_refused(monkeypatch):
    monkeypatch.setattr(peer("sgl_jax.srt.model_executor.model_runner").ModelRunner, "forward", lambda self: None)
    with refused(r"does not know sglang-jax \d.*ModelRunner.forward"):
        jkv.sglang.install()

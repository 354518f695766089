"""In the real engine: `pytest -m engine`, where it is installed."""

import contextlib
import functools
import json
import os
import re
import signal
import subprocess
import sys
import time
import urllib.request

import numpy as np
import pytest
import safetensors.numpy

import jkv
from tests.sglang.serve import OPTIONS, prompts, serve, tiny_model
from tests.support import free_address, make_spec, peer, refused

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
        ("llama", {"dp_size": 2, "tp_size": 4}),
        ("llama", {"dp_size": 2, "tp_size": 4, "nnodes": 2}),
        ("gemma2", {"page_size": 16}),
        ("mimo", {}),
        ("mimo", {"page_size": 16, "dp_size": 2, "tp_size": 4}),
        ("deepseek", {"tp_size": 2}),
    ],
)
def test_dense_gives_the_native_tokens(model, family, options):
    found = serve(model(family), DENSE, prompts(), **options)
    assert found["tokens"] == native(model(family)) and len(found["tokens"]) == 9
    assert max(found["cached"]) >= 128
    assert "environment" not in options or re.search(r"#retracted_reqs: [1-9]", found["log"])


def test_a_model_with_recurrent_layers_answers_alike_however_it_is_paged(model):
    """The native back end cannot run it."""
    first, second = (serve(model("ling"), DENSE, prompts(), disable_radix_cache=True, page_size=n) for n in (16, 128))
    assert first["tokens"] == second["tokens"] and len({*map(tuple, first["tokens"])}) > 3


def test_dense_gives_the_native_tokens_with_lora(model, tmp_path):
    rng, config = np.random.default_rng(0), {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    shapes = {
        f"base_model.model.model.layers.0.self_attn.v_proj.lora_{x}.weight": y
        for x, y in [("A", (8, 32)), ("B", (256, 8))]
    }
    weights = {name: np.float32(rng.normal(0, 0.3, shape)) for name, shape in shapes.items()}
    safetensors.numpy.save_file(weights, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    options = {"lora_paths": [f"own={tmp_path}"], "request": {"lora_path": ["own"] * 3}, "disable_precompile": True}
    expected, found = (serve(model("llama"), each, prompts(), **options)["tokens"] for each in (None, DENSE))
    assert found == expected != native(model("llama")) and len(found) == 9


def test_one_command_starts_the_server(model, monkeypatch):
    def ask(path, body=None):
        request = urllib.request.Request(f"http://{address}/{path}", body and json.dumps(body).encode())
        request.add_header("Content-Type", "application/json")
        return json.load(urllib.request.urlopen(request, timeout=300))

    address, options = free_address(), {"model_path": model("llama"), "disable_precompile": True} | OPTIONS
    del options["enable_single_process"]
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    flags = " ".join(f"--{name.replace('_', '-')} {'' if x is True else np.squeeze(x)}" for name, x in options.items())
    command = f"-m jkv.sglang --preset dense --skip-server-warmup --port {address.partition(':')[2]} {flags}"
    server, information = subprocess.Popen([sys.executable, *command.split()], start_new_session=True), None
    try:
        while information is None and server.poll() is None:
            time.sleep(1)
            with contextlib.suppress(OSError):
                information = ask("get_server_info")
        assert information["kv_cache_dtype"] == "jkv dense" and information["jkv"]["tokens"] == 2048
        sampling = {"temperature": 0, "max_new_tokens": 24, "ignore_eos": True}
        answer = ask("generate", {"input_ids": prompts()[0][0], "sampling_params": sampling})
        assert answer["output_ids"] == native(model("llama"))[0]
    finally:
        os.killpg(server.pid, signal.SIGKILL)


def test_a_ruined_chunk_is_no_prefix_for_another_request(model, tmp_path):
    tensors = safetensors.numpy.load_file(path := f"{tiny_model(tmp_path)}/model.safetensors")
    tensors["model.embed_tokens.weight"][255] = np.nan
    safetensors.numpy.save_file(tensors, path)
    stem = list(range(128))
    options = {"chunked_prefill_size": 256, "max_prefill_tokens": 256, "precompile_token_paddings": [256]}
    found = serve(str(tmp_path), {}, [[stem + [255] * 200], [stem + [1] * 20], [stem + [2] * 30]], 1, **options)
    assert len(found["errors"]) == 1 and found["cached"] == [0, 128]


def test_a_model_with_large_keys_needs_no_calibration(model):
    folder, waves = model("llama", 3000.0), [[prompts()[0][1]]]
    small, dense = (serve(folder, each, waves, 1, disable_overlap_schedule=True, tp_size=2) for each in ({}, DENSE))
    assert np.corrcoef(small["logits"][0][-1], dense["logits"][0][-1])[0, 1] > 0.98


def test_4bit_holds_more_than_the_engines_hybrid_pool(model):
    facts = serve(model("mimo"), {}, [], dtype="bfloat16", disable_precompile=True)["information"]
    assert facts["room"] > 3.3 * facts["room_in_engine_cache"]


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
    with pytest.raises(RuntimeError, match="does not cover is_embedding"):
        serve(model("llama"), DENSE, [], is_embedding=True)


def test_an_unknown_engine_is_refused(monkeypatch):
    monkeypatch.setattr(peer("sgl_jax.srt.model_executor.model_runner").ModelRunner, "forward", lambda self: None)
    with refused(r"does not know sglang-jax .*ModelRunner.forward"):
        jkv.sglang.install()

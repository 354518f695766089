"""A failed request is never taken for a file that the model lacks. The hub here is a function; no socket opens."""

import hashlib
import json
import time

import httpx2
import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http

from jkv import models
from tests import tiny
from tests.support import refused

COMMIT = "a" * 40


class Hub:
    def __init__(self, folder):
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.failing, self.is_reachable, self.is_mirror = {}, True, False

    def __call__(self, request):
        name = request.url.path.split("/")[-1]
        if not self.is_reachable:
            raise httpx2.ConnectError("unreachable")
        if "/tree/" in request.url.path:
            listing = [{"type": "file", "path": n, "size": len(b), "oid": etag(b)} for n, b in self.files.items()]
            return httpx2.Response(200, json=listing)
        if name in self.failing:
            return httpx2.Response(self.failing[name])
        if name not in self.files:
            marks = {} if self.is_mirror else {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}
            return httpx2.Response(404, headers=marks)
        body = self.files[name]
        return httpx2.Response(200, content=body, headers={"X-Repo-Commit": COMMIT, "ETag": etag(body)})


def etag(body):
    return hashlib.sha1(body).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tiny.write(tmp_path / "model"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(time, "sleep", lambda _: None)  # between retries
    huggingface_hub.set_client_factory(lambda: httpx2.Client(transport=httpx2.MockTransport(hub)))
    yield hub
    huggingface_hub.set_client_factory(_http.default_client_factory)


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_model_that_loaded_once_loads_offline(hub, tiny_folder, is_mirror):
    hub.is_mirror = is_mirror
    for hub.is_reachable in (True, False):
        assert models.Tokenizer("some/model").chat("hi") == models.Tokenizer(tiny_folder).chat("hi")
        assert models.load("some/model").config.num_layers == len(models.cache_specs("some/model", 8)) == 2


@pytest.mark.parametrize("status", [403, 503])
@pytest.mark.parametrize("name", ["tokenizer_config.json", "chat_template.jinja", "generation_config.json"])
def test_a_failed_request_is_an_error(hub, name, status):
    hub.failing[name] = status
    with refused(f"did not give its {name}.*{status}"):
        models.Tokenizer("some/model")


def test_a_failed_request_for_the_weights_does_not_fall_back_to_shards(hub):
    hub.failing["model.safetensors"] = 503
    hub.files["model.safetensors.index.json"] = json.dumps({"weight_map": {}}).encode()
    with refused(r"did not give its model\.safetensors:"):
        models.load("some/model")


def test_a_partial_cache_is_an_error_offline(hub):
    huggingface_hub.hf_hub_download("some/model", "tokenizer.json")
    hub.is_reachable = False
    with refused(r"did not give its chat_template\.jinja"):
        models.Tokenizer("some/model")


def test_a_broken_link_in_a_folder_is_an_error(tmp_path):
    (tiny.write(tmp_path) / "chat_template.jinja").symlink_to("gone")
    with refused("broken link"):
        models.Tokenizer(tmp_path)

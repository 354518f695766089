import dataclasses

import numpy as np
import pytest
import safetensors.numpy

import jkv
from jkv import models
from jkv.models import checkpoint
from jkv.models.checkpoint import Checkpoint
from jkv.models.config import rope_frequencies
from tests import tiny

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def written(folder, weights, **config):
    safetensors.numpy.save_file(weights, tiny.write(folder, **config) / "model.safetensors")
    return folder


def test_a_stored_head_is_kept_though_the_config_ties_it(tmp_path):
    weights = tiny.weights()
    model = models.load(written(tmp_path, weights, tie_word_embeddings=True), dtype="float32")
    np.testing.assert_array_equal(model.lm_head.weight[...], weights[HEAD])
    copy, absent = weights | {HEAD: weights[EMBEDDING]}, {n: x for n, x in weights.items() if n != HEAD}
    for stored in (copy, absent):
        assert models.load(written(tmp_path, stored, tie_word_embeddings=True)).lm_head is None


def test_the_fingerprint_sees_the_last_bit_of_every_weight_and_the_config(tmp_path):
    seen = [Checkpoint(tiny.write(tmp_path, rope_theta=theta)).fingerprint for theta in (1000, 1001)]
    for name in tiny.weights():
        weights = tiny.weights()
        weights[name].view(np.uint32).flat[-1] ^= 1
        seen.append(Checkpoint(written(tmp_path, weights)).fingerprint)
    assert len(set(seen)) == len(seen) and Checkpoint(tiny.write(tmp_path / "moved")).fingerprint == seen[0]


@pytest.mark.parametrize(
    ("fields", "released"),
    [
        ({}, "2b0d49922c375eb651bf6a37bdeb610d"),
        ({"local": (jkv.Window(9),), "llama3_rope": (8.0, 1.0, 4.0, 512.0)}, "68a33df8d9af0f96d4718cd24b57b3a1"),
        ({"local": (None, jkv.Chunked(4)), "qk_norm": True}, "fba4e8ba44987650af6d750bea2bbd28"),
    ],
)
def test_a_new_config_field_keeps_the_fingerprints_that_files_of_0_2_0_hold(fields, released):
    sizes = "vocab_size hidden_size intermediate_size num_layers num_heads num_kv_heads head_dim"
    fields = fields | {name: size for size, name in enumerate(sizes.split(), 1)}
    later = dataclasses.make_dataclass("Later", [("softcap", float, 0.0)], bases=(models.Config,), frozen=True)
    weights = [("norm.weight", np.ones(2, np.float32))]
    assert checkpoint.whole(models.Config(**fields), weights) == released
    assert checkpoint.whole(later(**fields), weights) == released
    assert checkpoint.whole(later(**fields, softcap=30.0), weights) != released


@pytest.mark.parametrize(("more", "local"), [({}, None), ({"max_window_layers": 1}, jkv.Window(8))])
def test_omitted_fields_take_the_familys_defaults(more, local):
    fields = tiny.CONFIG | {"model_type": "qwen3", "use_sliding_window": True, "sliding_window": 8}
    assert models.Config.from_hugging_face(fields | more).local == (None, local)


def llama3(top=None, **rotary):
    scaling = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    return models.Config.from_hugging_face(tiny.CONFIG | (top or {}) | {"rope_scaling": scaling | rotary})


def test_a_config_means_what_it_means_to_transformers():
    top, nested = ({"original_max_position_embeddings": n} for n in (512, 1024))
    assert [config.llama3_rope[3] for config in (llama3(top, **nested), llama3(**nested), llama3())] == [
        512,
        1024,
        4096,
    ]
    assert llama3({"hidden_act": "swish"}) == llama3()


@pytest.mark.parametrize("high", [2.0, 1.0])
def test_without_a_band_to_blend_only_the_slow_waves_are_stretched(high):
    config = llama3(low_freq_factor=2.0, high_freq_factor=high, original_max_position_embeddings=512)
    plain = 1000.0 ** -(np.arange(32) / 32)
    np.testing.assert_allclose(rope_frequencies(config), np.where(2 * np.pi / plain > 512 / 2, plain / 8, plain))

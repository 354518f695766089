"""`cache_specs` gives a model's true caches, or says that it may not."""

import numpy as np
import pytest

import jkv
from jkv import models
from tests.support import refused


def config(family, layers, heads, kv_heads=None, dim=None, **more):
    fields = {"num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return {k: v for k, v in {"model_type": family, **fields, "head_dim": dim, **more}.items() if v is not None}


def mebibytes(fields, **options):
    specs = [spec.with_preset("dense", "bfloat16") for spec in models.cache_specs(fields, 32768, **options)]
    return round(jkv.plan(specs, 1).total_bytes / 2**20)


SIXTH = ["sliding_attention"] * 5 + ["full_attention"]
LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
WIDE_GLOBAL = {"global_head_dim": 512, "num_global_key_value_heads": 4, "attention_k_eq_v": True}
SPARSE = {"model_type": "gemma3_text", "hidden_size": 2560, "num_hidden_layers": 34, "sliding_window": 1024}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (config("gemma4_text", 60, 32, 16, 256, sliding_window=1024, layer_types=SIXTH * 10, **WIDE_GLOBAL), 3360),
        (config("gemma4_text", 30, 8, 4, 256, sliding_window=512, layer_types=SIXTH * 5), 1330),
        (config("gemma4_text", 12, 8, 4, 256, layer_types=SIXTH * 2, num_kv_shared_layers=6), 266),
        ({"model_type": "gemma3", "text_config": SPARSE}, 756),
        (config("qwen3_next", 48, 16, 2, 256, full_attention_interval=4), 768),
        (config("qwen3", 5, 16, 8, 128, use_sliding_window=True, sliding_window=2048), 640),
        (config("qwen2", np.int64(2), 16, 8, 64), 128),
        (config("nemotron_h", 4, 32, 2, 128, layers_block_type=["mamba", "moe", "attention", "moe"]), 32),
        (config("jamba", 32, 32, 8), 512),
        (config("deepseek_v3", 61, 128, 128, **LATENT), 2196),
        (config("kimi_linear", 8, 96, linear_attn_config={"full_attn_layers": [2, 3, 8]}, **LATENT), 108),
        ({"model_type": "falcon", "num_hidden_layers": 32, "num_attention_heads": 71, "hidden_size": 4544}, 256),
        ({"model_type": "gpt2"}, 1152),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else None,
)
def test_a_known_family_gets_its_true_size(fields, expected):
    assert mebibytes(fields, latent=True) == expected


def test_a_latent_is_expanded_unless_asked_for():
    fields = config("deepseek_v3", 1, 128, 128, **LATENT)
    full = {"retention": jkv.Full(9)}
    assert models.cache_specs(fields, 9) == [jkv.CacheSpec(num_kv_heads=128, head_dim=192, value_dim=128, **full)]
    assert models.cache_specs(fields, 9, latent=True) == [
        jkv.CacheSpec(num_kv_heads=1, head_dim=576, value_dim=512, latent=True, **full)
    ]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (config("deepseek_v4", 4, 64, 1, 512, compress_ratios=[0, 4, 128, 0]), "compressed.*'deepseek_v4'"),
        (config("chatglm", 28, 32, kv_channels=128), "'chatglm'.*no class"),
        (config("mimo_v2_flash", 1, 64, 4, 192), "'mimo_v2_flash' has not been checked"),
        (config("deepseek_v32", 1, 128, 128, **LATENT), "'deepseek_v32'.*indexers"),
        (config("llama", 2, 8, 8, 128, sliding_window=1024), "'llama'.*sets sliding_window"),
        (config("llama", 2, 8, 8, 128, block_configs=[{"attention": {"no_op": True}}] * 2), "'llama'.*skip parts"),
        (config("gpt2", 1, 12, add_cross_attention=True), "'gpt2'.*cross-attention"),
        (config("gemma3", 34, 8), "'gemma3'.*34 layers"),
        (config(None, 2, 8, 8, 128, attention_every=2), "no model_type to explain attention_every"),
        ({"model_type": "rwkv"}, "no num_attention_heads.*'rwkv'"),
        ({"model_type": "novel"}, "no num_hidden_layers.*'novel'"),
        (config("llama", 10**9, 8), "num_hidden_layers must be between.*'llama'"),
        (config("llama", 2, 0), "num_attention_heads.*'llama'"),
        (config("llama", 2, 8, kv_sharing_modes=["own"]), "kv_sharing_modes has 1 entries for 2 layers"),
        ({"model_type": "llama", "hidden_size": "wide"}, "does not accept.*hidden_size.*'llama'"),
        (config(["llama"], 2, 8), "model_type must be a string"),
    ],
)
def test_a_size_that_could_be_wrong_is_refused_by_name(fields, message):
    with refused(message):
        models.cache_specs(fields, 100)


BASE = {"num_hidden_layers": 6, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64}
LOCAL, GLOBAL = jkv.Window(16), jkv.Full(100)


@pytest.mark.parametrize(
    ("fields", "retentions"),
    [
        (BASE | {"model_type": "mistral", "sliding_window": 4096}, [GLOBAL] * 6),
        (BASE | {"model_type": "qwen2", "sliding_window": 16, "use_sliding_window": False}, [GLOBAL] * 6),
        (BASE | {"sliding_window": 16, "use_sliding_window": True, "max_window_layers": 4}, [GLOBAL] * 4 + [LOCAL] * 2),
        (BASE | {"model_type": "gemma2", "sliding_window": 16}, [LOCAL, GLOBAL] * 3),
        ({"text_config": BASE | {"sliding_window": 16, "sliding_window_pattern": 6}}, [LOCAL] * 5 + [GLOBAL]),
        (BASE | {"attention_chunk_size": 8, "layer_types": ["chunked_attention", "mamba"] * 3}, [jkv.Chunked(8)] * 3),
        ({"n_layer": 2, "n_head": 2, "n_embd": 128}, [GLOBAL] * 2),
    ],
)
def test_each_layer_gets_its_retention(fields, retentions):
    expected = [jkv.CacheSpec(num_kv_heads=2, head_dim=64, retention=r) for r in retentions]
    assert models.cache_specs(fields, 100) == expected

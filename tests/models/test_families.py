"""Each family that jkv plans, against the caches that transformers' model of it fills."""

import contextlib
import dataclasses
import importlib.util

import pytest

import jkv
from jkv import models
from jkv.models import families
from tests.support import needs

pytestmark = pytest.mark.peers

# What a family's defaults lack for a model of six layers to run and attend.
NEEDED = {
    "bamba": {"attn_layer_indices": [1, 4]},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 3},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 3},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "zamba": {"num_hidden_layers": 12},
    "zamba2": {"num_hidden_layers": 54},
}
CHANGES = {
    "num_key_value_heads": 2,
    "head_dim": 192,
    "kv_lora_rank": 128,
    "use_sliding_window": True,
    "sliding_window": 64,
    "max_window_layers": 2,
}


def cached(fields):
    """Each attending layer's elements for a token, and its window. The model has shapes and no weights."""
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(**fields)
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    with torch.device("meta"), torch.no_grad():
        auto = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
        model = auto.from_config(config, experts_implementation="batched_mm").eval()
        caches = [model(input_ids=torch.zeros(1, n, dtype=int), use_cache=True).past_key_values for n in (3, 4)]

    def elements(layer):
        return sum(value.numel() for value in vars(layer).values() if isinstance(value, torch.Tensor))

    layers = zip(*(cache.layers for cache in caches))
    return [(grown, getattr(b, "sliding_window", None)) for a, b in layers if (grown := elements(b) - elements(a))]


def planned(fields):
    return [
        (
            spec.head_dim if spec.latent else spec.num_kv_heads * (spec.head_dim + (spec.value_dim or spec.head_dim)),
            None if isinstance(spec.retention, jkv.Full) else spec.retention.span,
        )
        for spec in models.cache_specs(fields, 2**24, latent=True)
    ]


@pytest.mark.parametrize("family", sorted(families.CHECKED))
def test_the_plan_is_what_the_model_caches(family):
    needs(importlib.util.find_spec("torch"), "torch")
    import transformers

    fields = {"model_type": family, "num_hidden_layers": 6} | NEEDED.get(family, {})
    assert planned(fields) == cached(fields)
    if family in families.READ_UNDECLARED_HEAD_DIM:
        assert planned(fields | {"head_dim": 192}) == cached(fields | {"head_dim": 192}) != cached(fields)

    declared = {field.name for field in dataclasses.fields(transformers.CONFIG_MAPPING[family])}
    fields |= {name: value for name, value in CHANGES.items() if name in declared}
    truth = None
    with contextlib.suppress(Exception):  # not every family runs with all of these changes
        truth = cached(fields)
    assert truth is None or planned(fields) == truth

"""The caches that a Hugging Face config implies, for any model whose config gives the dims."""

from collections.abc import Mapping
from typing import Any

from jkv.errors import KVCacheError, expect_type, integer, one_of
from jkv.models.files import Source, read_config
from jkv.retention import Chunked, Full, Retention, Window
from jkv.spec import CacheSpec

_MOST_LAYERS = 4096
_STATELESS = ("linear_attention", "mamba", "conv", "recurrent")
# Families whose every n-th layer is global, though their configs may not say so.
_GLOBAL_EVERY = {"gemma2": 2, "gemma3_text": 6, "cohere2": 4, "gpt_oss": 2}


def first_of(config: Mapping[str, Any], *names: str, default: int | None = None, most: int = 2**24) -> int:
    """A positive integer that configs give under one of several names."""
    for name in names:
        if config.get(name) is not None:
            return integer(name, config[name], 1, most)
    if default is None:
        raise KVCacheError(f"the config gives no {names[0]}", names[0])
    return default


def attention_dims(config: Mapping[str, Any]) -> tuple[int, int, int]:
    """Query heads, KV heads and the head dim."""
    heads = first_of(config, "num_attention_heads", "n_head", "n_heads", "num_heads")
    single = config.get("multi_query") and not config.get("new_decoder_architecture")
    kv_heads = 1 if single else first_of(config, "num_key_value_heads", "num_kv_heads", "n_kv_heads", default=heads)
    if config.get("qk_nope_head_dim"):  # latent attention, with its keys and values expanded
        return heads, heads, first_of(config, "qk_nope_head_dim") + first_of(config, "qk_rope_head_dim")
    dim = first_of(config, "head_dim", "kv_channels", "d_kv", default=0)
    return heads, kv_heads, dim or first_of(config, "hidden_size", "n_embd", "d_model", "dim") // heads


def local_retentions(config: Mapping[str, Any]) -> list[Retention | None]:
    """For each layer that has a cache of its own: its `Window` or `Chunked`, or None if it is global."""
    count = first_of(config, "num_hidden_layers", "n_layer", "n_layers", "num_layers", most=_MOST_LAYERS)
    kinds = config.get("layer_types") or config.get("layers_block_type") or _implied_kinds(config, count)
    expect_type("layer_types", kinds, list, "a list")
    if len(kinds) != count:
        raise KVCacheError(f"layer_types has {len(kinds)} entries for {count} layers", "layer_types")
    retentions: list[Retention | None] = []
    for kind in kinds[: count - integer("num_kv_shared_layers", config.get("num_kv_shared_layers") or 0, 0, count)]:
        one_of(
            "layer_types", kind, ("full_attention", "attention", "sliding_attention", "chunked_attention", *_STATELESS)
        )
        if kind == "sliding_attention":
            retentions.append(Window(first_of(config, "sliding_window", most=2**30)))
        elif kind == "chunked_attention":
            retentions.append(Chunked(first_of(config, "attention_chunk_size", most=2**30)))
        elif kind not in _STATELESS:
            retentions.append(None)
    return retentions


def _implied_kinds(config: Mapping[str, Any], count: int) -> list[str]:
    family = str(config.get("model_type"))
    if config.get("attention_chunk_size"):
        local, every = "chunked_attention", 4
    elif config.get("sliding_window") and config.get("use_sliding_window", not family.startswith("qwen")):
        local = "sliding_attention"
        every = first_of(config, "sliding_window_pattern", default=_GLOBAL_EVERY.get(family, count + 1))
    else:
        return ["full_attention"] * count
    first = integer("max_window_layers", config.get("max_window_layers") or 0)
    return [local if i >= first and (i + 1) % every else "full_attention" for i in range(count)]


def fitted(local: Retention | None, capacity: int) -> Retention:
    """A window that the text never outgrows needs no more room than the text."""
    return local if local and local.span < integer("capacity", capacity, 1) else Full(capacity)


def cache_specs(model: Source | Mapping[str, Any], capacity: int) -> list[CacheSpec]:
    """A dense float32 spec for each caching layer, from a hub name, folder, config file or config."""
    config = model if isinstance(model, Mapping) else read_config(model)
    for name in ("text_config", "language_config", "llm_config"):
        if isinstance(config.get(name), Mapping):
            config = config[name]
    _, heads, dim = attention_dims(config)
    value_dim = first_of(config, "v_head_dim", default=dim)
    return [
        CacheSpec(num_kv_heads=heads, head_dim=dim, value_dim=value_dim, retention=fitted(local, capacity))
        for local in local_retentions(config)
    ]

"""The caches that a Hugging Face config implies."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import NamedTuple

from jkv.errors import KVCacheError, expect_type, integer
from jkv.models import families
from jkv.models.fields import Fields, Reading, first_of, read
from jkv.models.files import Source, read_config
from jkv.spec.layer import CacheSpec
from jkv.spec.retention import Chunked, Full, Retention, Window

_GLOBAL = ("full_attention", "attention", "hybrid", "indexed_attention")
_SLIDING = ("sliding_attention", "hybrid_sliding")
_RECURRENT = ("linear_attention", "mamba", "conv", "recurrent")
_STATELESS = ("moe", "mlp", "shared")
# Fields that shape a cache in some families, and that the others may carry without reading them.
_SHAPING = frozenset(
    {"head_dim", "kv_channels", "d_kv", "v_head_dim", "kv_lora_rank", "qk_nope_head_dim"}
    | {"num_key_value_heads", "num_kv_heads", "n_kv_heads", "multi_query", "multi_query_attention"}
    | {"layer_types", "layers_block_type", "sliding_window", "attention_chunk_size", "num_kv_shared_layers"}
    | {"num_decoder_layers"}
)


class Attention(NamedTuple):
    """A layer that has a cache of its own."""

    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    local: Retention | None  # its `Window` or `Chunked`; None if it is global
    latent_dims: tuple[int, int] | None  # of the one vector that stands for a token's keys, and of its value part

    def spec(self, capacity: int, latent: bool) -> CacheSpec:
        retention = retention_for(self.local, capacity)
        if latent and self.latent_dims:
            whole, value = self.latent_dims
            return CacheSpec(num_kv_heads=1, head_dim=whole, value_dim=value, retention=retention, latent=True)
        _, heads, key_dim, value_dim, *_ = self
        return CacheSpec(num_kv_heads=heads, head_dim=key_dim, value_dim=value_dim, retention=retention)


@dataclasses.dataclass(frozen=True)
class Architecture:
    """What a model keeps between tokens."""

    name: str
    fields: Fields  # the config with its family's defaults, as the first layer sees it
    num_layers: int
    attention: list[Attention]
    recurrent_layers: int  # their state has a fixed size, and is no part of a plan
    doubt: str | None  # why this may be wrong

    def specs(self, capacity: int, latent: bool) -> list[CacheSpec]:
        if self.doubt:
            remedy = "describe its layers with CacheSpec, for jkv.plan"
            raise KVCacheError(f"jkv cannot be sure of the caches of {self.name}: {self.doubt}; {remedy}", "model")
        return [layer.spec(capacity, latent) for layer in self.attention]


def cache_specs(model: Source | Fields, capacity: int, *, latent: bool = False) -> list[CacheSpec]:
    """A dense float32 spec for each layer of a model's text decoder that has a cache of its own.

    It refuses a family that jkv has not checked against a running model, and a config that it cannot be sure of.

    Args:
        model: a hub name, a folder, a `config.json`, or the content of one.
        capacity: the most tokens that a row will hold.
        latent: give a layer with latent attention its latent, stored once, and not its expanded keys and values.

    Returns:
        The specs, in the layers' order.
    """
    expect_type("latent", latent, bool, "True or False")
    return architecture(model if isinstance(model, Mapping) else read_config(model)).specs(capacity, latent)


def retention_for(local: Retention | None, capacity: int) -> Retention:
    """A window that the text never outgrows needs no more room than the text."""
    return local if local and local.span < integer("capacity", capacity, 1) else Full(capacity)


def architecture(config: Fields) -> Architecture:
    """Reads the content of a `config.json`. A refusal names the family."""
    family = config.get("model_type")
    name = f"model_type {family!r:.80}" if family else "this config"
    try:
        reading = read(config)
        attention = _attention_layers(reading)
        doubt = reading.doubt or _doubt(config, reading, attention)
    except KVCacheError as error:
        raise KVCacheError(f"{error}, so jkv cannot size the caches of {name}", error.field) from None
    recurrent = sum(kind in (*_RECURRENT, "hybrid", "hybrid_sliding") for kind in reading.kinds)
    return Architecture(name, reading.layers[0], len(reading.layers), attention, recurrent, doubt)


def _doubt(config: Fields, reading: Reading, attention: list[Attention]) -> str | None:
    """Why a reading that transformers stands behind may still not give the true caches."""
    if "indexed_attention" in reading.kinds:
        return "the keys of its indexers are left out"
    if reading.family is None:
        return None
    if reading.family not in families.CHECKED:
        return f"the family {reading.family!r} has not been checked against a running model"
    if any(layer.get("skip") or layer.get("block_configs") for layer in reading.layers):
        return "some of its layers skip parts of themselves"
    strays = reading.undeclared & _SHAPING
    if reading.family in families.READ_UNDECLARED_HEAD_DIM:
        strays -= {"head_dim"}
    if strays and _attention_layers(read(_without(strays, config))) != attention:
        return f"the config sets {', '.join(sorted(strays))}, which this family's code may not read"
    return None


def _without(names: Collection[str], config: Fields) -> Fields:
    kept = {name: value for name, value in config.items() if name not in names}
    if isinstance(text := config.get("text_config"), Mapping):
        kept["text_config"] = _without(names, text)
    return kept


def _attention_layers(reading: Reading) -> list[Attention]:
    pairs = zip(reading.layers, reading.kinds)
    return [_attention(layer, _local(layer, kind)) for layer, kind in pairs if kind not in _RECURRENT + _STATELESS]


def _local(layer: Fields, kind: str) -> Retention | None:
    if kind in _GLOBAL:
        return None
    if kind in _SLIDING:
        return Window(first_of(layer, "sliding_window", most=2**30))
    if kind == "chunked_attention":
        return Chunked(first_of(layer, "attention_chunk_size", most=2**30))
    raise KVCacheError(f"layer_types has {kind!r:.80}, which no CacheSpec describes", "layer_types")


def _attention(layer: Fields, local: Retention | None) -> Attention:
    heads = first_of(layer, "num_attention_heads", "n_head", "n_heads", "num_heads")
    latent_dims = None
    if layer.get("qk_nope_head_dim"):  # latent attention, in which every head expands keys and values of its own
        rotary = integer("qk_rope_head_dim", layer.get("qk_rope_head_dim"))
        kv_heads, dim = heads, first_of(layer, "qk_nope_head_dim") + rotary
        if rank := first_of(layer, "kv_lora_rank", default=0):
            latent_dims = rank + rotary, rank
    else:
        kv_heads = _kv_heads(layer, heads)
        dim = first_of(layer, "head_dim", "kv_channels", "d_kv", default=0)
        dim = dim or first_of(layer, "hidden_size", "n_embd", "d_model", "dim") // heads
    return Attention(heads, kv_heads, dim, first_of(layer, "v_head_dim", default=dim), local, latent_dims)


def _kv_heads(layer: Fields, heads: int) -> int:
    if layer.get("multi_query") and not layer.get("new_decoder_architecture"):
        return 1
    return first_of(layer, "num_key_value_heads", "num_kv_heads", "n_kv_heads", default=heads)

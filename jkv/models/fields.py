"""What a `config.json` says of each layer, once transformers' class for its family has filled in the rest."""

import dataclasses
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jkv.errors import KVCacheError, expect_type, integer
from jkv.models.files import cause, require_transformers

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

Fields = Mapping[str, Any]

_MOST_LAYERS = 4096
_NESTED = ("text_config", "language_config", "llm_config")
_CROSS_ATTENTION = ("is_encoder_decoder", "add_cross_attention")
_LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
# A class may offer these as aliases or properties, which `vars` does not show.
_COMPUTED = ("head_dim", "hidden_size", "kv_sharing_modes", "layer_types", "layers_block_type", "sliding_window")
_COUNTS = ("num_attention_heads", "num_hidden_layers", "num_key_value_heads")
# All that a config without a family may have, as one that was written by hand.
_PLAIN = frozenset(
    {*_LAYER_COUNTS, *_COUNTS, "head_dim", "v_head_dim", "hidden_size", "n_head", "n_embd", "layer_types"}
    | {"sliding_window", "use_sliding_window", "sliding_window_pattern", "max_window_layers", "attention_chunk_size"}
    | {"model_type", "vocab_size", "intermediate_size", "max_position_embeddings"}
)


@dataclasses.dataclass(frozen=True)
class Reading:
    """The text decoder of a config."""

    family: str | None  # its `model_type`
    layers: list[Fields]  # the fields as each layer sees them
    kinds: list[str]  # of the layers, in transformers' words, and "shared" for one that reads another's cache
    undeclared: frozenset[str] = frozenset()  # fields that the family's class does not know
    doubt: str | None = None  # why no class stands behind this reading


def first_of(config: Fields, *names: str, default: int | None = None, most: int = 2**24) -> int:
    """A positive integer that configs give under one of several names."""
    for name in names:
        if config.get(name) is not None:
            return integer(name, config[name], 1, most)
    if default is None:
        raise KVCacheError(f"the config gives no {names[0]}", names[0])
    return default


def read(config: Fields) -> Reading:
    """Reads a config through its family's class, or as it stands where there is no class or the class objects."""
    import transformers

    require_transformers()
    family = config.get("model_type") or None
    expect_type("model_type", family, str | None, "a string")
    nested = next((config[name] for name in _NESTED if isinstance(config.get(name), Mapping)), None)
    # Checked before a class builds lists of that length.
    stated_layers = first_of(nested or config, *_LAYER_COUNTS, default=0, most=_MOST_LAYERS)

    if family is None:
        unknown = sorted(map(str, config.keys() - _PLAIN))
        doubt = None if nested or not unknown else f"it names no model_type to explain {', '.join(unknown):.200}"
    elif family not in transformers.CONFIG_MAPPING:
        doubt = "transformers has no class for it"
    else:
        try:
            return _through_class(config, stated_layers)
        except Exception as error:  # the classes validate with errors of many types
            doubt = f"transformers does not accept its config ({cause(error)})"
    if nested:
        inner = read(nested)
        return dataclasses.replace(inner, doubt=doubt or inner.doubt)
    if not stated_layers:
        raise KVCacheError(f"the config gives no num_hidden_layers and {doubt}", "num_hidden_layers")
    return Reading(family, *_layers([config] * _count(config), _guessed_kinds(config)), doubt=doubt)


def _through_class(config: Fields, stated_layers: int) -> Reading:
    whole = _instance(_with_both_kimi_lists(config))
    text = whole.get_text_config(decoder=True)
    if text.is_heterogeneous:
        layers = [_fields(layer) for layer in text.per_layer_config]
    else:
        layers = [fields := _fields(text)] * _count(fields)
    declared = {field.name for field in dataclasses.fields(text)} | {*text.attribute_map}
    doubt = None
    if any(getattr(each, name, False) for each in (whole, text) for name in _CROSS_ATTENTION):
        doubt = "its cross-attention caches, which grow with the encoder's input, are left out"
    elif text is not whole and stated_layers not in (0, len(layers)):
        doubt = f"the config speaks of {stated_layers} layers, and transformers finds {len(layers)} in its text decoder"
    undeclared = frozenset(config.get("text_config") or config) - declared
    return Reading(text.model_type, *_layers(layers, list(map(_local_kind, layers))), undeclared, doubt)


def _instance(config: Fields) -> "PreTrainedConfig":
    """By way of a file, since only `from_pretrained` applies every rule for choosing a class and decoding values."""
    import transformers

    def plain(value: object) -> object:
        return value.item() if isinstance(value, np.generic) else dict(value) if isinstance(value, Mapping) else None

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config, default=plain))
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _with_both_kimi_lists(config: Fields) -> Fields:
    """Kimi Linear's class ignores the list of attending layers unless the others are listed too."""
    lists = config.get("linear_attn_config")
    if not lists or "full_attn_layers" not in lists:
        return config
    others = [n for n in range(1, _count(config) + 1) if n not in lists["full_attn_layers"]]
    return {**config, "linear_attn_config": {"kda_layers": others, **lists}}


def _fields(config: "PreTrainedConfig") -> Fields:
    return vars(config) | {name: getattr(config, name, None) for name in _COMPUTED + _COUNTS}


def _count(config: Fields) -> int:
    """An encoder-decoder's `num_hidden_layers` is its encoder's."""
    names = ("num_decoder_layers",) if config.get("num_decoder_layers") else _LAYER_COUNTS
    return first_of(config, *names, most=_MOST_LAYERS)


def _layers(layers: list[Fields], implied: list[str]) -> tuple[list[Fields], list[str]]:
    """The layers with their kinds: those that the config lists, or else the `implied` ones."""
    config, count = layers[0], len(layers)
    kinds = config.get("layer_types") or config.get("layers_block_type") or implied
    shared = integer("num_kv_shared_layers", config.get("num_kv_shared_layers") or 0, 0, count)
    modes = config.get("kv_sharing_modes") or [None] * (count - shared) + ["reuse"] * shared
    for name, entries in (("layer_types", kinds), ("kv_sharing_modes", modes)):
        expect_type(name, entries, list, "a list")
        if len(entries) != count:
            raise KVCacheError(f"{name} has {len(entries)} entries for {count} layers", name)
    return layers, ["shared" if mode == "reuse" else kind for kind, mode in zip(kinds, modes)]


def _local_kind(config: Fields) -> str:
    if config.get("attention_chunk_size"):
        return "chunked_attention"
    return "sliding_attention" if config.get("sliding_window") else "full_attention"


def _guessed_kinds(config: Fields) -> list[str]:
    """What the usual fields usually mean, for a config that no class explains."""
    count, local = _count(config), _local_kind(config)
    if local == "chunked_attention":
        every = 4
    elif local == "sliding_attention" and config.get("use_sliding_window", True):
        every = first_of(config, "sliding_window_pattern", default=count + 1)
    else:
        return ["full_attention"] * count
    first = integer("max_window_layers", config.get("max_window_layers") or 0)
    return [local if i >= first and (i + 1) % every else "full_attention" for i in range(count)]

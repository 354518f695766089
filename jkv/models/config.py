"""The hyperparameters of the decoder."""

import dataclasses
import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from jkv import rope
from jkv.errors import KVCacheError, expect_type, one_of
from jkv.models.fields import first_of
from jkv.models.shapes import architecture
from jkv.spec.retention import Retention

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
# Options that change the arithmetic, with the values of each that the decoder implements.
_FIXED = {
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "partial_rotary_factor": (1.0,),
    "quantization_config": (),
    "rope_interleaved": (False,),
}
_TRAINED_LENGTH = "original_max_position_embeddings"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """`local` has each layer's `Window`, or None for a global layer; left empty, all are global."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    local: tuple[Retention | None, ...] = ()
    norm_eps: float = 1e-6
    rope_theta: float = 10_000.0
    llama3_rope: tuple[float, ...] | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    tie_embeddings: bool = False
    max_positions: int = 2048

    @classmethod
    def from_hugging_face(cls, config: Mapping[str, Any]) -> "Config":
        """Reads a `config.json`, refusing by name whatever the decoder would get wrong.

        Args:
            config: the file's content. Fields that it omits take the defaults of transformers' class for the family.

        Returns:
            The decoder's hyperparameters.
        """
        expect_type("config", config, Mapping, "the content of a config.json")
        family = one_of("model_type", config.get("model_type"), _FAMILIES)
        found = architecture(config)
        config = found.fields
        rotary = config.get("rope_scaling") or config.get("rope_parameters") or {}
        expect_type("rope_scaling", rotary, Mapping, "an object")
        if any(isinstance(value, Mapping) for value in rotary.values()):
            raise KVCacheError("rope_parameters for each kind of layer are not supported", "rope_parameters")
        merged = {**config, **rotary}
        for name, values in _FIXED.items():
            if merged.get(name) not in (None, *values):
                raise KVCacheError(f"{name}={merged[name]!r:.80} is not supported", name)
        scaling = one_of("rope_scaling", rotary.get("rope_type", rotary.get("type", "default")), ("default", "llama3"))
        if len(found.attention) != found.num_layers:
            raise KVCacheError("layers without attention are not supported", "layer_types")
        heads, kv_heads, dim = found.attention[0][:3]
        if heads % kv_heads or dim % 2:
            raise KVCacheError(f"{heads} heads of dim {dim} on {kv_heads} KV heads are not supported", "head_dim")
        bias = family in ("llama", "qwen3") and bool(config.get("attention_bias"))
        own = cls(
            vocab_size=first_of(config, "vocab_size"),
            hidden_size=first_of(config, "hidden_size"),
            intermediate_size=first_of(config, "intermediate_size"),
            num_layers=found.num_layers,
            num_heads=heads,
            num_kv_heads=kv_heads,
            head_dim=dim,
            local=tuple(layer.local for layer in found.attention),
            norm_eps=_positive(config, "rms_norm_eps", 1e-6),
            rope_theta=_positive(merged, "rope_theta", 10_000.0),
            llama3_rope=_llama3_rope(config, rotary) if scaling == "llama3" else None,
            qkv_bias=bias or family == "qwen2",
            out_bias=bias,
            mlp_bias=family == "llama" and bool(config.get("mlp_bias")),
            qk_norm=family == "qwen3",
            tie_embeddings=bool(config.get("tie_word_embeddings")),
            max_positions=first_of(config, "max_position_embeddings", default=2048, most=2**30),
        )
        if found.doubt:
            warnings.warn(f"jkv may run {found.name} otherwise than its own code does: {found.doubt}", stacklevel=2)
        return own


def _positive(config: Mapping[str, Any], name: str, default: float | None = None) -> float:
    value: Any = config.get(name, default)
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise KVCacheError(f"{name} must be a positive number, got {value!r:.80}", name)
    return float(value)


def _llama3_rope(config: Mapping[str, Any], rotary: Mapping[str, Any]) -> tuple[float, ...]:
    """As in transformers, a trained length at the top of the config wins over the one among the RoPE parameters."""
    trained = _positive(rotary if config.get(_TRAINED_LENGTH) is None else config, _TRAINED_LENGTH)
    return *(_positive(rotary, name) for name in ("factor", "low_freq_factor", "high_freq_factor")), trained


def rope_frequencies(config: Config) -> np.ndarray:
    frequencies = rope.frequencies(config.head_dim, config.rope_theta)
    if config.llama3_rope:
        factor, low, high, trained = config.llama3_rope
        # Waves that turned often in training stay, slow ones are stretched, and those between blend.
        kept = np.interp(trained * frequencies / (2 * np.pi), [low, max(low, high)], [0, 1])
        frequencies *= kept + (1 - kept) / factor
    return frequencies

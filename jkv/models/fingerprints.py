"""Short names for a model's config and weights, which tie a saved cache or a calibration to its model."""

import dataclasses
import hashlib
import zlib
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jkv.models.config import Config
from jkv.models.fields import Fields
from jkv.spec.retention import Chunked, Window

Weights = Iterable[tuple[str, np.ndarray]]

# Saved files hold hashes of a text with these names in this order. Never change them.
_FROZEN: dict[type[Any], str] = {
    Config: "Config vocab_size hidden_size intermediate_size num_layers num_heads num_kv_heads head_dim local norm_eps "
    "rope_theta llama3_rope qkv_bias out_bias mlp_bias qk_norm tie_embeddings max_positions",
    Window: "Window size keep",
    Chunked: "Chunked size",
}


def _text(value: Any) -> str:
    """A field that is not frozen counts only where it differs from its default, so adding one orphans no file."""
    if isinstance(value, tuple):
        return f"({', '.join(map(_text, value))}{',' * (len(value) == 1)})"
    for kind, frozen in _FROZEN.items():
        if isinstance(value, kind):
            title, *names = frozen.split()
            changed = {field.name for field in dataclasses.fields(value) if getattr(value, field.name) != field.default}
            names += sorted(changed - set(names))
            return f"{title}({', '.join(f'{name}={_text(getattr(value, name))}' for name in names)})"
    return repr(value)


def whole(config: Config, weights: Weights) -> str:
    """Covers every stored bit. It guards against mix-ups, not forgery, so a fast checksum for each weight will do."""
    digest = hashlib.sha256(_text(config).encode())
    for name, weight in weights:
        digest.update(f"{name} {weight.dtype} {zlib.crc32(weight.reshape(-1).view(np.uint8))}\n".encode())
    return digest.hexdigest()[:32]


def sampled(config: Config, written: Fields, weights: Weights) -> list[str]:
    """The fingerprints of jkv 0.1.0, which its files still hold: four rows of each matrix, as it had loaded them.

    Args:
        config: the model's hyperparameters.
        written: its `config.json`, since that release had a default of its own for the context.
        weights: in the order of their names.

    Returns:
        The fingerprint after loading in float32 or bfloat16, and the one after loading in float16.
    """
    config = dataclasses.replace(config, max_positions=written.get("max_position_embeddings") or 2048)
    digests = {dtype: hashlib.sha256(_text(config).encode()) for dtype in (np.float32, np.float16)}
    for name, weight in weights:
        if name == "lm_head.weight" and config.tie_embeddings:
            continue
        sample = weight[:4] if weight.ndim > 1 else weight
        for dtype, digest in digests.items():
            digest.update(sample.astype(dtype).astype(jnp.bfloat16).tobytes())
    return [digest.hexdigest()[:32] for digest in digests.values()]

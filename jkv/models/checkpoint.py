"""Loading Hugging Face safetensors, and the fingerprint that ties a saved cache to its model."""

import dataclasses
import functools
import hashlib
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from jax.typing import DTypeLike

from jkv.errors import KVCacheError
from jkv.flax.library import nnx
from jkv.models.config import Config
from jkv.models.decoder import Decoder
from jkv.models.fields import Fields
from jkv.models.files import TOKENIZER_FILES, ModelFiles, Source, refusing
from jkv.spec.format import Format
from jkv.spec.retention import Chunked, Window

_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"
_INDEX = "model.safetensors.index.json"
Weights = Iterable[tuple[str, np.ndarray]]

# Saved files hold hashes of a text with these names in this order. Never change them.
_FROZEN: dict[type[Any], str] = {
    Config: "Config vocab_size hidden_size intermediate_size num_layers num_heads num_kv_heads head_dim local norm_eps "
    "rope_theta llama3_rope qkv_bias out_bias mlp_bias qk_norm tie_embeddings max_positions",
    Window: "Window size keep",
    Chunked: "Chunked size",
}


def load(model: Source, *, dtype: DTypeLike | None = None) -> Decoder:
    """Loads a Llama, Mistral, Qwen2 or Qwen3 model.

    Args:
        model: a hub name or a folder.
        dtype: of the weights; by default float32 on a CPU and bfloat16 on an accelerator.

    Returns:
        The decoder. It keeps a stored `lm_head` that differs from the embedding, even if the config ties the two.
    """
    return Checkpoint(model).load(dtype)


class Checkpoint:
    """A model's config, read at once, and its weights, which are fetched and read only when asked for."""

    def __init__(self, source: Source) -> None:
        self._files = ModelFiles(source, "config.json")
        self.config = Config.from_hugging_face(self._files.json("config.json"))

    def load(self, dtype: DTypeLike | None = None) -> Decoder:
        default = "float32" if jax.default_backend() == "cpu" else "bfloat16"
        dtype = Format(default if dtype is None else dtype).dtype
        config = dataclasses.replace(self.config, tie_embeddings=self._is_tied())
        graph, state = nnx.split(nnx.eval_shape(lambda: Decoder(config, dtype=dtype, rngs=nnx.Rngs(0))))
        wanted = {".".join(map(str, path)): variable for path, variable in nnx.to_flat_state(state)}
        for own, (path, name) in self._index.items():
            if own not in wanted and own != _HEAD:
                raise KVCacheError(f"{path} has {name:.80}, for which the config has no place", "model")
        if lacking := [own for own in wanted if own not in self._index]:
            source = self._files.source
            raise KVCacheError(f"{source} lacks {len(lacking)} of its weights, such as {lacking[0]}", "model")
        for own, variable in wanted.items():
            tensor = self._tensor(own)
            if tensor.shape != variable.shape or not jnp.issubdtype(tensor.dtype, jnp.floating):
                found = f"{self._index[own][1]} is {tensor.dtype} {tensor.shape}"
                raise KVCacheError(f"{found}; expected floats {variable.shape}", "model")
            variable.set_value(jax.device_put(tensor.astype(variable.dtype, copy=False)))
        return nnx.merge(graph, state)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Tells models apart, fine-tunes included, whatever dtype they are loaded in."""
        return whole(self.config, self._tensors())

    def sampled_fingerprints(self) -> list[str]:
        """What a file from jkv 0.1.0 may record for this model."""
        return sampled(self.config, self._files.json("config.json"), self._tensors())

    def paths(self) -> list[Path]:
        """The files that loading the model and its tokenizer may read."""
        return [*(self._files.folder / name for name in (*TOKENIZER_FILES, _INDEX)), *self._shards()]

    def _is_tied(self) -> bool:
        if self.config.tie_embeddings and {_EMBEDDING, _HEAD} <= self._index.keys():
            return np.array_equal(self._tensor(_EMBEDDING), self._tensor(_HEAD))
        return self.config.tie_embeddings

    def _shards(self) -> list[Path]:
        if single := self._files.find("model.safetensors"):
            return [single]
        shards = self._files.json(_INDEX).get("weight_map")
        if not isinstance(shards, dict):
            raise KVCacheError(f"{self._files.source} has no model.safetensors, and no index of shards", "model")
        return [self._files.require(name) for name in sorted(set(map(str, shards.values())))]

    @functools.cached_property
    def _index(self) -> dict[str, tuple[Path, str]]:
        """Each weight's file and its name there, by its name in the decoder."""
        index = {}
        for path in self._shards():
            with refusing(f"{path} is damaged"), safetensors.safe_open(path, "numpy") as file:
                names = [name for name in file.keys() if not name.endswith("inv_freq")]  # noqa: SIM118
            for name in names:
                if (own := re.sub(r"^model\.|self_attn\.|mlp\.", "", name)) in index:
                    raise KVCacheError(f"{self._files.source} stores {name:.80} twice", "model")
                index[own] = path, name
        if self.config.tie_embeddings and _EMBEDDING not in index and _HEAD in index:  # either name may be the one kept
            index[_EMBEDDING] = index.pop(_HEAD)
        return index

    def _tensor(self, own: str) -> np.ndarray:
        path, name = self._index[own]
        with refusing(f"{name} in {path} cannot be read"), safetensors.safe_open(path, "numpy") as file:
            return file.get_tensor(name)

    def _tensors(self) -> Iterator[tuple[str, np.ndarray]]:
        """By name, with the layers in their order."""
        for own in sorted(self._index, key=lambda own: [part.zfill(8 * part.isdigit()) for part in own.split(".")]):
            yield own, self._tensor(own)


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

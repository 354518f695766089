"""Loading Hugging Face safetensors."""

import dataclasses
import functools
import re
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from jax.typing import DTypeLike

from jkv.errors import KVCacheError
from jkv.flax.library import nnx
from jkv.models import fingerprints
from jkv.models.config import Config
from jkv.models.decoder import Decoder
from jkv.models.files import TOKENIZER_FILES, ModelFiles, Source, refusing
from jkv.spec.format import Format

_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"
_INDEX = "model.safetensors.index.json"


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
        return fingerprints.whole(self.config, self._tensors())

    def sampled_fingerprints(self) -> list[str]:
        """What a file from jkv 0.1.0 may record for this model."""
        return fingerprints.sampled(self.config, self._files.json("config.json"), self._tensors())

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
        return index

    def _tensor(self, own: str) -> np.ndarray:
        path, name = self._index[own]
        with refusing(f"{name} in {path} cannot be read"), safetensors.safe_open(path, "numpy") as file:
            return file.get_tensor(name)

    def _tensors(self) -> Iterator[tuple[str, np.ndarray]]:
        """By name, with the layers in their order."""
        for own in sorted(self._index, key=lambda own: [part.zfill(8 * part.isdigit()) for part in own.split(".")]):
            yield own, self._tensor(own)

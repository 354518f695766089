"""Loading Hugging Face safetensors."""

import hashlib
import re
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from flax import nnx
from jax.typing import DTypeLike

from jkv.errors import KVCacheError
from jkv.format import Format
from jkv.models import files
from jkv.models.config import Config
from jkv.models.decoder import Decoder


def load(model: files.Source, *, dtype: DTypeLike | None = None) -> Decoder:
    """A Llama, Mistral, Qwen2 or Qwen3 model by hub name or folder.

    The dtype defaults to float32 on a CPU and to bfloat16 on an accelerator.
    """
    default = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    dtype = Format(default if dtype is None else dtype).dtype
    config = Config.from_hugging_face(files.read_json(files.require(model, "config.json")))
    graph, state = nnx.split(nnx.eval_shape(lambda: Decoder(config, dtype=dtype, rngs=nnx.Rngs(0))))
    wanted = {".".join(map(str, path)): variable for path, variable in nnx.to_flat_state(state)}
    for path in _weight_files(model):
        try:
            with safetensors.safe_open(path, "numpy") as file:
                for name in file.keys():  # noqa: SIM118
                    own = re.sub(r"^model\.|self_attn\.|mlp\.", "", name)
                    if own in wanted:
                        _fill(wanted.pop(own), name, file.get_tensor(name))
                    elif not own.endswith(("inv_freq", "lm_head.weight")):
                        raise KVCacheError(f"{path} has {name}, for which the config has no place", "model")
        except safetensors.SafetensorError as error:
            raise KVCacheError(f"{path} is damaged: {error}", "model") from None
    if wanted:
        raise KVCacheError(f"{model} lacks {len(wanted)} of its weights, such as {next(iter(wanted))}", "model")
    return nnx.merge(graph, state)


def _weight_files(model: files.Source) -> list[Path]:
    if single := files.find(model, "model.safetensors"):
        return [single]
    shards = files.read_json(files.find(model, "model.safetensors.index.json")).get("weight_map")
    if not isinstance(shards, dict):
        raise KVCacheError(f"{model} has no model.safetensors, and no index of shards", "model")
    return [files.require(model, name) for name in sorted(set(map(str, shards.values())))]


def _fill(variable: Any, name: str, tensor: np.ndarray) -> None:
    if tensor.shape != variable.shape or not jnp.issubdtype(tensor.dtype, jnp.floating):
        raise KVCacheError(f"{name} is {tensor.dtype} {tensor.shape}; expected floats {variable.shape}", "model")
    variable.set_value(jax.device_put(tensor.astype(variable.dtype)))


def fingerprint(model: Decoder) -> str:
    """Tells models apart, fine-tunes included, by their config and a sample of every weight."""
    digest = hashlib.sha256(repr(model.config).encode())
    for weight in jax.tree.leaves(model):
        digest.update(np.asarray(weight[:4] if weight.ndim > 1 else weight).astype(jnp.bfloat16).tobytes())
    return digest.hexdigest()[:32]

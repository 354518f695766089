"""Small forward passes for several model families, written as a user's own model would be."""

import dataclasses
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from huggingface_hub import hf_hub_download
from jax import Array
from safetensors.numpy import load_file

import jkv
from jkv import models, rope
from jkv.models.decoder import Block


@dataclasses.dataclass
class Model:
    layers: list[Any]
    heads: int  # of keys and values
    dim: int
    embed: Callable[[Array], Array]
    project: Callable[[Any, Array], tuple[Array, Array, Array]]
    finish: Callable[[Any, Array, Array], Array]
    logits: Callable[[Array], Array]

    def forward(self, tokens: Array, caches: list[Any], attend: Callable = jkv.attend) -> tuple[Array, list[Any]]:
        """For a whole text `[1, tokens]`."""
        x, filled = self.embed(tokens), []
        for weights, cache in zip(self.layers, caches):
            out, cache = attend(cache, *self.project(weights, x))
            x = self.finish(weights, x, out)
            filled.append(cache)
        return self.logits(x), filled

    def specs(self, capacity: int) -> list[jkv.CacheSpec]:
        spec = jkv.CacheSpec(num_kv_heads=self.heads, head_dim=self.dim, retention=jkv.Full(capacity))
        return [spec] * len(self.layers)


def load(name: str) -> Model:
    config = json.loads(Path(hf_hub_download(name, "config.json")).read_text("utf-8"))
    if config["model_type"] not in ("gpt2", "gpt_neox"):
        return _llama(models.load(name, dtype="float32"))
    tensors = load_file(hf_hub_download(name, "model.safetensors"))
    build = _gpt2 if config["model_type"] == "gpt2" else _pythia
    return build(config, {key: jnp.asarray(x, jnp.float32) for key, x in tensors.items() if x.ndim in (1, 2)})


def _llama(model: models.Decoder) -> Model:
    project = jax.jit(lambda block, x: block.project(x, jnp.arange(x.shape[1])))
    sizes = model.config.num_kv_heads, model.config.head_dim
    return Model(list(model.layers), *sizes, model.embed, project, jax.jit(Block.finish), model.logits)


def _under(prefix: str, tensors: dict[str, Array]) -> dict[str, Array]:
    return {key.removeprefix(prefix): x for key, x in tensors.items() if key.startswith(prefix)}


def _norm(w: dict[str, Array], name: str, x: Array) -> Array:
    return jax.nn.standardize(x, epsilon=1e-5, algorithm="stable") * w[f"{name}.weight"] + w[f"{name}.bias"]


def _linear(w: dict[str, Array], name: str, x: Array, *, transposed: bool = False) -> Array:
    return x @ (w[f"{name}.weight"].T if transposed else w[f"{name}.weight"]) + w[f"{name}.bias"]


def _gpt2(config: dict[str, Any], tensors: dict[str, Array]) -> Model:
    heads, table = config["n_head"], tensors["wte.weight"]

    def project(w: dict[str, Array], x: Array) -> Any:
        fused = _linear(w, "attn.c_attn", _norm(w, "ln_1", x))
        return jnp.unstack(fused.reshape(*x.shape[:2], 3, heads, -1), axis=2)

    def finish(w: dict[str, Array], x: Array, out: Array) -> Array:
        x += _linear(w, "attn.c_proj", out.reshape(x.shape))
        return x + _linear(w, "mlp.c_proj", jax.nn.gelu(_linear(w, "mlp.c_fc", _norm(w, "ln_2", x))))

    return Model(
        layers=[_under(f"h.{i}.", tensors) for i in range(config["n_layer"])],
        heads=heads,
        dim=config["n_embd"] // heads,
        embed=lambda tokens: table[tokens] + tensors["wpe.weight"][: tokens.shape[1]],
        project=jax.jit(project),
        finish=jax.jit(finish),
        logits=lambda x: jnp.einsum("btd,vd->btv", _norm(tensors, "ln_f", x), table),
    )


def _pythia(config: dict[str, Any], tensors: dict[str, Array]) -> Model:
    heads, linear = config["num_attention_heads"], functools.partial(_linear, transposed=True)
    dim = config["hidden_size"] // heads
    turning = int(dim * config["rotary_pct"])
    frequencies = rope.frequencies(turning, config["rotary_emb_base"])

    def turned(x: Array) -> Array:
        front = rope.rotate(x[..., :turning], jnp.arange(x.shape[1]), frequencies)
        return x.at[..., :turning].set(front)

    def project(w: dict[str, Array], x: Array) -> Any:
        fused = linear(w, "attention.query_key_value", _norm(w, "input_layernorm", x))
        q, k, v = jnp.unstack(fused.reshape(*x.shape[:2], heads, 3, dim), axis=3)
        return turned(q), turned(k), v

    def finish(w: dict[str, Array], x: Array, out: Array) -> Array:
        inner = jax.nn.gelu(linear(w, "mlp.dense_h_to_4h", _norm(w, "post_attention_layernorm", x)), approximate=False)
        return x + linear(w, "attention.dense", out.reshape(x.shape)) + linear(w, "mlp.dense_4h_to_h", inner)

    def logits(x: Array) -> Array:
        return jnp.einsum("btd,vd->btv", _norm(tensors, "gpt_neox.final_layer_norm", x), tensors["embed_out.weight"])

    layers = [_under(f"gpt_neox.layers.{i}.", tensors) for i in range(config["num_hidden_layers"])]
    embed = tensors["gpt_neox.embed_in.weight"].__getitem__
    return Model(layers, heads, dim, embed, jax.jit(project), jax.jit(finish), logits)

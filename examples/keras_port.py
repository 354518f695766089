"""Gives keras-hub's Llama or Mistral a jkv cache: `use_jkv(model)`, and then `model.generate` as usual."""

import functools
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

import jkv


def use_jkv(model: Any, preset: str = "4bit") -> None:
    backbone, generate_step = model.backbone, model.generate_step

    def with_jkv(inputs: dict, stop_token_ids: Any = None) -> dict:
        (batch, length), window = inputs["token_ids"].shape, getattr(backbone, "sliding_window", None)
        spec = jkv.CacheSpec(
            num_kv_heads=backbone.num_key_value_heads,
            head_dim=backbone.hidden_dim // backbone.num_query_heads,
            retention=jkv.Window(window) if window else jkv.Full(length),
        ).with_preset(preset, model.compute_dtype)
        # The sampler takes a list of arrays, but no KVCache.
        empty, structure = jax.tree.flatten([jkv.init(spec, batch)] * backbone.num_layers)
        # It decodes from the last token of the shortest prompt, so the prefill stores none after that.
        valid = jnp.broadcast_to(jnp.arange(length) < inputs["padding_mask"].sum(1).min(), (batch, length))
        call = functools.partial(_call_with_cache, backbone, structure)
        prefill = functools.partial(call, arrays=empty, index=0, valid=valid)
        with mock.patch.multiple(model, call_with_cache=call, _build_cache=lambda tokens: prefill(tokens)[1:]):
            return generate_step(inputs, stop_token_ids)

    model.generate_step, model.generate_function = with_jkv, None


def _call_with_cache(backbone: Any, structure: Any, tokens: Any, arrays: list, index: Any, valid: Any = None) -> tuple:
    caches = jax.tree.unflatten(structure, arrays)
    caches, x = jkv.trim(caches, caches[0].lengths - index), backbone.token_embedding(tokens)

    def attend(i: int, layer: Any, hidden_states: jax.Array, **_: Any) -> jax.Array:
        q, k, v = (dense(hidden_states) for dense in (layer._query_dense, layer._key_dense, layer._value_dense))
        q, k = (layer.rotary_embedding_layer(each, start_index=index) for each in (q, k))
        out, caches[i] = jkv.attend(caches[i], q, k, v, valid=valid)
        return layer._output_dense(out)

    for i, block in enumerate(backbone.transformer_layers):
        layer = block._self_attention_layer
        with mock.patch.object(layer, "call", functools.partial(attend, i, layer)):
            x = block(x)  # given a cache, it would read that one's shape
    jkv.check(caches)  # here, since the sampler drops the caches
    x = backbone.layer_norm(x)
    return backbone.token_embedding(x, reverse=True), x, jax.tree.leaves(caches)

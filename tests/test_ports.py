"""Other projects' models with tiny random weights, whose attention and cache are replaced by jkv's.

A model of transformers runs once whole, on its own attention. Then it runs a few tokens at a time with no cache of its
own, so that all it knows of earlier tokens comes from jkv.
"""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jkv
from examples.keras_port import use_jkv
from tests.support import peer

pytestmark = pytest.mark.peers
SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
}
LENGTH, PREFILL = 20, 16
TOKENS = np.random.default_rng(0).integers(4, 60, (2, LENGTH))


def cache_for(k, window=None, **fields):
    retention = jkv.Window(window) if window else jkv.Full(64)
    return jkv.init(jkv.CacheSpec(num_kv_heads=k.shape[2], head_dim=k.shape[3], retention=retention, **fields), len(k))


def built(kind, config):
    peer("torch").manual_seed(0)
    return kind._from_config(config, attn_implementation="eager").eval()


def assert_same_logits(decoder, attention, run):
    """`run(start, end)` gives the logits of those tokens. `attention` replaces that of `decoder`'s layers."""
    torch = peer("torch")

    def replacement(module, q, k, v, _, scaling=None, **__):
        out = attention(module, *(x.transpose(1, 2).numpy() for x in (q, k, v)), scaling)
        return torch.from_numpy(np.array(out)), None

    with torch.no_grad():
        expected = run(0, LENGTH)
        peer("transformers").AttentionInterface.register("jkv", replacement)
        decoder.config._attn_implementation = "jkv"
        pieces = [run(0, PREFILL), *(run(t, t + 1) for t in range(PREFILL, LENGTH))]
    assert expected.std() > 0.1
    np.testing.assert_allclose(torch.cat(pieces, 1), expected, atol=1e-4)


def inputs(tokens, start, end):
    torch = peer("torch")
    return {
        "input_ids": torch.tensor(tokens[:, start:end]),
        "position_ids": torch.arange(start, end)[None],
        "use_cache": False,
    }


def test_gemma_3_with_image_tokens():
    torch, transformers = peer("torch"), peer("transformers")
    text = SIZES | {"num_key_value_heads": 2, "head_dim": 16, "num_hidden_layers": 2, "sliding_window": 6}
    text["layer_types"] = ["sliding_attention", "full_attention"]
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4, image_token_index=63
    )
    model, tokens, caches = built(transformers.Gemma3ForConditionalGeneration, config), TOKENS.copy(), {}
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    tokens[0, 3:7] = tokens[1, 9:13] = 63
    is_image, pixels = tokens == 63, torch.randn(2, 3, 8, 8)
    mask = (np.tri(LENGTH, dtype=bool) | is_image[:, None] & is_image[..., None])[:, :PREFILL, :PREFILL]

    def attention(module, q, k, v, scale):
        cache = caches.get(module) or cache_for(k, module.sliding_window)
        out, caches[module] = jkv.attend(cache, q, k, v, scale=scale, mask=mask if q.shape[1] > 1 else None)
        return out

    def run(start, end):
        image = {"pixel_values": pixels, "token_type_ids": torch.tensor(is_image[:, :end]).long()} if not start else {}
        return model(**inputs(tokens, start, end), **image).logits

    assert_same_logits(model.model.language_model, attention, run)
    assert len(caches) == 2


def test_gemma_3n_with_shared_layers():
    transformers, caches = peer("transformers"), {}
    config = transformers.Gemma3nTextConfig(
        **SIZES,
        **{"num_key_value_heads": 2, "head_dim": 16, "num_hidden_layers": 6, "num_kv_shared_layers": 4},
        **{"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"] * 3, "laurel_rank": 4},
        **{
            "vocab_size_per_layer_input": 64,
            "hidden_size_per_layer_input": 8,
            "activation_sparsity_pattern": [0.0] * 6,
        },
    )
    model = built(transformers.Gemma3nForCausalLM, config)

    def attention(module, q, k, v, scale):
        cache = caches.get(module.layer_type) or cache_for(k, module.sliding_window)
        out, cache = jkv.attend(cache, q, k, v, scale=scale, write=False)
        caches[module.layer_type] = jkv.update(cache, k, v) if module.layer_idx >= 4 else cache
        return out

    assert_same_logits(model, attention, lambda start, end: model(**inputs(TOKENS, start, end)).logits)
    assert [cache.lengths.tolist() for cache in caches.values()] == [[LENGTH] * 2] * 2


def test_deepseek_v3_with_latents():
    transformers, caches, latents = peer("transformers"), {}, {}
    sizes = {"kv_lora_rank": 24, "q_lora_rank": 16, "qk_nope_head_dim": 12, "qk_rope_head_dim": 8, "v_head_dim": 10}
    config = transformers.DeepseekV3Config(
        **SIZES, **sizes, num_key_value_heads=4, num_hidden_layers=2, first_k_dense_replace=2
    )
    model = built(transformers.DeepseekV3ForCausalLM, config)
    for layer in model.model.layers:
        own = layer.self_attn
        own.kv_a_layernorm.register_forward_hook(lambda _, __, out, own=own: latents.update({own: out.numpy()}))

    def attention(module, q, k, _, scale):
        to_keys, to_values = np.split(module.kv_b_proj.weight.numpy().reshape(4, -1, 24), [12], 1)
        q = np.concatenate([np.einsum("bthn,hnl->bthl", q[..., :12], to_keys), q[..., 12:]], -1)
        k = np.concatenate([latents[module][:, :, None], k[:, :, :1, 12:]], -1)
        cache = caches.get(module) or cache_for(k, value_dim=24, latent=True)
        out, caches[module] = jkv.attend(cache, q, k, scale=scale)
        return np.einsum("bthl,hvl->bthv", out, to_values)

    assert_same_logits(model, attention, lambda start, end: model(**inputs(TOKENS, start, end)).logits)
    assert len(caches) == 2


def test_whisper_with_cross_attention():
    torch, transformers, caches = peer("torch"), peer("transformers"), {}
    sizes = {
        f"{side}_{name}": n
        for side in ("encoder", "decoder")
        for name, n in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 32))
    }
    special = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
    config = transformers.WhisperConfig(
        vocab_size=64, d_model=32, max_source_positions=30, init_std=0.2, **sizes, **special
    )
    model = built(transformers.WhisperForConditionalGeneration, config)
    audio = model.model.encoder(torch.randn(2, config.num_mel_bins, 60)).last_hidden_state.detach()

    def attention(module, q, k, v, scale):
        if module.is_causal:
            out, caches[module] = jkv.attend(caches.get(module) or cache_for(k), q, k, v, scale=scale)
            return out
        caches[module] = caches.get(module) or jkv.update(cache_for(k), k, v)
        return jkv.attend(caches[module], q, causal=False, scale=scale)[0]

    def run(start, end):
        return model.proj_out(model.model.decoder(**inputs(TOKENS, start, end), encoder_hidden_states=audio)[0])

    assert_same_logits(model, attention, run)
    assert len(caches) == 4


@pytest.mark.parametrize("beam_size", [None, 3])
def test_tunixs_gemma_3_under_its_own_sampler(beam_size, monkeypatch):
    peer("tunix")
    from tunix.generate import sampler
    from tunix.models.gemma3 import model as gemma

    sizes = {"num_embed": 64, "embed_dim": 32, "hidden_dim": 32, "num_heads": 4, "head_dim": 32, "num_kv_heads": 2}
    model = gemma.Gemma3(
        gemma.ModelConfig(num_layers=6, sliding_window_size=6, param_dtype=jnp.float32, **sizes), rngs=nnx.Rngs(0)
    )
    rng = np.random.default_rng(0)
    for _, weight in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        weight[...] = jnp.float32(rng.normal(0, 0.3, weight.shape))
    tokenizer = types.SimpleNamespace(
        encode=lambda text: list(map(int, text.split())),
        decode=str,
        pad_id=lambda: 0,
        bos_id=lambda: 1,
        eos_id=lambda: 99,
    )

    def generate():
        own = sampler.Sampler(
            model, tokenizer, sampler.CacheConfig(cache_size=64, num_layers=6, num_kv_heads=2, head_dim=32)
        )
        prompts = [" ".join(map(str, row[:n])) for row, n in zip(TOKENS, (14, 5))]
        return own(prompts, 24, max_prompt_length=16, return_logits=True, beam_size=beam_size)

    def block(self, x, positions, cache, mask):
        turn = {
            "head_dim": self.head_dim,
            "base_frequency": self.rope_base_frequency,
            "scale_factor": self.rope_scale_factor,
        }
        k, v = self.kv_einsum(x)
        q, k = (gemma.apply_rope(y, positions, **turn) for y in (self._query_norm(self.q_einsum(x)), self._key_norm(k)))
        valid = mask.diagonal(0, 1, 2) if x.shape[1] > 1 else None
        out, cache = jkv.attend(cache, q, k, v, valid=valid, scale=self.query_pre_attn_scalar)
        return cache, self.attn_vec_einsum(out)

    def init_cache(self, batch_size, capacity, dtype, preset):
        retentions = [jkv.Window(6)] * 5 + [jkv.Full(capacity)]
        specs = (
            jkv.CacheSpec(num_kv_heads=2, head_dim=32, retention=each).with_preset(preset, dtype) for each in retentions
        )
        return {f"layer_{i}": jkv.init(spec, batch_size) for i, spec in enumerate(specs)}

    def through(preset):
        monkeypatch.setattr(
            gemma.Gemma3, "init_cache", functools.partialmethod(init_cache, preset=preset), raising=False
        )
        return generate()

    expected = generate()
    monkeypatch.setattr(gemma.Attention, "block", block)
    dense, quantized = through("dense"), through("4bit")
    assert dense.text == expected.text
    # The longer prompt is past its exact tokens from the third new token on.
    assert quantized.tokens[0][:8].tolist() == expected.tokens[0][:8].tolist()
    if beam_size is None:  # tunix keeps no logits of a beam search
        np.testing.assert_allclose(dense.logits, expected.logits, atol=1e-4)
        assert 1e-4 < np.abs(quantized.logits[0] - expected.logits[0])[:8].max() < 0.3 * expected.logits[0].std()


@pytest.mark.parametrize(("family", "options"), [("Llama", {}), ("Mistral", {"sliding_window": 6})])
def test_keras_hubs_generate_gives_its_own_tokens_or_the_cause_of_a_fault(family, options, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    hub, sizes = peer("keras_hub").models, {"hidden_dim": 64, "intermediate_dim": 32, "num_key_value_heads": 2}
    backbone = getattr(hub, f"{family}Backbone")(
        vocabulary_size=64, num_layers=2, num_query_heads=4, **sizes, **options
    )
    rng = np.random.default_rng(0)
    backbone.set_weights([rng.normal(x.ndim == 1, 0.3, x.shape) for x in backbone.get_weights()])
    (model := getattr(hub, f"{family}CausalLM")(backbone, preprocessor=None)).compile(sampler="greedy")
    mask = np.arange(LENGTH) < np.c_[[9, 13]]

    def generate():
        return model.generate({"token_ids": TOKENS * mask, "padding_mask": mask}, stop_token_ids=None)["token_ids"]

    expected = generate()
    use_jkv(model, "dense")
    assert (generate() == expected).all() and len(np.unique(expected[~mask])) > 5
    backbone.set_weights([x * np.nan for x in backbone.get_weights()])
    with pytest.raises(jax.errors.JaxRuntimeError, match="NaN or infinite"):
        generate()
    jax._src.dispatch.runtime_tokens.clear()

"""Against transformers and mlx-lm themselves."""

import numpy as np
import pytest

import jkv
from jkv import models
from tests.support import make_spec, peer, random_qkv

pytestmark = pytest.mark.peers
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def assert_same_logits(source, tokens):
    theirs = peer("transformers").AutoModelForCausalLM.from_pretrained(source, dtype="float32")
    expected = theirs(peer("torch").tensor([tokens])).logits.detach().numpy()
    model = models.load(source, dtype="float32")
    first, caches = model([tokens[:-1]], model.init_caches(1, len(tokens)))
    np.testing.assert_allclose(np.concatenate([first, model([tokens[-1:]], caches)[0]], 1), expected, atol=1e-3)


def test_smollm2_matches_transformers():
    theirs, prompt = peer("transformers").AutoTokenizer.from_pretrained(SMOL), "What is the capital of France?"
    text = theirs.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True, tokenize=False)
    tokens = models.Tokenizer(SMOL).chat(prompt)
    assert tokens == theirs.encode(text, add_special_tokens=False)
    assert_same_logits(SMOL, tokens)


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 500.0}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        (
            "llama",
            {
                "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32},
                "attention_bias": True,
                "mlp_bias": True,
            },
        ),
        ("mistral", {"sliding_window": 7}),
        (
            "qwen2",
            {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1, "tie_word_embeddings": True},
        ),
        ("qwen3", {"head_dim": 24}),
    ],
)
def test_tiny_random_models_match_transformers(family, options, tmp_path):
    transformers, torch = peer("transformers"), peer("torch")
    sizes = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2}
    config = transformers.AutoConfig.for_model(family, num_attention_heads=4, num_key_value_heads=2, **sizes, **options)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path, max_shard_size="50KB")
    assert_same_logits(tmp_path, list(range(5, 45)))


AFFINE = jkv.Format("float16", jkv.Affine(3, 32))


@pytest.mark.parametrize("count", [3, 40])
@pytest.mark.parametrize(
    "spec",
    [
        make_spec(jkv.Full(64), heads=2),
        make_spec(jkv.Full(64), heads=2, key_format=AFFINE, value_format=AFFINE),
        make_spec(jkv.Window(9, keep=2), heads=2, rollback=3),
        make_spec(jkv.Chunked(16), heads=2),
    ],
    ids=["plain", "quantized", "rotating", "chunked"],
)
def test_mlx_lm_continues_from_our_files_and_we_from_its(spec, count, tmp_path):
    peer("mlx_lm")
    import mlx.core as mx
    from mlx_lm.models import cache as mlx_cache

    _, k, v = (x.astype(spec.key_format.dtype) for x in random_qkv(np.random.default_rng(0), spec, 2, count + 3))
    ours, path = jkv.update(jkv.init(spec, 2), k[:, :count], v[:, :count]), str(tmp_path / "cache.safetensors")
    jkv.mlx.save(path, [ours], metadata={"model": "m"})
    (theirs,), metadata = mlx_cache.load_prompt_cache(path, return_metadata=True)
    assert metadata == {"model": "m"} and theirs.offset == count
    for i in range(count, count + 3):
        _, values = theirs.update_and_fetch(*(mx.array(x[:, i, :, None]) for x in (k, v)))
        ours = jkv.update(ours, k[:, i, None], v[:, i, None])
    mlx_cache.save_prompt_cache(path, [theirs])
    _, back, positions = jkv.read(jkv.mlx.load(path, like=[ours])[0][0])
    np.testing.assert_array_equal(positions, jkv.read(ours)[2])
    if spec.key_format == AFFINE:  # MLX quantized the new tokens in its own way
        np.testing.assert_array_equal(back[:, : count + 3], np.array(mx.dequantize(*values, 32, 3)).swapaxes(1, 2))
        np.testing.assert_array_equal(back[:, :count], jkv.read(ours)[1][:, :count])
    else:
        np.testing.assert_array_equal(back, jkv.read(ours)[1])

"""A tiny random Llama in Hugging Face's layout, with a byte-level tokenizer."""

import json

import numpy as np
import safetensors.numpy
import tokenizers

CONFIG = {
    "model_type": "llama",
    "vocab_size": 258,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1000,
}
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}<s>assistant: "


def weights(seed=0, hidden=32, queries=128, keys=64, norms=("input", "post_attention"), layers=2):
    layer = {"self_attn.q_proj": (queries, hidden), "self_attn.k_proj": (keys, hidden)}
    layer |= {"self_attn.v_proj": (keys, hidden), "self_attn.o_proj": (hidden, queries)}
    layer |= {"mlp.gate_proj": (48, hidden), "mlp.up_proj": (48, hidden), "mlp.down_proj": (hidden, 48)}
    layer |= {f"{name}_layernorm": (hidden,) for name in norms}
    shapes = {f"model.layers.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
    shapes |= {"model.embed_tokens": (258, hidden), "model.norm": (hidden,), "lm_head": (258, hidden)}
    rng = np.random.default_rng(seed)
    return {f"{name}.weight": np.float32(rng.normal(len(s) == 1, 0.25, s)) for name, s in shapes.items()}


def write(folder, seed=0, tensors=None, **config):
    folder.mkdir(exist_ok=True)
    safetensors.numpy.save_file(tensors or weights(seed), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder

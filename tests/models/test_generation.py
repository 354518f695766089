import functools
import json
import subprocess
import sys

import jax
import numpy as np
import pytest
import safetensors.numpy

import jkv
from jkv import models
from tests import tiny
from tests.support import compilations, make_spec, refused

TOKENS = np.random.default_rng(0).integers(0, 256, 40)


def float64_logits(tokens, window=None):
    w = {name.removesuffix(".weight").removeprefix("model."): np.float64(x) for name, x in tiny.weights().items()}
    t = np.arange(len(tokens))
    turn = np.exp(1j * t[:, None, None] * 1000.0 ** -(np.arange(32) / 32))
    seen = (t <= t[:, None]) & (t[:, None] - t < (window or len(t)))

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w[name]

    x = w["embed_tokens"][tokens]
    for layer in ("layers.0.", "layers.1."):
        q, k, v = (
            (norm(x, layer + "input_layernorm") @ w[f"{layer}self_attn.{n}_proj"].T).reshape(len(t), -1, 64)
            for n in "qkv"
        )
        q, k = ((y[..., :32] + 1j * y[..., 32:]) * turn for y in (q, k))
        p = np.exp(np.einsum("phd,td->hpt", q, k[:, 0].conj()).real / 8) * seen
        x = (
            x
            + np.einsum("hpt,td->phd", p / p.sum(-1, keepdims=True), v[:, 0]).reshape(len(t), -1)
            @ w[layer + "self_attn.o_proj"].T
        )
        gate, up = (norm(x, layer + "post_attention_layernorm") @ w[f"{layer}mlp.{n}_proj"].T for n in ("gate", "up"))
        x = x + gate / (1 + np.exp(-gate)) * up @ w[layer + "mlp.down_proj"].T
    return norm(x, "norm") @ w["lm_head"].T


def test_logits_with_padding_match_a_float64_model(tiny_model):
    valid = np.arange(40) >= np.array([[0], [7]])
    logits, _ = tiny_model(np.stack([TOKENS] * 2), tiny_model.init_caches(2, 40), valid)
    np.testing.assert_allclose(logits[0], float64_logits(TOKENS), atol=1e-3)
    np.testing.assert_allclose(logits[1, 7:], float64_logits(TOKENS[7:]), atol=1e-3)


def test_sliding_layers_and_sharded_weights(tmp_path):
    folder = tiny.write(tmp_path, model_type="mistral", sliding_window=9)
    (folder / "model.safetensors").unlink()
    shard_of = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(tiny.weights())}
    for shard in set(shard_of.values()):
        safetensors.numpy.save_file({n: x for n, x in tiny.weights().items() if shard_of[n] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    model = models.load(folder)
    np.testing.assert_allclose(model([TOKENS], model.init_caches(1, 40))[0][0], float64_logits(TOKENS, 9), atol=1e-3)
    assert {cache.spec.retention for cache in model.init_caches(1, 8, keep=64)} == {jkv.Window(9)}
    with refused("keep must be between 65"):
        model.init_caches(1, 8, "4bit", rollback=48, keep=64)


def test_generation_is_greedy_or_seeded_and_compiles_each_kind_of_layer_once(tiny_model, monkeypatch):
    monkeypatch.setattr("jkv.models.generation._CHUNK", 16)
    logits, caches = models.prefill(tiny_model, TOKENS, tiny_model.init_caches(1, 48))

    def run(count=8, **options):
        return list(models.generate(tiny_model, logits, caches, max_new_tokens=count, **options))

    with compilations() as compiled:
        greedy, sampled = run(), run(temperature=2.0, seed=1)
    assert compiled.count(("backend_compile_duration", "jit(_step)")) == 2 + len({c.spec for c in caches})
    assert greedy == float64_logits([*TOKENS, *greedy[:-1]])[39:].argmax(-1).tolist()
    assert greedy != sampled == run(temperature=2.0, seed=1) != run(temperature=2.0, seed=2)
    assert run(stop_tokens={greedy[2]}) == greedy[: greedy.index(greedy[2])]
    assert run(9)[:8] == greedy  # the last token needs no room
    full, yielded = models.generate(tiny_model, logits, caches, max_new_tokens=10), []
    with refused("overflow: row 0", "capacity"):
        yielded.extend(full)
    assert yielded == greedy and full.caches[0].lengths.tolist() == [48]
    with refused("that prefill returned", "caches"):
        models.generate(tiny_model, logits, tiny_model.init_caches(1, 48), max_new_tokens=2)
    with refused("temperature must be", "temperature"):
        run(temperature="1")
    with refused("must be a Decoder", "model"):
        models.prefill("a name", TOKENS, caches)
    for stops in (2, ["</s>"]):
        with refused("stop_tokens must be"):
            run(stop_tokens=stops)
    with refused("shape", "logits"):
        next(models.generate(tiny_model, logits[1:], caches, max_new_tokens=2))
    with refused("caches", "caches"):
        list(models.generate(tiny_model, logits, [None] * len(caches), max_new_tokens=2))

    # A second turn finds the answer in the caches, and a look at them in between changes nothing.
    answer = models.generate(tiny_model, logits, caches, max_new_tokens=3)
    first, early = next(answer), answer.caches
    assert [first, *answer] == greedy[:3] and early[0].lengths.tolist() == [41]
    again, _ = models.prefill(tiny_model, [5], answer.caches)
    np.testing.assert_allclose(again, float64_logits([*TOKENS, *greedy[:3], 5])[-1], atol=1e-3)


def test_prompts_of_unequal_length_are_answered_together_and_stop_apart(tiny_model, monkeypatch):
    monkeypatch.setattr("jkv.models.generation._CHUNK", 16)
    prompts, expected = [TOKENS.tolist(), TOKENS[:5].tolist()], [[], []]
    for prompt, own in [*zip(prompts, expected)] * 5:
        own.append(int(float64_logits(prompt + own)[-1].argmax()))
    stop = next(token for token in expected[1][1:] if token not in expected[0])
    count = expected[1].index(stop)
    logits, caches = models.prefill(tiny_model, prompts, tiny_model.init_caches(2, 48))
    answer = models.generate(tiny_model, logits, caches, max_new_tokens=5, stop_tokens={stop})
    assert [list(row) for row in zip(*answer)] == [expected[0], expected[1][:count] + [None] * (5 - count)]
    assert answer.caches[1].lengths.tolist() == [45, 5 + count]
    for tokens, message in (([[1], []], "one or more"), ([1], "2 rows"), ([1, [2]], "list of integers"), (3, "one or")):
        with refused(message, "tokens"):
            models.prefill(tiny_model, tokens, caches)


@pytest.mark.slow
def test_a_full_row_ends_alone_and_can_go_on(tiny_model):
    prompts, generate = [[1] * 5, [2] * 28], functools.partial(models.generate, tiny_model)
    expected = list(generate(*models.prefill(tiny_model, prompts, tiny_model.init_caches(2, 64)), max_new_tokens=12))
    answer = generate(*(start := models.prefill(tiny_model, prompts, tiny_model.init_caches(2, 32))), max_new_tokens=8)
    assert answer.finish_reason == [None, None]
    with pytest.warns(UserWarning, match="row 1 has filled"):
        assert list(answer) == [[a, b if i < 4 else None] for i, (a, b) in enumerate(expected[:8])]
    assert answer.finish_reason == ["length", "capacity"]
    larger = list(map(jkv.convert, answer.caches, tiny_model.cache_specs(64)))
    rest = list(generate(answer.logits, larger, max_new_tokens=4))
    assert rest == [[a, b] for (a, _), (_, b) in zip(expected[8:], expected[4:])]
    assert list(just_over := generate(*start, max_new_tokens=5)) == expected[:5]
    assert just_over.caches[0].lengths.tolist() == [10, 33]


@pytest.mark.slow
def test_a_sliding_layer_never_grows_past_its_window(tmp_path):
    model = models.load(tiny.write(tmp_path, model_type="mistral", sliding_window=8))
    starts = (models.prefill(model, [1, 2, 3, 4, 5, 6], model.init_caches(1, size)) for size in (8, 32))
    tight, roomy = (models.generate(model, *start, max_new_tokens=3) for start in starts)
    assert list(tight) == list(roomy)
    np.testing.assert_allclose(tight.logits, roomy.logits, atol=1e-4)
    with refused("layer 0 needs Window", "retention"):
        models.prefill(model, [1], [jkv.init(make_spec(jkv.Full(9), heads=1, dim=64), 1)] * 2)


def test_top_p_samples_from_the_fewest_tokens_that_reach_it(tiny_model):
    _, caches = models.prefill(tiny_model, [1], tiny_model.init_caches(1, 32))
    logits = np.log(np.r_[0.2, 0.4, 0.1, 0.3, np.full(254, 1e-9)], dtype=np.float32)
    for top_p, expected in ((0.01, {1}), (0.6, {1, 3}), (0.8, {0, 1, 3}), (1, {0, 1, 2, 3})):
        options = {"max_new_tokens": 1, "temperature": 1.0, "top_p": top_p}
        assert {next(models.generate(tiny_model, logits, caches, seed=i, **options)) for i in range(60)} == expected


def test_a_tied_checkpoint_may_keep_either_name(tmp_path):
    tensors = tiny.weights()
    del tensors["model.embed_tokens.weight"]
    model = models.load(tiny.write(tmp_path, tensors=tensors, tie_word_embeddings=True))
    np.testing.assert_array_equal(model.embed_tokens.weight[...], tensors["lm_head.weight"])


@pytest.mark.slow
def test_a_budget_holds_a_long_text_in_fixed_memory_and_keeps_what_moved_queries_want(tiny_model):
    tokens, empty = np.random.default_rng(1).integers(0, 256, 330), tiny_model.init_caches(1, 2000, keep=64)
    logits, full = models.prefill(tiny_model, tokens[:320], empty)
    np.testing.assert_allclose(logits, float64_logits(tokens[:320])[-1], atol=1e-3)

    # The ring repeats the queries of every 4th token. A first layer's depend on their tokens alone.
    block, (keys, values, _) = tiny_model.layers[0], jkv.read(full[0].cache)
    past = np.resize(tokens[3:320:4], (1, 256))
    q = block.project(tiny_model.embed(past), 320 + np.random.RandomState(0).permutation(256)[None])[0]
    scores = jax.nn.softmax(np.einsum("nhd,td->nht", q[0], keys[0, :, 0]) / 8).mean((0, 1))
    scores = np.convolve(scores * np.linalg.norm(values[0, :, 0], axis=-1), np.ones(3), "same")
    best = 4 + np.argsort(-scores[4:288])[:28]
    logits, evicted = models.prefill(tiny_model, tokens[320:], full)
    kept = np.isin(keys[0, :, 0, 0], jkv.read(evicted[0].cache)[0][0, :64, 0, 0])
    assert kept[:4].all() and kept[288:].all() and kept[best].sum() >= 26

    with refused("at most 256 tokens"):
        tiny_model([tokens], empty)
    answer = models.generate(tiny_model, logits, evicted, max_new_tokens=300)
    assert len(list(answer)) == 300 and answer.caches[1].lengths.tolist() == [630]
    assert jkv.plan(answer.caches).total_bytes == jkv.plan(empty).total_bytes


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gemma2"}, "model_type.*gemma2"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "rope_scaling.*yarn"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"vocab_size": None}, "no vocab_size"),
        ({"intermediate_size": 50}, r"mlp.*expected floats \(\d+, \d+\)"),
        ({"num_hidden_layers": 3}, "lacks 9 of its weights"),
        ({"num_hidden_layers": 1}, "no place"),
    ],
)
def test_an_unsupported_config_is_refused_by_name(change, message, tmp_path):
    with refused(message):
        models.load(tiny.write(tmp_path, **change))


@pytest.mark.slow
def test_evaluation_gives_the_divergence_of_the_logits(tiny_model, tiny_folder):
    calibration = models.calibrate(tiny_model, models.Tokenizer(tiny_folder), max_tokens=64)
    caches = {preset: tiny_model.init_caches(1, 40, preset, calibration=calibration) for preset in ("dense", "3bit")}
    results = models.evaluate(tiny_model, [TOKENS], caches)
    p, q = (jax.nn.log_softmax(tiny_model([TOKENS], each)[0][0, 20:-1]) for each in caches.values())
    assert results["3bit"].kl == pytest.approx(float((np.exp(p) * (p - q)).sum(-1).mean()), rel=0.01)
    assert results["3bit"].perplexity_ratio == pytest.approx(
        np.exp((p - q)[np.arange(19), TOKENS[21:]].mean()), rel=1e-3
    )
    assert results["3bit"].bits_per_element == 8 * caches["3bit"][0].nbytes / (40 * 128)
    assert (results["dense"].kl, results["dense"].top_token_agreement) == (0, 1)
    with refused("too short to read any code"):
        models.evaluate(tiny_model, [TOKENS[:18]], {"3bit": caches["3bit"]})


def test_a_model_is_calibrated_on_its_queries_and_keys(tiny_model, tiny_folder):
    tokenizer, text = models.Tokenizer(tiny_folder), "Some text to calibrate on. " * 3
    x = tiny_model.embed([tokenizer.encode(text)[:64]])
    expected = jkv.calibrate(*tiny_model.layers[0].project(x, np.arange(64))[:2])
    first, _ = models.calibrate(tiny_model, tokenizer, text, max_tokens=64)
    for name in ("key_mean", "key_scale", "query_mean"):
        np.testing.assert_allclose(getattr(first, name), getattr(expected, name), atol=1e-4)


def test_importing_jkv_is_light():
    script = """
import sys, jkv, jax._src.xla_bridge as bridge
assert not bridge.backends_are_initialized()
assert not {"flax", "tokenizers", "orbax", "huggingface_hub", "jax.experimental.pallas"} & set(sys.modules)
import flax.serialization  # which learns of caches though it comes second
cache = jkv.init(jkv.CacheSpec(num_kv_heads=1, head_dim=8, retention=jkv.Full(1)), 1)
assert list(flax.serialization.to_state_dict(cache)) == ["payload"]
"""
    subprocess.run([sys.executable, "-c", script], check=True)

"""What dropping tokens costs in fidelity, beside SnapKV and StreamingLLM, and what it gains in size and speed."""

import argparse
import collections
import dataclasses
import itertools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jkv
from benchmarks.report import MODEL, in_turn, report
from benchmarks.steps import Donated, Problem, Shape
from jkv import models
from jkv.models.config import rope_frequencies
from jkv.models.dropping import Budgeted, protected

PROMPT, FOLLOWING, SHARES, WINDOW = 2048, 256, (2, 4, 8), 32
_TUNED_ON = 200_000  # the rule was chosen on the characters of WikiText-2 before this one


@jax.jit
def read_prompt(block: Any, x: Array, cache: jkv.KVCache) -> tuple[Array, jkv.KVCache, dict[str, Array]]:
    """One layer, and each rule's scores."""
    positions, frequencies = jkv.next_positions(cache, PROMPT), rope_frequencies(block.config)
    q, k, v = block.project(x, positions)
    out, cache = jkv.attend(cache, q, k, v)
    slots = jnp.arange(PROMPT + FOLLOWING)
    groups = q[0, -WINDOW:].reshape(WINDOW, k.shape[2], -1, k.shape[3])
    logits = jnp.einsum("nhgd,thd->hgnt", groups, k[0]) * k.shape[3] ** -0.5
    weights = jax.nn.softmax(logits, where=slots[:PROMPT] <= slots[PROMPT - WINDOW : PROMPT, None]).mean((1, 2))
    pooled = jax.lax.reduce_window(weights, 0.0, jax.lax.add, (1, 5), (1, 1), "SAME")
    snap = jnp.pad(pooled, ((0, 0), (0, FOLLOWING)))[None]
    scores = {"SnapKV": protected(cache, snap), "StreamingLLM": protected(cache, 0 * snap + slots)}
    scores["jkv"] = (
        Budgeted.around(cache, q.shape[2], 0).remembering(q, positions, True, frequencies).scores(frequencies)
    )
    return block.finish(x, out), cache, scores


def fidelity(text: str, texts: int) -> list[dict[str, Any]]:
    """The KL of the tokens that follow, against a float32 cache that drops nothing. Only the prompt loses tokens."""
    model, tokens = models.load(MODEL), models.Tokenizer(MODEL).encode(text[_TUNED_ON:][: 100_000 * texts])
    kls = collections.defaultdict(list)
    for start in range(0, 12_000 * texts, 12_000):
        prompt, following = np.split(np.int32([tokens[start : start + PROMPT + FOLLOWING]]), [PROMPT], 1)
        exact = None
        for preset in ("dense", "4bit"):
            x, layers = model.embed(prompt), []
            for block, empty in zip(model.layers, model.init_caches(1, PROMPT + FOLLOWING, preset)):
                x, *layer = read_prompt(block, x, empty)
                layers.append(layer)
            for rule, share in [("none", 1), *itertools.product(layers[0][1], SHARES)]:
                caches = [jkv.evict(c, s[rule], PROMPT // share) if share > 1 else c for c, s in layers]
                log_p = jax.nn.log_softmax(model(following, caches)[0])
                exact = log_p if exact is None else exact
                kls[preset, rule, share].append(float((jnp.exp(exact) * (exact - log_p)).sum(-1).mean()))
    rows = collections.defaultdict(dict)
    for (preset, rule, share), each in kls.items():
        rows[preset, rule][f"KL, 1 in {share} kept"] = float(np.mean(each))
    return [{"preset": preset, "rule": rule} | figures for (preset, rule), figures in rows.items()]


def gains() -> list[dict[str, Any]]:
    """With a quarter kept: the size in SmolLM2's shape, and the step of 4 rows of 32k tokens in the usual one."""
    whole = Shape(1, PROMPT, 64, heads=3).spec("dense")
    quarter = dataclasses.replace(whole.with_preset("4bit"), retention=jkv.Full(PROMPT // 4))
    figures = {"times smaller than bfloat16": jkv.plan(whole, 1).total_bytes / jkv.plan(quarter, 1).total_bytes}
    problem = Problem(shape := Shape(4, 32768))
    cache, q, k, v = problem.filled(jkv.init(shape.spec("4bit"), shape.batch))

    def thin(cache: jkv.KVCache, q: Array) -> jkv.KVCache:
        return jkv.evict(cache, jkv.importance(cache, q), shape.tokens // 4, capacity=shape.tokens // 4 + 1)

    compiled = jax.jit(thin).lower(cache, queries := q.repeat(256, 1)).compile()
    figures["temporaries over the cache"] = compiled.memory_analysis().temp_size_in_bytes / cache.nbytes
    after = Donated(jkv.attend, compiled(cache, queries), q, k, v)
    times = in_turn({"before": Donated(jkv.attend, cache, q, k, v), "after": after}, 31)
    jkv.check(after.cache)
    figures |= {f"step {name}, ms": 1e3 * taken for name, taken in times.items()}
    return [{"what": name, "figure": x} for name, x in figures.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="the text to score, such as WikiText-2's test split")
    parser.add_argument("--texts", type=int, default=6)
    options = parser.parse_args()
    report("dropping-gains", gains())
    report("dropping", fidelity(options.text.read_text("utf-8"), options.texts))


if __name__ == "__main__":
    main()

"""Continuous batching, speculation and beam search, each against its plain counterpart."""

import jax
import numpy as np
import pytest

import jkv
from examples.serving import Engine, Request, paged_caches, run_layer
from jkv import models
from tests.support import refused


def alone(model, prompt, count, preset="dense"):
    logits, caches = models.prefill(model, prompt, model.init_caches(1, 64, preset))
    return list(models.generate(model, logits, caches, max_new_tokens=count))


@pytest.mark.slow
def test_each_request_gets_the_tokens_of_running_it_alone(tiny_model):
    rng = np.random.default_rng(0)
    prefix = rng.integers(0, 256, 12).tolist()
    engine = Engine(tiny_model, paged_caches(tiny_model, "dense", 3, 64, num_pages=14, page_size=4), budget=32)
    requests = [
        Request(prefix * (i % 2) + rng.integers(0, 256, 1 + i % 4).tolist(), int(rng.integers(5, 30)))
        for i in range(10)
    ]
    for request in requests[::9]:
        request.forks = [Request(request.prompt, 7), Request(request.prompt, 9)]
    everyone, before = [*requests, *requests[0].forks, *requests[9].forks], run_layer._cache_size()
    assert set(engine.run(*requests)) == set(everyone)
    assert [r.output for r in everyone] == [alone(tiny_model, r.prompt, r.max_new_tokens) for r in everyone]
    assert engine.preemptions and run_layer._cache_size() - before <= len(engine.sizes)
    assert engine.pools.free_pages == 14
    with refused("out of pages"):
        list(engine.run(Request(prefix, 50)))


@pytest.mark.parametrize("preset", ["dense", "4bit"])
@pytest.mark.slow
def test_speculative_decoding(tiny_model, preset):
    rng, prompt = np.random.default_rng(0), [1, 2, 3, 4]
    plain = alone(tiny_model, prompt, 44, preset)
    logits, caches = tiny_model([prompt], tiny_model.init_caches(1, 64, preset, rollback=3))
    tokens = [int(logits[0, -1].argmax())]
    while len(tokens) < 40:
        draft = [token if rng.random() < 0.7 else 0 for token in plain[len(tokens) :][:3]]
        logits, caches = tiny_model([[tokens[-1], *draft]], caches)
        best = logits[0].argmax(-1).tolist()
        accepted = int(np.cumprod(np.equal(draft, best[:3])).sum())
        tokens += best[: accepted + 1]
        caches = jkv.trim(caches, 3 - accepted)
    assert tokens == plain[: len(tokens)]


def test_beam_search(tiny_model):
    def search(next_logits):
        beams, scores, parents = np.ones((3, 1), int), np.array([0, -np.inf, -np.inf]), np.arange(3)
        for _ in range(8):
            totals = (scores[:, None] + np.asarray(jax.nn.log_softmax(next_logits(beams, parents)))).ravel()
            best = np.argsort(-totals)[:3]
            parents, scores = best // 258, totals[best]
            beams = np.c_[beams[parents], best % 258]
        return beams.tolist()

    empty = caches = tiny_model.init_caches(3, 8)

    def with_take(beams, parents):
        nonlocal caches
        logits, caches = tiny_model(beams[:, -1:], jkv.take(caches, parents))
        return logits[:, 0]

    def from_scratch(beams, _):
        return tiny_model(np.pad(beams, ((0, 0), (0, 8 - beams.shape[1]))), empty)[0][:, beams.shape[1] - 1]

    assert search(with_take) == search(from_scratch)

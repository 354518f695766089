"""The kinds of step that sglang-jax makes, replayed without it."""

import importlib.util

import jax
import numpy as np
import pytest

import jkv
from jkv.cache.counters import faults_of
from jkv.errors import Fault
from jkv.fitting.fitted import FittedLayer
from jkv.paging.tables import shard_pages
from jkv.sglang.pool import Design
from jkv.sglang.steps import Rows, Stamper, Step, complaint, outcomes
from jkv.sglang.versions import _COVERED, check_options
from jkv.spec.placement import batch_shards
from tests.support import make_spec, numbered, random_calibration, refused, slow

SIZE, ROWS, PAGES, TOKENS = 4, 3, 12, 32
attend = jax.jit(Step.attend, donate_argnums=1)


class Replay:
    """Its values are numbers, so each output is the mean of those that its request has written."""

    def __init__(self, *specs, placement=None, window_share=1.0):
        design, self.ranks = (
            Design(specs, [None] * len(specs), SIZE, 32, placement, window_share),
            batch_shards(placement),
        )
        self.caches, self.rows = design.caches(ROWS, (PAGES - 1) * SIZE), Rows(ROWS * self.ranks, self.ranks)
        self.stampers = [
            Stamper(ROWS * self.ranks, shard_pages(x), SIZE, self.ranks, x.spec.retention) for x in self.caches
        ]

    def run(self, *lines, other_rank=(), decodes=False, finished=(), window_pages=None):
        """A line is a request, its pages, its whole text, and how many of those tokens are new. Gives the outcomes."""
        by_rank = [[*own, *[(-1, [], [], 0)] * (ROWS - len(own))] for own in (lines, other_rank)[: self.ranks]]
        requests, pages, texts, counts = zip(*(line for own in by_rank for line in own))
        pages = np.int32([[*own, *[7] * (8 - len(own))] for own in pages])  # the engine leaves stale ids behind
        rows, ends = self.rows.of(np.int32(requests), finished), np.int32([*map(len, texts)])
        fresh = [[x for *_, text, count in own for x in text[len(text) - count :]] for own in by_rank]
        q, k, v = (x[0] for x in numbered([x for own in fresh for x in own + [0] * (TOKENS - len(own))]))
        results = []
        for i, stamper in enumerate(self.stampers):
            spec = self.caches[i].spec
            own = np.take(window_pages, pages) if window_pages and isinstance(spec.retention, jkv.Window) else pages
            step = stamper.step(rows, own, ends, np.int32(counts), decodes=decodes)
            out, self.caches[i] = attend(step, self.caches[i], q, *((v, None) if spec.latent else (k, v)))
            lasts = step.starts[:, 1:] - 1 + TOKENS * np.arange(self.ranks)[:, None]
            results.append((spec, np.asarray(out)[lasts.ravel()].mean((1, 2))))
        self.last = results[0][1]
        found = outcomes([*map(faults_of, self.caches)], step.rows, self.last[:, None]).tolist()
        for spec, means in results:
            for text, mean, outcome in zip(texts, means, found):
                seen, error = text[-spec.retention.span :], 0.1 if spec.exact else 1e-5
                assert outcome or not text or mean == pytest.approx(np.mean(seen), rel=error)
        return [outcome for outcome, text in zip(found, texts) if text]


@pytest.mark.parametrize(("retention", "preset"), [(jkv.Full(32), "dense"), slow(jkv.Window(6), "4bit")])
def test_an_engines_life(retention, preset):
    engine, a, b = Replay(make_spec(retention, preset)), list(range(1, 20)), list(range(101, 120))
    assert engine.run() == []  # its warm-up
    assert engine.run((2, [1, 2], a[:8], 8), (0, [3, 4], a[:6], 6)) == [0, 0]
    # A second chunk, beside a request whose first page the radix cache has swapped for an equal one.
    assert engine.run((0, [1, 4], a[:7], 1), (2, [1, 2, 5], a[:11], 3)) == [0, 0]
    assert engine.run((2, [1, 2, 5], a[:12], 1), decodes=True) == [0]
    # A hit, on a page that an idle row still lists; and row 0 is pre-empted for a stranger, who gets its page.
    assert engine.run((1, [1, 2, 3], a[:8] + b[:2], 2), (0, [4, 6], b[:7], 7)) == [0, 0]
    # A new request whose hit is as long as the text that its row had.
    assert engine.run((0, [4, 6], b[:8], 1), decodes=True) == [0]
    assert engine.run((0, [1, 2, 8], a[:9], 1)) == [0]
    assert engine.run((0, [1, 2, 8], a[:10], 1), (2, [1, 2, 5, 9], a[:13], 1), decodes=True) == [0, 0]

    # A hit on a page that was never written is reported, and the row's next request is sound.
    assert engine.run((1, [10, 11], b[:6], 2)) == [Fault.UNWRITTEN_PAGE] and np.isnan(engine.last[0])
    assert "does not hold the row's tokens" in complaint(Fault.UNWRITTEN_PAGE)
    assert engine.run((1, [1, 10], a[:6], 2)) == [0]
    assert engine.run((1, [11], [1, np.nan], 2)) == [Fault.NOT_FINITE]
    (outcome,) = outcomes([np.int32([0])], np.int32([[0]]), np.float32([[1, np.nan]])).tolist()
    assert "the logits are NaN" in complaint(outcome)


@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_each_rank_has_its_own_pages_and_tokens_in_a_latent_model():
    placement = jkv.Placement(jax.make_mesh((2,), ("data",)), "data")
    engine = Replay(make_spec(jkv.Full(32), latent=True, value_dim=32), placement=placement)
    a, b = list(range(1, 20)), list(range(101, 120))
    assert engine.run((4, [1, 2], a[:6], 6), other_rank=[(0, [1, 2], b[:8], 8), (5, [3], a[:2], 2)]) == [0] * 3
    assert engine.run(other_rank=[(0, [1, 2, 4], b[:9], 1)], decodes=True) == [0]
    # Request 0 has ended, and its number goes to the other rank, where a hit means that rank's page.
    assert engine.run((0, [1, 3], a[:6], 2), other_rank=[(5, [3], a[:3], 1)]) == [0, 0]
    assert engine.run((1, [4, 5], b[:6], 2), other_rank=[(2, [1, 5], b[:6], 2)]) == [Fault.UNWRITTEN_PAGE, 0]


@pytest.mark.slow
def test_sliding_layers_have_a_smaller_pool_whose_pages_come_round_again():
    engine, text = Replay(make_spec(jkv.Full(32)), make_spec(jkv.Window(4)), window_share=0.3), list(range(1, 25))
    assert [*map(shard_pages, engine.caches)] == [PAGES, 4]
    for count in range(1, 7):  # the engine frees all but the last two, and then maps them to page 0
        mapping = [(page - 1) % 3 + 1 if count - 2 < page <= count else 0 for page in range(PAGES)]
        assert engine.run((0, range(1, count + 1), text[: 4 * count], 4), window_pages=mapping) == [0]


def test_a_new_request_never_takes_the_row_of_one_that_goes_on():
    rows, rng, live = Rows(6, 2), np.random.default_rng(0), [{}, {}]
    for _ in range(300):
        for own in live:
            own.pop(rng.integers(8), None)
            if len(own) < 3:
                own[rng.choice([x for x in range(8) if x not in live[0] | live[1]])] = None
        lines = [[x for x in own if own[x] is None or rng.random() < 0.3] for own in live]
        requests = np.int32([[*own, -1, -1, -1][:3] for own in lines])
        found = rows.of(requests.ravel(), [x for x in range(8) if x not in live[0] | live[1]]).reshape(2, 3)
        assert ((found < 0) == (requests < 0)).all()
        for rank, own in enumerate(live):
            for request, row in zip(lines[rank], found[rank]):
                assert row // 3 == rank and own[request] in (None, row)
                own[request] = row
            assert len({*own.values()}) == len(own)


def test_a_fit_serves_a_model_whose_heads_the_engine_repeats():
    spec, rng = make_spec(jkv.Full(64), "k8v4", heads=2), np.random.default_rng(0)
    fitted = jkv.Fitted((FittedLayer("0", spec, own := random_calibration(rng, spec), 7.0),), None)
    design = Design([make_spec(jkv.Full(64), heads=4)], [None], SIZE, 64).with_fitted(fitted)
    assert design.specs == [make_spec(jkv.Full(64), "k8v4", heads=4)]
    np.testing.assert_array_equal(design.calibrations[0].key_mean, np.asarray(own.key_mean)[[0, 0, 1, 1]])


@pytest.mark.parametrize("dim", [64, 128])
def test_the_pool_fills_its_budget_and_4bit_holds_more(dim):
    def design(preset):
        return Design([make_spec(jkv.Full(8192), preset, "bfloat16", 8, dim)] * 2, [None] * 2, 128, 8192)

    budget, small = 2**31, design("4bit")
    rows = small.most_rows(budget)
    tokens = small.most_tokens(rows, budget)
    assert small.bytes_per_device(rows, tokens) <= budget < small.bytes_per_device(rows, tokens + 128)
    assert tokens >= 3.5 * design("dense").most_tokens(rows, budget)
    assert 1 < small.most_rows(budget // 64) < rows


def test_options_that_are_not_covered_are_refused_by_name():
    covered = _COVERED | {"attention_backend": "fa"}
    check_options(type("Options", (), covered))
    with refused("does not cover speculative_algorithm='EAGLE'", "speculative_algorithm"):
        check_options(type("Options", (), covered | {"speculative_algorithm": "EAGLE"}))


@pytest.mark.skipif(importlib.util.find_spec("sgl_jax") is not None, reason="the engine is installed")
def test_install_says_what_is_missing():
    with refused("needs sglang-jax"):
        jkv.sglang.install()
    with refused("preset must be one of"):
        jkv.sglang.install("5bit")

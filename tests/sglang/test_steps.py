"""The kinds of step that sglang-jax makes, replayed without it."""

import importlib.util

import jax
import numpy as np
import pytest

import jkv
from jkv.cache.counters import faults_of
from jkv.errors import Fault
from jkv.sglang.pool import Design
from jkv.sglang.steps import Stamper, Step, complaint, outcomes
from jkv.sglang.versions import _COVERED, check_options
from tests.support import make_spec, numbered, refused, slow

SIZE, ROWS, PAGES, TOKENS = 4, 3, 12, 32
attend = jax.jit(Step.attend, donate_argnums=1)


class Replay:
    """Its values are numbers, so each output is the mean of those that its request has written."""

    def __init__(self, retention, preset):
        spec = make_spec(retention, preset)
        self.cache = Design([spec], [None], SIZE, 32).caches(ROWS, (PAGES - 1) * SIZE)[0]
        self.stamper = Stamper(ROWS, PAGES, SIZE)

    def run(self, *lines, decodes=False):
        """A line is a row, its pages, its whole text, and how many of those tokens are new. Gives the outcomes."""
        padded = [*lines, *[(-1, [], [], 0)] * (ROWS - len(lines))]
        rows, pages, texts, counts = zip(*padded)
        pages = np.int32([[*own, *[7] * (8 - len(own))] for own in pages])  # the engine leaves stale ids behind
        step = self.stamper.step(np.int32(rows), pages, np.int32([*map(len, texts)]), np.int32(counts), decodes=decodes)
        fresh = [x for text, count in zip(texts, counts) for x in text[len(text) - count :]]
        out, self.cache = attend(step, self.cache, *(x[0] for x in numbered(fresh + [0] * (TOKENS - len(fresh)))))
        self.last = np.asarray(out)[step.starts[1:] - 1].mean((1, 2))
        found = outcomes([faults_of(self.cache)], step.rows, self.last[:, None])
        for (row, _, text, _), mean in zip(lines, self.last):
            seen = text[-self.cache.spec.retention.span :]
            assert found[row] or mean == pytest.approx(np.mean(seen), rel=0.1 if self.cache.spec.exact else 1e-5)
        return [int(found[row]) for row, *_ in lines]


@pytest.mark.parametrize(("retention", "preset"), [(jkv.Full(32), "dense"), slow(jkv.Window(6), "4bit")])
def test_an_engines_life(retention, preset):
    engine, a, b = Replay(retention, preset), list(range(1, 20)), list(range(101, 120))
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
    (outcome,) = engine.run((1, [11], [1, np.nan], 2))
    assert "the logits are NaN" in complaint(outcome)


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
    check_options(type("Options", (), _COVERED))
    with refused("does not cover speculative_algorithm='EAGLE'", "speculative_algorithm"):
        check_options(type("Options", (), _COVERED | {"speculative_algorithm": "EAGLE"}))


@pytest.mark.skipif(importlib.util.find_spec("sgl_jax") is not None, reason="the engine is installed")
def test_install_says_what_is_missing():
    with refused("needs sglang-jax"):
        jkv.sglang.install()
    with refused("preset must be one of"):
        jkv.sglang.install("5bit")

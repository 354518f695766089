"""Requests in a given memory, prefix hits, a long run through a small pool, and the pool's own cost."""

import functools
import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

import jkv
from benchmarks.report import MODEL, in_turn, report, seconds
from examples.serving import Engine, Request
from jkv import models
from jkv.models.calibration import held_out_text


def requests_that_fit() -> dict[str, Any]:
    def count(preset: str, dim: int) -> int:
        spec = jkv.CacheSpec(num_kv_heads=8, head_dim=dim, retention=jkv.Full(4096)).with_preset(preset, "bfloat16")
        return jkv.plan(jax.eval_shape(lambda: jkv.init_paged(spec, 1, num_pages=32))).max_rows("16GiB")

    return {f"4k requests at dim {dim}, 4bit over bf16": count("4bit", dim) / count("dense", dim) for dim in (64, 128)}


def prefix_hit() -> dict[str, Any]:
    """Seconds to the first token of a 2k-token prefix and a 32-token question, and what a hit changes."""
    model, tokenizer = models.load(MODEL), models.Tokenizer(MODEL)
    engine = Engine(model, rows=1, context=2304, num_pages=64, calibration=models.calibrate(model, tokenizer))
    text = tokenizer.encode(held_out_text())

    def answer(prompt: list[int], count: int, namespace: str = "") -> list[int]:
        engine.submit(Request(prompt, count, namespace))
        return next(engine.run()).output

    answer(text[:8], 2)  # compiles both shapes
    cold, warm = (seconds(functools.partial(answer, text[:2048] + text[i : i + 32], 1)) for i in (2048, 3000))
    # A hit that leaves exactly the 16 exact tokens to compute again is the worst case.
    hit, miss = (answer(text[:1040], 32, namespace) for namespace in ("", "cold"))
    agreeing = int(np.cumprod(np.equal(hit, miss)).sum())
    return {
        "first token, cold, s": cold,
        "first token, prefix hit, s": warm,
        "of 32 greedy tokens, same after a hit": agreeing,
    }


def long_run() -> dict[str, Any]:
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "num_kv_heads": 1}
    model = models.Decoder(models.Config(num_layers=2, head_dim=16, **sizes), rngs=nnx.Rngs(0))
    engine, rng = Engine(model, rows=4, context=128, num_pages=16, page_size=16, chunk=16), np.random.default_rng(0)
    prefixes, figures = rng.integers(0, 64, (8, 32)).tolist(), {}
    for served in range(250, 2001, 250):
        for _ in range(250):
            prompt = prefixes[rng.integers(8)] + rng.integers(0, 64, rng.integers(1, 40)).tolist()
            engine.submit(Request(prompt, int(rng.integers(1, 30))))
        if len(list(engine.run())) != 250:
            raise AssertionError("a request was lost")
        if served in (500, 2000) and (statm := Path("/proc/self/statm")).exists():
            figures[f"resident MiB after {served} requests"] = (
                int(statm.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20
            )
    return figures | {"pre-emptions": engine.preemptions, "of 16 pages, free at the end": engine.pool.free_pages}


def pool_cost() -> dict[str, Any]:
    """A request of four pages, from `open` to `close`, in a pool so full of prefixes that each page is evicted."""

    def churn(pages: int) -> Callable[[], None]:
        pool, firsts = jkv.PagePool(pages, 16), itertools.count()

        def serve(count: int = 200) -> None:
            for first in itertools.islice(firsts, count):
                pool.open("r", tokens := [first, *range(63)])
                pool.reserve("r", 64)
                pool.advance("r", tokens)
                pool.close("r")

        serve(pages // 4)
        return serve

    times = in_turn({pages: churn(pages) for pages in (1000, 100_000)}, 15)
    return {f"microseconds a request, {pages} pages": 1e6 * taken / 200 for pages, taken in times.items()}


def main() -> None:
    figures = requests_that_fit() | long_run() | pool_cost() | prefix_hit()
    report("serving", [{"what": name, "figure": figure} for name, figure in figures.items()])


if __name__ == "__main__":
    main()

"""Packed steps, the example's throughput, prefix hits, a long random run, and the pool's own cost."""

import functools
import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jkv
from benchmarks.report import MODEL, in_turn, report, seconds
from benchmarks.steps import Shape, random
from examples.serving import Engine, Request, paged_caches
from jkv import models
from jkv.models.calibration import held_out_text
from tests.paging.simulation import Simulation


def requests_that_fit() -> dict[str, Any]:
    def count(preset: str, dim: int) -> int:
        spec = jkv.CacheSpec(num_kv_heads=8, head_dim=dim, retention=jkv.Full(4096)).with_preset(preset, "bfloat16")
        return jkv.plan(jax.eval_shape(lambda: jkv.init_paged(spec, 1, num_pages=32))).max_rows("16GiB")

    return {f"4k requests at dim {dim}, 4bit over bf16": count("4bit", dim) / count("dense", dim) for dim in (64, 128)}


def packed_step() -> dict[str, Any]:
    """One 512-token prefill and 63 decodes, each behind 2k tokens, in one packed call and in two plain ones."""

    def stepper(function: Callable, counts: list[int], *shape: int, **more: Any) -> Callable[[], Any]:
        held = random(0, len(counts), 2048, 8, 128)
        state = [jkv.update(jkv.init(Shape(1, 2560).spec("4bit"), len(counts)), held, held)]
        qkv = [random(1, *shape, heads, 128) for heads in (32, 8, 8)]

        @functools.partial(jax.jit, donate_argnums=0)
        def step(cache: jkv.KVCache, qkv: list, more: dict) -> Any:
            out, cache = function(cache, *qkv, **more)
            return out, jkv.trim(cache, jnp.array(counts))

        def run() -> Any:
            out, state[0] = step(state[0], qkv, more)
            return out, state[0]

        return run

    counts = [512] + [1] * 63
    runs = {"prefill": stepper(jkv.attend, [512], 1, 512), "decodes": stepper(jkv.attend, [1] * 63, 63, 1)}
    runs["packed"] = stepper(jkv.attend_packed, counts, 575, query_starts=np.cumsum([0, *counts], dtype=np.int32))
    times = in_turn(runs, 15)
    ratio = times["packed"] / (times["prefill"] + times["decodes"])
    return {f"{name}, ms": 1e3 * taken for name, taken in times.items()} | {"packed over apart": ratio}


@functools.partial(jax.jit, donate_argnums=1)
def _padded_step(model: models.Decoder, caches: Any, table: Any, tokens: Any, counts: Any) -> Any:
    valid = jnp.arange(tokens.shape[1]) < counts[:, None]
    hidden, caches = model.hidden(tokens, jkv.set_pages(caches, table), valid)
    return model.logits(hidden[jnp.arange(len(counts)), counts - 1]), caches


class PaddedEngine(Engine):
    """The baseline: each row takes up to 128 tokens a step, and a step in which any row prefills pads them all."""

    def _prepare(self) -> tuple[list[list[int]], Any]:
        idle = self.rows - len(self.running)
        feeds = [each.tokens[self.pools.length(each) :][:128] for each in self.running] + [[]] * idle
        self.caches, table = self.pools.prepare(self.caches, self.running + [None] * idle, [*map(len, feeds)])
        return feeds, table

    def forward(self, feeds: list[list[int]], table: Any) -> np.ndarray:
        counts = np.array([len(feed) for feed in feeds], np.int32)
        tokens = np.array([np.pad(np.int32(feed), (0, (128 if counts.max() > 1 else 1) - len(feed))) for feed in feeds])
        logits, self.caches = _padded_step(self.model, self.caches, table, tokens, counts)
        return np.asarray(logits)


def throughput(model: models.Decoder, text: list[int]) -> dict[str, Any]:
    """24 requests with prompts of 16 to 400 tokens and answers of 8 to 48, through 8 rows of a dense cache."""
    rng, figures, answers = np.random.default_rng(0), {}, []
    jobs = [(text[100 * i :][: rng.integers(16, 400)], int(rng.integers(8, 48))) for i in range(24)]
    for name, kind in (("packed", Engine), ("padded", PaddedEngine)):
        engine = kind(model, paged_caches(model, "dense", 8, 512, num_pages=40))
        for length in (4, 20, 200):  # compiles every size
            answer(engine, text[:length], 2, "warm-up")
        engine.waiting += (requests := [Request(*job) for job in jobs])
        taken = seconds(lambda engine=engine: len(list(engine.run())))
        figures[f"{name}, new tokens/s"] = sum(count for _, count in jobs) / taken
        answers.append([request.output for request in requests])
    return figures | {"of 24 answers, the same": sum(a == b for a, b in zip(*answers))}


def answer(engine: Engine, prompt: list[int], count: int, namespace: str = "") -> list[int]:
    return next(engine.run(Request(prompt, count, namespace))).output


def prefix_hit(model: models.Decoder, text: list[int]) -> dict[str, Any]:
    """Seconds to the first token behind a 2k-token prefix and a 32-token question, and what a hit changes."""
    engine = Engine(model, paged_caches(model, "4bit", 1, 2304, num_pages=18))

    def first_token(namespace: str) -> float:
        return seconds(functools.partial(answer, engine, text[:2048] + text[3000:3032], 1, namespace))

    # The pool holds one such prompt, so each namespace evicts the one before it. The first rounds compile.
    cold, on_device = np.array([(first_token(name), first_token(name)) for name in "abcd"]).T
    from_host = [first_token(name) for name in "abcd"]
    times = {"cold": cold, "from the device": on_device, "from host memory": from_host}
    # A hit that leaves exactly the 16 exact tokens to compute again is the worst case.
    hit, miss = (answer(engine, text[:1040], 32, namespace) for namespace in "de")
    figures = {f"first token, {name}, s": float(np.median(each[1:])) for name, each in times.items()}
    return figures | {"of 32 greedy tokens, same after a hit": int(np.cumprod(np.equal(hit, miss)).sum())}


def long_run() -> dict[str, Any]:
    """It raises if an output is wrong or a page leaks."""
    simulation, figures = Simulation(seed=0), {}
    for served in range(1000, 10_001, 1000):
        outcomes = simulation.run(1000)
        if served in (2000, 10_000) and (statm := Path("/proc/self/statm")).exists():
            pages = int(statm.read_text().split()[1])
            figures[f"resident MiB after {served} requests"] = pages * os.sysconf("SC_PAGE_SIZE") / 2**20
    return figures | {f"{kind} in that run": count for kind, count in outcomes.items()}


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
    figures = long_run() | requests_that_fit() | pool_cost() | packed_step()
    model, tokenizer = models.load(MODEL), models.Tokenizer(MODEL)
    text = tokenizer.encode(held_out_text())
    figures |= throughput(model, text) | prefix_hit(model, text)
    report("serving", [{"what": name, "figure": figure} for name, figure in figures.items()])


if __name__ == "__main__":
    main()

"""How the cost of paged steps grows: with small pages, with layers to compile, and with rows."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jkv
from benchmarks.report import in_turn, report
from benchmarks.steps import Shape, random


def donating(function: Callable, cache: Any, *arguments: Any) -> Callable[[], Any]:
    """A compiled `function(cache, *arguments) -> (result, cache)`, which takes its own output each time."""
    state, arguments = [cache], jax.device_put(arguments)
    compiled = jax.jit(function, donate_argnums=0).lower(cache, *arguments).compile()

    def run() -> Any:
        result, state[0] = compiled(state[0], *arguments)
        return result, state[0]

    run.scratch = compiled.memory_analysis().temp_size_in_bytes
    return run


def page_sizes() -> dict[str, float]:
    """256 rows of 8k, of which one decodes near its end, in pages that lie at random in a pool of 128k tokens."""
    held, qkv = random(0, 8191, 8, 128), [random(1, 1, heads, 128) for heads in (32, 8, 8)]

    def step(cache: jkv.KVCache, table: Any, length: Any, rows: Any, *qkv: Any) -> Any:
        cache = jkv.set_pages(cache, table, length, rows=rows)
        return jkv.attend_packed(cache, *qkv, np.int32([0, len(qkv[0])]), rows=rows)

    runs, row = {}, np.int32([100])
    for preset, size in ((preset, size) for preset in ("dense", "4bit") for size in (1, 128)):
        cache = jkv.init_paged(Shape(1, 8192).spec(preset), 256, num_pages=2**17 // size, page_size=size)
        table = np.random.default_rng(0).permutation(2**17 // size)[None, : 8192 // size].astype(np.int32)
        _, cache = step(cache, table, np.int32([0]), row, held, held, held)
        runs[preset, size] = donating(step, cache, table, np.int32([8191]), row, *qkv)
    times = in_turn(runs, 31)
    for run in runs.values():
        jkv.check(run()[1])
    figures = {f"{preset} step at pages of {size}, ms": 1e3 * taken for (preset, size), taken in times.items()}
    return figures | {f"{name}, pages of 1 over 128": times[name, 1] / times[name, 128] for name in ("dense", "4bit")}


def compiling(layers: int = 30) -> dict[str, float]:
    """Seconds to trace and compile unrolled layers of a paged `4bit` cache with 8 rows."""
    caches = [jax.eval_shape(lambda: jkv.init_paged(Shape(1, 2048).spec("4bit"), 8, num_pages=128))] * layers

    def seconds(function: Callable, *shape: int, **more: Any) -> float:
        def model(caches: list, x: Any, more: dict) -> Any:
            for i, cache in enumerate(caches):
                x, caches[i] = function(cache, x, x[..., :8, :], x[..., 8:16, :], **more)
            return x, caches

        jax.clear_caches()
        x, start = random(0, *shape, 32, 128), time.perf_counter()
        jax.jit(model, donate_argnums=0).lower(caches, x, more).compile()
        return time.perf_counter() - start

    figures = {}
    for each in (32, 4):
        plain = seconds(jkv.attend, 8, each)
        packed = seconds(jkv.attend_packed, 8 * each, query_starts=np.zeros(9, np.int32))
        figures |= {f"compiling attend, {each} tokens a row, s": plain, f"packed over that, {each}": packed / plain}
    return figures


def rows_grow() -> dict[str, float]:
    """The time and the scratch memory of each function at 2,000 rows, over those at 200. Each row has one page."""

    def runs(rows: int) -> dict[str, Any]:
        spec, token = Shape(1, 32, 64, heads=1).spec("4bit"), random(0, rows, 1, 64)
        table, starts = np.arange(2 * rows, dtype=np.int32).reshape(2, rows).T, np.arange(rows + 1, dtype=np.int32)
        lengths, order = np.ones(rows, np.int32), np.arange(rows, dtype=np.int32)[::-1]

        def filled() -> jkv.KVCache:
            empty = jkv.set_pages(jkv.init_paged(spec, rows, num_pages=3 * rows, page_size=16), table)
            return jkv.update(empty, token[:, None], token[:, None])

        def packed(cache: jkv.KVCache, x: Any, starts: Any, rows: Any) -> Any:
            out, cache = jkv.attend_packed(cache, x, x, x, starts, rows=rows)
            return out, jkv.trim(cache, 1)

        def there_and_back(cache: jkv.KVCache, *targets: Any) -> Any:
            return None, functools.reduce(jkv.copy_pages, targets, cache)

        def assign(cache: jkv.KVCache, table: Any, lengths: Any, rows: Any) -> Any:
            return None, jkv.set_pages(cache, table, lengths, rows=rows)

        return {
            "set_pages": donating(assign, filled(), table[order], lengths, order),
            "copy_pages": donating(there_and_back, filled(), order + 2 * rows, table[:, 0]),
            "take": donating(lambda cache, rows: (None, jkv.take(cache, rows)), filled(), order),
            "attend_packed": donating(packed, filled(), token, starts, order),
        }

    few, many, figures = runs(200), runs(2000), {}
    for name in few:
        times = in_turn({"few": few[name], "many": many[name]}, 15)
        jkv.check(many[name]()[1])
        figures[f"{name} at ten times the rows, time"] = times["many"] / times["few"]
        figures[f"{name} at ten times the rows, scratch"] = many[name].scratch / few[name].scratch
    return figures


def main() -> None:
    figures = page_sizes() | rows_grow() | compiling()
    report("paging", [{"what": name, "figure": figure} for name, figure in figures.items()])


if __name__ == "__main__":
    main()

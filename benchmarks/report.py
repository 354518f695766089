"""Timing, and writing results with the machine that gave them."""

import collections
import json
import os
import platform
import random
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from jkv.backends.cpu import library
from jkv.units import table_text

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RESULTS = Path("results")


def machine() -> str:
    device = jax.devices()[0]
    kind = _processor() if device.platform == "cpu" else device.device_kind
    peers = "".join(
        f", {name} {sys.modules[name].__version__}" for name in ("torch", "transformers") if name in sys.modules
    )
    return f"{kind}; jax {jax.__version__}{peers}"


def _processor() -> str:
    return f"{platform.machine()} CPU, {os.cpu_count()} cores, {library.vector_path() or 'no native'} kernel"


def seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(run())
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def in_turn(runs: dict[Any, Callable[[], Any]], rounds: int) -> dict[Any, float]:
    """Each run's median seconds. They take turns, so a change in the machine's load hits all alike.

    A run slows the next one while it frees its memory or its threads spin, so there is a pause, and the order varies.
    """
    for run in runs.values():
        seconds(run)
    rng, times = random.Random(0), collections.defaultdict(list)
    for _ in range(rounds):
        for name in rng.sample(list(runs), len(runs)):
            times[name].append(seconds(runs[name]))
            time.sleep(min(times[name][-1] / 2, 0.1))
    return {name: statistics.median(times[name]) for name in runs}


def report(name: str, rows: list[dict[str, Any]], where: str = "") -> None:
    """Prints a table, and writes it to results/ as text and as JSON."""
    where = where or machine()
    columns = list(dict.fromkeys(column for row in rows for column in row))
    cells = [[f"{x:.4g}" if isinstance(x := row.get(c, "-"), float) else str(x) for c in columns] for row in rows]
    text = f"{name} ({where})\n{table_text([columns, *cells])}\n"
    print(text, flush=True)
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{name}.txt").write_text(text)
    (RESULTS / f"{name}.json").write_text(json.dumps({"machine": where, "rows": rows}, indent=1))

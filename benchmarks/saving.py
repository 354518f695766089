"""Saving and loading beside plain safetensors I/O of the same bytes, through the page cache."""

import functools
import tempfile
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy

import jkv
from benchmarks.report import in_turn, report

LAYERS = 16


def _peak_bytes(run: Callable[[], Any]) -> int:
    """NumPy reports its buffers to tracemalloc. A load's peak includes the caches that it returns."""
    tracemalloc.start()
    jax.block_until_ready(run())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def measure(preset: str, tokens: int, folder: Path) -> dict[str, Any]:
    spec = jkv.CacheSpec(num_kv_heads=8, head_dim=128, retention=jkv.Full(tokens)).with_preset(preset, "bfloat16")
    k = jax.random.normal(jax.random.key(0), (1, tokens, 8, 128), "bfloat16")
    layer = jkv.update(jkv.init(spec, 1), k, -k)
    caches, ours, theirs = (
        [jax.tree.map(jax.numpy.copy, layer) for _ in range(LAYERS)],
        folder / "jkv",
        folder / "plain",
    )
    runs = {"save": functools.partial(jkv.save, ours, caches), "load": functools.partial(jkv.load, ours)}
    runs["save"]()
    np.testing.assert_array_equal(jkv.read(runs["load"]()[0][-1], size=300)[0], jkv.read(layer, size=300)[0])
    runs["plain save"] = functools.partial(safetensors.numpy.save_file, safetensors.numpy.load_file(ours), theirs)
    runs["plain load"] = functools.partial(safetensors.numpy.load_file, theirs)
    row = {"preset": preset, "MB": ours.stat().st_size / 1e6} | {
        f"{name}, s": t for name, t in in_turn(runs, 5).items()
    }
    return row | {f"{name} memory, files": _peak_bytes(runs[name]) / ours.stat().st_size for name in ("save", "load")}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        sizes = [("4bit", 6144), ("4bit", 61440), ("dense", 15360)]
        report("saving", [measure(preset, tokens, Path(folder)) for preset, tokens in sizes])


if __name__ == "__main__":
    main()

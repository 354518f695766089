"""Checks, times and tunes the kernels on this machine's device. It ends within ten minutes and prints one table.

Every job is a process with a deadline, so one that faults or hangs costs its own rows and no more.
Their whole outputs are written to results/.
"""

import argparse
import collections
import functools
import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np

import jkv
from benchmarks import steps
from benchmarks.report import RESULTS, in_turn, machine, report
from benchmarks.steps import HEADLINE, Problem, Shape

Row = dict[str, Any]
_CHECKS_END, _END = 220, 560  # seconds after the start
_ROUNDS, _BURST = 15, 10
_SHORT = Shape(1, 8192)
# Distinct caches in one call, as in a model. One short cache would stay in a GPU's L2, and time only the dispatch.
_SHORT_LAYERS = 16
_TUNINGS = ((1, 4), (2, 2), (2, 6))  # half tiles in a turn of the loop, and thread blocks planned for a multiprocessor
_H100_TARGETS = {
    (Shape(16, 32768), "dense"): "0.8 of the copy",
    (Shape(16, 32768), "8bit"): "1.7x",
    (Shape(16, 32768), "4bit"): "3.3x",
    (_SHORT, "4bit"): "1x",
}


def run(name: str, command: list[str], deadline: float) -> tuple[str, list[str]]:
    """How a job ended, and the lines that it printed."""
    log = RESULTS / f"device {name}.log".replace(" ", "-")
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONUNBUFFERED": "1"}
    with log.open("w") as output:
        job = subprocess.Popen(command, stdout=output, stderr=output, env=environment, start_new_session=True)
    try:
        ending = f"FAILED with status {status}" if (status := job.wait(deadline - time.monotonic())) else "ok"
    except subprocess.TimeoutExpired:
        os.killpg(job.pid, signal.SIGKILL)  # the sanitizer has a child of its own
        job.wait()
        ending = "FAILED: out of time"
    return ending, log.read_text(errors="replace").splitlines()


def checks(platform: str, deadline: float) -> list[Row]:
    def selftest(preset: str) -> list[str]:
        return [sys.executable, "-m", "jkv", "selftest", "--backend", platform, "--dim", "128", "--preset", preset]

    def check(name: str, command: list[str]) -> Row:
        if not shutil.which(command[0]):
            return {"what": name, "result": f"NOT RUN: no {command[0]}"}
        ending, lines = run(name, command, deadline)
        return {"what": name, "result": "; ".join([ending, *lines[-1:]]).replace("========= ", "")[:90]}

    jobs = {f"numerics of {preset}": selftest(preset) for preset in (jkv.PRESETS if platform == "gpu" else HEADLINE)}
    if platform == "gpu":
        for tool, preset in itertools.product(("memcheck", "racecheck"), ("dense", "4bit")):
            sanitizer = ["compute-sanitizer", "--tool", tool, "--kernel-name", "kns=jkv_", "--error-exitcode", "9"]
            jobs[f"{tool} of {preset}"] = sanitizer + selftest(preset)
    # Their time goes into compiling. Only a GPU takes several processes at once.
    with ThreadPoolExecutor(len(jobs) if platform == "gpu" else 1) as pool:
        return list(pool.map(check, jobs, jobs.values()))


def burst(call: Callable[[], Any]) -> Callable[[], Any]:
    """Calls that follow each other with no wait, so that the host's share is hidden behind the device's."""
    return lambda: [call() for _ in range(_BURST)][-1]


def decode_steps(problem: Problem, preset: str, layers: int) -> Callable[[], Any]:
    """One donated call that steps `layers` caches, which grow by a token each time."""
    spec = problem.shape.spec(preset, problem.shape.tokens + _BURST * (_ROUNDS + 3))
    cache, *tokens = problem.filled(jkv.init(spec, problem.shape.batch, backend=jax.default_backend()))
    caches = [cache, *(jax.tree.map(jax.numpy.copy, cache) for _ in range(layers - 1))]
    step = jax.jit(lambda caches, *tokens: [jkv.attend(cache, *tokens) for cache in caches], donate_argnums=0)

    def call() -> Any:
        outs, caches[:] = zip(*step(caches, *tokens))
        return outs

    problem.assert_right(call()[-1], spec)
    return call


def peer_steps(call: functools.partial, layers: int) -> Callable[[], Any]:
    def step(arguments: list[Any]) -> list[Any]:
        return [call.func(*each, **call.keywords) for each in arguments]

    is_jax = isinstance(call.args[0], jax.Array)
    copies = (jax.tree.map(lambda x: x.copy() if is_jax else x.clone(), call.args) for _ in range(layers - 1))
    return functools.partial(jax.jit(step) if is_jax else step, [call.args, *copies])


def timings(shape: Shape, layers: int) -> Iterator[Row]:
    problem, (copy, copied) = Problem(shape), steps.large_copy()
    peers = {name: peer_steps(call, layers) for name, call in problem.peers().items()}
    ours = {preset: decode_steps(problem, preset, layers) for preset in HEADLINE}
    times = in_turn({name: burst(call) for name, call in (ours | peers).items()} | {"copy": burst(copy)}, _ROUNDS)
    bandwidth, best = copied * _BURST / times.pop("copy"), min(times[name] for name in peers)
    for name, taken in times.items():
        seconds, size = taken / _BURST / layers, jkv.plan(shape.spec(name if name in ours else "dense"), shape.batch)
        row = {"what": f"{name} at {shape}", "ms": 1e3 * seconds, "x fastest peer": best / taken}
        row["of the copy"] = size.total_bytes / seconds / bandwidth
        yield row | ({"H100's target": _H100_TARGETS[shape, name]} if (shape, name) in _H100_TARGETS else {})
    yield from shares(f"a 4bit call of {layers} at {shape}", ours["4bit"])


def prefills(tokens: int) -> Iterator[Row]:
    """A whole prompt in one call, beside causal attention that stores nothing."""
    problem, peer = Problem(Shape(1, tokens), tokens), "cudnn" if jax.default_backend() == "gpu" else "xla"
    attention = jax.jit(functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation=peer))
    runs = {name: problem.preset(name) for name in ("dense", "4bit")}
    runs[peer] = functools.partial(attention, problem.q, problem.k, problem.v)
    problem.assert_right(runs[peer](), problem.shape.spec("dense"))
    times = in_turn(runs, _ROUNDS)
    for name, taken in times.items():
        row = {"what": f"{name}, a prefill of {tokens}", "ms": 1e3 * taken, "x fastest peer": times[peer] / taken}
        yield row | ({"H100's target": "0.5x"} if (name, peer) == ("4bit", "cudnn") else {})
    yield from shares(f"a 4bit prefill of {tokens}", runs["4bit"])


def packed_step(shape: Shape, chunk: int) -> Iterator[Row]:
    """Over pages, the last row takes a chunk of its prompt, and the others decode."""
    problem, spec, batch = Problem(shape, chunk), shape.spec("4bit"), shape.batch
    counts, pages = np.int32([1] * (batch - 1) + [chunk]), batch * shape.tokens // 128
    pool = jkv.init_paged(spec, batch, num_pages=pages, backend=jax.default_backend())
    cache, *padded = problem.filled(jkv.set_pages(pool, np.random.default_rng(0).permutation(pages).reshape(batch, -1)))
    tokens = [x[np.nonzero(np.arange(chunk) < counts[:, None])] for x in padded]

    @functools.partial(jax.jit, donate_argnums=0)
    def step(cache: jkv.KVCache, *tokens: Any) -> Any:
        out, cache = jkv.attend_packed(cache, *tokens, np.cumsum([0, *counts], dtype=np.int32))
        return out, jkv.trim(cache, counts)

    def call() -> Any:
        nonlocal cache
        out, cache = step(cache, *tokens)
        return out

    problem.assert_right(jax.numpy.broadcast_to(call()[-chunk:], problem.q.shape), spec, learns=False)
    what = f"a packed 4bit step at {shape}, with a chunk of {chunk}"
    yield {"what": what, "ms": 1e3 * in_turn({what: burst(call)}, _ROUNDS)[what] / _BURST}
    yield from shares("that step", call)


def shares(what: str, call: Callable[[], Any]) -> Iterator[Row]:
    """Each kernel's share of the time that the profiler sees on the device. XLA's own operations count as one."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            jax.block_until_ready(burst(call)())
        (path,) = Path(folder).rglob("*.xplane.pb")
        planes = list(jax.profiler.ProfileData.from_file(str(path)).planes)
    on_device, taken = [plane for plane in planes if plane.name.startswith("/device:")], collections.Counter[str]()
    for line in (line for plane in on_device or planes for line in plane.lines):
        for event in line.events:
            is_operation = line.name == "XLA Ops" or "hlo_op" in dict(event.stats)
            if is_operation and not re.match("while|cond", event.name):  # whose time is that of their contents
                name = re.search("jkv_[a-z]+|ffi_call", event.name)
                taken[name[0] if name else "XLA"] += event.duration_ns
    for name, nanoseconds in taken.most_common():
        yield {"what": f"{name} in {what}", "ms": nanoseconds / 1e6 / _BURST, "share": nanoseconds / taken.total()}


def tunings(shape: Shape) -> Iterator[Row]:
    from jkv.backends.gpu import warps

    problem = Problem(shape)
    for halves, blocks in _TUNINGS:
        jax.clear_caches()
        with mock.patch.multiple(warps, halves_a_turn=lambda _, n=halves: n, blocks_together=lambda _, n=blocks: n):
            taken = in_turn({"step": burst(decode_steps(problem, "4bit", 1))}, _ROUNDS)["step"]
        yield {"what": f"4bit at {shape}, {halves} half tiles, {blocks} blocks", "ms": 1e3 * taken / _BURST}


def _on_a_cpu() -> bool:
    return jax.default_backend() == "cpu"


_JOBS: dict[str, Callable[[], Iterator[Row]]] = {
    "device": lambda: iter([{"platform": jax.default_backend(), "machine": machine()}]),
    "long": lambda: timings(steps.reference_shape(), 1),
    "short": lambda: timings(_SHORT, 1 if _on_a_cpu() else _SHORT_LAYERS),
    "prefill": lambda: prefills(1024 if _on_a_cpu() else 8192),
    "packed": lambda: packed_step(*((Shape(8, 1024), 128) if _on_a_cpu() else (Shape(64, 4096), 512))),
    "tuning": lambda: tunings(steps.reference_shape()),
}


def rows_of(job: str, deadline: float) -> list[Row]:
    ending, lines = run(job, [sys.executable, "-m", "benchmarks.device", "--job", job], deadline)
    rows = [json.loads(line) for line in lines if line.startswith('{"')]
    left_out = [{"what": job, "result": line[:90]} for line in lines if " is left out at " in line]
    return rows + left_out + [{"what": job, "result": ending}] * (ending != "ok")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", choices=list(_JOBS), help=argparse.SUPPRESS)
    if job := parser.parse_args().job:
        for row in _JOBS[job]():
            print(json.dumps(row))
        return
    start = time.monotonic()
    RESULTS.mkdir(exist_ok=True)
    device, *_ = rows_of("device", start + 60)  # this process must not take the device from its jobs
    if "platform" not in device:
        sys.exit(f"JAX did not start: see {RESULTS}/device-device.log")
    rows = checks(device["platform"], start + _CHECKS_END)
    for job in ("long", "short", "prefill", "packed", *["tuning"] * (device["platform"] == "gpu")):
        rows += rows_of(job, start + _END)
    report("device", rows, device["machine"])
    sys.exit(any("FAILED" in row.get("result", "") for row in rows))


if __name__ == "__main__":
    main()

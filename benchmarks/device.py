"""Checks, times and tunes the kernels on this machine's device. It ends within eight minutes and prints one table.

Every job is a process with a deadline, so one that faults or hangs costs its own rows and no more.
Their whole outputs are written to results/.
"""

import argparse
import functools
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import jax

import jkv
from benchmarks import steps
from benchmarks.report import RESULTS, in_turn, machine, report
from benchmarks.steps import HEADLINE, Problem, Shape

Row = dict[str, Any]
_CHECKS_END, _END = 220, 460  # seconds after the start
_ROUNDS, _BURST = 15, 10
_SHORT = Shape(1, 8192)
# Distinct caches in one call, as in a model. One short cache would stay in a GPU's L2, and time only the dispatch.
_SHORT_LAYERS = 16
_TUNINGS = ((2, 5), (4, 3), (6, 2))  # stages of tiles in flight, and thread blocks on a multiprocessor
_H100_TARGETS = {
    (Shape(16, 32768), "dense"): "0.8 of the copy",
    (Shape(16, 32768), "8bit"): "1.7x",
    (Shape(16, 32768), "4bit"): "3x",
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
    spec = problem.shape.spec(preset, problem.shape.tokens + _BURST * (_ROUNDS + 2))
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


def tunings(shape: Shape) -> Iterator[Row]:
    from jkv.backends.gpu import attend

    problem = Problem(shape)
    for stages, blocks in _TUNINGS:
        jax.clear_caches()
        with mock.patch.object(attend, "blocking", return_value=attend.Blocking(8, stages, blocks)):
            taken = in_turn({"step": burst(decode_steps(problem, "4bit", 1))}, _ROUNDS)["step"]
        yield {"what": f"4bit at {shape}, {stages} stages, {blocks} blocks", "ms": 1e3 * taken / _BURST}


def _device() -> Iterator[Row]:
    has_stages = float(getattr(jax.devices()[0], "compute_capability", 0)) >= 9
    yield {"platform": jax.default_backend(), "machine": machine(), "has_stages": has_stages}


_JOBS: dict[str, Callable[[], Iterator[Row]]] = {
    "device": _device,
    "long": lambda: timings(steps.reference_shape(), 1),
    "short": lambda: timings(_SHORT, 1 if jax.default_backend() == "cpu" else _SHORT_LAYERS),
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
    for job in ("long", "short", "tuning")[: 2 + device["has_stages"]]:
        rows += rows_of(job, start + _END)
    report("device", rows, device["machine"])
    sys.exit(any("FAILED" in row.get("result", "") for row in rows))


if __name__ == "__main__":
    main()

"""Run every kernel that this device supports against the reference, for a bug report."""

import argparse
import contextlib
import dataclasses
import functools
import importlib.metadata
import platform
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jkv
from jkv import reference
from jkv.arrays import ceil_div
from jkv.backends.cpu import library
from jkv.cli import common
from jkv.create.first_use import TOLERANCE
from jkv.errors import KVCacheError

_PACKAGES = ("jkv", "jax", "jaxlib", "libtpu", "jax-cuda12-plugin", "jax-cuda13-plugin")
_PREFILL = 136
_TOO_FEW = _PREFILL + 9  # tokens
_LINE = "{:8} {:8} {:>4} {:8} {:>9} {:>10}  {}"


_reference = jax.jit(reference.attention, static_argnames=("spec", "learns"))


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_presets(parser)
    common.add_backend(parser)
    parser.add_argument("--dim", type=common.positive, nargs="+", default=[64, 128])
    parser.add_argument("--tokens", type=int, help="that a row holds (default: 1000, or 300 with --interpret)")


def run(options: argparse.Namespace) -> int:
    common.check_device(options)
    tokens = (300 if options.interpret else 1000) if options.tokens is None else options.tokens
    if tokens <= _TOO_FEW:
        raise KVCacheError(f"--tokens must be more than {_TOO_FEW}", "tokens")
    versions = []
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    print(f"{', '.join(versions)}, Python {platform.python_version()}, {platform.system()} {platform.machine()}")
    mode = "; interpreted, so the times mean nothing" if options.interpret else ""
    devices = f"{jax.device_count()} x {jax.devices()[0].device_kind}"
    print(f"{devices}; batch 2, 2 KV heads, {tokens} tokens, bfloat16{mode}\n")
    if jax.default_backend() == "cpu":
        print(f"{library.status()}\n")
    print(_LINE.format("backend", "preset", "dim", "kernel", "error", "ms", "result"))
    verdicts = []
    with common.execution_mode(options):
        for preset in common.presets(options):
            for dim in options.dim:
                spec = jkv.CacheSpec(num_kv_heads=2, head_dim=dim, retention=jkv.Full(tokens))
                cache = jkv.init(spec.with_preset(preset, "bfloat16"), 2, backend=options.backend, calibration=False)
                for kernel, *figures, verdict in _results(cache):
                    verdicts.append(verdict == "ok")
                    print(_LINE.format(cache.backend, preset, dim, kernel, *figures, verdict), flush=True)
    print(f"\n{sum(verdicts)} passed, {verdicts.count(False)} failed")
    return int(not all(verdicts))


def _results(cache: jkv.KVCache) -> Iterator[tuple[str, str, str, str]]:
    for kernel, function, expected in _checks(cache):
        try:
            actual = np.asarray(function(), np.float64)
            start = time.perf_counter()
            jax.block_until_ready(function())
            milliseconds = 1e3 * (time.perf_counter() - start)
        except Exception as error:  # a kernel that does not compile is a finding, not the end of the report
            yield kernel, "-", "-", f"FAILED: {' '.join(repr(error).split())[:300]}"
            continue
        expected = np.asarray(expected, np.float64)
        relative = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
        yield kernel, f"{relative:.1e}", f"{milliseconds:.2f}", "ok" if relative < TOLERANCE else "FAILED"


def _checks(empty: jkv.KVCache) -> Iterator[tuple[str, Callable[[], Any], Any]]:
    """Each kernel works on codes that XLA wrote, or has its codes read by XLA, so that errors cannot cancel."""
    spec, tokens, rng = empty.spec, empty.spec.retention.span, np.random.default_rng(0)
    q, k, v = (jnp.asarray(rng.normal(size=(2, tokens, heads, spec.head_dim)), "bfloat16") for heads in (8, 2, 2))
    valid = np.arange(tokens) >= np.array([[0], [(tokens - _PREFILL) // 2]])
    plain = jkv.init(spec, 2, backend="xla", calibration=False)
    whole = jkv.update(plain, k, v, valid=valid)

    def moved(cache: jkv.KVCache, like: jkv.KVCache) -> jkv.KVCache:
        return jkv.restore(jkv.to_payload(cache), like=like)[0]

    def contents(cache: jkv.KVCache) -> Any:
        return jnp.stack(jkv.read(cache)[:2])

    yield "write", lambda: contents(moved(jkv.update(empty, k, v, valid=valid), plain)), contents(whole)
    yield "read", functools.partial(contents, moved(whole, empty)), contents(whole)
    expected = _reference(spec, q[:, -_PREFILL:], k, v, valid, learns=False)
    for kernel, count in (("decode", 1), ("verify", 8), ("prefill", _PREFILL)):
        cache = moved(jkv.update(plain, k, v, valid=valid & (np.arange(tokens) < tokens - count)), empty)
        newest = [x[:, -count:] for x in (q, k, v)]
        yield kernel, lambda c=cache, x=newest: jkv.attend(c, *x)[0], expected[:, -count:]  # type: ignore[misc]

    def paged_window() -> Any:
        """It learns, and a step completes the sample of a run that a later one sees as codes."""
        pages = ceil_div(tokens, 128)
        cache = jkv.init_paged(windowed, 2, num_pages=2 * pages, backend=empty.backend)
        cache = jkv.set_pages(cache, np.random.default_rng(0).permutation(2 * pages).reshape(2, pages))
        for piece in (slice(_PREFILL - 1), slice(_PREFILL - 1, _PREFILL), slice(_PREFILL, None)):
            out, cache = jkv.attend(cache, q[:, piece], k[:, piece], v[:, piece], valid=valid[:, piece])
        return out

    windowed = dataclasses.replace(spec, retention=jkv.Window(100, keep=4))
    yield "paged", paged_window, _reference(windowed, q, k, v, valid)[:, _PREFILL:]

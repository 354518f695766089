"""The Pallas kernels may meet a kind of device for the first time on a user's machine, so "auto" tries them out."""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.metadata
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jkv import backends
from jkv.folders import cache_folder
from jkv.operations.attend import attend
from jkv.retention import Window
from jkv.spec import CacheSpec, value_dim_of
from jkv.state.description import allocate, describe
from jkv.state.layout import Layout

# Relative RMS error. bfloat16 alone gives about 0.004, and a wrong kernel about 1.
TOLERANCE = 0.02
# The first row goes round a ring that is long enough to be split, and the second ends within a tile.
_WINDOW, _LENGTHS = Window(1100, keep=2), (1300, 70)


def is_trusted(layout: Layout) -> bool:
    """Whether the back end that "auto" chose agrees with XLA on a tiny case. If not, it warns."""
    if layout.backend not in backends.PALLAS:
        return True
    devices = [jax.local_devices()[0]] if layout.placement is None else list(layout.placement.mesh.devices.flat)
    local = [each for each in devices if each in jax.local_devices()]
    if not local:  # they can be compiled for, but not run on
        return True
    spec = dataclasses.replace(layout.spec, num_kv_heads=2, retention=_WINDOW)
    return _verdict(layout.backend, spec, local[0], len(local) < len(devices))


@functools.cache
def _verdict(backend: str, spec: CacheSpec, device: Any, spans_hosts: bool) -> bool:
    def decide() -> str | None:
        failure = _remembered_failure(backend, spec, device)
        if spans_hosts:
            from jax.experimental import multihost_utils

            if multihost_utils.process_allgather(np.array(failure is not None)).any():
                return failure or "they failed on another host"
        return failure

    # A new thread is outside the caller's trace and mesh.
    with ThreadPoolExecutor(1) as pool:
        failure = pool.submit(decide).result()
    if failure:
        warnings.warn(
            f'jkv\'s "{backend}" kernels failed their first check, so "auto" takes XLA, which is slower: {failure}. '
            f"Please report this, with the output of `jkv selftest --backend {backend}`, for {_case(spec, device)}.",
            stacklevel=5,
        )
    return not failure


def _case(spec: CacheSpec, device: Any) -> str:
    try:
        version = importlib.metadata.version("jkv")
    except importlib.metadata.PackageNotFoundError:
        version = "from a clone"
    runtime = " ".join(device.client.platform_version.split())
    return f"{device.device_kind} ({runtime}), jax {jax.__version__}, jkv {version}, {spec}"


def _remembered_failure(backend: str, spec: CacheSpec, device: Any) -> str | None:
    """Only a success outlasts the process, since a failure may be a passing lack of memory."""
    source = b"".join(path.read_bytes() for path in sorted(Path(backends.__file__).parent.rglob("*.py")))
    passed = (
        cache_folder() / "checked" / hashlib.sha256(f"{backend} {_case(spec, device)}".encode() + source).hexdigest()
    )
    with contextlib.suppress(OSError):
        if passed.exists():
            return None
    if (failure := _failure(backend, spec, device)) is None:
        with contextlib.suppress(OSError):
            passed.parent.mkdir(parents=True, exist_ok=True)
            passed.touch()
    return failure


def _failure(backend: str, spec: CacheSpec, device: Any) -> str | None:
    dims = ((8, spec.head_dim), (2, spec.head_dim), (2, value_dim_of(spec)))[: 3 - spec.latent]
    rng, prompt = np.random.default_rng(0), np.arange(max(_LENGTHS)) < np.c_[list(_LENGTHS)]
    masks = [prompt, *[np.ones((len(prompt), 1), bool)] * 2]
    calls = [[rng.standard_normal((*valid.shape, *each), np.float32) for each in dims] for valid in masks]

    def outputs(name: str) -> list[np.ndarray]:
        cache, results = allocate(describe(backends.layout_for(spec, name, None, 0), len(prompt))), []
        for tokens, valid in zip(calls, masks):
            out, cache = jax.jit(attend)(cache, *tokens, valid=valid)
            results.append(np.asarray(out))
        return results

    with jax.default_device(device):
        expected = outputs("xla")
        try:
            actual = outputs(backend)
        except Exception as error:  # a compiler may raise anything
            return " ".join(repr(error).split())[:300]
    error_size = np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(actual, expected)])
    return None if error_size < TOLERANCE else f"they differ from XLA by {error_size:.0%}"

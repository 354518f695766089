"""The Pallas kernels may meet a kind of device for the first time on a user's machine, so "auto" tries them out.

A bad kernel can end or hang its process. So the trial runs in a child process, or, where a device belongs to one
process, behind a marker that outlasts a crash.
"""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.metadata
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cloudpickle
import filelock
import jax
import jax.numpy as jnp
import numpy as np

from jkv import backends
from jkv.arrays import ceil_div
from jkv.cache.kvcache import KVCache
from jkv.cache.layers import assign_to_layers
from jkv.cache.layout import Layout
from jkv.cache.leaves import abstract_cache, allocate
from jkv.cache.record import Part
from jkv.calibration.given import QUERY_AXES, Calibration
from jkv.create.hosts import shared_failure
from jkv.folders import cache_folder
from jkv.spec.format import decode, encode
from jkv.spec.layer import value_dim_of
from jkv.spec.retention import Window
from jkv.step.attend import attend
from jkv.step.packed import attend_packed
from jkv.step.read import read

# Relative RMS error. bfloat16 alone gives about 0.004, and a wrong kernel about 1.
TOLERANCE = 0.02
# The first row goes round a ring that is longer than a TPU's block of 2,048 tokens, and the second ends within a tile.
# The third completes a run's sample in the second decode step, and reads those codes in the packed one.
_WINDOW, _LENGTHS, _STEPS = Window(2400, keep=2), (2600, 330, 134), 2
_PACKED = (1, 3, 40)  # tokens of each row
_TIMEOUT = 300  # seconds, nearly all for compiling
_ONE_PROCESS_PLATFORMS = ("tpu",)
_CHILD = "import pickle, sys; pickle.load(sys.stdin.buffer)()"
_AGREED = "the kernels agree with XLA"


def is_trusted(layout: Layout) -> bool:
    """Whether the kernels that "auto" chose agree with XLA on a small case. If not, it warns."""
    devices = [jax.local_devices()[0]] if layout.placement is None else list(layout.placement.mesh.devices.flat)
    local = [each for each in devices if each in jax.local_devices()]
    if not local:  # they can be compiled for, but not run on
        return True
    spec = dataclasses.replace(layout.spec, num_kv_heads=2, retention=_WINDOW)
    hosts = layout.placement and tuple(sorted({each.process_index for each in devices}))
    return _verdict(backends.layout_for(spec, layout.backend, None, layout.page_size), local[0], hosts)


@functools.cache
def _verdict(layout: Layout, device: Any, hosts: tuple[int, ...] | None) -> bool:
    def check() -> str | None:
        try:
            return _remembered_failure(layout, device)
        except Exception as error:  # tracing and pickling run a user's encoding, which may raise anything
            return _brief(repr(error))

    # A new thread is outside the caller's trace and mesh.
    with ThreadPoolExecutor(1) as pool:
        failure = pool.submit(
            shared_failure, f"{layout.backend} {layout.spec} {layout.page_size}", check, hosts
        ).result()
    if failure:
        backends.warn_once(
            layout.backend,
            f'its kernels failed their first check: {failure}. backend="{layout.backend}" takes them unchecked, and '
            f"JKV_BACKEND=xla skips them. Please report this, with the output of `jkv selftest --backend "
            f"{layout.backend}`, for {_case(layout, device)}.",
        )
    return not failure


def _remembered_failure(layout: Layout, device: Any) -> str | None:
    """A failure that returns is not remembered, since it may be a passing lack of memory."""
    passed = cache_folder() / "checked" / _fingerprint(layout, device)
    if os.path.exists(passed):
        return None
    if device.platform in _ONE_PROCESS_PLATFORMS:
        return _failure_behind_marker(layout, device, passed)
    if (failure := _failure_in_child(layout, device)) is None:
        with contextlib.suppress(OSError):
            passed.parent.mkdir(parents=True, exist_ok=True)
            passed.touch()
    return failure


def _case(layout: Layout, device: Any) -> str:
    try:
        version = importlib.metadata.version("jkv")
    except importlib.metadata.PackageNotFoundError:
        version = "from a clone"
    runtime = " ".join(device.client.platform_version.split())
    pages = f", pages of {layout.page_size}" if layout.page_size else ""
    return f"{device.device_kind} ({runtime}), jax {jax.__version__}, jkv {version}, {layout.spec}{pages}"


def _fingerprint(layout: Layout, device: Any) -> str:
    """Of the case, and of all the code that the kernels trace."""
    facts = [layout.backend, _case(layout, device), *map(_as_traced, _users_parts(layout))]
    source = [path.read_bytes() for path in sorted(Path(backends.__file__).parents[1].rglob("*.py"))]
    return hashlib.sha256(b"".join([repr(facts).encode(), *source])).hexdigest()


def _users_parts(layout: Layout) -> list[Part]:
    """Those whose encoding is not jkv's own."""
    return [part for part in layout.record.parts if not type(part.format.encoding).__module__.startswith("jkv.")]


def _as_traced(part: Part) -> str:
    """All that a kernel learns from an encoding, which may have no source file, or call into others."""
    format, own, dtype = part.format, part.format.encoding, part.format.dtype

    def roundtrip(x: Any) -> Any:
        return decode(format, encode(format, x, [x] * (1 + QUERY_AXES) * own.rotated, in_kernel=True))

    traced = jax.make_jaxpr(roundtrip)(jax.ShapeDtypeStruct((8, part.dim), np.float32))
    facts = own.signed, own.levels_fit_bfloat16, own.code_bits(dtype), own.native_dtype(dtype)
    return f"{traced} {[np.asarray(x).tolist() for x in traced.consts]} {own.rotated} {facts}"


def _failure_behind_marker(layout: Layout, device: Any, passed: Path) -> str | None:
    """A lock ends with its process. So whoever holds it and finds its host's marker knows that a trial died.

    A shared home may have no locks between hosts, so another host's marker counts only once it is old.
    """
    marker = passed.with_suffix(f".{socket.gethostname()}.started")
    try:
        passed.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(passed.with_suffix(".lock"), timeout=_TIMEOUT):
            if passed.exists():  # in the process that held the lock
                return None
            for each in passed.parent.glob(f"{passed.name}.*.started"):
                with contextlib.suppress(FileNotFoundError):
                    if each == marker or time.time() - each.stat().st_mtime > _TIMEOUT:
                        return f"an earlier process crashed or was killed during it; delete {each} to try again"
            marker.touch()
            if (failure := _failure(layout, device)) is None:
                passed.touch()
            marker.unlink(missing_ok=True)
            return failure
    except filelock.Timeout:
        return f"another process has been at it for {_TIMEOUT} seconds"
    except OSError as error:
        return f"it needs a folder to record a crash in, so set XDG_CACHE_HOME to a writable one ({error})"


def _failure_in_child(layout: Layout, device: Any) -> str | None:
    """The child is a bare interpreter, so it neither runs the user's script nor joins a distributed run."""
    settings = {"jax_platforms": jax.config.jax_platforms, "jax_cuda_visible_devices": str(device.local_hardware_id)}
    trial = functools.partial(_child, functools.partial(_failure, layout), device.platform, settings)
    variables = {
        "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "JKV_BACKEND": "xla",  # so that nothing which it imports starts another trial
    }
    try:
        command, given = [sys.executable, "-P", "-c", _CHILD], _pickled(trial, layout)
        child = subprocess.run(command, input=given, env=os.environ | variables, capture_output=True, timeout=_TIMEOUT)
    except subprocess.TimeoutExpired:
        return f"they did not finish in {_TIMEOUT} seconds"
    said, complaint = (x.decode(errors="replace").strip().rpartition("\n")[2] for x in (child.stdout, child.stderr))
    if child.returncode or not said:
        end = signal.strsignal(-child.returncode) if child.returncode < 0 else f"status {child.returncode}"
        return _brief(f"their process ended ({end}) {complaint}")
    return None if said == _AGREED else said


def _pickled(trial: Any, layout: Layout) -> bytes:
    """A user's encoding goes by value, since to import its module would run whatever else is in there."""
    kinds = [kind for part in _users_parts(layout) for kind in type(part.format.encoding).__mro__]
    names = {kind.__module__ for kind in kinds if hasattr(kind, "encode") and not kind.__module__.startswith("jkv.")}
    with contextlib.ExitStack() as stack:
        for name in (names & sys.modules.keys()) - cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(sys.modules[name])
            stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        return cloudpickle.dumps(trial)


def _child(failure_on: Any, platform: str, settings: dict[str, Any]) -> None:
    signal.alarm(_TIMEOUT)  # a hung kernel must not outlive a parent that was killed
    for name, value in settings.items():
        jax.config.update(name, value)
    print(f"\n{failure_on(jax.local_devices(backend=platform)[0]) or _AGREED}")


def _failure(layout: Layout, device: Any) -> str | None:
    """The trial itself. Rows are compared one by one, since a long row's outputs are small beside a short one's."""
    try:
        with jax.default_device(device), jax.enable_x64(False):
            expected = _results(backends.layout_for(layout.spec, "xla", None, layout.page_size))
            actual = _results(layout)
    except Exception as error:  # a compiler may raise anything
        return _brief(repr(error))
    error_size = np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(actual, expected)])
    return None if error_size < TOLERANCE else f"they differ from XLA by {error_size:.0%}"


def _results(layout: Layout) -> list[np.ndarray]:
    """Each row of a prefill, some decode steps, a packed step and a read."""
    spec, rng = layout.spec, np.random.default_rng(0)
    dims = ((8, spec.head_dim), (2, spec.head_dim), (2, value_dim_of(spec)))[: 3 - spec.latent]
    cache = jax.jit(lambda: _empty(layout, rng))()
    results: list[Any] = []
    for valid in (np.arange(max(_LENGTHS)) < np.c_[list(_LENGTHS)], *[np.ones((len(_LENGTHS), 1), bool)] * _STEPS):
        tokens = [rng.standard_normal((*valid.shape, *each), np.float32) for each in dims]
        out, cache = jax.jit(attend)(cache, *tokens, valid=valid)
        results.append(np.asarray(out))  # at once, since an interpreter can block beside other work
    starts = np.cumsum([0, *_PACKED[: len(_LENGTHS)]], dtype=np.int32)
    q, k, *v = (rng.standard_normal((starts[-1], *each), np.float32) for each in dims)
    out, cache = jax.jit(attend_packed)(cache, q, k, v[0] if v else None, starts)
    results.append(np.split(np.asarray(out), starts[1:-1]))
    return [np.asarray(row, np.float32) for result in (*results, *map(np.asarray, read(cache)[:2])) for row in result]


def _empty(layout: Layout, rng: np.random.Generator) -> KVCache:
    """With a calibration that is not neutral, and with any pages out of order."""
    batch, width = len(_LENGTHS), layout.page_size and ceil_div(max(_LENGTHS) + _STEPS + max(_PACKED), layout.page_size)
    mean, scale, query_mean, *axes = jnp.float32(rng.normal(0, 0.3, (3 + QUERY_AXES, 2, layout.spec.head_dim)))
    calibration = Calibration(mean, jnp.exp(scale), query_mean, tuple(axes))
    is_rotated = layout.spec.key_format.encoding.rotated
    cache = allocate(abstract_cache(layout, batch, batch * width, width), calibration if is_rotated else None)
    if not width:
        return cache
    return assign_to_layers([cache], jnp.int32(rng.permutation(batch * width).reshape(batch, -1)), cache.lengths)[0][0]


def _brief(text: str) -> str:
    return " ".join(text.split())[:300]

import contextlib
import importlib.util
import json
import os
import socket
import subprocess
import sys
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jkv

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests/data"
HAS_GPU_KERNELS = jax.__version_info__ >= (0, 11, 2)
COLLECTIVES = "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"


def slow(*values):
    """A case that only CI runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def pair(keys, values, dtype="float32"):
    return {"key_format": jkv.Format(dtype, keys), "value_format": jkv.Format(dtype, values)}


def make_spec(retention, preset="dense", dtype="float32", heads=1, dim=64, **fields):
    spec = jkv.CacheSpec(num_kv_heads=heads, head_dim=dim, retention=retention).with_preset(preset, dtype)
    return jkv.CacheSpec(**vars(spec) | fields)


FORMAT_NAMES = [*jkv.PRESETS, "affine4", "affine8"]


def spec_named(name, retention, dtype, **fields):
    """A preset, or `Affine` at some bits."""
    if name in jkv.PRESETS:
        return make_spec(retention, name, dtype, **fields)
    keys, values = (jkv.Format(dtype, jkv.Affine(int(name[-1]), group)) for group in (64, 32))
    return make_spec(retention, key_format=keys, value_format=values, **fields)


def random_qkv(rng, spec, batch, tokens, group=2):
    heads, dim = spec.num_kv_heads, spec.head_dim
    shapes = (heads * group, dim), (heads, dim), (heads, spec.value_dim or dim)
    return [rng.normal(size=(batch, tokens, *shape)).astype(np.float32) for shape in shapes[: 3 - spec.latent]]


def random_calibration(rng, spec):
    shape = (spec.num_kv_heads, spec.head_dim)
    arrays = rng.normal(size=shape) / 2, rng.uniform(0.7, 1.4, shape), rng.normal(size=shape) / 2
    return jkv.Calibration(*map(jnp.float32, arrays), tuple(jnp.float32(rng.normal(size=(2, *shape)) / 2)))


def numbered(*rows, dim=64):
    """Zero queries and keys, and values that equal the given numbers: attention gives their mean."""
    values = np.broadcast_to(np.float32(rows)[..., None, None], (len(rows), len(rows[0]), 1, dim))
    return np.zeros_like(values), np.zeros_like(values), values


def means(out):
    return np.asarray(out, np.float64).mean((2, 3))


def held(cache):
    """The numbers that `numbered` wrote, as each row's newest token sees them."""
    _, values, positions = jkv.read(cache)
    return [np.rint(row[p >= 0]).tolist() for row, p in zip(means(values), np.asarray(positions))]


def tolerance(spec):
    return {"float32": 2e-4, "float16": 4e-3, "bfloat16": 3e-2}[
        max((spec.key_format.dtype, spec.value_format.dtype), key=lambda t: float(jnp.finfo(t).eps)).name
    ]


def assert_close(actual, expected, spec, tipped=0.0):
    """`tipped` is the share of vectors that may be off by a code's own error, since a rounding may tip either way."""
    actual, expected = np.asarray(actual).astype(np.float64), np.asarray(expected).astype(np.float64)
    assert actual.shape == expected.shape
    errors = (np.abs(actual - expected) / (1 + np.abs(expected))).max(-1, initial=0)
    lossy = [each for each in (spec.key_format, spec.value_format) if type(each.encoding) is not jkv.Dense]
    of_codes = max((each.encoding.relative_error(each.dtype) for each in lossy), default=0)
    assert errors.max(initial=0) <= tolerance(spec) + 3 * of_codes
    assert (errors > tolerance(spec)).sum() <= tipped * errors.size, errors.max()


def assert_reads_like(cache, model, tipped=0.01):
    keys, values, positions = map(np.asarray, jkv.read(cache))
    assert cache.lengths.tolist() == model.lengths
    for b in range(len(positions)):
        expected_keys, expected_values, seen = model.read(b)
        n = len(seen)
        assert positions[b].tolist() == seen + [-1] * (positions.shape[1] - n)
        assert not keys[b, n:].any() and not values[b, n:].any()
        if n:
            assert_close(keys[b, :n], expected_keys, cache.spec, tipped)
            assert_close(values[b, :n], expected_values, cache.spec, tipped)


def assert_same(first, second):
    """Bit for bit."""
    for a, b in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        assert a.dtype == b.dtype and a.shape == b.shape
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes()


def refused(match, field=None):
    return pytest.raises(jkv.KVCacheError, match=match, check=lambda error: field in (None, error.field))


def needs(available, what):
    """Skips without `what`, except where JKV_REQUIRE is set, as CI does."""
    if not available:
        (pytest.fail if os.environ.get("JKV_REQUIRE") else pytest.skip)(f"needs {what}")


def peer(name):
    needs(importlib.util.find_spec(name), name)
    return importlib.import_module(name)


@contextlib.contextmanager
def compilations():
    """A list of the traces and compilations that happen within the block."""
    events = []

    def listen(event, *_, **details):
        if event.endswith(("jaxpr_trace_duration", "backend_compile_duration")):
            events.append((event.rpartition("/")[2], details.get("fun_name")))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def run_hosts(module, count, devices, *arguments):
    """As processes on loopback. Each gets the address, the arguments and its index."""
    variables = os.environ | {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": f"--xla_force_host_platform_device_count={devices}"}
    command = [sys.executable, "-m", module, free_address(), *arguments]
    workers = [subprocess.Popen([*command, str(i)], cwd=ROOT, env=variables) for i in range(count)]
    try:
        assert [worker.wait(240) for worker in workers] == [0] * count
    finally:
        for worker in workers:
            worker.kill()


def split_safetensors(payload):
    """The metadata, and each tensor as a dict of its dtype, shape and data."""
    start = 8 + int.from_bytes(payload[:8], "little")
    header = json.loads(payload[8:start])
    metadata = header.pop("__metadata__")
    return metadata, {name: t | {"data": payload[start:][slice(*t.pop("data_offsets"))]} for name, t in header.items()}


def join_safetensors(metadata, tensors):
    header, data = {"__metadata__": metadata}, b""
    for name, tensor in tensors.items():
        offsets = [len(data), len(data := data + tensor["data"])]
        header[name] = {"dtype": tensor["dtype"], "shape": tensor["shape"], "data_offsets": offsets}
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def sealed(metadata, tensors):
    """A jkv payload whose checksums are right again."""
    tensors = {name: tensor for name, tensor in sorted(tensors.items()) if name != "checksums"}
    sums = [zlib.crc32(x) for x in (metadata.get("description", "").encode(), *(t["data"] for t in tensors.values()))]
    checksums = {"dtype": "U32", "shape": [len(sums)], "data": np.array(sums, np.uint32).tobytes()}
    return join_safetensors(metadata, tensors | {"checksums": checksums})

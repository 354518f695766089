import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jkv

HAS_GPU_KERNELS = jax.__version_info__ >= (0, 11, 2)


def make_spec(retention, preset="dense", dtype="float32", heads=1, dim=64, **fields):
    spec = jkv.CacheSpec(num_kv_heads=heads, head_dim=dim, retention=retention).with_preset(preset, dtype)
    return jkv.CacheSpec(**vars(spec) | fields)


def random_qkv(rng, spec, batch, tokens, group=2):
    heads, dim = spec.num_kv_heads, spec.head_dim
    shapes = (heads * group, dim), (heads, dim), (heads, spec.value_dim or dim)
    return [rng.normal(size=(batch, tokens, *shape)).astype(np.float32) for shape in shapes]


def random_calibration(rng, spec):
    shape = (spec.num_kv_heads, spec.head_dim)
    arrays = rng.normal(size=shape) / 2, rng.uniform(0.7, 1.4, shape), rng.normal(size=shape) / 2
    return jkv.Calibration(*map(jnp.float32, arrays))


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


def assert_close(actual, expected, spec, flips=0.0):
    """`flips` is the share of vectors allowed to be further off: a rounding may tip a code over."""
    actual, expected = np.asarray(actual).astype(np.float64), np.asarray(expected).astype(np.float64)
    assert actual.shape == expected.shape
    errors = (np.abs(actual - expected) / (1 + np.abs(expected))).max(-1, initial=0)
    assert np.isfinite(errors).all()
    assert (errors > tolerance(spec)).mean() <= flips if errors.size else True, errors.max()


def assert_reads_like(cache, model):
    keys, values, positions = map(np.asarray, jkv.read(cache))
    assert cache.lengths.tolist() == model.lengths
    for b in range(len(positions)):
        expected_keys, expected_values, seen = model.read(b)
        n = len(seen)
        assert positions[b].tolist() == seen + [-1] * (positions.shape[1] - n)
        assert not keys[b, n:].any() and not values[b, n:].any()
        if n:
            assert_close(keys[b, :n], expected_keys, cache.spec, flips=0.01)
            assert_close(values[b, :n], expected_values, cache.spec, flips=0.01)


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

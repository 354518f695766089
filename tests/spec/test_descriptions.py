import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

import jkv
from tests.support import make_spec, refused


def test_the_default_is_dense_float32():
    cache = jkv.init(jkv.CacheSpec(num_kv_heads=2, head_dim=64, retention=jkv.Full(256)), 1)
    assert cache.key_format == cache.value_format == jkv.Format(jnp.float32, jkv.Dense(4))
    assert cache.key_bytes_per_element == cache.value_bytes_per_element == 4.0
    assert "\n" not in repr(cache)


@pytest.mark.parametrize(
    ("encoding", "width"),
    [
        (jkv.Dense(), 2),
        (jkv.Fp8(), 1 + 2 / 128),
        (jkv.RotatedInt(4), 0.5 + 2 / 128),
        (jkv.RotatedInt(3), 3 / 8 + 2 / 128),
        (jkv.TurboQuantPolar(2), 0.25 + 2 / 128),
        (jkv.Affine(5, 32), 5 / 8 + 4 / 32),
    ],
)
def test_a_ring_stores_the_width_that_it_declares(encoding, width):
    format = jkv.Format("bfloat16", encoding)
    cache = jkv.init(make_spec(jkv.Window(4096), dim=128, key_format=format, value_format=format), 2)
    assert cache.key_format.dtype == jnp.bfloat16 and cache.key_bytes_per_element == width
    means = 2 * 33 * 128 * 2 * isinstance(encoding, jkv.RotatedInt)
    assert 0 <= cache.nbytes - 2 * 2 * 4096 * 128 * width - means < 15500  # a row has counters, calibration and noise


@pytest.mark.parametrize("dim", [64, 128])
def test_4bit_is_under_a_3_55th_of_bfloat16(dim):
    dense, packed = (jkv.init(make_spec(jkv.Full(4096), p, "bfloat16", 2, dim), 1) for p in ("dense", "4bit"))
    assert packed.nbytes < dense.nbytes / 3.55


def test_spellings_give_equal_specs():
    plain = jkv.CacheSpec(num_kv_heads=2, head_dim=64, retention=jkv.Window(8, 1)).with_preset("4bit", jnp.float16)
    window = jkv.Window(np.int64(8), np.uint8(1))
    other = jkv.CacheSpec(num_kv_heads=np.int32(2), head_dim=64, value_dim=64, retention=window)
    assert {plain, other.with_preset("4bit", "float16"), plain.with_preset("4bit")} == {plain}
    assert plain.with_preset("8bit").exact is None


def test_presets_keep_their_meaning():
    rotated, exact = jkv.RotatedInt, jkv.Exact(1, 16)
    assert dict(jkv.PRESETS) == {
        "dense": (jkv.Dense(), jkv.Dense(), None),
        "fp8": (jkv.Fp8(), jkv.Fp8(), None),
        "8bit": (rotated(8), rotated(8), None),
        "k8v4": (rotated(8), rotated(4), exact),
        "4bit": (rotated(4), rotated(4), exact),
        "3bit": (rotated(3), rotated(3), exact),
        "turbo4": (jkv.TurboQuantPolar(4), jkv.TurboQuantPolar(4), None),
    }


SPEC = make_spec(jkv.Full(8), dim=96)


@pytest.mark.parametrize(
    ("build", "field", "message"),
    [
        (lambda: jkv.Format("bfloat16", jkv.Dense(4)), "nbytes", "2 bytes wide"),
        (lambda: jkv.Format("int8"), "dtype", "int8"),
        (lambda: jkv.Format("half-ish"), "dtype", "half-ish"),
        (lambda: jkv.Format("float32", jkv.Fp8), "encoding", "an encoding"),
        (lambda: jkv.RotatedInt(7), "bits", "2, 3, 4, 5, 6, 8"),
        (lambda: jkv.Affine(4, 48), "group_size", "32, 64, 128"),
        (lambda: jkv.Full(0), "capacity", "got 0"),
        (lambda: jkv.Window(4.0), "size", "integer"),
        (lambda: jkv.Exact(True), "first", "integer"),
        (lambda: SPEC.with_preset("5bit"), "preset", "dense, fp8"),
        (lambda: dataclasses.replace(SPEC, retention=8), "retention", "Full"),
        (lambda: dataclasses.replace(SPEC, rollback=-1), "rollback", "-1"),
        (
            lambda: make_spec(jkv.Full(8), dim=96, key_format=jkv.Format("float16", jkv.Affine(4))),
            "group_size",
            "64.*96.*32",
        ),
        (lambda: jkv.init(SPEC, 0), "batch_size", "got 0"),
        (lambda: jkv.init(SPEC, 1, backend="cuda"), "backend", "auto, xla, cpu, tpu, gpu"),
    ],
)
def test_an_invalid_description_cannot_be_built(build, field, message):
    with refused(message, field):
        build()

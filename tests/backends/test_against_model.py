"""Every back end against the float64 model."""

import dataclasses

import jax
import numpy as np
import pytest

import jkv
from jkv.backends import PALLAS
from tests.model import Model
from tests.support import (
    FORMAT_NAMES,
    assert_close,
    assert_reads_like,
    make_spec,
    pair,
    random_calibration,
    random_qkv,
    slow,
    spec_named,
)

BATCH = 3
KINDS = ["update", "attend", "decode", "trim", "attend", "decode", "rows", "trim", "reset"]


def random_session(spec, backend, seed, long, steps):
    """Random operations, of a few shapes so that they share compilations."""
    rng = np.random.default_rng(seed)
    calibration = random_calibration(rng, spec) if seed % 2 else None
    cache, model = jkv.init(spec, BATCH, backend=backend, calibration=calibration), Model(spec, BATCH, calibration)
    is_full, reached = isinstance(spec.retention, jkv.Full), np.zeros(BATCH, int)
    kinds = ["update", *rng.permutation(np.resize(KINDS, steps))]
    for kind in kinds:
        lengths = np.array(model.lengths)
        if kind in ("update", "attend", "decode"):
            q, k, v = random_qkv(rng, spec, BATCH, {"update": long, "attend": 5, "decode": 1}[kind])
            valid = rng.random(q.shape[:2]) < rng.choice([0.3, 0.9, 1], (BATCH, 1))
            if is_full:
                valid &= valid.cumsum(1) <= spec.retention.capacity - lengths[:, None]
            q, k, v = (np.where(valid[..., None, None], x, np.nan) for x in (q, k, v))
            if kind == "update":
                cache = jkv.update(cache, k, v, valid=valid)
                model.update(k, v, valid)
            else:
                out, cache = jkv.attend(cache, q, k, v, valid=valid)
                assert_close(out, model.attend(q, k, v, valid), spec, tipped=0.02)
        elif kind == "trim":
            most = (
                lengths if is_full and rng.random() < 0.3 else np.minimum(lengths, spec.rollback - (reached - lengths))
            )
            n = rng.integers(0, np.maximum(most, 0) + 1)
            cache = jkv.trim(cache, n)
            model.trim(n)
        elif kind == "rows":
            rows, (source, target) = rng.integers(0, BATCH, BATCH), rng.integers(0, BATCH, 2)
            cache = jkv.insert(jkv.take(cache, rows), target, jkv.take(cache, [source]))
            rows[target] = source
            model.take(rows)
            reached = reached[rows]
        else:
            mask = rng.random(BATCH) < 0.3
            cache = jkv.reset(cache, mask)
            model.reset(mask)
            reached[mask] = 0
        reached = np.maximum(reached, model.lengths)
    assert_reads_like(cache, model)


@pytest.mark.parametrize(
    "spec",
    [
        make_spec(jkv.Full(400), "4bit", heads=2, rollback=3),
        make_spec(jkv.Window(100, keep=3), "dense", "float16", rollback=4),
        slow(make_spec(jkv.Chunked(140), "k8v4", "bfloat16", value_dim=128, rollback=2)),
    ],
    ids=["full", "window", "chunked"],
)
def test_random_operations(spec, backend):
    for seed in range(1 if backend in PALLAS else 3):  # the interpreters are slow
        random_session(spec, backend, seed, long=150, steps=18)


@pytest.mark.parametrize(
    "spec",
    [
        make_spec(jkv.Full(40), dim=7, value_dim=5, exact=jkv.Exact(2, 3), **pair(jkv.RotatedInt(2), jkv.Fp8())),
        make_spec(jkv.Window(3, keep=9), dim=32, rollback=2, **pair(jkv.Affine(3, 32), jkv.TurboQuantPolar(8))),
        make_spec(jkv.Window(4), "3bit", dim=80, rollback=5),
        make_spec(jkv.Full(40), "4bit", dim=32, **pair(jkv.RotatedInt(5), jkv.RotatedInt(6), "float16")),
        make_spec(jkv.Window(1), dim=96, exact=jkv.Exact(0, 2), **pair(jkv.Dense(), jkv.Affine(6, 32), "float16")),
        make_spec(
            jkv.Chunked(6), dim=192, rollback=3, exact=jkv.Exact(8, 0), **pair(jkv.TurboQuantPolar(3), jkv.Dense())
        ),
        make_spec(jkv.Chunked(20), dim=256, rollback=1, **pair(jkv.Affine(5, 128), jkv.Affine(2), "bfloat16")),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["xla", "auto"])
@pytest.mark.slow
def test_random_operations_on_odd_specs(spec, name):
    for seed in range(3):
        random_session(spec, name, seed + 3 * (name == "auto"), long=13, steps=30)


FORMATS = [(name, dim) for name in FORMAT_NAMES for dim in (64, 128)] + [("4bit", 80), ("8bit", 96), ("dense", 96)]


QUICK = [("dense", 128), ("4bit", 128)]


@pytest.mark.parametrize(
    ("name", "dim"), [pytest.param(*case, marks=[pytest.mark.everywhere] * (case in QUICK)) for case in FORMATS]
)
@pytest.mark.usefixtures("unrated")
def test_every_preset(name, dim, backend):
    """Decoding in bfloat16 at one dim, and chunks in float32 at the others: the kernels differ for each."""
    dtype, size = ("bfloat16", 1) if dim == 128 else ("float32", 8)
    spec = spec_named(name, jkv.Full(40), dtype, dim=dim)
    spec = dataclasses.replace(spec, exact=spec.exact and jkv.Exact(1, 2 * size))
    rng, model = np.random.default_rng(0), Model(spec, 1, False)
    cache = jkv.init(spec, 1, backend=backend, calibration=False)
    for _ in range(5):
        tokens = random_qkv(rng, spec, 1, size, group=3)
        out, cache = jkv.attend(cache, *tokens)
        assert_close(out, model.attend(*tokens), spec)
    assert_reads_like(cache, model)


@pytest.mark.usefixtures("unrated")
def test_long_rows_with_every_option(backend):
    """Long enough for several blocks and splits, with one row empty."""
    spec, rng = make_spec(jkv.Full(2300), "4bit", heads=2), np.random.default_rng(0)
    calibration = random_calibration(rng, spec)
    _, k, v = random_qkv(rng, spec, 3, 2200)
    valid, model = np.arange(2200) < np.array([[2200], [0], [300]]), Model(spec, 3, calibration)
    written = jkv.update(jkv.init(spec, 3, calibration=calibration), k, v, valid=valid)
    model.update(k, v, valid)
    cache, _ = jkv.restore(jkv.to_payload(written), backend=backend)
    tokens, options = random_qkv(rng, spec, 3, 1), {"scale": 0.4, "softcap": 6.0, "sinks": rng.normal(size=4) + 3}
    # Among so many keys some code tips, but each has a small weight.
    np.testing.assert_allclose(jkv.attend(cache, *tokens, **options)[0], model.attend(*tokens, **options), atol=4e-3)


@pytest.mark.slow
def test_a_call_longer_than_the_window_equals_many_calls(backend):
    spec = make_spec(jkv.Window(20, keep=2), "4bit")
    tokens = random_qkv(np.random.default_rng(0), spec, 1, 270)
    out, cache = jkv.attend(jkv.init(spec, 1, backend=backend), *tokens)
    model = Model(spec, 1)
    assert_close(out, model.attend(*tokens), spec, tipped=0.02)

    def step(cache, token):
        return jkv.attend(cache, *token)[::-1]

    _, one_by_one = jax.lax.scan(step, jkv.init(spec, 1, backend="xla"), [x.swapaxes(0, 1)[:, None] for x in tokens])
    assert_close(out[0], one_by_one[:, 0, 0], spec, tipped=0.02)
    assert_reads_like(cache, model)


@pytest.mark.parametrize("preset", ["dense", "8bit"])
@pytest.mark.usefixtures("stores_nan")
def test_nan_stays_in_its_own_row_and_leaves_with_its_token(preset, backend):
    spec, rng = make_spec(jkv.Window(12), preset, rollback=4), np.random.default_rng(0)
    first, second, poisoned = (random_qkv(rng, spec, 3, 4) for _ in range(3))
    poisoned[1][0, 2, 0, 5] = poisoned[2][1, 2, 0, 5] = np.nan
    _, clean = jkv.attend(jkv.init(spec, 3, backend=backend, calibration=False), *first)
    _, cache = jkv.attend(clean, *poisoned)
    assert np.isnan(jkv.attend(cache, *second)[0]).any((2, 3)).tolist() == [[True] * 4, [True] * 4, [False] * 4]
    np.testing.assert_array_equal(jkv.attend(jkv.trim(cache, 4), *second)[0], jkv.attend(clean, *second)[0])
    assert np.isfinite(jkv.attend(jkv.reset(cache, np.ones(3, bool)), *second)[0]).all()
    for _ in range(4):
        out, cache = jkv.attend(cache, *second)
    assert np.isfinite(out).all()


def test_vmap_over_a_stack(backend):
    spec, rng = make_spec(jkv.Full(8)), np.random.default_rng(0)
    stack = jax.vmap(lambda: jkv.init(spec, 1, backend=backend), axis_size=2)()
    models = [Model(spec, 1), Model(spec, 1)]
    for _ in range(2):
        tokens = random_qkv(rng, spec, 2, 2)
        out, stack = jax.vmap(jkv.attend)(stack, *(x[:, None] for x in tokens))
        assert_close(out, [model.attend(*(x[i, None] for x in tokens)) for i, model in enumerate(models)], spec)


@pytest.mark.usefixtures("unrated")
@pytest.mark.slow
def test_soft_caps_at_the_ends_of_float32(backend):
    spec = make_spec(jkv.Full(40), "8bit")
    (_, *prompt), tokens = (random_qkv(np.random.default_rng(0), spec, 1, size) for size in (32, 1))
    cache, model = jkv.update(jkv.init(spec, 1, backend=backend, calibration=False), *prompt), Model(spec, 1, False)
    model.update(*prompt)
    for softcap in map(float, (np.finfo(np.float32).max, np.finfo(np.float32).tiny)):
        expected = model.attend(*tokens, softcap=softcap, write=False)
        assert_close(jkv.attend(cache, *tokens, softcap=softcap)[0], expected, spec)

"""What belongs to a row: its calibration, and positions that need not be its slots."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jkv
from benchmarks.chips import scanned
from tests.model import Model
from tests.support import assert_close, assert_same, make_spec, random_calibration, random_qkv, refused

SPEC = make_spec(jkv.Full(64), "4bit")
RNG = np.random.default_rng(0)
CALIBRATIONS = [random_calibration(RNG, SPEC) for _ in range(2)]
PROMPT, STEP = random_qkv(RNG, SPEC, 2, 32), random_qkv(RNG, SPEC, 2, 1)


def joined(backend="auto"):
    """Two rows, each with its own calibration."""
    rows = [jkv.init(SPEC, 1, backend=backend, calibration=each) for each in CALIBRATIONS]
    return jkv.update(jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *rows), *PROMPT[1:])


@pytest.fixture(scope="module")
def expected():
    models = [Model(SPEC, 1, each) for each in CALIBRATIONS]
    for row, model in enumerate(models):
        model.update(*(x[row, None] for x in PROMPT[1:]))
    return np.concatenate([model.attend(*(x[row, None] for x in STEP)) for row, model in enumerate(models)])


@pytest.mark.usefixtures("unrated")
def test_each_row_has_its_own_calibration(backend, expected):
    assert_close(jkv.attend(joined(backend), *STEP)[0], expected, SPEC)


@pytest.mark.slow
def test_stacks_and_packed_batches_carry_it(expected):
    cache = joined()
    stack = jax.tree.map(lambda x: jnp.stack([x, x[::-1]]), cache)
    outs, _ = jax.jit(scanned)(stack, *(np.stack([x, x[::-1]]) for x in STEP))
    assert_close(outs, [expected, expected[::-1]], SPEC)
    assert_close(jkv.attend_packed(cache, *(x[:, 0] for x in STEP), [0, 1, 2])[0], expected[:, 0], SPEC)


def test_files_checkpoints_and_conversions_carry_it(tmp_path, expected):
    cache = joined()
    like = jkv.init(SPEC, 2, placement=jkv.Placement(jax.make_mesh((2,), ("rows",)), batch="rows"))
    jkv.save_sharded(tmp_path / "checkpoint", jkv.restore(jkv.to_payload(cache), like=like)[0])
    longer = dataclasses.replace(SPEC, retention=jkv.Full(70))
    for carried in (
        jkv.restore(jkv.to_payload(cache))[0],
        jkv.restore(jkv.to_payload(jkv.load_sharded(tmp_path / "checkpoint", like=like)[0]))[0],
        jkv.convert(jkv.convert(cache, longer), SPEC),
    ):
        assert_close(jkv.attend(carried, *STEP)[0], expected, SPEC)


def test_no_rows_calibration_passes_for_that_of_all():
    cache = joined()
    assert_same(jkv.take(cache, [1]).calibration, CALIBRATIONS[1])
    with refused("different calibrations", "calibration"):
        _ = cache.calibration
    assert np.isnan(jax.jit(lambda cache: cache.calibration.key_mean)(cache)).all()


@pytest.mark.usefixtures("unrated")
def test_positions_may_run_ahead_of_slots(backend, expected):
    cache, ahead = joined(backend), np.int32([1000, 7])
    cache = dataclasses.replace(cache, lengths=cache.lengths + ahead, _dropped=jnp.asarray(ahead))
    out, cache = jkv.attend(cache, *STEP)
    assert_close(out, expected, SPEC)
    assert jkv.next_positions(cache, 1).tolist() == [[1033], [40]]
    assert jkv.read(jkv.trim(cache, 1))[2].max(1).tolist() == [1031, 38]
    assert jkv.reset(cache, [True, False]).lengths.tolist() == [0, 40]

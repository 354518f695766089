"""Rows that learn their own calibration. The float64 model has the rule, and every other test's caches follow it."""

import dataclasses

import jax
import numpy as np
import pytest

import jkv
from tests.model import Model
from tests.support import assert_close, assert_same, compilations, make_spec, random_calibration, random_qkv, refused

SPEC = make_spec(jkv.Full(64), "4bit")
Q, K, V = TOKENS = random_qkv(np.random.default_rng(0), SPEC, 2, 32)
K[0, ..., :4] += 300  # each row has offsets of its own, which would wreck a cache that had no calibration
K[1, ..., 4:8] -= 300
EXACT = Model(make_spec(jkv.Full(64)), 2).attend(*TOKENS)


def first(*counts, start=0):
    """`valid` for the tokens of each row from `start` up to its count."""
    return (np.arange(32) >= start) & (np.arange(32) < np.c_[list(counts)])


def error(out, expected=EXACT):
    return np.linalg.norm(out - expected) / np.linalg.norm(expected)


def calibration_of(cache, row):
    return jkv.take(cache, [row]).calibration


@pytest.fixture(scope="module")
def whole():
    return jkv.attend(jkv.init(SPEC, 2), *TOKENS, valid=first(32, 32))


@pytest.mark.parametrize(("preset", "bound"), [("4bit", 0.1), ("8bit", 0.02)])
def test_learning_mends_keys_with_offsets_and_false_turns_it_off(preset, bound):
    spec = SPEC.with_preset(preset)
    out, _ = jkv.attend(jkv.init(spec, 2), *TOKENS, valid=first(32, 32))
    assert error(out) < bound
    assert_close(out, Model(spec, 2).attend(*TOKENS), spec, tipped=0.1)
    with pytest.warns(UserWarning, match="jkv.fit") if preset == "4bit" else np.errstate():
        out, cache = jkv.attend(jkv.init(spec, 2, calibration=False), *TOKENS, valid=first(32, 32))
    assert error(out) > 5 * bound and not np.any(cache.calibration.key_mean)


@pytest.mark.parametrize("cuts", [(1, 16), (17, 5), (16, 18)])
def test_the_split_into_calls_changes_nothing_nor_does_a_file_between_them(cuts, whole):
    early, cache = jkv.attend(jkv.init(SPEC, 2), *TOKENS, valid=first(*cuts))
    rest, restored = ~first(*cuts), jkv.restore(jkv.to_payload(cache))[0]
    with compilations() as events:
        late, cache = jkv.attend(restored, *TOKENS, valid=rest)
    assert not events
    assert_close(early + late, whole[0], SPEC)
    assert_same([calibration_of(cache, row) for row in (0, 1)], [calibration_of(whole[1], row) for row in (0, 1)])


def test_a_call_that_writes_nothing_gives_the_same_and_teaches_nothing(whole):
    _, cache = jkv.attend(jkv.init(SPEC, 2), *TOKENS, valid=first(9, 0))
    out, after = jax.jit(jkv.attend, static_argnames="write")(cache, *TOKENS, valid=~first(9, 0), write=False)
    assert_close(out[0, 9:], whole[0][0, 9:], SPEC)
    assert_close(out[1], whole[0][1], SPEC)
    assert_same(after, cache)


def test_a_masked_call_learns_the_same(whole):
    out, cache = jkv.attend(jkv.init(SPEC, 2), *TOKENS, mask=np.tri(32, dtype=bool)[None])
    assert_close(out, whole[0], SPEC)
    assert_same(calibration_of(cache, 1), calibration_of(whole[1], 1))


def test_packed_batches_learn_the_same(whole):
    cache, done = jkv.init(SPEC, 2), np.zeros(2, int)
    for counts in ([16, 3], [1, 7], [15, 7], [0, 15]):
        valid = first(*(done + counts)) & ~first(*done)
        out, cache = jkv.attend_packed(
            cache, *(np.resize(x[valid], x.shape[1:]) for x in TOKENS), np.cumsum([0, *counts])
        )
        assert_close(out[: valid.sum()], whole[0][valid], SPEC)
        done += counts


def test_a_reset_row_is_a_fresh_one_and_a_trimmed_one_learns_again(whole):
    cache = jkv.reset(whole[1], [True, False])
    assert_same(jkv.take(cache, [0])._watch, jkv.init(SPEC, 1)._watch)
    assert_same(calibration_of(cache, 0), jkv.init(SPEC, 1).calibration)
    out, _ = jkv.attend(jkv.trim(cache, [0, 32]), *(x[::-1] for x in TOKENS), valid=first(32, 32))
    assert_close(out, whole[0][::-1], SPEC)


def test_the_file_of_a_row_that_was_trimmed_to_nothing_has_none_of_what_it_learned(whole):
    restored, _ = jkv.restore(jkv.to_payload(jkv.trim(jkv.take(whole[1], [0, 0]), [0, 32])))
    assert_same(calibration_of(restored, 0), calibration_of(whole[1], 0))
    assert_same(calibration_of(restored, 1), jkv.init(SPEC, 1).calibration)


def test_a_trim_past_the_exact_copies_keeps_the_calibration(whole):
    out, cache = jkv.attend(jkv.trim(whole[1], 22), *TOKENS, valid=first(32, 32, start=10))
    assert error(out[:, 10:], EXACT[:, 10:]) < 0.15
    assert_same(calibration_of(cache, 0), calibration_of(whole[1], 0))


def test_an_inserted_row_brings_its_calibration_and_its_sample(whole):
    _, cache = jkv.attend(jkv.init(SPEC, 2), *TOKENS, valid=first(9, 20))
    swapped = jkv.insert(jkv.insert(jkv.init(SPEC, 2), 0, jkv.take(cache, [1])), 1, jkv.take(cache, [0]))
    out, _ = jkv.attend(swapped, *(x[::-1] for x in TOKENS), valid=~first(20, 9))
    assert_close(out[::-1][~first(9, 20)], whole[0][~first(9, 20)], SPEC)


@pytest.mark.parametrize("insert", [jkv.insert, jax.jit(jkv.insert)], ids=["eager", "traced"])
def test_a_pool_learns_nothing_and_encodes_a_learned_row_again(insert, whole):
    given = jkv.calibrate(Q[:1], K[:1])
    pool = jkv.set_pages(jkv.init_paged(SPEC, 1, num_pages=2, page_size=32, calibration=given), [[1, 0]], [0])
    pool = insert(pool, 0, jkv.take(whole[1], [0]))
    assert_same(pool.calibration, given)
    assert np.abs(jkv.read(pool)[0][0, 1:32] - K[0, 1:]).max() < 0.8


def test_given_calibrations_must_agree_unless_the_target_learns():
    own, other = (random_calibration(np.random.default_rng(seed), SPEC) for seed in (0, 1))
    row = jkv.init(SPEC, 1, calibration=other)
    with refused("different calibrations", "calibration"):
        jkv.insert(jkv.init(SPEC, 2, calibration=own), 0, row)
    assert_same(calibration_of(jkv.insert(jkv.init(SPEC, 2), 0, row), 0), other)


def test_conversion_learns_from_the_keys_as_update_does():
    converted = jkv.convert(jkv.update(jkv.init(SPEC.with_preset("dense"), 2), K, V), SPEC)
    direct = jkv.update(jkv.init(SPEC, 2), K, V)
    assert_close(jkv.read(converted)[0], jkv.read(direct)[0], SPEC)
    assert np.abs(jkv.read(direct)[0][:, 1:32] - K[:, 1:]).max() < 0.6


def test_a_row_that_loses_its_exact_tokens_learns_at_once_and_the_others_keep_their_codes():
    _, cache = jkv.attend(jkv.init(SPEC, 2), *TOKENS, valid=first(9, 32))
    converted = jkv.convert(cache, dataclasses.replace(SPEC, exact=None))
    assert np.abs(jkv.read(converted)[0][0, :9] - K[0, :9]).max() < 0.8
    assert_same(converted._codes[1], cache._codes[1])


def test_a_nan_among_the_first_tokens_spoils_no_calibration():
    keys = np.where(np.arange(32)[:, None, None] == 3, np.nan, Q[:, :, :1])
    _, cache = jkv.attend(jkv.init(SPEC, 2), Q, keys, V, valid=first(32, 32))
    assert_same(jkv.restore(jkv.to_payload(cache))[0].calibration, jkv.init(SPEC, 1).calibration)


def test_one_caches_calibration_makes_another_that_learns(whole):
    assert_same(jkv.init(SPEC, 2, calibration=whole[1].calibration), jkv.init(SPEC, 2))

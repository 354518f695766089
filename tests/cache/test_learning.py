"""Runs that learn their own key mean. The float64 model has the rule, and every other test's caches follow it."""

import dataclasses

import jax
import numpy as np
import pytest

import jkv
from tests.model import Model
from tests.support import (
    assert_close,
    assert_same,
    compilations,
    make_spec,
    random_calibration,
    random_qkv,
    refused,
    slow,
    split_safetensors,
)

SPEC, SIZE = make_spec(jkv.Full(256), "4bit"), 256
Q, K, V = TOKENS = random_qkv(np.random.default_rng(0), SPEC, 2, SIZE)
# Each run of each row has offsets of its own, which would wreck a cache that did not learn them.
OFFSETS = np.random.default_rng(1).choice([-30, 30], (2, 2, 1, 4))
K[..., :4] += OFFSETS.repeat(128, 1)
Q[..., :4] /= 30
EXACT = Model(make_spec(jkv.Full(256)), 2).attend(*TOKENS)


def between(start, *ends):
    """`valid` for the tokens of each row from `start` up to its end."""
    return (np.arange(SIZE) >= np.c_[np.broadcast_to(start, len(ends))]) & (np.arange(SIZE) < np.c_[list(ends)])


ALL = between(0, SIZE, SIZE)


def error(out, expected=EXACT):
    return np.linalg.norm(out - expected) / np.linalg.norm(expected)


def key_error(cache, keys=K):
    """The largest, where the codes' own is under 1 and that of an offset that is left over 3."""
    found, _, positions = jkv.read(cache)
    return np.abs(found - keys)[np.asarray(positions) >= 0].max()


def pool(rows=2, page_size=128, **options):
    table = np.arange(rows * SIZE // page_size)[::-1].reshape(rows, -1)
    return jkv.set_pages(jkv.init_paged(SPEC, rows, num_pages=table.size, page_size=page_size, **options), table)


@pytest.fixture(scope="module")
def whole():
    return jkv.attend(jkv.init(SPEC, 2), *TOKENS, valid=ALL)


@pytest.mark.parametrize(("preset", "bound"), [("4bit", 0.15), slow("8bit", 0.011)])
@pytest.mark.filterwarnings("ignore:.*blur attention")
def test_learning_mends_keys_with_offsets_and_false_turns_it_off(preset, bound):
    spec = SPEC.with_preset(preset)
    out, _ = jkv.attend(jkv.init(spec, 2), *TOKENS, valid=ALL)
    assert error(out) < bound < error(jkv.attend(jkv.init(spec, 2, calibration=False), *TOKENS, valid=ALL)[0]) / 1.5
    assert_close(out, Model(spec, 2).attend(*TOKENS), spec, tipped=0.3)


@pytest.mark.parametrize("cuts", [(1, 128), (7, 129), (135, 8), (136, 127)])
def test_the_split_into_calls_changes_nothing_nor_does_a_file_between_them(cuts, whole):
    early, cache = jkv.attend(jkv.init(SPEC, 2), *TOKENS, valid=between(0, *cuts))
    restored = jkv.restore(jkv.to_payload(cache))[0]
    with compilations() as events:
        late, cache = jkv.attend(restored, *TOKENS, valid=between(cuts, SIZE, SIZE))
    assert not events
    assert_close(early + late, whole[0], SPEC)
    assert_same((cache._codes, cache._means), (whole[1]._codes, whole[1]._means))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"write": False}, {"mask": np.tri(SIZE, dtype=bool)[None]}], ids=str)
def test_a_call_with_a_mask_or_that_writes_nothing_gives_the_same(options, whole):
    _, cache = jkv.attend(jkv.init(SPEC, 2), *TOKENS, valid=between(0, 131, 0))
    rest = between([131, 0], SIZE, SIZE)
    out, after = jax.jit(lambda cache: jkv.attend(cache, *TOKENS, valid=rest, **options))(cache)
    assert_close(out[rest], whole[0][rest], SPEC, tipped=0.01)
    assert_same(after._means, (whole[1] if "mask" in options else cache)._means)


def test_packed_steps_over_pages_learn_the_same(whole):
    cache, done = pool(), np.zeros(2, int)
    for counts in ([126, 2], [1, 5], [4, 124], [1, 1], [100, 5]):
        valid = between(done, *(done + counts))
        packed = (np.resize(x[valid], (128, *x.shape[2:])) for x in TOKENS)
        out, cache = jkv.attend_packed(cache, *packed, np.cumsum([0, *counts]))
        assert_close(out[: valid.sum()], whole[0][valid], SPEC)
        done += counts


def test_a_page_is_the_same_whoever_wrote_it_and_whatever_came_before():
    """The second row's first page has another text."""
    tokens = [np.concatenate([x[:, :128], x[[0, 0], 128:]], 1) for x in TOKENS]
    cache = jkv.attend(pool(), *tokens, valid=ALL)[1]
    first, second = jkv.export_pages(cache, [2, 0])
    assert first == second and split_safetensors(first)[0]["version"] == "2"
    moved = jkv.import_pages(pool(), [3, 2], jkv.export_pages(cache, [3, 2]))
    assert key_error(jkv.take(jkv.set_pages(moved, [[3, 2], [-1, -1]], [SIZE, 0]), [0]), K[:1]) < 1
    with refused("calibrated themselves", "calibration"):
        jkv.import_pages(pool(calibration=False), [0], [first])


def test_a_reset_row_is_a_fresh_one_and_a_trimmed_one_learns_again(whole):
    cache = jkv.trim(jkv.reset(whole[1], [True, False]), [0, SIZE])
    assert jkv.to_payload(cache) == jkv.to_payload(jkv.init(SPEC, 2))
    assert_close(jkv.attend(cache, *(x[::-1] for x in TOKENS), valid=ALL)[0], whole[0][::-1], SPEC)


def test_a_file_holds_nothing_of_a_run_that_is_gone(whole):
    other = [np.where(between(128, SIZE, SIZE)[..., None, None], -x, x) for x in TOKENS]
    first, second = (jkv.trim(cache, 128) for cache in (whole[1], jkv.attend(jkv.init(SPEC, 2), *other, valid=ALL)[1]))
    first, second = (split_safetensors(jkv.to_payload(cache))[1] for cache in (first, second))
    assert {name for name in first if first[name] != second[name]} <= {"checksums", "0.estimate.noise"}
    assert np.count_nonzero(np.frombuffer(first["0.estimate.noise"]["data"], np.float32)) <= 2  # the rows' levels


def test_a_trim_past_the_exact_copies_keeps_the_runs_mean(whole):
    rest = between([131, 3], SIZE, SIZE)
    out, cache = jkv.attend(jkv.trim(whole[1], [SIZE - 131, SIZE - 3]), *TOKENS, valid=rest)
    assert error(out[rest], EXACT[rest]) < 0.15
    assert_same(cache._means, whole[1]._means)


@pytest.mark.parametrize("empty", [lambda: jkv.init(SPEC, 2), slow(pool)], ids=["contiguous", "paged"])
def test_an_inserted_row_keeps_its_codes_and_completes_its_sample(empty, whole):
    _, cache = jkv.attend(jkv.init(SPEC, 2), *TOKENS, valid=between(0, 131, 200))
    swapped = jkv.insert(jkv.insert(empty(), 0, jkv.take(cache, [1])), 1, jkv.take(cache, [0]))
    rest = between([200, 131], SIZE, SIZE)
    out, _ = jkv.attend(swapped, *(x[::-1] for x in TOKENS), valid=rest)
    assert_close(out[rest], whole[0][::-1][rest], SPEC)


@pytest.mark.parametrize("insert", [jkv.insert, slow(jax.jit(jkv.insert))], ids=["eager", "traced"])
def test_small_pages_learn_nothing_and_encode_a_learned_row_again(insert, whole):
    given = jkv.calibrate(Q[:1, :128], K[:1, :128])
    filled = insert(pool(1, 32, calibration=given), 0, jkv.take(jkv.trim(whole[1], 128), [0]))
    assert_same(filled.calibration, given)
    assert key_error(filled, K[:1]) < 1.2


def test_given_calibrations_must_agree_unless_the_target_has_none():
    own, other = (random_calibration(np.random.default_rng(seed), SPEC) for seed in (0, 1))
    row = jkv.init(SPEC, 1, calibration=other)
    with refused("different calibrations", "calibration"):
        jkv.insert(jkv.init(SPEC, 2, calibration=own), 0, row)
    assert_same(jkv.take(jkv.insert(jkv.init(SPEC, 2), 0, row), [0]).calibration, other)


def test_conversion_learns_from_the_keys_as_update_does():
    converted = jkv.convert(jkv.update(jkv.init(SPEC.with_preset("dense"), 2), K, V), SPEC)
    assert_close(jkv.read(converted)[0], jkv.read(jkv.update(jkv.init(SPEC, 2), K, V))[0], SPEC, tipped=0.01)
    assert key_error(converted) < 1


@pytest.mark.slow
def test_a_window_that_was_converted_from_a_long_row_keeps_its_means(whole):
    window = jkv.convert(whole[1], dataclasses.replace(SPEC, retention=jkv.Window(150, keep=2)))
    assert key_error(window, K[:, np.r_[:2, SIZE - 150 : SIZE]]) < 1


@pytest.mark.slow
def test_errors_do_not_pile_up_when_tokens_are_dropped_again_and_again():
    rng, cache, held = np.random.default_rng(0), jkv.init(SPEC, 1), np.zeros((0, 1, 64))
    for _ in range(40):
        k = np.float32(rng.normal(size=(1, 32, 1, 64)) + 5 * (np.arange(64) < 4))
        cache = jkv.update(cache, k, k)
        scores = np.where(np.arange(SIZE) % 64 < 63, -np.arange(SIZE), -np.inf)  # so the oldest stay, and move
        cache, slots = jkv.evict(cache, np.float32(scores)[None, None], 200, return_slots=True)
        held = np.concatenate([held, k[0]])[np.asarray(slots)[slots >= 0]]
    assert np.std(jkv.read(cache)[0][0, 1:160] - held[1:160]) < 0.17  # it is 0.11 after one encoding


@pytest.mark.usefixtures("stores_nan")
def test_a_nan_in_a_sample_spoils_no_mean():
    keys = np.where(np.arange(SIZE)[:, None, None] == 3, np.nan, K)
    cache = jax.jit(jkv.update)(jkv.init(SPEC, 2), keys, V)
    assert np.isnan(jkv.read(cache)[0]).any((2, 3)).sum(1).tolist() == [1, 1]


def test_false_compiles_none_of_the_learning():
    def size(**options):
        cache = jkv.init(SPEC, 2, backend="xla", **options)
        return len(str(jax.make_jaxpr(jkv.update)(cache, K[:, :1], V[:, :1])))

    assert size(calibration=False) < 0.6 * size()

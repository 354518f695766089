import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jkv
from tests.support import (
    assert_close,
    assert_same,
    held,
    make_spec,
    numbered,
    random_qkv,
    refused,
    sealed,
    slow,
    split_safetensors,
)

DENSE = make_spec(jkv.Full(16))
SMALL = make_spec(jkv.Full(600), "4bit", heads=2, rollback=2)


def softmax(q, keys):
    """`[heads, queries, tokens]` in float64, for one row."""
    q = np.float64(q).reshape(len(q), keys.shape[1], -1, q.shape[-1])
    weights = np.exp(np.einsum("nhgd,thd->hngt", q, np.float64(keys)) * q.shape[-1] ** -0.5)
    return (weights / weights.sum(-1, keepdims=True)).reshape(keys.shape[1], -1, len(keys))


def filled(spec, lengths, **options):
    q, *kv = random_qkv(np.random.default_rng(0), spec, len(lengths), max(lengths))
    valid = np.arange(max(lengths)) < np.array(lengths)[:, None]
    return jkv.update(jkv.init(spec, len(lengths), **options), *kv, valid=valid), q[:, :3]


def counting(count=12):
    return jkv.update(jkv.init(DENSE, 1), *numbered(range(count))[1:])


def preferring(*slots):
    return np.isin(np.arange(16), slots).astype(np.float32)[None, None]


@pytest.fixture(scope="module")
def small():
    return filled(SMALL, [590, 30])


@pytest.mark.parametrize("spec", [SMALL, slow(make_spec(jkv.Full(590), "8bit", dim=96, value_dim=64, latent=True))])
def test_importance_is_mean_attention_times_the_values_norm(spec):
    cache, q = filled(spec, [590, 30])
    scores, (keys, values, _) = np.asarray(jkv.importance(cache, q)), map(np.asarray, jkv.read(cache))
    for row, n in enumerate([590, 30]):
        expected = softmax(q[row], keys[row, :n]).mean(1) * np.linalg.norm(values[row, :n], axis=-1).T
        np.testing.assert_allclose(scores[row, :, :n], expected, rtol=1e-4)
        assert (scores[row, :, n:] == -np.inf).all()


@pytest.mark.parametrize(
    ("spec", "capacity"), [(SMALL, None), slow(dataclasses.replace(SMALL, head_dim=96, value_dim=64, latent=True), 110)]
)
def test_each_head_keeps_its_exact_tokens_and_its_best_and_goes_on(backend, spec, capacity):
    cache, _ = filled(spec, [590, 30], backend=backend)
    rng = np.random.default_rng(1)
    scores = rng.normal(size=(2, 2, 600))
    evicted, slots = jkv.evict(cache, scores, [100, 40], capacity=capacity, return_slots=True)
    assert evicted.lengths.tolist() == [590, 30] and evicted.spec.retention == jkv.Full(capacity or 600)
    before, after = ([np.asarray(x) for x in jkv.read(each)] for each in (cache, evicted))
    for head in range(2):
        best = sorted({0, *range(572, 590), *(1 + np.argsort(-scores[0, head, 1:572])[:81])})
        assert slots[0, head].tolist() == best + [-1] * (slots.shape[-1] - 100)
        assert slots[1, head, :31].tolist() == [*range(30), -1]
        # Keys, which are a latent's values too, may be encoded again under another mean.
        for old, new, may_change in zip(before[:2], after, (True, spec.latent)):
            assert np.std(new[0, :100, head] - old[0, best, head]) < (0.12 if may_change else 1e-6)
            np.testing.assert_allclose(new[1, :30], old[1, :30], atol=1e-5)
    assert after[2][0, [0, 82, 99, 100]].tolist() == [0, 572, 589, -1]

    q, *kv = random_qkv(rng, spec, 2, 1)
    out, grown = jkv.attend(jkv.trim(evicted, 2), q, *kv)
    keys, values, positions = map(np.asarray, jkv.read(grown))
    expected = np.einsum("hgt,thd->hgd", softmax(q[0], keys[0, :99]), values[0, :99])
    assert_close(out[0, 0], expected.reshape(4, -1), spec)
    assert positions[0, 98] == 588 and jkv.next_positions(grown, 1).tolist() == [[589], [29]]
    np.testing.assert_array_equal(keys[0, 84:98], before[0][0, 574:588])


def test_a_loop_under_jit_evicts_again_and_again_and_equal_scores_keep_the_newest():
    def step(cache, token):
        cache = jkv.update(cache, *(jnp.full((1, 4, 1, 64), token + jnp.arange(4.0)[:, None, None]),) * 2)
        return jkv.evict(cache, preferring(0), 6), None

    cache, _ = jax.jit(lambda cache: jax.lax.scan(step, cache, 4 * jnp.arange(10)))(jkv.init(DENSE, 1))
    assert held(cache) == [[0, 35, 36, 37, 38, 39]] and cache.lengths.tolist() == [40]
    assert held(jkv.trim(cache, 5)) == [[0]]
    with refused("evict has dropped", "n"):
        jkv.trim(cache, 6)
    with refused("evict has dropped"):
        jkv.attend(cache, numbered(range(7))[0])
    out, grown = jkv.attend_packed(cache, *(x[0] for x in numbered([25])), [0, 1])
    assert out.mean() == pytest.approx(30) and grown.lengths.tolist() == [41]
    emptied = jkv.reset(cache, [True])
    assert held(jkv.trim(jkv.update(emptied, *numbered(range(12))[1:]), 11)) == [[0]]


@pytest.mark.parametrize(
    ("scores", "keep", "capacity", "message"),
    [
        (np.where(preferring(3), np.nan, 0), 4, None, "NaN"),
        (preferring()[..., :12], 4, None, r"shape \[1, 1, 16\]"),
        (np.int32(preferring()), 4, None, "float"),
        (preferring(), 0, None, "at least 1"),
        (preferring(), 4.0, None, "integer"),
        (preferring(), [4, 4], None, "shape"),
        (preferring(), 9, 8, "above the new capacity"),
        (preferring(), 4, 17, "capacity must be between"),
    ],
)
def test_bad_arguments_are_refused(scores, keep, capacity, message):
    with refused(message):
        jkv.evict(counting(), scores, keep, capacity=capacity)


def test_a_refusal_under_jit_flags_its_row_and_loses_nothing(small):
    cache, _ = small
    with refused("keep is 18, and must be at least 19", "keep"):
        jkv.evict(cache, np.zeros((2, 2, 600)), 18)
    scores = np.zeros((2, 2, 600), np.float32)
    scores[0, 1, 7] = scores[1, 0, 30] = np.nan  # the second is of an empty slot
    for keep, message in (([100, 20], "row 0.*NaN"), ([18, 20], "row 0.*keep is below")):
        evicted = jax.jit(jkv.evict)(cache, scores, np.int32(keep))
        assert_same(*([x[0] for x in jkv.read(each)] for each in (evicted, cache)))
        assert (jkv.read(evicted)[2][1] >= 0).sum() == 20
        with refused(message):
            jkv.check(evicted)


def test_only_contiguous_full_caches_hold_a_row_with_gaps(tmp_path):
    window, paged = make_spec(jkv.Window(16)), jkv.set_pages(jkv.init_paged(DENSE, 1, num_pages=1), [[0]])
    for cache, name in ((jkv.init(window, 1), "Window"), (paged, "paged")):
        with refused(f"evict takes.*{name}"):
            jkv.evict(cache, preferring(), 4)
    evicted = jkv.evict(counting(), preferring(1, 5), 4)
    with refused("only a contiguous Full"):
        jkv.convert(evicted, window)
    with refused("only a contiguous Full"):
        jkv.insert(paged, 0, evicted)
    with refused("dropped tokens"):
        jkv.mlx.save(tmp_path / "cache.safetensors", [evicted])
    for moved in (jkv.insert(jkv.init(DENSE, 1), 0, evicted), jkv.convert(evicted, make_spec(jkv.Full(4)))):
        assert held(moved) == [[1, 5, 10, 11]] and moved.lengths.tolist() == [12]
        with refused("evict has dropped"):
            jkv.trim(moved, 3)


def test_an_evicted_cache_is_saved_and_planned_like_any_other(small):
    cache, q = small
    evicted = jkv.evict(cache, jkv.importance(cache, q), [100, 40], capacity=110)
    assert jkv.plan(evicted).total_bytes == evicted.nbytes < cache.nbytes / 2
    restored, _ = jkv.restore(jkv.to_payload(evicted))
    assert_same(jkv.read(restored), jkv.read(evicted))
    assert restored.lengths.tolist() == [590, 30]
    with refused("evict has dropped"):
        jkv.trim(restored, [60, 0])


@pytest.mark.parametrize("gaps", ["[[8, 5]]", "[[-1, 2]]", "[[0, 2]]", "[[2147483647, 2]]", "[8, 2]", "[]", "3"])
def test_a_file_with_impossible_gaps_is_refused(gaps):
    metadata, tensors = split_safetensors(jkv.to_payload(jkv.evict(counting(), preferring(1, 5), 4)))
    assert metadata["version"] == "3" and '"gaps": [[8, 2]]' in metadata["description"]
    with refused("gaps", "gaps"):
        jkv.restore(sealed(metadata | {"description": metadata["description"].replace("[[8, 2]]", gaps)}, tensors))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_sharded_cache_drops_the_same_tokens(small, kind, tmp_path):
    placement = jkv.Placement(jax.make_mesh((2, 2), ("data", "model"), (kind,) * 2), batch="data", heads="model")
    placed, q = filled(SMALL, [590, 30], placement=placement)
    one, many = (jkv.evict(each, jkv.importance(each, q), 100, capacity=110) for each in (small[0], placed))
    for expected, actual in zip(jkv.read(one), jkv.read(many)):
        np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert many.placement == placement
    jkv.save_sharded(tmp_path / "shards", many)
    many, _ = jkv.load_sharded(tmp_path / "shards", like=many)
    assert split_safetensors(jkv.to_payload(many))[0] == split_safetensors(jkv.to_payload(one))[0]


@pytest.mark.slow
@pytest.mark.parametrize("capacity", [None, 8192])
def test_the_temporaries_stay_under_the_size_of_the_cache(capacity):
    cache = jax.eval_shape(lambda: jkv.init(make_spec(jkv.Full(32768), "4bit", "bfloat16", heads=2), 1))

    def run(cache, q):
        return jkv.evict(cache, jkv.importance(cache, q), 8192, capacity=capacity)

    compiled = jax.jit(run, donate_argnums=() if capacity else 0).lower(cache, np.zeros((1, 32, 4, 64))).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < cache.nbytes

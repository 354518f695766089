"""`fit`, `fidelity`, the encoder's error feedback, and the warning of a ruinous format."""

import dataclasses
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jkv
from jkv import rope
from jkv.cache.kvcache import lenient
from jkv.calibration.given import Moments
from jkv.fitting.fidelity import Reference
from tests.support import assert_same, make_spec, refused

TOKENS, DIM = 128, 32
SPEC = make_spec(jkv.Full(1024), dim=DIM)
RNG = np.random.default_rng(0)
X, WEIGHTS = np.float32(RNG.normal(size=(1, TOKENS, DIM))), np.float32(RNG.normal(size=(2, 3, DIM, DIM)) / DIM**0.5)
# The first layer hardly reaches the logits. The second decides them, and its keys have a large offset.
REACH, OFFSETS = np.float32([0.02, 4]), np.float32([0 * np.ones(DIM), 30 * np.sign(RNG.normal(size=DIM))])


def projected(i):
    q, k, v = jnp.einsum("btd,nde->nbte", X, jnp.asarray(WEIGHTS)[i])[..., None, :]
    return 2 * q, k + jnp.asarray(OFFSETS)[i], v


def forward(caches):
    outs, caches = zip(*(jkv.attend(cache, *projected(i)) for i, cache in enumerate(caches)))
    return sum(reach * out[:, :, 0] for reach, out in zip(REACH, outs)), list(caches)


def storing_only(caches):
    """As a model does whose own attention still runs beside the caches."""
    return X, [jkv.update(cache, *projected(i)[1:]) for i, cache in enumerate(caches)]


def empty(spec=SPEC):
    return [jkv.init(spec, 1)] * 2


@pytest.fixture(scope="module")
def fitted():
    passes = []
    result = jkv.fit(lambda caches: passes.append(1) or forward(caches), empty(), bits=5.0, progress=False)
    assert len(passes) == 8
    return result


def test_fit_calibrates_and_spends_the_budget_where_it_matters(fitted):
    first, second = fitted.layers
    caches = fitted.apply(empty())
    assert 4.5 < fitted.bits_per_element == 8 * sum(cache.nbytes for cache in caches) / (4 * 1024 * DIM) <= 5
    assert second.bits_per_element > first.bits_per_element + 2
    np.testing.assert_allclose(second.calibration.key_mean, projected(1)[1][0, 1:].mean(0), atol=1e-4)
    np.testing.assert_allclose(second.calibration.key_scale, jkv.calibrate(*projected(1)[:2]).key_scale, rtol=1e-3)
    assert jkv.fidelity(forward, caches).kl == pytest.approx(fitted.kl)
    assert fitted.kl < jkv.fidelity(forward, empty(SPEC.with_preset("4bit"))).kl / 3
    assert len(repr(fitted).splitlines()) == 4 and "measured on the fitting sample" in repr(fitted)


def test_fidelity_is_the_divergence_from_the_first_quarter_on():
    caches = empty(SPEC.with_preset("4bit"))
    p, q = (np.float64(jax.nn.log_softmax(forward(each)[0][0, 32:])) for each in (empty(), caches))
    result = jkv.fidelity(jax.jit(forward, donate_argnums=0), caches)
    assert result.kl == pytest.approx((np.exp(p) * (p - q)).sum(-1).mean(), rel=0.02) and result.scored_tokens == 96
    assert not caches[0].lengths.any() and result.perplexity_ratio is None


def test_fidelity_refuses_a_forward_that_ignores_its_caches():
    caches = empty(SPEC.with_preset("4bit"))
    for slip, message in (
        (lambda _: forward(caches), "replaced layer 0"),
        (lambda _: forward(empty()), "replaced layer 0"),
        (lambda given: forward([given[0], caches[1]]), "replaced layer 1"),
        (lambda given: (X, [forward(given)[1][0], given[1]]), "layer 1 came back empty"),
        (storing_only, "do not depend on what the caches store"),
    ):
        with refused(message, "forward"):
            jkv.fidelity(slip, caches)


def on_the_first(count):
    def shortened(cache):
        out, cache = jkv.attend(cache, *projected(0), valid=np.arange(TOKENS)[None] < count)
        return out[:, :count, 0], cache

    return shortened


def test_a_sample_must_be_long_enough_to_read_codes():
    cache = jkv.init(SPEC.with_preset("4bit"), 1)
    assert jkv.fidelity(on_the_first(18), cache).kl > 0
    for count, valid in ((17, None), (TOKENS, np.arange(TOKENS)[None] < 17)):
        with refused("too short to read any code: 17 tokens stay exact"):
            jkv.fidelity(on_the_first(count), cache, valid=valid)
    for target in ({"kl": 0.005}, {"bits": 5}):
        with refused("sample is too short.*18 tokens.*32 or more"):
            jkv.fit(on_the_first(18), cache, **target, progress=False)


@pytest.mark.slow
def test_a_window_that_exact_tokens_would_fill_is_still_measured(monkeypatch):
    monkeypatch.setattr("jkv.fitting.fit.TRIALS", ((3, 16), (4, 16), (6, 16)))
    spec = make_spec(jkv.Window(16), dim=DIM)
    assert jkv.fidelity(on_the_first(TOKENS), jkv.init(spec.with_preset("4bit"), 1)).kl < 1e-6
    fitted = jkv.fit(on_the_first(TOKENS), jkv.init(spec, 1), kl=1e-3, progress=False)
    assert fitted.layers[0].spec == spec  # so few tokens take less room than a quantized row's statistics


def test_a_preset_is_only_calibrated_in_one_pass(fitted, tmp_path):
    passes = []
    result = jkv.fit(lambda caches: passes.append(1) or forward(caches), empty(), preset="4bit")
    expected = [jkv.init(SPEC.with_preset("4bit"), 1, calibration=layer.calibration) for layer in fitted.layers]
    result.save(tmp_path / "calibrated")
    for each in (result, jkv.Fitted.load(tmp_path / "calibrated")):
        assert_same(each.apply(empty()), expected)
        assert each.bits_per_element == 8 * expected[0].nbytes / (2 * 1024 * DIM) and "KL" not in repr(each)
    assert len(passes) == 1 and result.fidelity is None
    with refused("measures no KL"):
        assert result.kl


def test_moments_are_those_of_the_tokens_after_the_first_however_they_are_split():
    x = np.float32(1000 + np.random.default_rng(0).normal(size=(2, 9, 2, 4)))
    positions = np.stack([np.arange(9), np.arange(9).clip(2) - 3])  # the second row has padding
    moments = Moments.empty((2,), 1, 4).including(x[:, :5], positions[:, :5]).including(x[:, 5:], positions[:, 5:])
    counted = np.float64(x[positions > 0]).reshape(-1, 4)
    mean, covariance = moments.pooled()
    np.testing.assert_allclose(mean[0], counted.mean(0), rtol=1e-6)
    np.testing.assert_allclose(covariance[0], np.cov(counted.T, bias=True), atol=1e-3)


def test_a_result_is_saved_and_applied_to_other_caches(fitted, tmp_path):
    fitted.save(tmp_path / "fitted")
    loaded = jkv.Fitted.load(tmp_path / "fitted")
    assert repr(loaded) == repr(fitted)
    assert_same(loaded.apply(empty()), fitted.apply(empty()))
    spec = make_spec(jkv.Window(64), dtype="bfloat16", dim=DIM)
    applied = loaded.apply(
        jax.eval_shape(lambda: {f"layer_{i}": jkv.init_paged(spec, 3, num_pages=4) for i in range(2)})
    )
    assert applied["layer_1"].key_format == jkv.Format("bfloat16", fitted.layers[1].spec.key_format.encoding)
    assert jkv.set_pages(applied, [[0], [1], [2]])["layer_0"].lengths.shape == (3,)
    with refused("fitted with 32", "head_dim"):
        loaded.apply(empty(make_spec(jkv.Full(8))))
    with refused("fit it as a stack"):
        loaded.apply(jax.tree.map(lambda *x: jnp.stack(x), *empty()))
    caches, metadata = jkv.load(tmp_path / "fitted")
    metadata["fitted"]["fidelity"]["perplexity_ratio"] = float(np.exp(fitted.kl))  # as 0.2.0 wrote it
    jkv.save(tmp_path / "older", caches, metadata=metadata)
    assert jkv.Fitted.load(tmp_path / "older").fidelity == loaded.fidelity == fitted.fidelity
    jkv.save(tmp_path / "other", empty())
    with refused("no result of jkv.fit"):
        jkv.Fitted.load(tmp_path / "other")


@pytest.mark.slow
def test_fit_finds_the_least_memory_within_a_divergence(fitted):
    looser = jkv.fit(forward, empty(), kl=8 * fitted.kl, progress=False)
    assert looser.kl <= 8 * fitted.kl and looser.bits_per_element < fitted.bits_per_element


def test_what_cannot_be_fitted_is_refused():
    for call, message in (
        (lambda: jkv.fit(forward, empty(), bits=2), "smallest formats take 2.99"),
        (lambda: jkv.fit(forward, empty()), "one target"),
        (lambda: jkv.fit(forward, empty(), kl=-1), "positive"),
        (lambda: jkv.fit(forward, forward(empty())[1], bits=5), "holds tokens"),
        (lambda: jkv.fit(lambda caches: forward(caches)[0], empty(), bits=5), "logits and caches"),
        (lambda: jkv.fit(forward, empty(), bits=5, preset="4bit"), "one target"),
        (lambda: jkv.fit(forward, empty(), preset="5bit"), "preset.*5bit"),
        (lambda: jkv.fit(lambda caches: (X, caches), empty(), bits=5), "caches that it filled"),
        (lambda: jkv.fit(storing_only, empty(), bits=5), "no query reached layer 0"),
        (lambda: jkv.fit(lambda caches: forward(empty()), empty(), bits=5), "replaced"),
    ):
        with refused(message):
            call()


@pytest.mark.slow
def test_a_jitted_hybrid_that_scans_a_stack_of_shared_latent_windows(monkeypatch):
    monkeypatch.setattr("jkv.fitting.fit.TRIALS", ((3, 16), (4, 16), (6, 16)))

    @jax.jit
    def scanning(state):
        def layer(stack, i):
            q, k, _ = projected(i)
            out, stack = jkv.attend(stack, q, k, layer=i, write=False)
            return jkv.update(stack, k, layer=i), out[:, :, 0]

        stack, outs = jax.lax.scan(layer, state["stack"], jnp.arange(2))
        return outs.sum(0) + state["ssm"][..., None], {"stack": stack, "ssm": state["ssm"] + 1}

    spec = make_spec(jkv.Window(100), dtype="bfloat16", dim=DIM, value_dim=16, latent=True)
    state = {"ssm": jnp.zeros((1, 1)), "stack": jax.tree.map(lambda *x: jnp.stack(x), *empty(spec))}
    fitted = jkv.fit(scanning, state, bits=16, progress=False)
    assert [layer.name for layer in fitted.layers] == ["stack.0", "stack.1"] and fitted.kl < 3e-3
    assert abs(fitted.apply(state)["stack"].calibration.key_mean).mean((1, 2)).round(-1).tolist() == [0, 30]
    with refused("best found is"):
        jkv.fit(scanning, state, kl=1e-12, progress=False)


def test_an_attached_flax_model(monkeypatch):
    monkeypatch.setattr("jkv.fitting.fit.TRIALS", ((3, 16), (4, 16), (6, 16)))
    model = nnx.MultiHeadAttention(1, DIM, decode=True, rngs=nnx.Rngs(0))
    jkv.flax.attach(model, batch_size=1, retention=SPEC.retention)

    def attached(caches):
        jkv.flax.set_caches(model, caches)
        return model(X), jkv.flax.caches(model)

    assert 0 < jkv.fit(attached, jkv.flax.caches(model), bits=5, progress=False).kl < 1e-3


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_error_feedback_cancels_errors_along_the_queries_axes(dtype, backend):
    rng, spec = np.random.default_rng(0), make_spec(jkv.Full(128), "4bit", dtype, exact=None)
    k = np.float32(rng.normal(size=(1, 128, 1, 64)))
    q = np.float32(rng.normal(size=k.shape) + 3 * rng.normal(size=(1, 128, 1, 2)) @ rng.normal(size=(2, 64)))
    calibration = jkv.calibrate(q, k)

    def score_error(calibration):
        cache = jkv.update(jkv.init(spec, 1, backend=backend, calibration=calibration), k, k)
        assert_same(cache.calibration, calibration)
        return np.square(q[0, :, 0] @ (np.float32(jkv.read(cache)[0]) - k)[0, :, 0].T).mean()

    assert score_error(calibration) < 0.2 * score_error(dataclasses.replace(calibration, query_axes=()))


def drifting_keys(start, tokens):
    """Queries, keys and values, with a large bias in the keys' slow RoPE channels."""
    q, k, v = np.random.default_rng(start).normal(size=(3, 1, tokens, 1, 128))
    k += 4000 * (np.arange(128) % 64 >= 56)
    turn = functools.partial(rope.rotate, positions=start + jnp.arange(tokens), frequencies=rope.frequencies(128, 1e6))
    return turn(jnp.float32(q)), turn(jnp.float32(k)), np.float32(v)


def warnings_of(caches):
    with warnings.catch_warnings(record=True, action="always") as caught:
        jkv.check(caches)
    return [str(each.message) for each in caught]


@pytest.mark.parametrize("one_by_one", [False, True])
@pytest.mark.slow
def test_check_warns_once_of_a_ruinous_format(one_by_one):
    spec, calibration = make_spec(jkv.Full(256), "4bit", dim=128), jkv.calibrate(*drifting_keys(0, 2048)[:2])

    def after(start, calibration):
        cache, tokens = lenient(jkv.init(spec, 1, calibration=calibration)), drifting_keys(start, 256)
        if one_by_one:
            return jax.lax.scan(lambda c, x: jkv.attend(c, *x)[::-1], cache, [x[0, :, None, None] for x in tokens])[0]
        return jax.jit(jkv.attend)(cache, *tokens)[1]

    near = after(0, calibration)
    assert not warnings_of([near, after(30000, calibration)])  # RoPE has turned the mean, and the runs learn that
    (message,) = warnings_of(caches := {"near": near, "ruined": after(0, False)})
    assert "layer ruined" in message and "jkv.fit" in message and not warnings_of(caches)
    assert not warnings_of(
        [jkv.reset(after(0, False), [True]), jkv.convert(caches["ruined"], spec.with_preset("8bit"))]
    )


@pytest.mark.slow
def test_padding_is_not_scored():
    valid, spec = np.arange(TOKENS) < np.c_[[TOKENS, 0]], SPEC.with_preset("4bit")

    def padded(cache):
        out, cache = jkv.attend(
            cache, *(x[np.zeros(len(cache.lengths), int)] for x in projected(0)), valid=valid[: len(cache.lengths)]
        )
        return out[:, :, 0], cache

    alone = jkv.fidelity(padded, jkv.init(spec, 1))
    assert jkv.fidelity(padded, jkv.init(spec, 2), valid=valid).kl == pytest.approx(alone.kl, rel=0.01)
    with pytest.warns(UserWarning, match="pass valid="):
        jkv.fidelity(padded, jkv.init(spec, 2))


@pytest.mark.slow
def test_a_strict_paged_model_that_stores_before_it_attends(monkeypatch):
    monkeypatch.setattr("jkv.fitting.fit.TRIALS", ((3, 16), (4, 16), (6, 16)))
    q, k, v = projected(0)

    def storing_first(cache):
        cache = jkv.reset(jkv.update(jkv.set_pages(cache, [[0]]), -k, -v), [True])
        cache = jkv.copy_pages(jkv.trim(jkv.update(cache, -k, -v), TOKENS), [-1])
        out, cache = jkv.attend(jkv.update(cache, k, v), q)
        return out[:, :, 0], cache

    cache = jkv.init_paged(SPEC, 1, num_pages=1)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        fitted = jkv.fit(storing_first, cache, bits=6.5, progress=False)
    assert fitted.layers[0].spec.exact is None and 0 < fitted.kl < 0.005
    with refused("cannot follow take"):
        jkv.fit(lambda cache: storing_first(jkv.take(cache, [0])), cache, bits=6.5, progress=False)


@pytest.mark.slow
def test_a_packed_model_is_fitted_and_measured_like_a_plain_one(monkeypatch):
    monkeypatch.setattr("jkv.fitting.fit.TRIALS", ((3, 16), (4, 16), (6, 16)))
    q, k, v = projected(0)

    def plain(cache):
        out, cache = jkv.attend(cache, q, k, v)
        return out[:, :, 0], cache

    def packed(cache):
        out, cache = jkv.attend_packed(cache, q[0], k[0], v[0], [0, TOKENS], rows=[0])
        return out[:, 0], cache

    one, other = (jkv.fit(forward, jkv.init(SPEC, 1), bits=9.0, progress=False) for forward in (plain, packed))
    assert one.layers[0].spec == other.layers[0].spec and other.kl == pytest.approx(one.kl, rel=0.2) and other.kl > 0
    np.testing.assert_allclose(other.layers[0].calibration.key_scale, one.layers[0].calibration.key_scale, rtol=1e-4)


@pytest.mark.parametrize("error", [1e-4, 1e-2, 3.0])
def test_a_kl_far_below_float32s_rounding_is_still_right(error):
    rng = np.random.default_rng(0)
    logits = np.float32(rng.normal(size=(1, 8, 500)) * 3)
    logits[..., 0] = -np.inf
    moved = np.float32(logits + error * rng.normal(size=logits.shape))
    p, q = (x[..., 1:] - np.log(np.exp(x).sum(-1, keepdims=True)) for x in np.float64([logits, moved]))
    found = Reference(logits, np.ones((1, 8), bool)).scores(moved)[0]
    np.testing.assert_allclose(found, (np.exp(p) * (p - q)).sum(-1)[0], rtol=0.05)

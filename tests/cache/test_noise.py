"""A format that wrecks attention is a fault, and one that blurs it a warning, however the model attends."""

import warnings

import jax
import numpy as np
import pytest

import jkv
from tests.support import make_spec, random_qkv, refused

SPEC = make_spec(jkv.Full(64), "fp8", heads=2)
Q, K, V = random_qkv(np.random.default_rng(0), SPEC, 2, 32)
Q[1, :, 2:, :4] += 30
RUINOUS, BLURRING = 300, 40


def keys(offset):
    """Only the second head of the second row has offsets, in the channels where its queries have them."""
    shifted = K.copy()
    shifted[1, :, 1, :4] += offset
    return shifted


def decoding(cache, k):
    for i in range(32):
        out, cache = jkv.attend(cache, Q[:, i, None], k[:, i, None], V[:, i, None])
    return out, cache


def packed(cache, k):
    out, cache = jkv.attend_packed(cache, Q[1], k[1], V[1], [0, 0, 32])
    return jax.numpy.stack([0 * Q[0], out]), cache


def shared(cache, k):
    out, cache = jkv.attend(cache, Q, k, V, write=False)
    return out, jkv.update(cache, k, V)


def after_conversion(cache, k):
    return jkv.attend(jkv.convert(jkv.update(jkv.init(SPEC.with_preset("dense"), 2), k, V), SPEC), Q, causal=False)


WAYS = {
    "prefill": lambda cache, k: jkv.attend(cache, Q, k, V),
    "decoding": decoding,
    "masked": lambda cache, k: jkv.attend(cache, Q, k, V, mask=np.tri(32, dtype=bool)[None]),
    "shared": shared,
    "cross": lambda cache, k: jkv.attend(jkv.update(cache, k, V), Q, causal=False),
    "restored": lambda cache, k: jkv.attend(jkv.restore(jkv.to_payload(jkv.update(cache, k, V)))[0], Q, causal=False),
    "converted": after_conversion,
    "packed": packed,
}


@pytest.mark.parametrize("way", WAYS)
def test_an_eager_call_is_quiet_then_warns_then_raises(way):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        jkv.check(WAYS[way](jkv.init(SPEC, 2), K)[1])
    with pytest.warns(UserWarning, match="blur attention.*jkv.fit"):
        WAYS[way](jkv.init(SPEC, 2), keys(BLURRING))
    with refused("row 1.*wreck attention.*jkv.fit"):
        WAYS[way](jkv.init(SPEC, 2), keys(RUINOUS))


@pytest.mark.parametrize("way", ["prefill", "shared"])
def test_a_traced_call_ruins_the_row_until_it_is_reset(way):
    out, cache = jax.jit(WAYS[way])(jkv.init(SPEC, 2), keys(RUINOUS))
    assert np.isfinite(out[0]).all() and np.isnan(out[1]).all()
    assert np.isnan(jkv.attend(cache, Q, K, V)[0]).all((1, 2, 3)).tolist() == [False, True]
    for call in (jkv.check, jkv.to_payload):
        with refused("row 1.*wreck attention"):
            call(cache)
    assert np.isfinite(jkv.attend(jkv.reset(cache, [True, True]), Q, K, V)[0]).all()


def test_without_calibration_ruin_only_warns_also_after_a_save():
    with pytest.warns(UserWarning, match="jkv.fit"):
        out, cache = jkv.attend(jkv.init(SPEC, 2, calibration=False), Q, keys(RUINOUS), V)
    assert np.isfinite(out).all()
    restored, _ = jkv.restore(jkv.to_payload(cache), like=jkv.init(SPEC, 2, calibration=False))
    with pytest.warns(UserWarning, match="jkv.fit"):
        jkv.check(restored)


def test_fidelity_measures_a_ruinous_format():
    def forward(cache):
        out, cache = jkv.attend(cache, Q, keys(RUINOUS), V)
        return out[:, :, -1], cache

    with pytest.warns(UserWarning, match="jkv.fit"):
        assert jkv.fidelity(forward, jkv.init(SPEC, 2)).kl > 1e-3


def test_a_large_channel_of_the_values_warns():
    with pytest.warns(UserWarning, match="blur attention"):
        jkv.attend(jkv.init(SPEC.with_preset("turbo4"), 2), Q, K, V + 3000 * (np.arange(64) == 0))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [0, 1, 1000])
def test_constant_or_large_inputs_are_sound(size):
    for tokens in ([np.full_like(x, size) for x in (Q, K, V)], [x * size for x in (Q, K, V)]):
        jkv.check(jkv.attend(jkv.init(SPEC.with_preset("turbo4"), 2), *tokens)[1])


@pytest.mark.slow
def test_a_row_of_a_large_batch_is_rated_as_it_would_be_alone():
    spec = make_spec(jkv.Full(64), "fp8")
    q, k, v = random_qkv(np.random.default_rng(0), spec, 40, 32)
    valid = np.arange(32) < np.arange(40)[:, None]
    packed = (x[valid] for x in (q, k, v))
    _, plain = jkv.attend(jkv.init(spec, 40), q, k, v, valid=valid)
    _, flat = jkv.attend_packed(jkv.init(spec, 40), *packed, np.cumsum([0, *valid.sum(1)]))
    rows = [0, 7, 20, 39]
    _, alone = jkv.attend(jkv.init(spec, 4), q[rows], k[rows], v[rows], valid=valid[rows])
    assert alone._calibration.noise[1:, 0, -1].all()
    for cache in (plain, flat):
        np.testing.assert_allclose(np.asarray(cache._calibration.noise)[rows], alone._calibration.noise, rtol=1e-4)

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jkv
from jkv.encodings import floats
from jkv.encodings.rotation import IN_XLA
from tests.support import refused

LOSSY = [jkv.Fp8(), jkv.RotatedInt(8), jkv.RotatedInt(3), jkv.TurboQuantPolar(4), jkv.Affine(4, 32)]


def distortion(encoding, x, dtype="float32", **options):
    error = np.float64(jkv.roundtrip(x, jkv.Format(dtype, encoding), **options)) - x
    return np.square(error).sum() / np.square(np.float64(x)).sum()


@pytest.mark.parametrize(
    ("encoding", "expected"),
    [
        (jkv.TurboQuantPolar(2), 0.116),
        (jkv.TurboQuantPolar(3), 0.0339),
        (jkv.TurboQuantPolar(4), 0.0093),
        (jkv.TurboQuantPolar(8), 4.3e-5),
        (jkv.RotatedInt(2), 0.129),
        (jkv.RotatedInt(3), 0.0354),
        (jkv.RotatedInt(4), 0.0099),
        (jkv.RotatedInt(8), 4.1e-5),
        (jkv.Fp8(), 6.6e-4),
    ],
)
def test_distortion_on_random_vectors(encoding, expected):
    assert distortion(encoding, np.random.default_rng(0).normal(size=(2000, 128))) == pytest.approx(expected, rel=0.04)


@pytest.mark.parametrize("dim", [6, 7, 64, 80, 96, 192, 256])
def test_the_rotation_is_orthogonal_and_spreads_an_outlier(dim):
    matrix = np.float64(IN_XLA.forward(jnp.eye(dim)))
    np.testing.assert_allclose(matrix @ matrix.T, np.eye(dim), atol=1e-5)
    np.testing.assert_allclose(IN_XLA.backward(matrix), np.eye(dim), atol=1e-5)
    assert np.abs(matrix).max() * dim**0.5 < 2


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn])
def test_narrow_floats_agree_with_numpy(dtype):
    info = jnp.finfo(dtype)
    patterns = np.arange(2**info.bits).astype(f"uint{info.bits}")
    values = patterns.view(dtype).astype(np.float32)
    usable = np.isfinite(values) & ((np.abs(values) > 1e-36) | (values == 0))  # XLA flushes float32 subnormals
    patterns, values = np.int32(patterns[usable]), values[usable]
    np.testing.assert_array_equal(floats.from_bits(patterns, dtype), values)
    np.testing.assert_array_equal(floats.to_bits(values, dtype) & (2**info.bits - 1), patterns)
    midpoints = np.unique(values)[1:] / 2 + np.unique(values)[:-1] / 2
    for x in (midpoints, midpoints * np.float32(1.0001)):
        np.testing.assert_array_equal(floats.round_to(x, dtype), x.astype(dtype).astype(np.float32))


@pytest.mark.parametrize("encoding", LOSSY)
def test_extreme_vectors(encoding):
    x = np.random.default_rng(1).normal(size=(4, 64))
    for scale in (1e-25, 1e30):
        assert distortion(encoding, x * scale) < 0.05
    assert distortion(encoding, np.sign(x) * 65000 * (x > -1), "float16") < 0.05
    x[0], x[1, 5], x[2, 5] = 0, np.nan, np.inf
    decoded = np.asarray(jkv.roundtrip(x, jkv.Format("float32", encoding)))
    assert not decoded[0].any() and np.isnan(decoded[1, 5]) and not np.isfinite(decoded[2, 5])
    assert np.isfinite(decoded[3]).all()


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_affine_is_within_half_a_step(bits):
    x = np.random.default_rng(2).normal(size=(50, 4, 32)) * [[1], [10], [100], [0.01]]
    decoded = jkv.roundtrip(x.reshape(50, 128), jkv.Format("float32", jkv.Affine(bits, 32))).reshape(x.shape)
    assert (np.abs(decoded - x) <= 0.501 * np.ptp(x, axis=-1, keepdims=True) / (2**bits - 1)).all()


def skewed_samples():
    rng = np.random.default_rng(3)
    q = rng.normal(size=(1, 300, 4, 64)) + 2 * rng.normal(size=(2, 64)).repeat(2, 0)
    return np.float32(q), np.float32(
        rng.normal(size=(1, 300, 2, 64)) * rng.lognormal(size=64) + 3 * rng.normal(size=64)
    )


def score_error(q, k, calibration):
    error = jkv.roundtrip(k, jkv.Format("float32", jkv.RotatedInt(4)), calibration=calibration) - k
    return jnp.square(jnp.einsum("phd,thd->hpt", q[0, :, ::2], error[0])).mean()


def test_each_part_of_a_calibration_lowers_the_error_of_scores():
    q, k = skewed_samples()
    full = jkv.calibrate(q, k)
    np.testing.assert_allclose(full.key_mean, k[0, 1:].mean(0), atol=1e-4)
    for name, neutral in (("key_mean", 0), ("key_scale", 1), ("query_mean", 0)):
        without = jkv.Calibration(**vars(full) | {name: jnp.full((2, 64), neutral, jnp.float32)})
        assert score_error(q, k, without) > 1.2 * score_error(q, k, full), name


def test_bad_calibration_samples_are_refused():
    q, k = skewed_samples()
    with refused("at least 2 tokens"):
        jkv.calibrate(q[:, :1], k[:, :1])
    with refused("finite"):
        jkv.calibrate(q, k * np.nan)
    with refused(r"\[1, 64\], got \(2, 64\)"):
        jkv.roundtrip(k[:, :, :1], jkv.Format("float32"), calibration=jkv.calibrate(q, k))


@pytest.mark.parametrize("encoding", [jkv.Dense(), *LOSSY])
def test_the_gradient_passes_straight_through(encoding):
    x, weights = np.float32(np.random.default_rng(4).normal(size=(2, 3, 64)))
    gradient = jax.grad(lambda x: (jkv.roundtrip(x, jkv.Format("float32", encoding)) * weights).sum())(x)
    np.testing.assert_array_equal(gradient, weights)


def test_optax_tunes_a_calibration_against_a_format():
    q, k = skewed_samples()
    optimizer, zeros = optax.adam(0.1), jnp.zeros((2, 64))

    def loss(parameters):
        return score_error(q, k, jkv.Calibration(parameters[0], jnp.exp(parameters[1]), zeros))

    @jax.jit
    def step(parameters, state):
        updates, state = optimizer.update(jax.grad(loss)(parameters), state)
        return optax.apply_updates(parameters, updates), state

    parameters, state = (zeros, zeros), optimizer.init((zeros, zeros))
    for _ in range(40):
        parameters, state = step(parameters, state)
    assert loss(parameters) < 0.4 * loss((zeros, zeros))

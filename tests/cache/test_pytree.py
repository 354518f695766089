"""jkv under JAX's and Flax's habits: mapped leaves, traced arguments, strict modes, serialization and eager calls."""

import dataclasses

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jkv
from tests.model import Model
from tests.support import (
    assert_close,
    assert_same,
    compilations,
    held,
    make_spec,
    numbered,
    random_calibration,
    random_qkv,
    refused,
)

SPEC = make_spec(jkv.Full(600), "4bit", heads=2)
RNG = np.random.default_rng(0)
CALIBRATION, TOKENS = random_calibration(RNG, SPEC), random_qkv(RNG, SPEC, 2, 8)


@pytest.fixture(scope="module")
def cache():
    return jkv.update(jkv.init(SPEC, 2, calibration=CALIBRATION), *random_qkv(RNG, SPEC, 2, 32)[1:])


def paged():
    return jkv.set_pages(jkv.init_paged(SPEC, 2, num_pages=2, page_size=8), [[1], [0]])


def test_a_map_over_the_rows_equals_take(cache):
    assert_same(jax.tree.map(lambda x: x[np.array([1, 0])], cache), jkv.take(cache, [1, 0]))
    assert_same(repeated := jax.tree.map(lambda x: jnp.repeat(x, 2, 0), cache), jkv.take(cache, [0, 0, 1, 1]))
    assert repeated.calibration.key_mean.shape == (2, 64)


@pytest.mark.parametrize(
    "mangle", [lambda x: x.astype("bfloat16"), lambda x: x[..., :1], lambda x: x[0], lambda x: x.sum()]
)
def test_mangled_leaves_are_refused(cache, mangle):
    mangled = jax.tree.map(mangle, cache)
    for call in (lambda: jkv.attend(mangled, *TOKENS), lambda: jkv.trim(mangled, 1), lambda: jkv.to_payload(mangled)):
        with refused("only the rows of a contiguous cache"):
            call()


@pytest.mark.parametrize("mangle", [lambda x: x[np.array([1, 0])], lambda x: jnp.repeat(x, 2, 0)])
def test_a_map_over_a_page_pool_is_refused(mangle):
    with refused("use jkv.take"):
        jkv.read(jax.tree.map(mangle, paged()))


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.slow
def test_a_callers_own_shard_map(cache, check_vma):
    mesh = jax.make_mesh((2,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))

    def step(cache, *tokens):
        out, cache = jkv.attend(cache, *tokens)
        return out, jkv.read(jkv.trim(jkv.update(cache, *tokens[1:]), 1))

    mapped = jax.shard_map(step, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"), check_vma=check_vma)
    for ours, theirs in zip(*(jax.tree.leaves(jax.jit(f)(cache, *TOKENS)) for f in (mapped, step))):
        assert_close(ours, theirs, SPEC)


@pytest.mark.slow
def test_strict_promotion(cache, tmp_path):
    jax.clear_caches()
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        calibration = jkv.calibrate(*TOKENS[:2])
        _, own = jax.jit(jkv.attend)(jkv.init(SPEC, 2, calibration=calibration), *TOKENS, softcap=50)
        own = jkv.insert(jkv.reset(jkv.trim(own, 1), [True, False]), 0, jkv.take(own, [1]))
        jkv.check(own := jkv.convert(own, SPEC.with_preset("fp8", "bfloat16")))
        jkv.save(tmp_path / "cache", own)
        jkv.read(jkv.load(tmp_path / "cache")[0])
        jkv.roundtrip(TOKENS[1], SPEC.key_format, calibration=calibration)
        jkv.attend_packed(jkv.copy_pages(paged(), [-1, -1]), *(x[0] for x in TOKENS), [0, 1, 5])
    assert own.lengths.tolist() == [8, 7]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("softcap", 0.0),
        ("softcap", np.nan),
        ("scale", np.inf),
        ("valid", np.float32([[-1e9] + [0] * 7] * 2)),
        ("mask", np.full((1, 8, 8), 2)),
    ],
)
def test_what_raises_eagerly_flags_under_a_trace(cache, name, value):
    with refused(name, name):
        jkv.attend(cache, *TOKENS, **{name: value})
    out, flagged = jax.jit(jkv.attend)(cache, *TOKENS, **{name: value})
    assert np.isnan(out).all() and flagged.lengths.tolist() == [32, 32]
    with refused(name, name):
        jkv.check(flagged)


def test_a_bad_calibration_flags_under_a_trace():
    bad = dataclasses.replace(CALIBRATION, key_scale=-CALIBRATION.key_scale)
    with refused("positive key_scale"):
        jkv.init(SPEC, 1, calibration=bad)
    flagged = jax.jit(lambda calibration: jkv.init(SPEC, 1, calibration=calibration))(bad)
    for each in (flagged, jkv.reset(flagged, [True])):
        with refused("positive key_scale"):
            jkv.check(each)


def test_a_number_that_overflows_float16_is_a_fault():
    cache, (q, k, v) = jkv.init(make_spec(jkv.Full(8), dtype="float16"), 2), numbered([1, 2], [3, 4])
    k[0, 1, 0, 0] = -70000
    with refused("row 0.*finite key overflows", "k"):
        jkv.update(cache, k, v)
    out, flagged = jax.jit(jkv.attend)(cache, q, k, v)
    assert np.isnan(out[0]).all() and held(flagged) == [[], [3, 4]]
    assert held(jkv.update(cache, k, v, valid=[[1, 0], [1, 1]])) == [[1], [3, 4]]


def test_eager_calls_share_a_few_token_counts():
    rng, spec = np.random.default_rng(0), make_spec(jkv.Full(600))
    cache, model = jkv.attend(jkv.init(spec, 1), *(first := random_qkv(rng, spec, 1, 9)))[1], Model(spec, 1)
    model.attend(*first)
    for count in (10, 17, 31):
        tokens = random_qkv(rng, spec, 1, count)
        with compilations() as events:
            out, cache = jkv.attend(cache, *tokens)
        assert not [event for event in events if event[0].startswith("backend")]
        assert_close(out, model.attend(*tokens), spec)


def test_flax_serialization(cache):
    for own in (cache, jkv.update(paged(), *TOKENS[1:])):
        like = {"cache": jkv.reset(own, [True, True]), "step": 0}
        data = flax.serialization.to_bytes({"cache": own, "step": 3})
        assert_same(jkv.read(flax.serialization.from_bytes(like, data)["cache"]), jkv.read(own))
    with refused("checksum"):
        flax.serialization.from_bytes(like, data.replace(b'\\"lengths\\": [8, 8]', b'\\"lengths\\": [7, 9]'))


def test_layers_pair_by_name_or_by_number_or_not_at_all():
    layers = [jkv.update(jkv.init(make_spec(jkv.Full(4)), 1), *numbered([i])[1:]) for i in range(12)]
    named = {f"layer_{i}": cache for i, cache in enumerate(layers)}
    assert [held(cache) for cache in jkv.restore(jkv.to_payload(named), like=layers)[0]] == [[[i]] for i in range(12)]
    restored, _ = jkv.restore(jkv.to_payload(layers), like=named)
    assert [held(restored[name]) for name in named] == [[[i]] for i in range(12)]
    with refused("arrange like as the saved"):
        jkv.restore(jkv.to_payload({"local": layers[0], "global": layers[1]}), like=layers[:2])


def test_init_cache_empties_an_attached_cache():
    layer, (first, second) = (
        nnx.MultiHeadAttention(2, 16, decode=True, rngs=nnx.Rngs(0)),
        RNG.normal(size=(2, 1, 1, 16)),
    )

    def two_texts():
        for x in (first, second):
            layer.init_cache((1, 8, 16))
            y = layer(x)
        return y

    expected = two_texts()
    jkv.flax.attach(layer, batch_size=1, retention=jkv.Full(8))
    np.testing.assert_allclose(two_texts(), expected, atol=1e-5)
    assert jkv.flax.caches(layer)[0].lengths.tolist() == [1]


def test_attach_makes_an_encoder_causal_only_if_asked():
    model, x = nnx.Dict(encoder=nnx.MultiHeadAttention(2, 16, decode=False, rngs=nnx.Rngs(0))), np.ones((1, 3, 16))
    jkv.flax.attach(model, batch_size=1, retention=jkv.Full(8))
    for call in (lambda model: model.encoder(x), nnx.jit(lambda model: model.encoder(x))):
        with refused("encoder was called with no mask.*skip", "assume_causal"):
            call(model)
    assert jkv.flax.caches(model)[0].lengths.tolist() == [0]
    causal = model.encoder(x, mask=np.tri(3))
    jkv.flax.attach(model, batch_size=1, retention=jkv.Full(8), assume_causal=True)
    assert_same(model.encoder(x), causal)


def test_a_page_that_nobody_wrote_is_not_served():
    spec = make_spec(jkv.Window(8))
    prefilled = jkv.update(jkv.init(spec, 1), *numbered(range(32))[1:])
    cache = jkv.insert(
        jkv.set_pages(jkv.init_paged(spec, 2, num_pages=8, page_size=4), [range(8), [-1] * 8]), 0, prefilled
    )
    assert held(jkv.set_pages(cache, [range(8)] * 2, [32, 32])) == [list(range(24, 32))] * 2
    with refused("row 1.*does not hold"):
        jkv.set_pages(cache, [range(8)] * 2, [32, 12])


def test_copy_pages_comes_before_set_pages():
    cache = jkv.set_pages(jkv.init_paged(make_spec(jkv.Full(8)), 2, num_pages=4, page_size=4), [[0], [1]])
    forked = jkv.take(jkv.update(cache, *numbered([1, 2, 3], [4, 5, 6])[1:]), [0, 0])
    assert held(jkv.set_pages(jkv.copy_pages(forked, [-1, 2]), [[0], [2]], [3, 3])) == [[1, 2, 3]] * 2
    for page in (1, 2):  # one with another row's tokens, and a blank one
        with refused("copy_pages comes before set_pages"):
            jkv.copy_pages(jkv.set_pages(forked, [[0], [page]], [3, 3]), [-1, page])

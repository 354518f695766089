import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jkv
import jkv.flax
from tests.support import assert_same, make_spec, refused

X = np.random.default_rng(0).normal(size=(2, 9, 16)).astype(np.float32)
OPTIONS = {"batch_size": 2, "retention": jkv.Full(16)}
# Flax 0.12.4, which sglang-jax pins, has no grouped queries.
GROUPED = {"num_kv_heads": 2} if "num_kv_heads" in inspect.signature(nnx.MultiHeadAttention.__init__).parameters else {}
assert_near = functools.partial(np.testing.assert_allclose, atol=2e-5)


def attention(rngs=None, **options):
    return nnx.MultiHeadAttention(4, 16, rngs=rngs or nnx.Rngs(0), **{"decode": False} | GROUPED | options)


class Model(nnx.Module):
    """As users write them: it makes its own causal mask."""

    def __init__(self, **options):
        self.layers = nnx.List([attention(nnx.Rngs(i), **options) for i in range(2)])

    def __call__(self, x, **options):
        for layer in self.layers:
            x = x + layer(x, mask=nnx.make_causal_mask(x[..., 0]), **options)
        return x


def in_chunks(call):
    return np.concatenate([call(X[:, :4]), call(X[:, 4:5]), call(X[:, 5:])], 1)


def rope():
    if not hasattr(nnx, "RoPE"):
        pytest.skip("this Flax has no RoPE")
    return {"attention_fn": functools.partial(nnx.dot_product_attention_with_rope, rope=nnx.RoPE(100.0))}


@pytest.mark.parametrize(
    "options", [dict, lambda: {"normalize_qk": True, "decode": True}, rope], ids=["plain", "decode", "rope"]
)
@pytest.mark.slow
def test_an_attached_model_equals_its_causal_forward_pass(options):
    model = Model(**options())
    expected, before = model(X, decode=False), nnx.split(model)
    jkv.flax.attach(model, **OPTIONS)
    assert_near(in_chunks(model), expected)
    jkv.flax.set_caches(model, jkv.trim(jkv.flax.caches(model), 9))
    assert_near(in_chunks(functools.partial(nnx.jit(lambda model, x: model(x), donate_argnums=0), model)), expected)
    assert [cache.lengths.tolist() for cache in jkv.flax.caches(model)] == [[9, 9]] * 2
    jkv.flax.detach(model)
    assert nnx.graphdef(model) == before[0]
    assert_same(model(X, decode=False), expected)


def test_scan_over_layers_and_over_time():
    stack = nnx.vmap(lambda key: attention(nnx.Rngs(key)))(jax.random.split(jax.random.key(0), 3))
    over_layers = nnx.scan(lambda x, layer: x + layer(x, mask=np.tri(x.shape[1])), out_axes=nnx.Carry)
    expected = over_layers(X, stack)
    jkv.flax.attach(stack, **OPTIONS)
    with jkv.flax.padding(stack, np.zeros((2, 4), bool)):
        over_layers(X[:, :4], stack)
    assert_near(in_chunks(lambda x: over_layers(x, stack)), expected)

    model = Model()
    expected = model(X)
    jkv.flax.attach(model, **OPTIONS)
    _, outputs = nnx.scan(
        lambda model, x: (model, model(x[:, None])[:, 0]), in_axes=(nnx.Carry, 1), out_axes=(nnx.Carry, 1)
    )(model, X)
    assert_near(outputs, expected)


def test_padding_and_presets():
    model = Model()
    expected = model(X[1:, 3:])
    jkv.flax.attach(model, **OPTIONS)
    jkv.flax.attach(model, **OPTIONS, preset="8bit")
    with jkv.flax.padding(model, np.arange(9) >= np.array([[0], [3]])):
        out = nnx.jit(lambda model: model(X))(model)
    assert 1e-5 < np.abs(out[1:, 3:] - expected).max() < 0.05
    model(X[:, :1])
    assert jkv.flax.caches(model)[1].lengths.tolist() == [10, 7]


def test_subclasses_keep_their_methods_and_cross_attention_can_be_left_out():
    class Doubled(nnx.MultiHeadAttention):
        def __call__(self, x):
            return 2 * super().__call__(x, decode=False, mask=np.tri(x.shape[1]))

    model = nnx.Dict(own=Doubled(4, 16, rngs=nnx.Rngs(0)), cross=attention())
    expected = model.own(X), model.cross(X, X[:, :2])
    jkv.flax.attach(model, **OPTIONS, skip=lambda path: path == "cross")
    assert_near(in_chunks(model.own), expected[0])
    assert_same(model.cross(X, X[:, :2]), expected[1])
    jkv.flax.detach(model)
    assert type(model.own) is Doubled


@pytest.mark.parametrize(
    ("call", "field"),
    [
        (lambda layer: layer(X, deterministic=False), "deterministic"),
        (lambda layer: layer(X, mask=jnp.ones((9, 9))), "mask"),
        (lambda layer: layer(X, mask=jnp.eye(9)), "mask"),
        (lambda layer: layer(X, mask=jnp.ones((9, 16))), "mask"),
        (lambda layer: layer(X, X + 1), "inputs_k"),
        (lambda layer: layer(X, sow_weights=True), "sow_weights"),
        (lambda layer: layer(X[0]), "inputs_q"),
        (lambda layer: (nnx.jit(lambda m: m(X, mask=jnp.eye(9)))(layer), jkv.check(jkv.flax.caches(layer))), "mask"),
        (lambda layer: jkv.flax.set_caches(layer, [jkv.init(make_spec(jkv.Full(4)), 2)]), "caches"),
        (lambda _: jkv.flax.attach(attention(attention_fn=lambda *a, **k: a[0]), **OPTIONS), "attention_fn"),
        (lambda layer: jkv.flax.attach(nnx.List([layer, layer]), **OPTIONS), "model"),
        (lambda _: jkv.flax.caches(attention()), "model"),
    ],
)
def test_what_cannot_be_honoured_raises(call, field):
    layer = attention(dropout_rate=0.1, deterministic=True)
    jkv.flax.attach(layer, **OPTIONS, assume_causal=True)
    with refused(".", field):
        call(layer)


SPEC = make_spec(jkv.Window(5, keep=1), "4bit", heads=2, dim=8, exact=jkv.Exact(1, 2))


@pytest.mark.slow
def test_the_nnx_layer_trains_on_what_its_cache_will_show():
    layer = jkv.flax.Attention(16, 4, SPEC, rope_theta=100.0, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(layer, optax.adam(0.02), wrt=nnx.Param)

    @nnx.jit
    def train(layer, optimizer):
        loss, gradients = nnx.value_and_grad(lambda layer: jnp.square(layer(X)[0] - X).mean())(layer)
        optimizer.update(layer, gradients)
        return loss, gradients

    first, gradients = train(layer, optimizer)
    assert all(leaf.any() for leaf in jax.tree.leaves(gradients))
    assert [train(layer, optimizer)[0] for _ in range(30)][-1] < first / 3
    valid, cache = np.arange(9) >= np.array([[0], [2]]), jkv.init(SPEC, 2)
    start, cache = layer(X[:, :4], cache, valid=valid[:, :4])
    assert_near(np.concatenate([start, layer(X[:, 4:], cache)[0]], 1), layer(X, valid=valid)[0])


@pytest.mark.slow
def test_the_linen_layer_keeps_its_cache_in_the_cache_collection():
    layer = jkv.flax.LinenAttention(4, SPEC, rope_theta=100.0, decode=True)
    variables = layer.init(jax.random.key(0), X)
    expected = layer.clone(decode=False).apply({"params": variables["params"]}, X)

    def call(x):
        y, changed = jax.jit(functools.partial(layer.apply, mutable="cache"))(variables, x)
        variables.update(changed)
        return y

    assert_near(in_chunks(call), expected)
    assert variables["cache"]["kv"].lengths.tolist() == [9, 9]


def test_attach_takes_fitted_formats():
    model = nnx.MultiHeadAttention(2, 64, decode=True, rngs=nnx.Rngs(0))
    x = np.float32(np.random.default_rng(0).normal(size=(1, 32, 64)))

    def forward(caches):
        jkv.flax.set_caches(model, caches)
        return model(x), jkv.flax.caches(model)

    jkv.flax.attach(model, batch_size=1, retention=jkv.Full(32))
    fitted = jkv.fit(forward, jkv.flax.caches(model), preset="8bit")
    jkv.flax.attach(model, batch_size=3, retention=jkv.Full(64), preset=fitted)
    (cache,) = jkv.flax.caches(model)
    assert cache.key_format.encoding == jkv.RotatedInt(8) and cache.lengths.shape == (3,)
    np.testing.assert_array_equal(cache.calibration.key_mean, fitted.layers[0].calibration.key_mean)

"""The loops that a CPU runs for a few queries."""

import jax
import numpy as np
import pytest

import jkv
from jkv.backends.xla import matmul
from tests.model import Model
from tests.support import assert_close, make_spec, random_qkv

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="accelerators take matrix products")


@pytest.fixture(autouse=True)
def no_matrix_products(monkeypatch):
    monkeypatch.delattr(matmul, "scores")
    monkeypatch.delattr(matmul, "weighted")


def integer_spec(retention, key_bits, value_bits, **fields):
    keys, values = (jkv.Format("float32", jkv.RotatedInt(bits)) for bits in (key_bits, value_bits))
    return make_spec(retention, heads=2, key_format=keys, value_format=values, **fields)


@pytest.mark.parametrize(
    ("spec", "page_size"),
    [
        (integer_spec(jkv.Full(700), 4, 8, dim=128, value_dim=21), None),
        (integer_spec(jkv.Window(300), 8, 2, dim=42, value_dim=80), None),
        (integer_spec(jkv.Full(1024), 2, 4, dim=24), 512),
        (make_spec(jkv.Chunked(500), "dense", "bfloat16", dim=33, value_dim=15), None),
    ],
    ids=["full", "window", "large pages", "bfloat16"],
)
def test_against_the_model(spec, page_size):
    rng, model, cache = np.random.default_rng(0), Model(spec, 2), jkv.init(spec, 2)
    if page_size:
        cache = jkv.set_pages(jkv.init_paged(spec, 2, num_pages=4, page_size=page_size), [[3, 0], [1, 2]])
    _, k, v = random_qkv(rng, spec, 2, 600)
    valid = np.arange(600) < np.array([[600], [5]])
    model.update(k, v, valid)
    tokens = random_qkv(rng, spec, 2, 1, group=3)
    assert_close(jkv.attend(jkv.update(cache, k, v, valid=valid), *tokens)[0], model.attend(*tokens), spec)


@pytest.mark.parametrize("spec", [integer_spec(jkv.Full(64), 4, 8), make_spec(jkv.Full(64), "dense", "bfloat16")])
def test_magnitudes_do_not_matter_nor_does_a_trimmed_nan(spec):
    rng = np.random.default_rng(0)
    (_, k, v), q = random_qkv(rng, spec, 1, 60), random_qkv(rng, spec, 1, 1)[0]
    k[:, -1] = v[:, -1] = np.nan
    outputs = [
        np.asarray(jkv.attend(jkv.trim(jkv.update(jkv.init(spec, 1), k / scale, v * scale), 1), q * scale)[0]) / scale
        for scale in (1.0, 2.0**-90, 2.0**105)
    ]
    assert_close(outputs[1:], [outputs[0]] * 2, spec)

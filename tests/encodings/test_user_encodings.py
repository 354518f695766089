"""Encodings that users define: every optional hook on every back end, and saving them."""

import dataclasses
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest

import jkv
from jkv.encodings.base import divide, peak, stored_gain
from jkv.saving import registry
from tests.model import Model
from tests.support import (
    assert_close,
    assert_reads_like,
    assert_same,
    make_spec,
    pair,
    random_calibration,
    random_qkv,
    refused,
)


@dataclasses.dataclass(frozen=True)
class Sixteenths(jkv.Encoding):
    """An offset and a rotation, with no scale and no gain."""

    rotated = True
    offset = -8.0

    def code_bits(self, dtype):
        return 8

    def num_scales(self, dim, dtype):
        return 0

    def gain(self, scales):
        return None

    def encode(self, x, dtype, direction, in_kernel):
        return jkv.Encoded(jnp.clip((x + 8) * 16 + 0.5, 0, 255).astype(jnp.int32), [])

    def levels(self, encoded, dtype, axis):
        return encoded.codes.astype(jnp.float32) * (1 / 16)


@dataclasses.dataclass(frozen=True)
class Scaled(jkv.Encoding):
    """A gain of its own making, signed codes, a machine type, and a field."""

    top: int = 100
    signed = True
    levels_fit_bfloat16 = True

    def code_bits(self, dtype):
        return 8

    def native_dtype(self, dtype):
        return jnp.dtype("int8")

    def gain(self, scales):
        return super().gain(scales) * (1 / self.top)

    def encode(self, x, dtype, direction, in_kernel):
        gain, scales = stored_gain(peak(x))
        return jkv.Encoded((divide(x, gain) * self.top).astype(jnp.int32), scales)

    def levels(self, encoded, dtype, axis):
        return encoded.codes.astype(jnp.float32)


@dataclasses.dataclass(frozen=True)
class Negated(jkv.RotatedInt):
    def levels(self, encoded, dtype, axis):
        return -super().levels(encoded, dtype, axis)


@pytest.fixture(autouse=True)
def own_registry():
    with mock.patch.dict(registry._REGISTERED):
        yield


@pytest.mark.parametrize(
    "formats", [pair(Sixteenths(), Scaled()), pair(Scaled(), Sixteenths(), "bfloat16")], ids=["keys", "values"]
)
def test_every_hook(formats, backend):
    spec, rng = make_spec(jkv.Full(32), exact=jkv.Exact(1, 2), **formats), np.random.default_rng(0)
    if backend == "cpu":
        assert jkv.init(spec, 1).backend == "xla"
        with refused("built-in encodings only"):
            jkv.init(spec, 1, backend="cpu")
        return
    calibration = random_calibration(rng, spec)
    cache, model = jkv.init(spec, 1, backend=backend, calibration=calibration), Model(spec, 1, calibration)
    for _ in range(3):
        tokens = random_qkv(rng, spec, 1, 8)
        out, cache = jkv.attend(cache, *tokens, softcap=4.0)
        assert_close(out, model.attend(*tokens, softcap=4.0), spec)
    assert_reads_like(cache, model)


def test_an_encoding_may_refuse_the_kernels_or_a_dim():
    class Picky(Scaled):
        runs_in_kernels = False

        def check_dim(self, field, dim):
            if dim % 2:
                raise jkv.KVCacheError("odd", field)

    with refused("cannot decode"):
        jkv.init(make_spec(jkv.Full(8), **pair(Picky(), Picky())), 1, backend="tpu")
    with refused("odd", "head_dim"):
        make_spec(jkv.Full(8), dim=7, **pair(Picky(), Picky()))


@pytest.mark.parametrize("encoding", [Scaled(50), Negated(8)], ids=str)
@pytest.mark.slow
def test_only_a_registered_encoding_is_saved_and_loaded(encoding):
    spec = make_spec(jkv.Full(8), **pair(encoding, encoding))
    cache = jkv.update(jkv.init(spec, 1), *random_qkv(np.random.default_rng(0), spec, 1, 8)[1:])
    with refused("register_encoding"):
        jkv.to_payload(cache)
    jkv.register_encoding(type(encoding), name="mine")
    restored, _ = jkv.restore(payload := jkv.to_payload(cache))
    assert restored.spec == spec
    assert_same(jkv.read(restored), jkv.read(cache))
    registry._REGISTERED.clear()
    with refused("'mine' is unknown"):
        jkv.restore(payload)


def test_registration_finds_codes_that_do_not_fit():
    class Unsigned(Scaled):
        signed = False

    with refused("off from roundtrip"):
        jkv.register_encoding(Unsigned)
    with refused("is taken"):
        jkv.register_encoding(Scaled, name="Fp8")

"""`"auto"` tries a Pallas back end out before it trusts it. Here the CPU's back end plays that part."""

from unittest import mock

import jax
import pytest

import jkv
from jkv import backends
from jkv.backends import cpu, xla
from jkv.operations import first_use
from tests.support import HAS_GPU_KERNELS, make_spec

SPEC = make_spec(jkv.Full(64), dim=16)


class Wrong(xla.Xla):
    def attend(self, *arguments):
        result = super().attend(*arguments)
        return result._replace(weighted=-result.weighted)


class Broken(xla.Xla):
    def write(self, *_):
        raise RuntimeError("Mosaic failed to compile")


@pytest.fixture
def plant(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(backends, "PALLAS", ("cpu",))

    def plant(backend):
        """As in a new process."""
        monkeypatch.setattr(cpu, "BACKEND", backend)
        first_use._verdict.cache_clear()
        jax.clear_caches()

    yield plant
    plant(cpu.BACKEND)


@pytest.mark.parametrize(("planted", "message"), [(Wrong(), "differ from XLA"), (Broken(), "Mosaic failed")])
def test_a_bad_kernel_gives_way_to_xla_with_one_warning(plant, planted, message):
    plant(planted)
    assert jkv.init(SPEC, 1, backend="cpu").backend == "cpu"
    with pytest.warns(UserWarning, match=f"{message}.*jkv selftest.*jax {jax.__version__}") as caught:
        assert (
            jax.jit(lambda: jkv.init(SPEC, 1))().backend
            == jkv.init(make_spec(jkv.Window(8), dim=16), 2).backend
            == "xla"
        )
    assert len(caught) == 1


def test_a_success_is_remembered(plant):
    plant(xla.Xla())
    assert jkv.init(SPEC, 1).backend == "cpu"
    first_use._verdict.cache_clear()
    with mock.patch.object(first_use, "_failure", side_effect=AssertionError):
        assert jkv.init(SPEC, 1).backend == "cpu"


def test_a_failure_on_one_host_counts_on_all(plant):
    plant(xla.Xla())
    gathered = mock.patch("jax.experimental.multihost_utils.process_allgather", lambda own: own | True)
    with gathered, pytest.warns(UserWarning, match="another host"):
        assert not first_use._verdict("cpu", make_spec(jkv.Window(8), heads=2, dim=16), jax.devices()[0], True)


@pytest.mark.interpreters
@pytest.mark.parametrize("name", backends.PALLAS[: 1 + HAS_GPU_KERNELS])
def test_the_real_kernels_pass(name, monkeypatch):
    monkeypatch.setattr(first_use, "_LENGTHS", (140, 9))  # the interpreters are slow
    with backends.interpreted(name):
        assert (
            first_use._failure(name, make_spec(jkv.Window(99, keep=2), "3bit", "bfloat16", 2), jax.devices()[0]) is None
        )

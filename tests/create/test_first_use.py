"""`"auto"` tries a Pallas back end out before it trusts it. Here the CPU plays the device, with planted kernels."""

import dataclasses
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

import jkv
from jkv import backends
from jkv.backends import cpu, xla
from jkv.create import first_use
from tests.support import HAS_GPU_KERNELS, ROOT, make_spec, pair, run_hosts

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the CPU plays the device")

SPEC = make_spec(jkv.Full(64), dim=16)


class Wrong(xla.Xla):
    """Only past 2,048 tokens, with a calibration, on pages of 256."""

    def attend_chunk(self, storage, *arguments):
        result = super().attend_chunk(storage, *arguments)
        is_wrong = (storage.ends > 2048) & storage.calibration.given.key_mean.any() & (storage.layout.page_size == 256)
        return result._replace(total=jnp.where(is_wrong[:, None, None], 1.1, 1) * result.total)


class Misreads(xla.Xla):
    def read(self, *arguments):
        return tuple(-x for x in super().read(*arguments))


class Broken(xla.Xla):
    def step_chunk(self, *_):
        raise RuntimeError("Mosaic failed to compile")


@pytest.fixture(autouse=True)
def as_a_gpu(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(backends, "PALLAS", ("cpu",))
    monkeypatch.setattr(cpu, "BACKEND", xla.Xla())
    forget()


@pytest.fixture
def as_a_tpu(monkeypatch):
    monkeypatch.setattr(first_use, "_ONE_PROCESS_PLATFORMS", ("cpu",))


@pytest.fixture
def trial(as_a_tpu, monkeypatch):
    monkeypatch.setattr(first_use, "_failure", passing := mock.Mock(return_value=None))
    return passing


def forget():
    """As in a new process."""
    first_use._verdict.cache_clear()
    backends.warn_once.cache_clear()


def chosen(spec=SPEC):
    forget()
    return jax.eval_shape(lambda: jkv.init(spec, 1)).backend


def planted(launch):
    """A trial of kernels that call `launch` as they run. It leaves XLA's half out, which takes seconds to compile."""

    def failure(layout, device):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        jax.jit(lambda: jax.debug.callback(launch))()
        jax.effects_barrier()

    return failure


def run_script(folder, text):
    (folder / "script.py").write_text(f"import jkv\njkv.backends.PALLAS = ('cpu',)\n{text}")
    variables = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.run([sys.executable, "script.py"], cwd=folder, env=variables, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("kernels", "message"),
    [(Wrong(), "differ from XLA by 9%"), (Misreads(), "differ from XLA by 2..%"), (Broken(), "Mosaic failed")],
)
@pytest.mark.slow
def test_a_bad_kernel_gives_way_to_xla_with_one_warning(as_a_tpu, monkeypatch, request, kernels, message):
    def backend_for(retention, **options):
        spec = make_spec(retention, "8bit", dim=16)
        return jax.eval_shape(lambda: jkv.init_paged(spec, 1, num_pages=1, page_size=256, **options)).backend

    monkeypatch.setattr(cpu, "BACKEND", kernels)
    # Another tile for each, so that they share XLA's traces but not their own.
    monkeypatch.setattr(kernels, "tile", lambda *_: 256 >> request.node.callspec.indices["kernels"], raising=False)
    assert backend_for(jkv.Full(64), backend="cpu") == "cpu"
    with pytest.warns(UserWarning, match=f"{message}.*JKV_BACKEND.*jkv selftest.*jax {jax.__version__}") as caught:
        assert backend_for(jkv.Full(64)) == backend_for(jkv.Window(8)) == "xla"
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("launch", "seconds", "message"),
    [(os.abort, 300, "process ended .Abort"), (lambda: time.sleep(600), 3, "did not finish in 3 seconds")],
)
def test_a_kernel_that_aborts_or_hangs_takes_only_a_child_with_it(monkeypatch, launch, seconds, message):
    monkeypatch.setattr(first_use, "_failure", planted(launch))
    monkeypatch.setattr(first_use, "_TIMEOUT", seconds)
    with pytest.warns(UserWarning, match=message):
        assert chosen() == "xla"


ENCODING = """
import dataclasses, jax.numpy as jnp, jkv
print("run", file=open("runs", "a"))

@dataclasses.dataclass(frozen=True)
class {name}(jkv.Encoding):
    signed = True
    def code_bits(self, dtype): return 8
    def encode(self, x, *_): return jkv.Encoded(jnp.int32(x * 16), [jnp.full(x.shape[:-1], 0x3D80)])
    def levels(self, encoded, *_): return jnp.float32(encoded.codes)
"""


@pytest.mark.slow
def test_a_users_encodings_reach_the_child_without_their_modules_running_again(tmp_path):
    (tmp_path / "values.py").write_text(ENCODING.format(name="Values"))
    script = f"""{ENCODING.format(name="Keys")}
import values
jkv.backends.named = lambda _: jkv.backends.dispatcher.named("xla")

def planted(layout, device):
    import os
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
    for format in (layout.spec.key_format, layout.spec.value_format):
        assert (jkv.roundtrip(jnp.full(16, 0.51), format) == 0.5).all()

jkv.create.first_use._failure = planted
formats = dict(key_format=jkv.Format("float32", Keys()), value_format=jkv.Format("float32", values.Values()))
print(jkv.init(jkv.CacheSpec(num_kv_heads=1, head_dim=16, retention=jkv.Full(8), **formats), 1).backend)
"""
    done = run_script(tmp_path, script)
    assert done.stdout == "cpu\n", done.stderr
    assert (tmp_path / "runs").read_text() == "run\n" * 2


def test_a_crash_in_a_tpus_own_process_happens_once(trial, tmp_path):
    script = """
import os, signal
jkv.backends.named = lambda _: jkv.backends.dispatcher.named("xla")
jkv.create.first_use._ONE_PROCESS_PLATFORMS = ("cpu",)
jkv.create.first_use._failure = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
jkv.init(jkv.CacheSpec(num_kv_heads=1, head_dim=16, retention=jkv.Full(8)), 1)
"""
    assert run_script(tmp_path, script).returncode == -signal.SIGKILL
    with pytest.warns(UserWarning, match="earlier process crashed") as caught:
        assert chosen() == "xla" and not trial.called
    os.remove(str(caught[0].message).partition("delete ")[2].partition(" to try again")[0])
    assert chosen() == "cpu"


def test_a_check_that_is_still_running_is_no_crash(trial):
    has_begun = threading.Event()
    trial.side_effect = lambda *_: has_begun.set() or time.sleep(0.3)
    (other := threading.Thread(target=chosen)).start()
    assert has_begun.wait(60) and chosen() == "cpu" and trial.call_count == 1
    other.join()


def test_a_tpu_is_not_tried_where_a_crash_cannot_be_recorded(trial, tmp_path):
    (tmp_path / "jkv").touch()
    with pytest.warns(UserWarning, match="XDG_CACHE_HOME"):
        assert chosen() == "xla" and not trial.called


def test_a_success_is_remembered_until_any_of_the_source_changes(trial, monkeypatch, tmp_path):
    copy = shutil.copytree(ROOT / "jkv", tmp_path / "copy", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    monkeypatch.setattr(backends, "__file__", copy / "backends/__init__.py")
    assert chosen() == chosen() == "cpu" and trial.call_count == 1
    (copy / "calibration/basis.py").write_text("changed")
    assert chosen() == "cpu" and trial.call_count == 2


def test_a_success_is_remembered_until_a_users_encoding_changes(trial):
    def spec_with(factor):
        @dataclasses.dataclass(frozen=True)
        class Own(jkv.Fp8):
            def encode(self, x, dtype, direction, in_kernel):
                return super().encode(x * factor if in_kernel else x, dtype, direction, in_kernel)

        return make_spec(jkv.Full(8), dim=16, **pair(Own(), jkv.Dense()))

    assert chosen(spec_with(1.0)) == chosen(spec_with(1.0)) == "cpu" and trial.call_count == 1
    assert chosen(spec_with(2.0)) == "cpu" and trial.call_count == 2


def test_the_new_format_of_a_convert_is_checked_unless_the_back_end_was_named(trial):
    def converted(backend):
        return jax.eval_shape(lambda: jkv.convert(jkv.init(SPEC, 1, backend=backend), SPEC.with_preset("fp8")))

    trial.side_effect = lambda layout, _: None if layout.spec.key_format == SPEC.key_format else "they are wrong"
    assert converted("cpu").backend == "cpu" and not trial.called
    with pytest.warns(UserWarning, match="they are wrong.*Fp8"):
        assert converted("auto").backend == "xla"


@pytest.mark.slow
def test_hosts_share_a_verdict_and_wait_for_none_outside_their_mesh():
    run_hosts("tests.create.three_hosts", 3, 1)


def test_another_hosts_marker_is_a_crash_only_once_it_is_old(trial, tmp_path):
    assert chosen() == "cpu"
    (passed,) = (path for path in tmp_path.glob("jkv/checked/*") if not path.suffix)
    marker = passed.rename(passed.with_suffix(".elsewhere.started"))
    assert chosen() == "cpu" and trial.call_count == 2
    passed.unlink()
    os.utime(marker, (0, 0))
    with pytest.warns(UserWarning, match="crashed.*elsewhere"):
        assert chosen() == "xla"


@pytest.mark.slow
@pytest.mark.parametrize(("name", "page_size"), [("tpu", 256), ("gpu", 0)][: 1 + HAS_GPU_KERNELS])
def test_the_real_kernels_pass(name, page_size, monkeypatch):
    monkeypatch.setattr(first_use, "_LENGTHS", (140, 9))  # the interpreters are slow
    layout = backends.layout_for(make_spec(jkv.Window(99, keep=2), "3bit", "bfloat16", 2), name, None, page_size)
    with backends.interpreted(name):
        assert first_use._failure(layout, jax.devices()[0]) is None

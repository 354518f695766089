"""The benchmark's peers and jobs on accelerators, taken as far as they go without one."""

import functools
import sys
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ref_ragged_paged_attention

from benchmarks import device, peers
from benchmarks.chips import HAS_LIBTPU, compile_for
from tests.support import needs

Q, K, V = (
    jnp.bfloat16(np.random.default_rng(i).normal(size=shape))
    for i, shape in enumerate([(2, 1, 32, 128), *[(2, 8, 1024, 128)] * 2])
)
LENGTHS = jnp.int32([1024, 300])


def lowered(call, platform):
    function = jax.jit(functools.partial(call.func, **call.keywords))
    return function.trace(*call.args).lower(lowering_platforms=(platform,)).as_text()


@pytest.fixture
def on_a_v6e():
    """The kernel looks its block sizes up by the default device."""
    tuning = "jax.experimental.pallas.ops.tpu.ragged_paged_attention.tuned_block_sizes"
    with mock.patch(f"{tuning}.get_tpu_version", lambda: 6), mock.patch(f"{tuning}.get_device_name", lambda: "TPU v6"):
        yield


def test_ragged_paged_attention_gets_the_same_problem_and_lowers(on_a_v6e):
    call = peers.ragged_paged_attention(Q, K, V, LENGTHS)
    out = ref_ragged_paged_attention(*call.args, sm_scale=call.keywords["sm_scale"])
    expected = peers.dot_product_attention("xla", Q, K, V, LENGTHS)()
    np.testing.assert_allclose(np.float32(out), np.float32(expected[:, 0]), atol=0.01)
    chip = jax.sharding.AbstractDevice("TPU v6 lite", 1, "tpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=chip)):
        assert "tpu_custom_call" in lowered(call, "tpu")


@pytest.mark.tpu_compiler
def test_ragged_paged_attention_compiles(on_a_v6e):
    needs(HAS_LIBTPU, "jax[tpu]")
    call = peers.ragged_paged_attention(Q, K, V, LENGTHS)
    assert "custom-call" in compile_for("v6e", functools.partial(call.func, **call.keywords), *call.args).as_text()


@pytest.mark.parametrize("lengths", [None, LENGTHS], ids=["whole", "ragged"])
@pytest.mark.parametrize(
    "peer", [functools.partial(peers.dot_product_attention, "cudnn"), peers.folded_cudnn], ids=["plain", "folded"]
)
def test_cudnn_accepts_the_shapes(peer, lengths):
    """Compiling further takes a device."""
    hopper = {
        "check_compute_capability": lambda wanted: float(wanted) <= 9,
        "is_cuda_compute_capability_equal": lambda wanted: float(wanted) == 9,
    }
    with mock.patch.multiple("jax._src.cudnn.fused_attention_stablehlo", check_cudnn_version=lambda: 91000, **hopper):
        assert "__cudnn$fmha" in lowered(peer(Q, K, V, lengths), "cuda")


@pytest.mark.parametrize(
    ("code", "seconds", "ending"),
    [("", 60, "ok"), ("raise SystemExit(3)", 60, "FAILED with status 3"), ("time.sleep(60)", 2, "FAILED: out of time")],
)
def test_a_job_on_the_device_that_fails_or_hangs_costs_only_itself(code, seconds, ending, tmp_path, monkeypatch):
    monkeypatch.setattr(device, "RESULTS", tmp_path)
    command = [sys.executable, "-c", f"import time; print('started'); {code}"]
    assert device.run("job", command, time.monotonic() + seconds) == (ending, ["started"])

"""The interpreter and the compiler both accept kernels that fault or race on a GPU, so their PTX is also emulated."""

import re

import jax
import numpy as np
import pytest

import jkv
from benchmarks.chips import HAS_CUDA
from tests.support import assert_close, needs

pytestmark = pytest.mark.emulator
if jax.__version_info__ < (0, 12):
    pytest.skip("the emulator hooks into jax 0.12", allow_module_level=True)

from tests.backends.gpu.emulator.steps import Case, executed_instructions, step_of  # noqa: E402

PLAIN, CALIBRATED = Case("4bit", learning=True), Case("4bit", calibrated=True)
DENSE, DENSE_WINDOW = Case("dense", read=True), Case("dense", "float32", dim=64, group=1, windowed=True)
DRAFTS = Case("dense", tokens=3)
# Compiling takes most of the time, so chips share cases, and neighbours share what XLA has compiled for them.
CASES = [
    ("h100", Case("fp8", "float16", dim=64, tokens=2, read=True)),
    ("h100", Case("8bit", dim=192, group=9, latent=True)),
    ("h100", Case("k8v4", "float32", dim=64, paged=True, windowed=True)),
    ("h100", Case("3bit", dim=64, read=True)),
    ("h100", Case("turbo4", dim=64)),
    ("h100", Case("4bit", tokens=24, learning=True)),
    ("l4", Case("4bit", dim=64, tokens=24, group=3, packed=True, paged=True, windowed=True)),
    *((chip, DENSE_WINDOW) for chip in ("l4", "b200")),
    *((chip, DENSE) for chip in ("h100", "a100", "rtx5090")),
    *((chip, DRAFTS) for chip in ("a100", "b200", "rtx5090")),
    ("h100", CALIBRATED),
    *((chip, PLAIN) for chip in ("a100", "h100")),
]


@pytest.fixture(autouse=True)
def cuda():
    needs(HAS_CUDA, "jax-cuda13-plugin")


def relative_error(actual, expected):
    return np.linalg.norm(np.float64(actual) - np.float64(expected)) / np.linalg.norm(np.float64(expected))


def assert_same_tokens(actual, expected, spec):
    np.testing.assert_array_equal(actual[2], expected[2])
    for vectors, wanted in zip(actual[:2], expected[:2]):
        # One vector may tip a rounding. Any step writes at least two.
        assert_close(vectors, wanted, spec, tipped=1.5 / wanted[..., 0].size)


def test_the_cases_cover_every_preset_on_hopper():
    assert {case.preset for chip, case in CASES if chip == "h100"} == set(jkv.PRESETS)


@pytest.mark.parametrize(("chip", "case"), CASES, ids=str)
def test_a_step_has_no_hazard_and_agrees_with_xla(chip, case):
    """Without wgmma, which makes them meet, warps can be far apart. So there they run one at a time."""
    step = step_of(case)
    (found, gpu), expected = step.on_emulator(chip, one_warp_at_a_time=chip != "h100"), step.on_xla()
    assert not gpu.hazards
    assert gpu.executed.keys() >= ({"decode", "merge"} if case.tokens == 1 else {"encode", "flash", "finish", "store"})
    assert ("read" in gpu.executed) == case.read
    assert relative_error(found.output, expected.output) < (0.01 if case.dtype == "bfloat16" else 0.001)
    assert_close(found.output, expected.output, case.spec)
    assert_same_tokens(found.stored, expected.stored, case.spec)
    assert_same_tokens(found.aged, expected.aged, case.spec)
    if case.read:
        assert_same_tokens(found.read, expected.read, case.spec)


def test_no_block_of_a_usual_decode_step_is_long():
    totals = {kernel: opcodes.total() for kernel, opcodes in executed_instructions("h100", CALIBRATED).items()}
    assert totals["decode"] <= 4500 and totals["merge"] <= 1500, totals


def test_a_misaligned_ldmatrix_is_found():
    def misaligned(ptx):
        """Before the first barrier, a load from four bytes into shared memory."""
        shared = re.search(r"\.shared \.align \d+ \.b8 ([\w$]+)", ptx)
        load = f"{{ .reg .b32 x; ldmatrix.sync.aligned.m8n8.x1.shared.b16 {{x}}, [{shared and shared[1]}+4]; }}"
        return ptx.replace("bar.sync", f"{load} bar.sync", 1) if shared else ptx

    _, gpu = step_of(PLAIN).on_emulator("h100", edit=misaligned)
    assert any(each.what == "misaligned shared address" and "ldmatrix" in each.instruction for each in gpu.hazards)


@pytest.mark.parametrize("one_warp_at_a_time", [False, True])
def test_missing_barriers_are_found_and_spoil_the_result_if_warps_drift_apart(one_warp_at_a_time):
    def without_barriers(ptx):
        return re.sub(r"bar\.sync[^;]*;", "", ptx) if "jkv_decode" in ptx else ptx

    step = step_of(DENSE)
    found, gpu = step.on_emulator("h100", edit=without_barriers, one_warp_at_a_time=one_warp_at_a_time)
    assert any("with no barrier" in each.what for each in gpu.hazards)
    assert (relative_error(found.output, step.on_xla().output) < 0.01) != one_warp_at_a_time

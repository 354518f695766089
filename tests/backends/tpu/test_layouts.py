"""The TPU kernels through Mosaic's open layout passes, which refuse much that lowers and that the interpreter runs.

The passes are in an old jaxlib: `pip install --no-deps --target DIR jaxlib==0.8.1`, and set JKV_OLD_JAXLIB to DIR.
"""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from jax._src import tpu_custom_call
from jax.experimental import pallas as pl

import jkv
from jkv.backends.tpu import flash
from tests.backends.spread import KINDS, Case
from tests.support import FORMAT_NAMES, make_spec, needs, pair, spec_named

pytestmark = pytest.mark.layout_passes

OLD_JAXLIB = os.environ.get("JKV_OLD_JAXLIB")
GENERATIONS = "4,5,6,7"
# Long enough for a whole block of tiles and a shorter piece. The passes take longer the more tiles a block has.
FULL, WINDOW = jkv.Full(1024), jkv.Window(300, keep=2)
LATENT = make_spec(WINDOW, "4bit", "bfloat16", dim=576, value_dim=512, latent=True)


@pytest.fixture(autouse=True)
def old_jaxlib():
    needs(OLD_JAXLIB, "JKV_OLD_JAXLIB, a folder with jaxlib 0.8.1")


def lowered_step(spec, tokens=1, group=4, paged=False, read=False, **options):
    """The text of the Mosaic module of each kernel in a step, by the kernel's name."""

    def step(cache, *qkv):
        out, cache = jkv.attend(cache, *qkv, **options)
        return out, cache, read and jkv.read(cache, size=8)

    def empty():
        return jkv.init_paged(spec, 3, num_pages=64, backend="tpu") if paged else jkv.init(spec, 3, backend="tpu")

    heads, dim = spec.num_kv_heads, spec.head_dim
    shapes = [(heads * group, dim), (heads, dim), (heads, spec.value_dim or dim)][: 3 - spec.latent]
    qkv = (jax.ShapeDtypeStruct((3, tokens, *shape), spec.key_format.dtype) for shape in shapes)
    modules = modules_of(jax.jit(step).trace(jax.eval_shape(empty), *qkv))
    assert set(modules) == {"jkv_encode", "jkv_store", "jkv_attend", *["jkv_read"] * read}
    return modules


def modules_of(traced):
    """What JAX embeds in a program is bytecode, of a version that the old jaxlib cannot read."""
    modules, serialize = {}, tpu_custom_call._lower_mosaic_module_to_asm

    def keep_text(module, **settings):
        name = module.body.operations[0].name.value
        modules[name + "_again" * (name in modules)] = module.operation.get_asm(
            print_generic_op_form=True, enable_debug_info=True
        )
        return serialize(module, **settings)

    with mock.patch.object(tpu_custom_call, "_lower_mosaic_module_to_asm", keep_text):
        traced.lower(lowering_platforms=("tpu",))
    return modules


def assert_passes(modules, folder):
    for name, text in modules.items():
        (folder / name).write_text(text)
    script = Path(__file__).with_name("layout_passes.py")
    command = [sys.executable, script, GENERATIONS, *(folder / name for name in modules)]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": OLD_JAXLIB}, capture_output=True, text=True)
    assert done.returncode == 0, f"{done.stdout.splitlines()[-1:]}: {done.stderr}"


@pytest.mark.parametrize("name", FORMAT_NAMES)
def test_every_format_decodes_and_reads(name, tmp_path):
    assert_passes(lowered_step(spec_named(name, FULL, "bfloat16", heads=2, dim=128), read=True), tmp_path)


@pytest.mark.parametrize("preset", jkv.PRESETS)
def test_every_preset_prefills_a_paged_window(preset, tmp_path):
    spec = make_spec(WINDOW, preset, "bfloat16", dim=128)
    assert_passes(lowered_step(spec, tokens=128, group=1, paged=True), tmp_path)


CASES = {
    "rotated latent": (LATENT, {"group": 16}),
    "latent of two heads": (make_spec(WINDOW, "8bit", heads=2, dim=288, value_dim=256, latent=True), {"tokens": 2}),
    "pages": (make_spec(FULL, "4bit", "bfloat16", heads=2, dim=128), {"paged": True, "read": True}),
    "dim 80, 3 heads": (make_spec(WINDOW, "3bit", "float16", heads=3, dim=80), {"group": 7, "read": True}),
    "dim 96, 5 heads": (make_spec(WINDOW, "fp8", "float32", heads=5, dim=96), {"group": 1}),
    "narrower values": (make_spec(jkv.Chunked(256), "k8v4", "bfloat16", dim=192, value_dim=128), {}),
    "float32": (make_spec(FULL, "dense", dim=16), {"tokens": 3}),
    "five and two bits": (make_spec(WINDOW, **pair(jkv.RotatedInt(5), jkv.RotatedInt(2), "bfloat16")), {}),
    "many exact tokens": (make_spec(WINDOW, "8bit", "bfloat16", exact=jkv.Exact(2, 130)), {}),
    "drafts with sinks and a cap": (
        make_spec(jkv.Window(128), "4bit", "bfloat16", heads=2, rollback=4),
        {"tokens": 5, "sinks": np.zeros(8, np.float32), "softcap": 30.0},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_other_shapes(case, tmp_path):
    spec, options = CASES[case]
    assert_passes(lowered_step(spec, **options), tmp_path)


@pytest.mark.parametrize("seed", range(len(KINDS)))
def test_every_kind_of_call(seed, tmp_path):
    assert_passes(modules_of(Case.of(seed).traced("tpu")), tmp_path)


def test_a_planted_fault_is_refused(tmp_path, monkeypatch):
    """The kernel cuts a statistic from the middle of a row and spreads it over the queries, which lowers."""

    def basis(step, work, part, head):
        own, start = pl.ds(work.at.heads + head, 1), 128 if part.name == "rest" else 0
        calibration = jax.tree.map(
            lambda ref: ref[own, :][:, start:][:, : part.dim], step.inputs.calibrations["latent"]
        )
        return flash.Basis(part.format, calibration, flash.rotation(step.inputs.rotations[part.name]))

    monkeypatch.setattr(flash.Step, "_basis", basis)
    modules = lowered_step(LATENT)  # no other test traces it with these queries
    with pytest.raises(AssertionError, match=r"(?s)jkv_attend on v4.*Invalid input layout"):
        assert_passes({"jkv_attend": modules["jkv_attend"]}, tmp_path)

"""What pip is told, and what the build does, on the Pythons and machines that the tests do not run on."""

import runpy
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from unittest import mock

import pytest
from packaging.requirements import Requirement

import jkv
from tests.support import ROOT, needs, refused

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def on_python(lines, python):
    requirements = (Requirement(line) for line in lines if not line.startswith("#"))
    return [each for each in requirements if not each.marker or each.marker.evaluate({"python_version": python})]


@pytest.mark.parametrize("python", ["3.11", "3.12"])
def test_the_constraints_pin_every_dependency_within_its_range(python):
    pins = {each.name: each for each in on_python((ROOT / "constraints.txt").read_text().splitlines(), python)}
    for each in on_python(
        PROJECT["project"]["dependencies"] + PROJECT["project"]["optional-dependencies"]["test"], python
    ):
        assert str(pins[each.name].specifier).removeprefix("==") in each.specifier


def test_a_flax_that_does_not_import_is_named(monkeypatch, tmp_path):
    (tmp_path / "flax.py").write_text("import jax\njax.removed")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "flax", raising=False)
    with refused("beside jax .*removed.*upgrade flax", "flax"):
        runpy.run_path(str(ROOT / "jkv/flax/library.py"))


def set_up(machine, is_free_threaded=False):
    """The names in setup.py, and the arguments that it gives to setuptools."""
    with (
        mock.patch("setuptools.setup") as setup,
        mock.patch("pathlib.Path.iterdir", lambda _: []),
        mock.patch("platform.machine", lambda: machine),
        mock.patch.dict(sysconfig.get_config_vars(), Py_GIL_DISABLED=int(is_free_threaded)),
    ):
        return runpy.run_path(str(ROOT / "setup.py")), setup.call_args.kwargs


def test_every_name_of_an_architecture_builds_its_vector_paths():
    best = [next(iter(set_up(name)[0]["PATHS"])) for name in ("x86_64", "AMD64", "amd64", "aarch64", "ARM64", "s390x")]
    assert best == ["vnni", "vnni", "vnni", "neon", "neon", "plain"]


@pytest.mark.parametrize("is_free_threaded", [False, True])
def test_only_a_python_with_the_stable_abi_gets_a_wheel_for_it(is_free_threaded):
    arguments = set_up("x86_64", is_free_threaded)[1]
    assert arguments["ext_modules"][0].py_limited_api != is_free_threaded
    assert ("py_limited_api" in arguments["options"]["bdist_wheel"]) != is_free_threaded


def test_the_kernel_needs_no_aligned_new_which_old_macos_lacks():
    needs(shutil.which("g++"), "g++")
    source = ROOT / "jkv/backends/cpu/native/job.cc"
    subprocess.run(["g++", "-std=c++17", "-fno-aligned-new", "-fsyntax-only", source], check=True)


def test_a_part_that_needs_a_newer_transformers_says_so_when_it_is_used(monkeypatch, tmp_path):
    monkeypatch.setattr("jkv.models.files._TRANSFORMERS", "99")
    for use in (lambda: jkv.models.load(tmp_path), lambda: jkv.models.cache_specs({"model_type": "llama"}, 8)):
        with refused("needs transformers 99 or later", "transformers"):
            use()

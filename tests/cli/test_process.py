"""What only a process of its own shows: its streams, its signals, its imports and its cache folder."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support import ROOT

SAVED = str(ROOT / "tests/data/prompt-cache-0.1.0.safetensors")
GENERATE = ["generate", "--preset", "dense", "--raw", "--max-new-tokens", "2"]
_UNSET = ("JAX_COMPILATION_CACHE_DIR", "JAX_ENABLE_COMPILATION_CACHE", "PYTHONUNBUFFERED", "PYTHONDEVMODE")


@pytest.fixture
def jkv(tmp_path):
    def jkv(*arguments, before="", env=None, **streams):
        script = f"import sys\n{before}\nfrom jkv.cli import main\nsys.exit(main())"
        inherited = {name: value for name, value in os.environ.items() if name not in _UNSET}
        env = inherited | {"XDG_CACHE_HOME": str(tmp_path)} | (env or {})
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
        return subprocess.run([sys.executable, "-c", script, *arguments], cwd=ROOT, env=env, text=True, **streams)

    return jkv


@pytest.mark.slow
def test_plan_and_inspect_need_neither_flax_nor_torch(jkv, tiny_folder, tmp_path):
    for name in ("flax", "torch"):
        (tmp_path / f"{name}.py").write_text("__version__ = '99.0'\nraise SystemExit('imported')")
    for arguments in (["plan", "--model", tiny_folder], ["inspect", SAVED]):
        result = jkv(*arguments, env={"PYTHONPATH": str(tmp_path)})
        assert (result.returncode, result.stderr) == (0, "") and "bytes" in result.stdout


@pytest.mark.parametrize("arguments", [["inspect", SAVED], ["--help"]], ids=["inspect", "help"])
def test_a_closed_pipe_ends_quietly(jkv, arguments):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        result = jkv(*arguments, stdout=pipe)
    assert result.returncode in (0, 1) and not result.stderr


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_one_line(jkv):
    with open("/dev/full", "w") as full:
        result = jkv("inspect", SAVED, stdout=full)
    assert result.returncode == 1 and "No space" in result.stderr and result.stderr.count("\n") == 1


@pytest.mark.slow
def test_sigterm_while_saving_leaves_the_old_file_and_no_other(jkv, tiny_folder, tmp_path):
    (folder := tmp_path / "out").mkdir()
    (saved := folder / "prompt").write_text("old")
    kill = "import os, signal; os.replace = lambda *_: signal.raise_signal(signal.SIGTERM)"
    result = jkv(*GENERATE, "--model", tiny_folder, "--save-prompt-cache", saved, before=kill)
    assert result.returncode == 128 + signal.SIGTERM and "Traceback" not in result.stderr
    assert list(folder.iterdir()) == [saved] and saved.read_text() == "old"


@pytest.mark.slow
def test_a_second_run_compiles_nothing_and_the_users_cache_folder_is_respected(jkv, tiny_folder, tmp_path):
    report = "import jax; jax.monitoring.register_event_listener(lambda event, **_: print(event, file=sys.stderr))"
    line = [*GENERATE, "--model", tiny_folder, "--prompt"]
    assert "cache_misses" in jkv(*line, "hello", before=report).stderr
    # The same entries, by way of the user's own setting.
    own = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jkv/compiled"), "XDG_CACHE_HOME": str(tmp_path / "unused")}
    second = jkv(*line, "world", before=report, env=own).stderr
    assert "cache_hits" in second and "cache_misses" not in second and not (tmp_path / "unused").exists()

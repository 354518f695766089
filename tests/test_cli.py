import codecs
import json
import subprocess
import sys
from pathlib import Path

import pytest

import jkv
from jkv.cli import main, selftest
from tests import tiny
from tests.support import HAS_GPU_KERNELS, make_spec


@pytest.fixture
def run(capsys, tmp_path, monkeypatch, tiny_folder):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)

    def run(line, *more, code=0):
        command, *arguments = line.split()
        model = ["--model", str(tiny_folder)] * (command in ("generate", "eval", "plan"))
        try:
            status = main([command, *model, *arguments, *more])
        except SystemExit as exit:
            status = exit.code
        captured = capsys.readouterr()
        assert status == code, captured.err
        return captured

    return run


def test_generate_calibrates_once_and_reports_on_stderr(run, tmp_path):
    first, second = (run("generate --prompt hello --max-new-tokens 8") for _ in range(2))
    assert first.out == second.out and first.out.strip() and "tokens" not in first.out
    assert "calibrating" in first.err and "calibrating" not in second.err
    assert "RotatedInt(4)" in second.err and "KiB" in second.err and "tokens/s" in second.err
    next((tmp_path / "jkv").iterdir()).write_bytes(b"damaged")
    assert run("generate --prompt hello --max-new-tokens 8").out == first.out


@pytest.mark.parametrize("name", ["tpu", "gpu"] if HAS_GPU_KERNELS else ["tpu"])
def test_a_model_runs_through_the_pallas_kernels(run, name):
    line = "generate --raw --prompt hello --preset dense --max-new-tokens 4"
    result = run(f"{line} --backend {name} --interpret")
    assert f"on {name}" in result.err and result.out == run(line).out


def test_a_prompt_cache_skips_the_shared_prefix(run, tmp_path):
    prefix, line = "A long shared prefix. " * 3, "generate --preset 8bit --max-new-tokens 6"
    run(f"{line} --save-prompt-cache p.jkv --prompt", prefix)
    reused = run("generate --max-new-tokens 6 --prompt-cache p.jkv --prompt", prefix + "Why?")
    assert "73 of 90 tokens reused" in reused.err and reused.out == run(f"{line} --prompt", prefix + "Why?").out
    assert (
        "another model"
        in run(f"{line} --prompt-cache p.jkv --model {tiny.write(tmp_path / 'other', seed=1)}", code=1).err
    )
    assert "not dense" in run("generate --preset dense --prompt-cache p.jkv", code=1).err
    shown = run("inspect p.jkv").out
    assert "Format(float32, RotatedInt(8))" in shown and "[86]" in shown and '"fingerprint"' in shown


def test_inspect_reads_mlx_files_and_shows_metadata_harmlessly(run):
    assert (
        "Affine(4, 32)"
        in run("inspect", str(Path(__file__).parent / "data/mlx/quant_b4_g32_f16-mlxlm0.31.3.safetensors")).out
    )
    jkv.save("c", jkv.init(make_spec(jkv.Full(4)), 1), metadata={"note": "\x1b[2J\x9b é"})
    assert '"note": "\\u001b[2J\\x9b é"' in run("inspect c").out


def test_eval_as_a_table_json_and_a_plot(run):
    text = "Some text to score, which is long enough.\n" * 3
    Path("plain").write_text(text)
    Path("windows").write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    line = "eval --preset dense fp8 --context 48 --text"
    result = json.loads(run(f"{line} plain --json --plot plot.png").out)
    dense, fp8 = result["results"]
    assert (
        result["windows"] == 2 and dense["kl"] < fp8["kl"] and fp8["bits_per_element"] == pytest.approx(8.25, abs=0.03)
    )
    assert f"{fp8['kl']:.5f}" in run(f"{line} windows").out and Path("plot.png").read_bytes().startswith(b"\x89PNG")


def test_plan_needs_only_a_config(run):
    config = tiny.CONFIG | {"model_type": "gemma2", "sliding_window": 512}
    Path("config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    out = run("plan --model config.json --context 32k --batch 8 --budget", "64 MiB").out
    dense = next(line for line in out.splitlines() if line.startswith("dense")).split()
    assert "Window(size=512" in out and dense[3] == f"{8 * ((32768 + 512) * 128 * 2 + 32):,}"
    assert dense[5:] == ["no", "32,000", "7"]
    assert run("plan --model config.json --preset dense --budget 64KiB").out.split()[-2] == str((65536 - 32) // 512)


def test_selftest_passes_and_can_fail(run, monkeypatch):
    line = "selftest --preset 4bit --dim 64 --tokens 200"
    assert "6 passed, 0 failed" in run(line).out
    monkeypatch.setattr(selftest, "_TOLERANCE", 0)
    assert "FAILED" in run(line, code=1).out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("generate --preset 5bit", "invalid choice"),
        ("generate --model .", "no config.json"),
        ("generate --backend tpu", "add --interpret"),
        ("generate --interpret", "--backend tpu"),
        ("generate --temperature -1", "temperature"),
        ("generate --max-new-tokens 5k", "context of 4096"),
        ("generate --prompt-cache nothing", "No such file"),
        ("generate --prompt-file utf16", "save it as UTF-8"),
        ("eval --text short", "at least 32 tokens"),
        ("eval --plot plot.doc", ".png"),
        ("plan --context lots", "4096 or 32k"),
        ("plan --model short", "not valid JSON"),
        ("inspect short", "truncated"),
        ("inspect .", "directory"),
    ],
)
def test_an_error_is_one_line(run, line, message):
    Path("short").write_text("short")
    Path("utf16").write_text("text", encoding="utf-16")
    result = run(line, code=2 if "5bit" in line or "lots" in line else 1)
    assert message in result.err and result.err.count("\n") == 1 and not result.out


def test_python_dash_m():
    result = subprocess.run([sys.executable, "-m", "jkv", "inspect", "nothing"], capture_output=True, text=True)
    assert result.returncode == 1 and result.stderr.startswith("jkv inspect: error")

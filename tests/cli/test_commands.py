import codecs
import io
import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import jkv
from jkv import models
from jkv.cli import common, evaluate, inspect, main, selftest
from jkv.models.checkpoint import Checkpoint
from tests import tiny
from tests.support import DATA, HAS_GPU_KERNELS, make_spec


@pytest.fixture
def run(capsys, tmp_path, monkeypatch, tiny_folder):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)

    def run(line, *more, code=0):
        command, *arguments = line.split()
        model = ["--model", str(tiny_folder)] * (command in ("generate", "eval", "fit", "plan"))
        try:
            status = main([command, *model, *arguments, *more])
        except SystemExit as exit:
            status = exit.code
        captured = capsys.readouterr()
        assert status == code, captured.err
        return captured

    return run


def test_generate_reports_on_stderr(run):
    first, second = (run("generate --prompt hello --max-new-tokens 8") for _ in range(2))
    assert first.out == second.out and first.out.strip() and "tokens" not in first.out
    assert "RotatedInt(4)" in second.err and "KiB" in second.err and "tokens/s" in second.err
    assert "cut short by --max-new-tokens" in first.err
    assert "--prompt" not in first.err and "--prompt" in run("generate --max-new-tokens 1").err


FORGETFUL = tiny.TEMPLATE.replace("m.content", "m.content[-1:] if m.role == 'assistant' else m.content")


@pytest.mark.slow
@pytest.mark.parametrize(("template", "window"), [(tiny.TEMPLATE, None), (FORGETFUL, None), (FORGETFUL, 8)])
def test_a_chat_has_the_tokens_of_its_template_in_one_growing_cache(run, monkeypatch, tmp_path, template, window):
    folder = tiny.write(tmp_path / "own", model_type="mistral", sliding_window=window)
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    monkeypatch.setattr("jkv.cli.generate._CHAT_CAPACITY", 64)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(codecs.BOM_UTF8 + b"one\r\n\ntwo\n")))
    model, tokenizer, messages = models.load(folder), models.Tokenizer(folder), [{"role": "system", "content": "Hm"}]
    for turn in ("one", "two"):
        messages.append({"role": "user", "content": turn})
        start = models.prefill(model, tokenizer.chat(messages), model.init_caches(1, 256))
        answer = tokenizer.decode([*models.generate(model, *start, max_new_tokens=20)])
        messages.append({"role": "assistant", "content": answer})
    result = run(f"generate --model {folder} --chat --system Hm --preset dense --max-new-tokens 20")
    assert result.out == "".join(f"{x['content']}\n" for x in messages[2::2])
    assert ("start afresh" in result.err) == bool(window)


def test_a_chat_refuses_input_that_is_not_utf8(run, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("one\ntwo\n".encode("utf-16le"))))
    assert "the input holds NUL bytes" in run("generate --chat --preset dense", code=1).err


@pytest.mark.slow
def test_keep_bounds_the_memory_and_eval_says_what_it_costs(run):
    assert "of which it keeps 64" in run("generate --preset dense --keep 64 --max-new-tokens 2 --prompt", "x" * 400).err
    whole, kept = json.loads(run("eval --preset dense --keep 64 --context 640 --windows 1 --json").out)["results"]
    assert kept["preset"] == "dense, keep 64" and kept["kl"] > 10 * whole["kl"]
    assert kept["bits_per_element"] == pytest.approx(8 + 8 * 256 * 128 / (640 * 128), rel=0.01)  # with the queries


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("generate --keep 8", "between 64"),
        ("generate --keep 64 --save-prompt-cache p", "neither --chat nor --keep"),
        ("generate --chat --raw", "leave out --raw"),
        ("generate --system x --raw", "leave out --raw"),
        ("generate --top-p 0.9", "needs a --temperature"),
        ("generate --top-p 0 --temperature 1", "top_p must be above 0"),
        ("eval --keep 512 --context 640", "next to nothing"),
    ],
)
def test_options_that_do_not_go_together_are_refused(run, line, message):
    assert message in run(line, code=1).err


@pytest.mark.parametrize("name", ["tpu", "gpu"] if HAS_GPU_KERNELS else ["tpu"])
@pytest.mark.slow
def test_a_model_runs_through_the_pallas_kernels(run, name):
    line = "generate --raw --prompt hello --preset dense --max-new-tokens 4"
    result = run(f"{line} --backend {name} --interpret")
    assert f"on {name}" in result.err and result.out == run(line).out


@pytest.mark.slow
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
    assert Path("p.jkv").stat().st_mode & 0o077 == 0 and "\n0, 1 " in shown
    assert "Format(float32, RotatedInt(8))" in shown and "[86]" in shown and '"fingerprint"' in shown


@pytest.mark.slow
def test_a_prompt_cache_from_the_first_release_opens_and_can_be_updated_in_place(run, tmp_path):
    fields = {"model_type": "mistral", "sliding_window": 64, "tie_word_embeddings": True}
    same, other = (tiny.write(tmp_path / str(seed), seed, **fields) for seed in (0, 1))
    Path("p").write_bytes((DATA / "prompt-cache-0.1.0.safetensors").read_bytes())
    line = "generate --raw --prompt Once_more --max-new-tokens 4 --preset 8bit --model"
    assert "another model" in run(f"{line} {other} --prompt-cache p", code=1).err
    old = run(f"{line} {same} --prompt-cache p --save-prompt-cache p")
    assert "4 of 9 tokens reused" in old.err and "only a sample" in old.err and old.out == run(f"{line} {same}").out
    assert jkv.load("p")[1]["fingerprint"] == Checkpoint(same).fingerprint


@pytest.mark.parametrize(
    "line",
    [
        "generate --prompt-file text.svg --save-prompt-cache text.svg",
        "generate --prompt-file text.svg --save-prompt-cache link.svg",
        "generate --save-prompt-cache m/model.safetensors",
        "generate --save-prompt-cache m/../m/tokenizer.json",
        "eval --text link.svg --plot text.svg",
    ],
)
def test_an_output_never_replaces_an_input(run, tmp_path, line):
    tiny.write(Path("m"))
    Path("text.svg").write_text("Some text. " * 9)
    Path("link.svg").symlink_to("text.svg")
    before = (output := Path(line.split()[-1])).read_bytes()
    assert "would overwrite the input" in run(f"{line} --model m", code=1).err and output.read_bytes() == before


@pytest.mark.parametrize("length", [5000, 2**24])
def test_a_long_prompt_is_refused_before_the_weights_load_or_all_of_it_is_tokenized(run, monkeypatch, length):
    lengths, encode = [], models.Tokenizer.encode
    monkeypatch.setattr(models.Tokenizer, "encode", lambda self, text: lengths.append(len(text)) or encode(self, text))
    monkeypatch.delattr(Checkpoint, "load")
    assert "context of 4096" in run("generate --raw --prompt", "x" * length, code=1).err and sum(lengths) < 10**5


def test_no_escape_code_reaches_the_terminal(run, monkeypatch, capsys):
    escape = "\x1b[2J\x9b"
    template = {"chat_template": f"{{{{ raise_exception('{escape}') }}}}"}
    (tiny.write(Path("m")) / "tokenizer_config.json").write_text(json.dumps(template))
    jkv.save(escape, jkv.init(make_spec(jkv.Full(4)), 1))
    for shown in (run("generate --model m", code=1).err, run("inspect", escape).out, run("plan", escape, code=2).err):
        assert r"\x1b[2J\x9b" in shown
    common.write_generated(f"{escape}\té\n")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    common.write_generated(f"{escape}\té\n")
    assert capsys.readouterr().out == f"{escape}\té\n\\x1b[2J\\x9b\té\n"


@pytest.mark.skipif(sys.flags.dev_mode, reason="this mode shows tracebacks")
@pytest.mark.parametrize(("error", "message"), [(MemoryError(), "out of memory"), (KeyError("a\nb"), "KeyError")])
def test_an_unforeseen_error_is_one_line_too(run, monkeypatch, error, message):
    monkeypatch.setattr(inspect, "run", mock.Mock(side_effect=error))
    shown = run("inspect file", code=1).err
    assert message in shown and shown.count("\n") == 1


def test_inspect_reads_mlx_files_and_shows_metadata_harmlessly(run):
    assert "Affine(4, 32)" in run("inspect", str(DATA / "mlx/quant_b4_g32_f16-mlxlm0.31.3.safetensors")).out
    jkv.save("c", jkv.init(make_spec(jkv.Full(4)), 1), metadata={"note": "\x1b[2J\x9b é"})
    assert '"note": "\\u001b[2J\\x9b é"' in run("inspect c").out


@pytest.mark.slow
def test_eval_as_a_table_json_and_a_plot(run):
    text = "Some text to score, which is long enough.\n" * 3
    Path("plain").write_text(text)
    Path("windows").write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    line = "eval --preset dense fp8 --context 48 --text"
    result = json.loads(run(f"{line} plain --json --plot plot.png").out)
    dense, fp8 = result["results"]
    assert (
        result["windows"] == 2 and dense["kl"] < fp8["kl"] and fp8["bits_per_element"] == pytest.approx(11.3, abs=0.05)
    )
    assert f"{fp8['kl']:.5f}" in run(f"{line} windows").out and Path("plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", ["kl.png", "kl.svg", "kl.pdf"])
def test_a_full_disk_leaves_the_previous_plot_whole(tmp_path, name):
    resource = pytest.importorskip("resource")
    results, path = {"fp8": jkv.Fidelity(8.0, 0.01, 0.001, 1.0, 1.0, 9)}, tmp_path / name
    evaluate._plot(path, "before", results)
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1024, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            evaluate._plot(path, "after", results)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


@pytest.mark.slow
def test_fit_writes_a_file_of_fitted_formats(run, tmp_path):
    printed = run(f"fit --preset k8v4 --context 128 --output {tmp_path}/fitted").out
    fitted = jkv.Fitted.load(tmp_path / "fitted")
    assert printed == f"{fitted}\n" and all(x.calibration and x.choice == jkv.PRESETS["k8v4"] for x in fitted.layers)
    assert "there is no folder" in run(f"fit --output {tmp_path}/no/fitted", code=1).err


@pytest.mark.slow
def test_fit_is_kept_and_serves_eval_and_prompt_caches(run, monkeypatch):
    monkeypatch.setattr("jkv.fitting.fit.TRIALS", ((3, 16), (4, 16), (6, 16)))
    monkeypatch.setattr("jkv.cli.generate._FIT_CAPACITY", 128)
    line = "generate --fit 12 --max-new-tokens 4 --prompt hello"
    first = run(f"{line} --save-prompt-cache p.jkv")
    assert "fitting, once" in first.err and "fitted formats" in first.err
    assert run(f"{line} --prompt-cache p.jkv").out == first.out
    scored = run("eval --preset dense --fit 12 --context 128 --windows 1 --dtype float32 --json")
    result = json.loads(scored.out)["results"][1]
    assert "fitting, once" not in scored.err and result["preset"] == "fit 12" and 11 < result["bits_per_element"] <= 12
    assert "smallest formats take" in run("generate --fit 1", code=1).err
    assert "a number of bits" in run("generate --fit nan", code=2).err


def test_plan_needs_only_a_config(run):
    config = tiny.CONFIG | {"model_type": "gemma2", "sliding_window": 512}
    Path("config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    out = run("plan --model config.json --context 32k --batch 8 --budget", "64 MiB").out
    dense = next(line for line in out.splitlines() if line.startswith("dense")).split()
    assert "Window(size=512" in out and dense[3] == f"{8 * ((32768 + 512) * 128 * 2 + 48):,}"
    assert dense[5:] == ["no", "32,000", "7"]
    assert run("plan --model config.json --preset dense --budget 64KiB").out.split()[-2] == str((65536 - 40) // 512)


def test_plan_says_what_it_counts_and_refuses_what_it_doubts(run):
    def plan(code=0, **config):
        Path("config.json").write_text(json.dumps(config))
        return run("plan --model config.json --context 32k", code=code)

    latent = plan(model_type="deepseek_v3", num_hidden_layers=1)
    assert "latent of dim 576, counted once" in latent.out and "dense   36.0 MiB" in latent.out and not latent.err
    assert "36 layers: recurrent state" in plan(model_type="qwen3_next").out
    assert "cannot be sure" in plan(**tiny.CONFIG | {"model_type": "novel"}, code=1).err
    assert "'mamba' has no layer with a KV cache" in plan(model_type="mamba", code=1).err


def test_plan_goes_on_past_a_preset_that_the_back_end_refuses(run, monkeypatch):
    Path("config.json").write_text(json.dumps(tiny.CONFIG))
    monkeypatch.setattr("jkv.backends.tpu.grid.vmem_needed", lambda layout: 0 if layout.is_lossy else 2**30)
    line = "plan --model config.json --backend tpu --preset dense"
    assert "MiB of VMEM" in run(line, code=1).err
    assert [row.split()[0] for row in run(line, "4bit").out.splitlines()[-2:]] == ["4bit", "dense:"]


@pytest.mark.slow
def test_selftest_passes_and_can_fail(run, monkeypatch):
    line = "selftest --preset 4bit --dim 64 --tokens 200"
    assert "6 passed, 0 failed" in run(line).out.splitlines()
    monkeypatch.setattr(selftest, "TOLERANCE", 0)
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
        ("generate --save-prompt-cache .", "no regular file"),
        ("generate --save-prompt-cache nowhere/p", "no folder nowhere"),
        ("eval --context 1G --windows 1G --text short", "at least 32 tokens"),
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

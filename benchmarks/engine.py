"""jkv inside sglang-jax: the same tokens, the room that it gains, and its fidelity there."""

import argparse
import functools
import re
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.report import MODEL, report
from jkv import models
from jkv.models.calibration import held_out_text
from jkv.models.files import ModelFiles
from tests.sglang import serve

PROMPT, ANSWER, REQUESTS = 384, 64, 8


def tiny(run: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        model = serve.tiny_model(Path(folder))
        native, dense = (run(model, install, serve.prompts())["tokens"] for install in (None, {"preset": "dense"}))
        log = run(model, {}, [], dtype="bfloat16", log_level="info")["log"]
    same = sum(a == b for a, b in zip(native, dense, strict=True))
    return {f"tiny Llama, of {len(native)} answers the native ones": same, "room at dim 128, 4bit over bf16": room(log)}


def room(log: str) -> float:
    tokens, unquantized = map(int, re.findall(r"room for (\d+) tokens, or (\d+)", log)[0])
    return tokens / unquantized


def trained(run: Any) -> dict[str, Any]:
    """The engine answers prompts greedily. Its answers are then fed to contiguous caches with its calibration."""
    model, text = models.load(MODEL, dtype="float32"), models.Tokenizer(MODEL).encode(held_out_text())
    folder, waves = str(ModelFiles(MODEL, "config.json").folder), [[text[i * 512 :][:PROMPT]] for i in range(REQUESTS)]
    found = run(folder, {}, waves, ANSWER, disable_overlap_schedule=True)

    def log_p(tokens: list[int], preset: str, **options: Any) -> jax.Array:
        logits, _ = model(np.int32([tokens[:-1]]), model.init_caches(1, 512, preset, **options))
        return jax.nn.log_softmax(logits[0, -ANSWER:])

    kls = []
    for (prompt,), answer, logits in zip(waves, found["tokens"], found["logits"], strict=True):
        exact, in_engine = log_p(prompt + answer, "dense"), jax.nn.log_softmax(np.array(logits[-ANSWER:]))
        contiguous = log_p(prompt + answer, "4bit", calibration=list(found["calibrations"]))
        kls.append([float((np.exp(exact) * (exact - other)).sum(-1).mean()) for other in (in_engine, contiguous)])
    in_engine, contiguous = map(float, np.mean(kls, 0))
    log = run(folder, {}, [], dtype="bfloat16", log_level="info", disable_precompile=True)["log"]
    return {
        "SmolLM2, KL of 4bit in the engine": in_engine,
        "SmolLM2, KL of 4bit, contiguous": contiguous,
        "room at dim 64, 4bit over bf16": room(log),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the interpreter of an environment that has the engine and jkv")
    run = functools.partial(serve.serve, python=parser.parse_args().python)
    report("engine", [{"what": name, "figure": figure} for name, figure in (tiny(run) | trained(run)).items()])


if __name__ == "__main__":
    main()

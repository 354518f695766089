"""jkv inside sglang-jax: the same tokens, the room that it gains, its step, and its fidelity there."""

import argparse
import functools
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
MODES = {
    "one device": ("llama", {}),
    "dp_size=2, tp_size=4": ("llama", {"dp_size": 2, "tp_size": 4}),
    "the same on two hosts": ("llama", {"dp_size": 2, "tp_size": 4, "nnodes": 2}),
    "the hybrid pool": ("mimo", {}),
    "a latent": ("deepseek", {}),
}


def tiny(run: Any) -> dict[str, Any]:
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        folders = {family: serve.tiny_model(Path(folder, family), family) for family, _ in MODES.values()}
        native = {family: run(model, None, serve.prompts())["tokens"] for family, model in folders.items()}
        for name, (family, options) in MODES.items():
            dense = run(folders[family], {"preset": "dense"}, serve.prompts(), **options)["tokens"]
            same = sum(a == b for a, b in zip(native[family], dense, strict=True))
            figures[f"native answers of {len(dense)}, with {name}"] = same
        for name, family in {"at dim 128": "llama", "with five sliding layers to a full one": "mimo"}.items():
            figures[f"room {name}, 4bit over bf16"] = room(run, folders[family])
        short, long = (step_ms(run, folders["llama"], context) for context in (2048, 131072))
    return figures | {"a decode step at a context of 2k, ms": short, "the same at 128k": long}


def step_ms(run: Any, model: str, context: int) -> float:
    """The median, for 32 requests of about 200 tokens."""
    prompts = np.random.default_rng(0).integers(256, size=(32, 100)).tolist()
    sizes = {"max_running_requests": 32, "precompile_bs_paddings": [32], "max_total_tokens": 2**18}
    times = run(model, {}, [prompts], 200, context_length=context, **sizes)["times"]
    return 1e3 * float(np.median(np.diff(times[-150:])))


def room(run: Any, model: str) -> float:
    facts = run(model, {}, [], dtype="bfloat16", disable_precompile=True)["information"]
    return facts["room"] / facts["room_in_engine_cache"]


def trained(run: Any) -> dict[str, Any]:
    """The engine answers prompts greedily. Its answers are then fed to contiguous caches."""
    model, text = models.load(MODEL, dtype="float32"), models.Tokenizer(MODEL).encode(held_out_text())
    folder, waves = str(ModelFiles(MODEL, "config.json").folder), [[text[i * 512 :][:PROMPT]] for i in range(REQUESTS)]
    found = run(folder, {}, waves, ANSWER, disable_overlap_schedule=True)

    def log_p(tokens: list[int], preset: str) -> jax.Array:
        logits, _ = model(np.int32([tokens[:-1]]), model.init_caches(1, 512, preset))
        return jax.nn.log_softmax(logits[0, -ANSWER:])

    kls = []
    for (prompt,), answer, logits in zip(waves, found["tokens"], found["logits"], strict=True):
        exact, in_engine = log_p(prompt + answer, "dense"), jax.nn.log_softmax(np.array(logits[-ANSWER:]))
        contiguous = log_p(prompt + answer, "4bit")
        kls.append([float((np.exp(exact) * (exact - other)).sum(-1).mean()) for other in (in_engine, contiguous)])
    in_engine, contiguous = map(float, np.mean(kls, 0))
    return {
        "SmolLM2, KL of 4bit in the engine": in_engine,
        "SmolLM2, KL of 4bit, contiguous": contiguous,
        "room at dim 64, 4bit over bf16": room(run, folder),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the interpreter of an environment that has the engine and jkv")
    run = functools.partial(serve.serve, python=parser.parse_args().python)
    report("engine", [{"what": name, "figure": figure} for name, figure in (tiny(run) | trained(run)).items()])


if __name__ == "__main__":
    main()

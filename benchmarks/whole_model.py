"""SmolLM2-135M at 4k tokens of context: prefill, decoding, and restoring a saved prompt."""

import functools
import importlib.util
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jkv
from benchmarks.report import MODEL, in_turn, report, seconds
from jkv import models
from jkv.models.calibration import held_out_text

CONTEXT, ROUNDS, BURST = 4096, 8, 8


def _transformers(tokens: list[int]) -> tuple[float, int, Callable[[], Any]]:
    """The seconds of its prefill, its first token, and a function that decodes one more."""
    import torch
    import transformers

    device, dtype = ("cuda", "bfloat16") if jax.default_backend() == "gpu" else ("cpu", "float32")
    model, cache = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).to(device), None

    @torch.inference_mode()
    def feed() -> None:
        nonlocal cache, tokens
        out = model(torch.tensor([tokens], device=device), past_key_values=cache, use_cache=True, logits_to_keep=1)
        cache, tokens = out.past_key_values, [int(out.logits[0, -1].argmax())]

    return seconds(feed), tokens[0], feed


def many_rows(model: models.Decoder, tokens: list[int], rows: int = 16) -> list[dict[str, Any]]:
    steps = {}
    for preset in ("dense", "4bit"):
        logits, caches = models.prefill(model, tokens, model.init_caches(1, CONTEXT + 64, preset, dtype="bfloat16"))
        batch = np.tile(logits, (rows, 1)), jkv.take(caches, [0] * rows)
        next(stream := models.generate(model, *batch, max_new_tokens=64, temperature=1.0))
        steps[preset] = functools.partial(next, stream)
    return [{"what": name, "tokens/s": rows / taken} for name, taken in in_turn(steps, 41).items()]


def main() -> None:
    model, tokenizer = models.load(MODEL), models.Tokenizer(MODEL)
    tokens, room = tokenizer.encode(held_out_text())[:CONTEXT], (ROUNDS + 1) * BURST + 2
    report("whole-model-16-rows", many_rows(model, tokens))
    rows: dict[str, dict[str, Any]] = {}
    steps, first_tokens = {}, set()
    for preset, dtype in dict.fromkeys(
        [("dense", model.norm.weight.dtype.name), ("dense", "bfloat16"), ("4bit", "bfloat16")]
    ):
        name, empty = f"jkv {preset}, {dtype} cache", model.init_caches(1, CONTEXT + room, preset, dtype=dtype)
        models.prefill(model, tokens[:512], empty)  # compiles
        results: list[Any] = []
        prefill = seconds(lambda e=empty, r=results: r.extend(models.prefill(model, tokens, e)) or r)
        stream = models.generate(model, *results, max_new_tokens=room)
        first_tokens.add(next(stream))
        steps[name] = functools.partial(next, stream)
        with tempfile.TemporaryDirectory() as folder:
            jkv.save(path := Path(folder) / "prompt", results[1])
            restore = in_turn({"": functools.partial(jkv.load, path)}, 3)[""]
        rows[name] = {"prefill s": prefill, "compile s": seconds(steps[name]), "restore s": restore}
        rows[name]["cache MiB"] = jkv.plan(empty).total_bytes / 2**20
    if importlib.util.find_spec("torch") and jax.default_backend() != "tpu":
        prefill, first, steps["transformers"] = _transformers(tokens)
        rows["transformers"] = {"prefill s": prefill}
        first_tokens.add(first)
    if len(first_tokens) != 1:
        raise AssertionError(f"the runs disagree on the next token: {first_tokens}")
    bursts = {
        name: lambda step=step: np.array([step() for _ in range(BURST)], object).size for name, step in steps.items()
    }
    times = in_turn(bursts, ROUNDS)
    report("whole-model", [{"what": name, "tokens/s": BURST / times[name], **row} for name, row in rows.items()])


if __name__ == "__main__":
    main()

"""A dense cache and a 4-bit one, side by side: first one short answer, then many rows behind a long prompt."""

import itertools
import textwrap
import time
from collections.abc import Iterable
from typing import Any

import numpy as np
from tqdm import tqdm

import jkv
from jkv import models
from jkv.backends.cpu import library
from jkv.models.calibration import builtin_text

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PRESETS = ("dense", "4bit")
PROMPT = "Why is the sky blue?"
ROWS, CONTEXT, STEPS = 16, 4096, 20


def timed(steps: Iterable[Any]) -> tuple[list[Any], float]:
    """The steps, and how many come in a second. The median leaves out the one that compiles."""
    results, times = zip(*((step, time.perf_counter()) for step in steps))
    return list(results), 1 / np.median(np.diff(times))


def one_answer(model: models.Decoder, tokenizer: models.Tokenizer) -> None:
    columns = []
    for preset in PRESETS:
        caches = model.init_caches(1, CONTEXT, preset, dtype="bfloat16")
        print(f"Generating with the {preset} cache on the {caches[0].backend} back end ...", flush=True)
        logits, caches = models.prefill(model, tokenizer.chat(PROMPT), caches)
        tokens = list(models.generate(model, logits, caches, max_new_tokens=64, stop_tokens=tokenizer.stop_tokens))
        columns.append([preset, "-" * 46, *textwrap.wrap(tokenizer.decode(tokens), 46)])
    print(f"\n{PROMPT}\n")
    for left, right in itertools.zip_longest(*columns, fillvalue=""):
        print(f"{left:46}   {right}")


def many_rows(model: models.Decoder, tokenizer: models.Tokenizer) -> None:
    prompt = tokenizer.encode(builtin_text())[: CONTEXT - STEPS]
    print(f"\nNow {ROWS} rows go on from one prompt of {len(prompt)} tokens.\n", flush=True)
    for preset in PRESETS:
        with tqdm(desc=f"{preset}, reading", total=len(prompt), unit="token", leave=False) as bar:
            empty = model.init_caches(1, CONTEXT, preset, dtype="bfloat16")
            logits, caches = models.prefill(model, prompt, empty, progress=bar.update)
        logits, caches = np.tile(logits, (ROWS, 1)), jkv.take(caches, [0] * ROWS)
        size, steps = (
            jkv.plan(caches).total_bytes,
            models.generate(model, logits, caches, max_new_tokens=STEPS, temperature=0.8),
        )
        del caches  # `generate` works on a copy
        _, speed = timed(tqdm(steps, desc=f"{preset}, writing", total=STEPS, unit="step", leave=False))
        print(f"{preset:6} {size / 2**20:5.0f} MiB {ROWS * speed:6.1f} tokens/s", flush=True)


def main() -> None:
    print(f"{library.status()}.\nLoading {MODEL} ...", flush=True)
    model, tokenizer = models.load(MODEL), models.Tokenizer(MODEL)
    one_answer(model, tokenizer)
    many_rows(model, tokenizer)


if __name__ == "__main__":
    main()

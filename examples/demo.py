"""One prompt through a dense cache and a 4-bit one, side by side."""

import itertools
import textwrap
import time

import numpy as np

import jkv
from jkv import models
from jkv.backends.cpu import library

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Why is the sky blue?"
CAPACITY = 2048


def main() -> None:
    print(f"{library.status()}.\nLoading {MODEL} ...", flush=True)
    model, tokenizer = models.load(MODEL), models.Tokenizer(MODEL)
    columns = []
    for preset in ("dense", "4bit"):
        caches = model.init_caches(1, CAPACITY, preset, dtype="bfloat16")
        print(f"Generating with the {preset} cache on the {caches[0].backend} back end ...", flush=True)
        title = f"{preset}: {jkv.plan(caches).total_bytes / 2**20:.1f} MiB for {CAPACITY} tokens"
        logits, caches = models.prefill(model, tokenizer.chat(PROMPT), caches)
        stream = models.generate(model, logits, caches, max_new_tokens=80, stop_tokens=tokenizer.stop_tokens)
        tokens, times = zip(*((token, time.perf_counter()) for token in stream))
        speed = f"{1 / np.median(np.diff(times)):.1f} tokens/s"  # the median leaves out the step that compiles
        columns.append([title, speed, "-" * 46, *textwrap.wrap(tokenizer.decode(list(tokens)), 46)])
    print(f"\n{PROMPT}\n")
    for left, right in itertools.zip_longest(*columns, fillvalue=""):
        print(f"{left:46}   {right}")


if __name__ == "__main__":
    main()

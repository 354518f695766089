"""A pass key buried in 4k tokens: how often does the model give it back?"""

import argparse

import numpy as np

import jkv
from benchmarks.report import MODEL, report
from jkv import models
from jkv.models.calibration import gains_from_calibration
from jkv.models.generation import hidden_chunks, logits_of

FILLER = "The river runs past the mill. The baker opens at six. Clouds gather and pass. The road bends north. "
QUESTION = "\nWhat is the pass key for the {} door? The pass key for the {} door is"
DOORS = ("red", "blue", "green", "yellow")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--presets", nargs="+", default=["dense", "4bit", "3bit"], choices=list(jkv.PRESETS))
    parser.add_argument("--texts", type=int, default=4, help=f"each hides {len(DOORS)} keys")
    options = parser.parse_args()
    model, tokenizer = models.load(options.model), models.Tokenizer(options.model)
    calibration, filler = models.calibrate(model, tokenizer), tokenizer.encode(FILLER)
    rng, found = np.random.default_rng(0), dict.fromkeys(options.presets, 0)

    for _ in range(options.texts):
        keys = dict(zip(DOORS, rng.integers(10_000, 100_000, len(DOORS))))
        pieces = [filler] * (4000 // len(filler))
        for door, key in keys.items():
            needle = tokenizer.encode(f"The pass key for the {door} door is {key}. Remember it. ")
            pieces.insert(rng.integers(len(pieces)), needle)
        tokens = [token for piece in pieces for token in piece][:4096]
        for preset in options.presets:
            own = calibration if gains_from_calibration(preset) else None
            empty = model.init_caches(1, 4096 + 64, preset, dtype="bfloat16", calibration=own)
            _, caches = models.prefill(model, tokens, empty)
            for door, key in keys.items():
                # Greedy decoding gives the key if, and only if, each of its tokens is the top one.
                question, answer = tokenizer.encode(QUESTION.format(door, door)), tokenizer.encode(f" {key}")
                ((hidden, _),) = hidden_chunks(model, question + answer[:-1], caches)
                found[preset] += logits_of(model, hidden[-len(answer) :]).argmax(-1).tolist() == answer
    asked = options.texts * len(DOORS)
    rows = [{"preset": preset, "retrieved": count, "of": asked} for preset, count in found.items()]
    report(f"retrieval-{options.model.split('/')[-1]}", rows)


if __name__ == "__main__":
    main()

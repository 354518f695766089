"""A pass key buried in 4k tokens: how often does the model give it back?"""

import argparse

import jax
import numpy as np

import jkv
from benchmarks.report import MODEL, report
from jkv import models
from jkv.models.generation import hidden_chunks, logits_of

CONTEXT, CHUNK = 4096, 512
FILLER = " The river runs past the mill. The baker opens at six. Clouds gather and pass. The road bends north."
NEEDLE = " The pass key is {0}. Remember it. {0} is the pass key."
# It ends in a space, so that the digits are scored, and not a small model's choice between a number and a word.
QUESTION = "\nWhat is the pass key? The pass key is "


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--presets", nargs="*", default=["dense", "4bit", "3bit"], choices=list(jkv.PRESETS))
    parser.add_argument("--keys", type=int, default=2, help=f"keys hidden in each stretch of {CHUNK} tokens")
    parser.add_argument("--shares", nargs="*", type=int, default=[], help="also keep one `4bit` token in so many")
    options = parser.parse_args()
    model, tokenizer = models.load(options.model), models.Tokenizer(options.model)
    filler = np.resize(tokenizer.encode(FILLER), CONTEXT).tolist()
    sentence = len(tokenizer.encode(FILLER))

    def answer_scores(caches: list[jkv.KVCache], rest: list[int], rng: np.random.Generator) -> tuple[bool, float]:
        """Hides a key early in the `rest` of the text. Whether greedy decoding gives it, and its log-probability."""
        key, held = rng.integers(10_000, 100_000), CONTEXT - len(rest)
        at = -held % sentence + sentence * rng.integers(CHUNK // sentence - 4)
        needle, question, answer = map(tokenizer.encode, (NEEDLE.format(key), QUESTION, str(key)))
        ending = question + answer[:-1]
        tokens = (rest[:at] + needle + rest[at:])[: len(rest) - len(ending)] + ending
        for hidden, _ in hidden_chunks(model, tokens, caches):  # noqa: B007
            pass
        logits = jax.nn.log_softmax(logits_of(model, hidden[-len(answer) :]))
        return logits.argmax(-1).tolist() == answer, float(logits[np.arange(len(answer)), np.array(answer)].sum())

    rows = []
    for preset, keep in [(name, None) for name in options.presets] + [("4bit", CONTEXT // n) for n in options.shares]:
        caches = model.init_caches(1, CONTEXT, preset, dtype="bfloat16", keep=keep)
        rng, scores = np.random.default_rng(0), []
        for held in range(0, CONTEXT, CHUNK):
            scores += [answer_scores(caches, filler[held:], rng) for _ in range(options.keys)]
            _, caches = models.prefill(model, filler[held : held + CHUNK], caches)
        found, log_probability = zip(*scores)
        rows.append(
            {
                "preset": preset,
                "keep": keep or "all",
                "retrieved": sum(found),
                "of": len(found),
                "mean log p": float(np.mean(log_probability)),
            }
        )
    report(f"retrieval-{options.model.split('/')[-1]}", rows)


if __name__ == "__main__":
    main()

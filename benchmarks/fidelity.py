"""KL from float32 across model families: the presets, `jkv.fit`, and the peers' own quantizers (needs gguf and mlx)."""

import argparse
import dataclasses
import functools
import json
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jkv
from benchmarks import families
from benchmarks.report import MODEL, RESULTS, report
from jkv import models
from jkv.cache import watch
from jkv.fitting.fidelity import Reference, bits_per_element, summarize
from jkv.models.calibration import builtin_text

CONTEXT, WINDOWS = 1024, 2
MODELS = (MODEL, "openai-community/gpt2", "EleutherAI/pythia-160m")
PLAIN, CALIBRATED = ("fp8", "8bit", "4bit", "turbo4"), ("8bit", "k8v4", "4bit", "3bit")
Roundtrip = Callable[[np.ndarray], np.ndarray]


def peers() -> dict[str, tuple[Roundtrip, float]]:
    """Each peer's round trip and its bits per element."""
    import gguf
    import mlx.core as mx

    def ggml(kind: gguf.GGMLQuantizationType) -> Roundtrip:
        return lambda x: gguf.dequantize(gguf.quantize(x, kind), kind)

    def affine(bits: int) -> Roundtrip:
        return lambda x: np.array(mx.dequantize(*mx.quantize(mx.array(x).astype(mx.float16), 64, bits), 64, bits))

    kinds = gguf.GGMLQuantizationType
    return {
        "gguf Q8_0": (ggml(kinds.Q8_0), 8.5),
        "gguf Q4_0": (ggml(kinds.Q4_0), 4.5),
        "MLX affine 8": (affine(8), 8.5),
        "MLX affine 4": (affine(4), 4.5),
    }


@functools.partial(jax.jit, static_argnames="exact")
def attention(q: Array, true: tuple[Array, Array], decoded: tuple[Array, Array], exact: jkv.Exact) -> Array:
    """Causal attention of one text, with `true` keys and values for the exact tokens."""
    tokens, heads = true[0].shape[1:3]
    grouped = q[0].reshape(tokens, heads, -1, q.shape[-1]) * q.shape[-1] ** -0.5
    p, t = jnp.arange(tokens)[:, None], jnp.arange(tokens)
    is_exact = (t < exact.first) | (p - t < exact.recent)
    scores = jnp.where(is_exact, *(jnp.einsum("phgd,thd->hgpt", grouped, k[0]) for k, _ in (true, decoded)))
    weights = jax.nn.softmax(scores, where=t <= p)
    shares = ((weights * is_exact, true[1]), (weights * ~is_exact, decoded[1]))
    return sum(jnp.einsum("hgpt,thd->phgd", share, v[0]) for share, v in shares).reshape(q.shape)


class Judge:
    """Scores caches on windows of one text. They are calibrated and fitted on another, Python's language reference."""

    def __init__(self, name: str, text: str) -> None:
        self.model, encode = families.load(name), models.Tokenizer(name).encode
        self.sample = jnp.array([encode(builtin_text())[:CONTEXT]])
        self.windows = np.reshape(encode(text[: 20 * WINDOWS * CONTEXT])[: WINDOWS * CONTEXT], (WINDOWS, 1, CONTEXT))
        self.dense = self.caches("dense")
        self.references = [Reference.of(*self.model.forward(tokens, self.dense)) for tokens in self.windows]

    def caches(self, preset: str, calibrations: list[jkv.Calibration] | None = None) -> list[jkv.KVCache]:
        specs = self.model.specs(CONTEXT)
        return [
            jkv.init(s.with_preset(preset), 1, calibration=c)
            for s, c in zip(specs, calibrations or [None] * len(specs))
        ]

    def score(self, caches: list[jkv.KVCache], attend: Callable = jkv.attend, bits: float = 0) -> dict[str, Any]:
        scores = []
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for tokens, reference in zip(self.windows, self.references):
                logits, filled = self.model.forward(tokens, caches, attend)
                jkv.check(filled)
                scores.append(reference.scores(logits))
        result = summarize(scores, bits or bits_per_element(caches))
        figures = {"bits": result.bits_per_element, "KL": result.kl, "+-": result.kl_standard_error}
        warns = any("jkv.fit" in str(each.message) for each in caught)
        return figures | {
            "top token": result.top_token_agreement,
            "noise": max(
                float(watch.levels(x).max())
                for x in [np.zeros((1, 1)), *filter(lambda x: x is not None, map(watch.estimate_of, filled))]
            ),
            "warns": warns,
        }

    def presets(self) -> Iterator[dict[str, Any]]:
        calibrations = []

        def measure(cache: jkv.KVCache, q: Array, k: Array, v: Array) -> Any:
            calibrations.append(jkv.calibrate(q, k))
            return jkv.attend(cache, q, k, v)

        self.model.forward(self.sample, self.dense, measure)
        for preset in PLAIN:
            yield {"scheme": preset, **self.score(self.caches(preset))}
        for preset in CALIBRATED:
            yield {"scheme": f"{preset}, calibrated", **self.score(self.caches(preset, calibrations))}
        without = [dataclasses.replace(each, query_axes=()) for each in calibrations]
        yield {"scheme": "4bit, calibrated, no query axes", **self.score(self.caches("4bit", without))}

    def fitted(self, bits: float) -> dict[str, Any]:
        start = time.perf_counter()
        fitted = jkv.fit(functools.partial(self.model.forward, self.sample), self.dense, bits=bits, progress=False)
        figures = {"KL on the sample": fitted.kl, "fit s": time.perf_counter() - start}
        return {"scheme": f"fit to {bits}", **self.score(fitted.apply(self.dense)), **figures}

    def peers(self) -> Iterator[dict[str, Any]]:
        """Each also with jkv's exact tokens, which take 32 bits an element as they do in jkv's rows."""
        for name, (roundtrip, bits) in peers().items():
            for exact in (jkv.Exact(0, 0), jkv.Exact())[: 1 + (bits < 8)]:

                def attend(
                    cache: Any, q: Array, *kv: Array, roundtrip: Roundtrip = roundtrip, exact: Any = exact
                ) -> Any:
                    return attention(q, kv, tuple(jnp.float32(roundtrip(np.asarray(x))) for x in kv), exact), cache

                more = 32 * (exact.first + exact.recent) / CONTEXT
                yield {"scheme": name + ", exact tokens" * bool(more), **self.score(self.dense, attend, bits + more)}


def plot() -> None:
    """Of the results that each of `MODELS` has left."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    kinds = {"jkv.fit": "o-", "presets, calibrated": "s", "presets": "x", "gguf and MLX": "^"}
    for axes, name in zip(figure.subplots(1, len(MODELS), sharey=True), (name.split("/")[-1] for name in MODELS)):
        rows = json.loads((RESULTS / f"fidelity-{name}.json").read_text())["rows"]
        for index, (label, style) in enumerate(kinds.items()):
            own = sorted((row["bits"], row["KL"]) for row in rows if _kind(row["scheme"]) == index)
            axes.semilogy(*zip(*own), style, label=label)
        axes.set(title=name, xlabel="bits per element")
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("KL from float32, nats")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(kinds))
    figure.savefig(RESULTS / "fidelity.png", dpi=100)


def _kind(scheme: str) -> int | None:
    if scheme.startswith(("fit", "gguf", "MLX")):
        return 0 if scheme.startswith("fit") else 3
    return 1 if scheme.endswith("calibrated") else 2 if scheme in PLAIN else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="the text to score, such as WikiText-2's test split")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--bits", nargs="*", type=float, default=[4.0, 5.0, 5.5], help="the budgets to fit")
    parser.add_argument("--only-fit", action="store_true")
    options = parser.parse_args()
    for name in options.models:
        judge = Judge(name, options.text.read_text("utf-8"))
        rows = list(map(judge.fitted, options.bits))
        report(
            f"fidelity-{name.split('/')[-1]}", rows if options.only_fit else [*rows, *judge.presets(), *judge.peers()]
        )
    if options.models == MODELS and not options.only_fit:
        plot()


if __name__ == "__main__":
    main()

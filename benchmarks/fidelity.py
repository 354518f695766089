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
from jkv import models, rope
from jkv.cache.kvcache import calibration_state, lenient
from jkv.calibration.state import levels_of
from jkv.fitting.fidelity import Reference, bits_per_element, summarize
from jkv.models.calibration import builtin_text

CONTEXT, WINDOWS = 1024, 2
MODELS = (MODEL, "openai-community/gpt2", "EleutherAI/pythia-160m")
PRESETS = [name for name in jkv.PRESETS if name != "dense"]
_PARTS = ("presets", "bfloat16", "peers", "learned", "far")  # the last two change the text
_FAR, _LAST = dict(zip(MODELS, (8192, 1024, 2048))), 512  # each model's context, and how many tokens are scored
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


@jax.jit
def _token_by_token(cache: jkv.KVCache, *arrays: Array) -> tuple[Array, jkv.KVCache]:
    tokens = [x.swapaxes(0, 1)[:, :, None] for x in arrays]
    cache, outs = jax.lax.scan(lambda cache, token: jkv.attend(cache, *token)[::-1], cache, tokens)
    return outs[:, :, 0].swapaxes(0, 1), cache


class Judge:
    """Scores caches on windows of one text. They are calibrated and fitted on another, Python's language reference."""

    def __init__(self, name: str, text: str) -> None:
        self.model, encode = families.load(name), models.Tokenizer(name).encode
        self.sample = jnp.array([encode(builtin_text())[:CONTEXT]])
        self.dense, self.long_text = self.caches("dense"), np.array([encode(text[:100_000])[: _FAR.get(name, CONTEXT)]])
        self.score_on(np.reshape(encode(text[: 20 * WINDOWS * CONTEXT])[: WINDOWS * CONTEXT], (WINDOWS, 1, CONTEXT)))

    def score_on(self, windows: np.ndarray) -> None:
        self.windows, self.references = windows, [Reference.of(*self.model.forward(x, self.dense)) for x in windows]

    def caches(self, preset: str, calibrations: list[Any] | None = None) -> list[jkv.KVCache]:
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
                logits, filled = self.model.forward(tokens, list(map(lenient, caches)), attend)
                jkv.check(filled)
                scores.append(reference.scores(logits))
        result = summarize(scores, bits or bits_per_element(caches))
        figures = {"bits": result.bits_per_element, "KL": result.kl, "+-": result.kl_standard_error}
        warns = any("jkv.fit" in str(each.message) for each in caught)
        levels = [levels_of(x.noise).max() for x in map(calibration_state, filled) if x.noise is not None]
        return figures | {
            "top token": result.top_token_agreement,
            "noise": float(max(levels, default=0)),
            "warns": warns,
        }

    def presets(self) -> Iterator[dict[str, Any]]:
        """As a user gets them, and then calibrated on the sample, and with no calibration at all."""
        fitted = jkv.fit(functools.partial(self.model.forward, self.sample), self.dense, preset="4bit")
        for preset in PRESETS:
            yield {"scheme": preset, **self.score(self.caches(preset))}
        for preset in ("8bit", "4bit"):
            caches = self.caches(preset, [layer.calibration for layer in fitted.layers])
            yield {"scheme": f"{preset}, calibrated", **self.score(caches)}
            yield {"scheme": f"{preset}, calibration=False", **self.score(self.caches(preset, [False] * len(caches)))}

    def bfloat16(self) -> Iterator[dict[str, Any]]:
        """In this logical dtype, the CPU's kernel rounds queries and weights to integers. XLA does not."""
        for preset, backend in (("dense", "auto"), ("8bit", "auto"), ("4bit", "auto"), ("4bit", "xla")):
            specs = (spec.with_preset(preset, "bfloat16") for spec in self.model.specs(CONTEXT))
            caches = [jkv.init(spec, 1, backend=backend) for spec in specs]
            yield {"scheme": f"{preset}, bfloat16, {caches[0].backend}", **self.score(caches)}

    def learned(self) -> Iterator[dict[str, Any]]:
        """What might upset a cache that calibrates itself."""
        for preset in ("8bit", "4bit"):
            yield {"scheme": f"{preset}, token by token", **self.score(self.caches(preset), _token_by_token)}
        self.score_on(np.concatenate([self.windows[..., 1:2].repeat(128, -1), self.windows[..., :-128]], -1))
        for label, own in (("", None), (", calibration=False", False)):
            caches = self.caches("4bit", [own] * len(self.dense))
            yield {"scheme": f"4bit{label}, after 128 copies of a token", **self.score(caches)}

    def far(self) -> Iterator[dict[str, Any]]:
        """The last tokens of the model's whole context, all of which went through the cache."""
        length, model = self.long_text.shape[1], self.model
        self.model = model = dataclasses.replace(model, logits=lambda x, head=model.logits: head(x[:, -_LAST:]))
        specs = [spec.with_preset("4bit") for spec in model.specs(length)]
        pages = np.arange(length // 128)[None]
        pools = [jkv.set_pages(jkv.init_paged(spec, 1, num_pages=pages.size), pages) for spec in specs]
        default, plain = ([jkv.init(spec, 1, calibration=own) for spec in specs] for own in (None, False))
        odd = np.where(np.arange(length) < 20, 0, self.long_text)
        for tokens, cases in (
            (self.long_text, {"": default, ", in a pool": pools, ", calibration=False": plain}),
            (odd, {", after 20 copies of a token": default}),
        ):
            logits, _ = model.forward(tokens, [jkv.init(spec, 1) for spec in model.specs(length)])
            self.windows, self.references = [tokens], [Reference(logits, np.ones((1, _LAST), bool))]
            for label, caches in cases.items():
                yield {"scheme": f"4bit, the last {_LAST} of {length}{label}", **self.score(caches)}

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


def biased_keys(length: int = 30_000) -> Iterator[dict[str, Any]]:
    """The relative error of the last outputs, for normal tokens whose keys get a bias before RoPE, as Qwen2.5's do."""
    rng, dim = np.random.default_rng(0), 128
    q, k, v = (rng.standard_normal((1, length, heads, dim), np.float32) for heads in (4, 2, 2))
    slow = np.arange(dim) % (dim // 2) >= 44  # such a bias is largest where RoPE turns least
    k += np.float32(rng.standard_normal((2, dim)) * np.where(slow, 12, 1))
    q, k = (rope.rotate(x, np.arange(length), rope.frequencies(dim, 1e6)) for x in (q, k))
    for retention in (jkv.Full(length), jkv.Window(4096)):
        spec = jkv.CacheSpec(num_kv_heads=2, head_dim=dim, retention=retention)
        exact = jkv.attend(jkv.init(spec, 1), q, k, v)[0][:, -_LAST:]
        for label, own in (("", None), (", calibration=False", False)):
            out = jkv.attend(lenient(jkv.init(spec.with_preset("4bit"), 1, calibration=own)), q, k, v)[0][:, -_LAST:]
            yield {
                "scheme": f"4bit, {retention}{label}",
                "error": float(np.linalg.norm(out - exact) / np.linalg.norm(exact)),
            }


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
    return 1 if scheme.endswith("calibrated") else 2 if scheme in PRESETS else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="the text to score, such as WikiText-2's test split")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--bits", nargs="*", type=float, default=[4.0, 5.0, 5.5], help="the budgets to fit")
    parser.add_argument("--parts", nargs="*", choices=_PARTS, default=_PARTS)
    options = parser.parse_args()
    for name in options.models:
        judge = Judge(name, options.text.read_text("utf-8"))
        rows = list(map(judge.fitted, options.bits))
        rows += [row for part in options.parts for row in getattr(judge, part)()]
        report(f"fidelity-{name.split('/')[-1]}", rows)
    if "far" in options.parts:
        report("fidelity-biased-keys", list(biased_keys()))
    if (options.models, options.parts) == (MODELS, _PARTS):
        plot()


if __name__ == "__main__":
    main()

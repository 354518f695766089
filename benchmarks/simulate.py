"""Scores any quantizer by the method of `jkv eval`, with plain attention over what it decodes."""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jkv
from benchmarks.report import MODEL
from jkv import models
from jkv.models import fidelity
from jkv.models.decoder import Block

# (layer, keys, values) -> the keys and values that a cache would give back.
Quantizer = Callable[[int, Array, Array], tuple[Array, Array]]


def parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("text", type=Path, help="the text to score, such as WikiText-2's test split")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--context", type=int, default=2048)
    parser.add_argument("--windows", type=int, default=2)
    return parser


def windows(tokenizer: models.Tokenizer, options: argparse.Namespace) -> np.ndarray:
    count = options.windows * options.context
    return np.reshape(tokenizer.encode(options.text.read_text("utf-8")[: count * 20])[:count], (options.windows, -1))


@functools.partial(jax.jit, static_argnames="exact")
def attention(q: Array, true: tuple[Array, Array], decoded: tuple[Array, Array], exact: jkv.Exact | None) -> Array:
    """Causal attention of one text, with `true` keys and values for the exact tokens."""
    tokens, heads = true[0].shape[1:3]
    grouped = q[0].reshape(tokens, heads, -1, q.shape[-1]) * q.shape[-1] ** -0.5
    p, t = jnp.arange(tokens)[:, None], jnp.arange(tokens)
    scores = jnp.einsum("phgd,thd->hgpt", grouped, decoded[0][0])
    if exact:
        is_exact = (t < exact.first) | (p - t < exact.recent)
        scores = jnp.where(is_exact, jnp.einsum("phgd,thd->hgpt", grouped, true[0][0]), scores)
    weights = jax.nn.softmax(scores, where=t <= p)
    out = jnp.einsum("hgpt,thd->phgd", weights, decoded[1][0])
    if exact:
        out += jnp.einsum("hgpt,thd->phgd", weights * is_exact, true[1][0] - decoded[1][0])
    return out.reshape(q.shape)


_project, _finish = jax.jit(Block.project), jax.jit(Block.finish)


def hidden(model: models.Decoder, tokens: np.ndarray, quantize: Quantizer, exact: jkv.Exact | None) -> Array:
    x = model.embed(tokens[None])
    for layer, block in enumerate(model.layers):
        q, k, v = _project(block, x, jnp.arange(len(tokens)))
        x = _finish(block, x, attention(q, (k, v), quantize(layer, k, v), exact))
    return x[0]


class Judge:
    def __init__(self, model: models.Decoder, texts: np.ndarray) -> None:
        self.model, self.texts = model, texts
        self.references = [hidden(model, tokens, lambda _, k, v: (k, v), None) for tokens in texts]

    def score(self, quantize: Quantizer, exact: jkv.Exact | None, bits: float) -> models.Fidelity:
        """Exact tokens add to `bits`, at 16 bits an element."""
        scores = [
            fidelity.token_scores(self.model, tokens, reference, hidden(self.model, tokens, quantize, exact))
            for tokens, reference in zip(self.texts, self.references)
        ]
        return fidelity.summarize(
            scores, bits + (16 * (exact.first + exact.recent) / self.texts.shape[1] if exact else 0)
        )


def row(name: str, result: models.Fidelity) -> dict:
    return {
        "scheme": name,
        "bits": result.bits_per_element,
        "KL": result.kl,
        "+-": result.kl_standard_error,
        "top token": result.top_token_agreement,
        "perplexity ratio": result.perplexity_ratio,
    }

"""Calibrating every layer of a model from a text."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

import jkv
from jkv.errors import KVCacheError
from jkv.models.decoder import Block, Decoder
from jkv.models.tokenizer import Tokenizer

DEFAULT_TOKENS = 2048


def builtin_text(start: int = 0) -> str:
    """Prose that every Python install has: topics of the language reference, from the `start`-th on."""
    from pydoc_data.topics import topics

    names = ("objects", "execmodel", "exceptions", "types", "customization", "attribute-access", "compound")
    # Joined into paragraphs: the source is hard-wrapped, as few texts are.
    paragraphs = (" ".join(block.split()) for name in names[start:] for block in topics[name].split("\n\n"))
    return "\n\n".join(paragraphs)


def gains_from_calibration(preset: str) -> bool:
    keys = jkv.PRESETS[preset].keys
    return isinstance(keys, jkv.RotatedInt) and keys.bits < 8


def calibrate(
    model: Decoder, tokenizer: Tokenizer, text: str | None = None, *, max_tokens: int = DEFAULT_TOKENS
) -> list[jkv.Calibration]:
    """Each layer's calibration, from the first `max_tokens` of `text`, or of built-in prose."""
    tokens = tokenizer.encode(builtin_text() if text is None else text)
    return calibrate_on(model, tokens[: min(max_tokens, model.config.max_positions)])


def calibrate_on(model: Decoder, tokens: Sequence[int]) -> list[jkv.Calibration]:
    if len(tokens) < 2:
        raise KVCacheError(f"calibration needs a text of at least 2 tokens, got {len(tokens)}", "text")
    x, calibrations = model.embed([tokens]), []
    for block, spec in zip(model.layers, model.cache_specs(len(tokens))):
        x, (q, k, _) = run_and_sample(block, x, jkv.init(spec, 1, backend="xla"))
        calibrations.append(jkv.calibrate(q, k))
    return calibrations


@jax.jit
def run_and_sample(block: Block, x: Array, empty: jkv.KVCache) -> tuple[Array, tuple[Array, Array, Array]]:
    """A block's output for a whole text, and its queries, keys and values."""
    samples = block.project(x, jnp.arange(x.shape[1]))
    return block.finish(x, jkv.attend(empty, *samples)[0]), samples

"""Calibrating every layer of a model from a text."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

import jkv
from jkv.errors import KVCacheError
from jkv.models.decoder import Block, Decoder
from jkv.models.tokenizer import Tokenizer

_DEFAULT_TOKENS = 2048


def _prose(*names: str) -> str:
    """Topics of the language reference, which every Python install has, without their hard wrapping."""
    from pydoc_data.topics import topics

    return "\n\n".join(" ".join(block.split()) for name in names for block in topics[name].split("\n\n"))


def builtin_text() -> str:
    return _prose("objects", "execmodel", "types")


def held_out_text() -> str:
    """Prose to score that `builtin_text` does not contain."""
    return _prose("customization", "compound", "debugger")


def gains_from_calibration(preset: str) -> bool:
    return isinstance(jkv.PRESETS[preset].keys, jkv.RotatedInt)


def calibrate(
    model: Decoder, tokenizer: Tokenizer, text: str | None = None, *, max_tokens: int = _DEFAULT_TOKENS
) -> list[jkv.Calibration]:
    """Each layer's calibration, from the first `max_tokens` of `text`, or of built-in prose."""
    tokens = tokenizer.encode(builtin_text() if text is None else text)
    return _calibrate_on(model, tokens[: min(max_tokens, model.config.max_positions)])


def _calibrate_on(model: Decoder, tokens: Sequence[int]) -> list[jkv.Calibration]:
    if len(tokens) < 2:
        raise KVCacheError(f"calibration needs a text of at least 2 tokens, got {len(tokens)}", "text")
    x, calibrations = model.embed([tokens]), []
    for block, spec in zip(model.layers, model.cache_specs(len(tokens))):
        x, (q, k, _) = _run_and_sample(block, x, jkv.init(spec, 1, backend="xla"))
        calibrations.append(jkv.calibrate(q, k))
    return calibrations


@jax.jit
def _run_and_sample(block: Block, x: Array, empty: jkv.KVCache) -> tuple[Array, tuple[Array, Array, Array]]:
    """A block's output for a whole text, and its queries, keys and values."""
    samples = block.project(x, jnp.arange(x.shape[1]))
    return block.finish(x, jkv.attend(empty, *samples)[0]), samples

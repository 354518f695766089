"""Calibrating every layer of a model from a text."""

import functools

import jax
import numpy as np

import jkv
from jkv.errors import KVCacheError
from jkv.models.decoder import Decoder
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
    model: Decoder, tokenizer: Tokenizer | None = None, text: str | None = None, *, max_tokens: int = _DEFAULT_TOKENS
) -> list[jkv.Calibration]:
    """Each layer's calibration, from the first `max_tokens` of `text`, or of built-in prose.

    Without a tokenizer it takes random tokens, the same each time, which serve about as well.
    """
    if tokenizer is None and text is not None:
        raise KVCacheError("a text needs a tokenizer", "tokenizer")
    count = min(max_tokens, model.config.max_positions)
    if tokenizer is None:  # NumPy has frozen this generator, so they are the same everywhere
        tokens = np.random.RandomState(0).randint(model.config.vocab_size, size=max(count, 0)).tolist()
    else:
        tokens = tokenizer.encode(builtin_text() if text is None else text)[:count]
    if len(tokens) < 2:
        raise KVCacheError(f"calibration needs a text of at least 2 tokens, got {len(tokens)}", "text")
    caches = jax.eval_shape(lambda: model.init_caches(1, len(tokens), backend="xla"))
    fitted = jkv.fit(functools.partial(model.hidden, [tokens]), caches, preset="4bit")
    return [layer.calibration for layer in fitted.layers if layer.calibration]

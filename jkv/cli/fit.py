"""Calibrate a model's layers and choose their formats, into a file for jkv.Fitted.load or the server."""

import argparse
import functools
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import jkv
from jkv.cache.trees import tree_of
from jkv.cli import common
from jkv.cli.common import say
from jkv.folders import cache_folder
from jkv.spec.format import DTYPES

if TYPE_CHECKING:
    from jkv.models import Decoder, Tokenizer

_FIT_TOKENS = 1024


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_model(parser)
    parser.add_argument("--output", type=Path, metavar="FILE", required=True)
    target = parser.add_mutually_exclusive_group()
    target.add_argument("--bits", type=common.bits, default=5.0, help="the most for each element (default: 5)")
    target.add_argument("--preset", choices=list(jkv.PRESETS), help="only calibrate, for this preset in every layer")
    parser.add_argument("--text", type=Path, metavar="FILE", help="a sample in UTF-8 (default: built-in prose)")
    parser.add_argument("--context", type=common.positive, default=8192, help="where bits count (default: 8192)")
    parser.add_argument("--dtype", choices=DTYPES, default="bfloat16", help="of the caches (default: bfloat16)")


def run(options: argparse.Namespace) -> None:
    from jkv.models import Tokenizer
    from jkv.models.calibration import builtin_text
    from jkv.models.checkpoint import Checkpoint

    text = common.read_text(options.text, _FIT_TOKENS * common.CHARACTERS_PER_TOKEN) if options.text else builtin_text()
    checkpoint, tokens = Checkpoint(options.model), Tokenizer(options.model).encode(text)
    common.check_output("--output", options.output, [options.text, *checkpoint.paths()])
    capacity = min(options.context, checkpoint.config.max_positions)
    target = {"preset": options.preset} if options.preset else {"bits": options.bits}
    fitted = _fit(checkpoint.load(), tokens, capacity, options.dtype, **target)
    fitted.save(options.output)
    print(fitted)


def _fit(model: "Decoder", tokens: list[int], capacity: int, dtype: str, **target: Any) -> jkv.Fitted:
    forward = functools.partial(model, np.array([tokens[: min(_FIT_TOKENS, capacity)]], np.int32))
    return jkv.fit(forward, model.init_caches(1, capacity, dtype=dtype), **target)


def fitted_for(
    model: "Decoder", tokenizer: "Tokenizer", fingerprint: str, bits: float, capacity: int, dtype: str
) -> jkv.Fitted:
    """Kept in the user's cache folder between runs. `bits` counts everything in caches of that capacity and dtype."""
    from jkv.models.calibration import builtin_text

    path = cache_folder() / f"fit-{bits!r}-{capacity}-{dtype}-{fingerprint}.safetensors"
    try:
        fitted = jkv.Fitted.load(path)
    except (OSError, jkv.KVCacheError):
        say(f"fitting, once for this model, into {path}")
        fitted = _fit(model, tokenizer.encode(builtin_text()), capacity, dtype, bits=bits)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            fitted.save(path)
        except (OSError, jkv.KVCacheError) as error:
            say(f"the result could not be kept: {error}")
    say(f"fitted: {fitted.bits_per_element:.2f} bits at {capacity} tokens, KL {fitted.kl:.2g} on the built-in prose")
    return fitted


def with_formats(fitted: jkv.Fitted, caches: list) -> list:
    """`fitted.apply`, also for layers that drop tokens, and so hold more than their cache."""
    tree = tree_of(caches)
    return tree.rebuilt(fitted.apply(list(tree.caches.values())))

"""Each model's fitted formats, kept in the user's cache folder between runs."""

import functools
from typing import TYPE_CHECKING

import numpy as np

import jkv
from jkv.cache.trees import tree_of
from jkv.cli.common import say
from jkv.folders import cache_folder

if TYPE_CHECKING:
    from jkv.models import Decoder, Tokenizer

_FIT_TOKENS = 1024


def fitted_for(
    model: "Decoder", tokenizer: "Tokenizer", fingerprint: str, bits: float, capacity: int, dtype: str
) -> jkv.Fitted:
    """`bits` counts everything in caches of that capacity and dtype."""
    from jkv.models.calibration import builtin_text

    path = cache_folder() / f"fit-{bits!r}-{capacity}-{dtype}-{fingerprint}.safetensors"
    try:
        fitted = jkv.Fitted.load(path)
    except (OSError, jkv.KVCacheError):
        say(f"fitting, once for this model, into {path}")
        tokens = np.array([tokenizer.encode(builtin_text())[: min(_FIT_TOKENS, capacity)]])
        fitted = jkv.fit(functools.partial(model, tokens), model.init_caches(1, capacity, dtype=dtype), bits=bits)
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

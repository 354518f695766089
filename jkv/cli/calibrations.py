"""Each model's calibration and fitted formats, kept in the user's cache folder between runs."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np

import jkv
from jkv.cli.terminal import say
from jkv.folders import cache_folder

if TYPE_CHECKING:
    from jkv.models import Decoder, Tokenizer

Result = TypeVar("Result")
_FIT_TOKENS = 1024


def calibration_for(model: "Decoder", tokenizer: "Tokenizer", fingerprint: str) -> list[jkv.Calibration]:
    # Empty caches carry it, so the file is validated like any other.
    empty = functools.partial(model.init_caches, 1, 1, "4bit", dtype="float32", backend="xla")
    caches = _kept(
        f"calibration-with-axes-{fingerprint}",
        "calibrating",
        make=lambda: empty(calibration=jkv.models.calibrate(model, tokenizer)),
        load=lambda path: jkv.load(path, like=empty())[0],
        save=lambda caches, path: jkv.save(path, caches),
    )
    return [cache.calibration for cache in caches if cache.calibration]


def fitted_for(
    model: "Decoder", tokenizer: "Tokenizer", fingerprint: str, bits: float, capacity: int, dtype: str
) -> jkv.Fitted:
    """`bits` counts everything in caches of that capacity and dtype."""
    from jkv.models.calibration import builtin_text

    def fit() -> jkv.Fitted:
        tokens = np.array([tokenizer.encode(builtin_text())[: min(_FIT_TOKENS, capacity)]])
        return jkv.fit(functools.partial(model, tokens), model.init_caches(1, capacity, dtype=dtype), bits=bits)

    fitted = _kept(f"fit-{bits!r}-{capacity}-{dtype}-{fingerprint}", "fitting", fit, jkv.Fitted.load, jkv.Fitted.save)
    say(f"fitted: {fitted.bits_per_element:.2f} bits at {capacity} tokens, KL {fitted.kl:.2g} on the built-in prose")
    return fitted


def _kept(
    name: str,
    doing: str,
    make: Callable[[], Result],
    load: Callable[[Path], Result],
    save: Callable[[Result, Path], None],
) -> Result:
    path = cache_folder() / f"{name}.safetensors"
    try:
        return load(path)
    except (OSError, jkv.KVCacheError):
        say(f"{doing}, once for this model, into {path}")
    result = make()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        save(result, path)
    except (OSError, jkv.KVCacheError) as error:
        say(f"the result could not be kept: {error}")
    return result

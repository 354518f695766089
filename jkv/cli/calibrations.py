"""Each model's calibration on the built-in prose, kept in the user's cache folder between runs."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import jkv
from jkv.cli.common import say

if TYPE_CHECKING:
    from jkv import models


def calibration_for(model: "models.Decoder", tokenizer: "models.Tokenizer") -> list[jkv.Calibration]:
    from jkv.models import calibrate
    from jkv.models.checkpoint import fingerprint

    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jkv"
    path = folder / f"calibration-{fingerprint(model)}.safetensors"
    # Empty caches carry it, so the file is validated like any other.
    specs = model.cache_specs(1, "4bit", dtype="float32")
    try:
        like = [jkv.init(spec, 1, backend="xla") for spec in specs]
        return [cache.calibration for cache in jkv.load(path, like=like)[0]]
    except (OSError, jkv.KVCacheError):
        say(f"calibrating, once for this model, into {path}")
    calibration = calibrate(model, tokenizer)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        jkv.save(path, [jkv.init(s, 1, backend="xla", calibration=c) for s, c in zip(specs, calibration)])
    except OSError as error:
        say(f"the calibration could not be kept: {error}")
    return calibration

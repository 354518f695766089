"""Each model's calibration on the built-in prose, kept in the user's cache folder between runs."""

from typing import TYPE_CHECKING

import jkv
from jkv.cli.process import cache_folder
from jkv.cli.terminal import say

if TYPE_CHECKING:
    from jkv import models


def calibration_for(model: "models.Decoder", tokenizer: "models.Tokenizer", fingerprint: str) -> list[jkv.Calibration]:
    path = cache_folder() / f"calibration-{fingerprint}.safetensors"
    # Empty caches carry it, so the file is validated like any other.
    specs = model.cache_specs(1, "4bit", dtype="float32")
    try:
        like = [jkv.init(spec, 1, backend="xla") for spec in specs]
        return [cache.calibration for cache in jkv.load(path, like=like)[0]]
    except (OSError, jkv.KVCacheError):
        say(f"calibrating, once for this model, into {path}")
    calibration = jkv.models.calibrate(model, tokenizer)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        jkv.save(path, [jkv.init(s, 1, backend="xla", calibration=c) for s, c in zip(specs, calibration)])
    except (OSError, jkv.KVCacheError) as error:
        say(f"the calibration could not be kept: {error}")
    return calibration

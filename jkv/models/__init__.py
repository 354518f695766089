"""A compact Llama-family decoder in Flax NNX, and what it takes to run and judge it on a jkv cache."""

import importlib
import logging
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jkv.models.calibration import calibrate
    from jkv.models.checkpoint import load
    from jkv.models.config import Config
    from jkv.models.decoder import Decoder
    from jkv.models.fidelity import Fidelity, evaluate
    from jkv.models.generation import generate, prefill
    from jkv.models.shapes import cache_specs
    from jkv.models.tokenizer import Tokenizer

__all__ = [
    "Config",
    "Decoder",
    "Fidelity",
    "Tokenizer",
    "cache_specs",
    "calibrate",
    "evaluate",
    "generate",
    "load",
    "prefill",
]

_MODULE_OF = {
    "Config": "config",
    "Decoder": "decoder",
    "Fidelity": "fidelity",
    "Tokenizer": "tokenizer",
    "cache_specs": "shapes",
    "calibrate": "calibration",
    "evaluate": "fidelity",
    "generate": "generation",
    "load": "checkpoint",
    "prefill": "generation",
}

# Without PyTorch, transformers announces that models are not available. These are.
logging.getLogger("transformers").addFilter(lambda record: "PyTorch was not found" not in str(record.msg))


def __getattr__(name: str) -> object:
    """Each name loads on first use, so that planning and tokenizing need no Flax."""
    if name in _MODULE_OF:
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
    if name in _MODULE_OF.values():
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

"""A compact Llama-family decoder in Flax NNX, and what it takes to run and judge it on a jkv cache."""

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

"""A compact Llama-family decoder in Flax NNX, and what it takes to run and judge it on a jkv cache."""

import logging

import lazy_loader

# Each name in __init__.pyi loads on first use, so that planning and tokenizing need no Flax.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# Without PyTorch, transformers announces that models are not available. These are.
logging.getLogger("transformers").addFilter(lambda record: "PyTorch was not found" not in str(record.msg))

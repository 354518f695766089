"""Where jax 0.11.2 and later releases differ."""

from typing import Any

import jax
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu


def store(ref: Any, x: Array) -> None:
    """A store that need not be coalesced."""
    if jax.__version_info__ < (0, 12):
        ref[...] = x
    else:
        plgpu.store(ref, x, optimized=False)

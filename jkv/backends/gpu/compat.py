"""Where jax 0.11.2 and later releases differ."""

from typing import Any

import jax
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

# The older interpreter has no wgmma with a register operand.
INTERPRETS_WGMMA = jax.__version_info__ >= (0, 12)


def store(ref: Any, x: Array) -> None:
    """A store that need not be coalesced."""
    if jax.__version_info__ < (0, 12):
        ref[...] = x
    else:
        plgpu.store(ref, x, optimized=False)

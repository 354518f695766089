"""Where jax 0.11.2 and later releases differ."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jkv.backends.pallas import is_interpreted

_BEFORE_0_12 = jax.__version_info__ < (0, 12)


def store(ref: Any, x: Array) -> None:
    """A store that need not be coalesced."""
    if _BEFORE_0_12:
        ref[...] = x
    else:
        plgpu.store(ref, x, optimized=False)


def matmul(pairs: list[tuple[Any, Any]]) -> Array:
    """The sum of the products, in float32 on the tensor cores."""
    if _BEFORE_0_12 and is_interpreted():
        # That interpreter has no wgmma with a register operand.
        return jnp.stack([jnp.dot(a[...], b[...], preferred_element_type=jnp.float32) for a, b in pairs]).sum(0)

    def accumulate(acc: Any) -> Array:
        for a, b in pairs:
            plgpu.wgmma(acc, a, b)
        return acc[...]

    return pl.run_scoped(accumulate, plgpu.ACC((pairs[0][0].shape[0], pairs[0][1].shape[1]), jnp.float32))

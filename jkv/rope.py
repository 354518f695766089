"""Rotary position embeddings, in the half-split form that Llama and Flax use."""

import jax.numpy as jnp
import numpy as np
from jax import Array


def frequencies(dim: int, theta: float) -> np.ndarray:
    return theta ** -(np.arange(0, dim, 2) / dim)


def rotate(x: Array, positions: Array, frequencies: np.ndarray) -> Array:
    """`x` is `[batch, tokens, heads, dim]`, and `positions` `[batch, tokens]`."""
    angles = positions[..., None, None].astype(jnp.float32) * frequencies.astype(np.float32)
    (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)

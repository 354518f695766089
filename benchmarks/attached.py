"""A Flax model's decode step at 8k tokens: with Flax's own cache, and with jkv attached."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

import jkv.flax
from benchmarks.report import in_turn, report

BATCH, CONTEXT, FEATURES, ROUNDS = 4, 8192, 1024, 15
CAPACITY = CONTEXT + 256


class Model(nnx.Module):
    def __init__(self, kv_heads: int) -> None:
        options = {"num_kv_heads": kv_heads, "decode": True, "rngs": nnx.Rngs(0)}
        self.layers = nnx.List([nnx.MultiHeadAttention(8, FEATURES, **options) for _ in range(2)])

    def __call__(self, x: Array) -> Array:
        for layer in self.layers:
            x = x + layer(x)
        return x


def stepper(kv_heads: int, preset: str | None, x: Array) -> Callable[[], Array]:
    """One donated step, from a cache that holds the same random tokens whichever kind it is."""
    model = Model(kv_heads)
    k, v = jax.random.normal(jax.random.key(1), (2, BATCH, CONTEXT, kv_heads, FEATURES // 8))
    if preset:
        jkv.flax.attach(model, batch_size=BATCH, retention=jkv.Full(CAPACITY), preset=preset)
        jkv.flax.set_caches(model, [jkv.update(cache, k, v) for cache in jkv.flax.caches(model)])
    else:
        for layer in model.layers:
            layer.init_cache((BATCH, CAPACITY, FEATURES))
            layer.cached_key[:, :CONTEXT], layer.cached_value[:, :CONTEXT] = k, v
            layer.cache_index[...] = jnp.int32(CONTEXT)
    step = nnx.jit(lambda model, x: model(x), donate_argnums=0)
    return lambda: step(model, x)


def main() -> None:
    x, rows = jax.random.normal(jax.random.key(0), (BATCH, 1, FEATURES)), []
    for kv_heads in (8, 2):
        runs = {preset or "Flax's own": stepper(kv_heads, preset, x) for preset in (None, "dense", "4bit")}
        expected = runs["Flax's own"]() - x
        for preset, tolerance in (("dense", 0.02), ("4bit", 0.25)):
            if not np.linalg.norm(runs[preset]() - x - expected) < tolerance * np.linalg.norm(expected):
                raise AssertionError(f"the attached {preset} model differs from Flax's")
        times = in_turn(runs, ROUNDS)
        rows += [
            {"cache": n, "KV heads of 8": kv_heads, "ms": 1e3 * t, "x Flax": times["Flax's own"] / t}
            for n, t in times.items()
        ]
    report("attached", rows)


if __name__ == "__main__":
    main()

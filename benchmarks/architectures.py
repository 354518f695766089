"""What latents, stacks of layers and a cache that calibrates itself cost."""

import functools
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jkv
from benchmarks.chips import HAS_CUDA, HAS_LIBTPU, backend_for, compile_for, scanned, step_shapes
from benchmarks.report import in_turn, report
from benchmarks.steps import Donated, Problem, Shape, random, reference_shape

BATCH, TOKENS, LAYERS = 4, 8192, 32


@jax.jit
def _two_einsums(q: Array, latent: Array) -> Array:
    scores = jnp.einsum("bhd,btd->bht", q[:, 0], latent, preferred_element_type=jnp.float32) * q.shape[-1] ** -0.5
    weights = jax.nn.softmax(scores).astype(latent.dtype)
    return jnp.einsum("bht,btd->bhd", weights, latent, preferred_element_type=jnp.float32)[:, None, :, :512]


def latent() -> dict[str, Any]:
    """DeepSeek's: 576 elements, of which 512 are the value, under 128 query heads."""
    spec = jkv.CacheSpec(num_kv_heads=1, head_dim=576, value_dim=512, latent=True, retention=jkv.Full(TOKENS))
    k, q, figures = random(0, BATCH, TOKENS, 1, 576), random(1, BATCH, 1, 128, 576), {}
    runs: dict[str, Any] = {"two einsums": functools.partial(_two_einsums, q, k[:, :, 0])}
    expected = runs["two einsums"]()
    for preset, tolerance in (("dense", 0.02), ("4bit", 0.2)):
        cache = jkv.update(jkv.init(spec.with_preset(preset, "bfloat16"), BATCH), k[:, :-1])
        figures[f"latent, {preset}, bytes over bfloat16's"] = cache.nbytes / k.nbytes
        runs[preset] = Donated(jkv.attend, cache, q, k[:, -1:])
        if not np.linalg.norm(runs[preset]() - expected) < tolerance * np.linalg.norm(expected):
            raise AssertionError(f"the {preset} latent is wrong")
    return figures | {f"latent, {name}, ms": 1e3 * taken for name, taken in in_turn(runs, 21).items()}


def scan(chip: str | None = None) -> dict[str, Any]:
    """A `4bit` step of one layer, and of a scan over a stack of them, compiled for a chip or the present device."""
    cache, *tokens = step_shapes(reference_shape().spec("4bit"), backend_for(chip) if chip else "auto", BATCH)
    stacked = jax.tree.map(lambda x: jax.ShapeDtypeStruct((LAYERS, *x.shape), x.dtype), [cache, *tokens])

    def compiled(function: Any, *shapes: Any) -> tuple[float, int]:
        jax.clear_caches()
        start, jitted = time.perf_counter(), jax.jit(function, donate_argnums=0)
        result = compile_for(chip, function, *shapes) if chip else jitted.lower(*shapes).compile()
        return time.perf_counter() - start, result.memory_analysis().temp_size_in_bytes

    one, many = np.median([(compiled(jkv.attend, cache, *tokens), compiled(scanned, *stacked)) for _ in range(5)], 0)
    figures = {"one layer, compile s": one[0], f"{LAYERS} layers, compile s": many[0]}
    figures[f"{LAYERS} layers, temporaries over one layer's cache"] = many[1] / cache.nbytes
    return {f"{chip or 'here'}, {name}": float(x) for name, x in figures.items()}


def learning() -> dict[str, Any]:
    """A usual decode step, those that do rare work, and one with `calibration=False`."""
    figures = {}
    for shape in (reference_shape(), Shape(1, 1024)):
        problem = Problem(shape)
        places = {"usual": 126, "rating noise": 127, "completing a sample": 7}  # of the new token in its run
        runs = {name: _step_at(problem, place) for name, place in places.items()}
        runs["calibration=False"] = _step_at(problem, 126, calibration=False)
        figures |= {f"a step at {shape}, {name}, ms": 1e3 * taken for name, taken in in_turn(runs, 1001).items()}
    return figures


def _step_at(problem: Problem, place: int, calibration: Any = None) -> Donated:
    problem.lengths = np.full_like(problem.lengths, problem.shape.tokens - 127 + place)
    return problem.step(jkv.init(problem.shape.spec("4bit"), problem.shape.batch, calibration=calibration))


def main() -> None:
    figures = latent() | learning()
    for chip in [None] + ["v5e"] * HAS_LIBTPU + ["h100"] * HAS_CUDA:
        figures |= scan(chip)
    report("architectures", [{"what": name, "figure": x} for name, x in figures.items()])


if __name__ == "__main__":
    main()

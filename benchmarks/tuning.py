"""How far 4 bits can go: where the error lies, a calibration tuned with optax, and full whitening."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jkv
from benchmarks import simulate
from benchmarks.report import report
from jkv import models
from jkv.models.calibration import DEFAULT_TOKENS, builtin_text, run_and_sample

FORMAT, EXACT = jkv.Format("float32", jkv.RotatedInt(4)), jkv.Exact()


@jax.jit
def tune(start: jkv.Calibration, q: Array, k: Array, v: Array) -> jkv.Calibration:
    """Lowers the error of one layer's attention output, on every eighth query, in 20 steps of Adam."""
    p, t = jnp.arange(7, k.shape[1], 8), jnp.arange(k.shape[1])
    queries = q[0, p].reshape(len(p), k.shape[2], -1, k.shape[3]) * k.shape[3] ** -0.5
    coded = (t >= EXACT.first) & (p[:, None] - t >= EXACT.recent)

    def output(error: Array) -> Array:
        scores, noise = (jnp.einsum("phgd,thd->hgpt", queries, x[0]) for x in (k, error))
        return jnp.einsum("hgpt,thd->phgd", jax.nn.softmax(scores + noise * coded, where=t <= p[:, None]), v[0])

    def moved(shift: Array) -> jkv.Calibration:
        mean, scale = start.key_mean + shift[0] * start.key_scale, start.key_scale * jnp.exp(shift[1])
        return dataclasses.replace(start, key_mean=mean, key_scale=scale)

    wanted, optimizer = output(jnp.zeros_like(k)), optax.adam(optax.linear_schedule(0.04, 0.0, 20))

    def loss(shift: Array) -> Array:
        return jnp.log(jnp.square(output(jkv.roundtrip(k, FORMAT, calibration=moved(shift)) - k) - wanted).mean())

    def step(_: int, carry: tuple) -> tuple:
        updates, state = optimizer.update(jax.grad(loss)(carry[0]), carry[1])
        return carry[0] + updates, state

    shift = jnp.zeros((2, *start.key_mean.shape))
    return moved(jax.lax.fori_loop(0, 20, step, (shift, optimizer.init(shift)))[0])


def _power(matrices: np.ndarray, exponent: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrices)
    values = np.maximum(values, 1e-3 * values.mean(-1, keepdims=True))
    return vectors * values[..., None, :] ** exponent @ vectors.mT


def whitening(x: Array, readers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each head's mean, and the matrix after which even noise least disturbs products with `readers`."""
    x = np.float64(x[0, 1:])
    mean = x.mean(0)
    own, theirs = (np.einsum("thd,the->hde", y, y) / len(y) for y in (x - mean, readers))
    root = _power(theirs, 0.5)
    return mean, _power(root @ _power(root @ own @ root, -0.5) @ root, 0.5)


def whitened(x: Array, mean: np.ndarray, matrix: np.ndarray) -> Array:
    inside = jkv.roundtrip(jnp.einsum("bthd,hde->bthe", x - mean, matrix), FORMAT)
    return jnp.einsum("bthe,hed->bthd", inside, np.linalg.inv(matrix)) + mean


def main() -> None:
    options = simulate.parser(__doc__).parse_args()
    model, tokenizer = models.load(options.model, dtype="float32"), models.Tokenizer(options.model)
    heads, dim = model.config.num_kv_heads, model.config.head_dim
    x = model.embed([tokenizer.encode(builtin_text())[:DEFAULT_TOKENS]])
    measured, tuned, key_maps, value_maps = [], [], [], []
    for block, spec in zip(model.layers, model.cache_specs(DEFAULT_TOKENS)):
        x, (q, k, v) = run_and_sample(block, x, jkv.init(spec, 1))
        measured.append(jkv.calibrate(q, k))
        tuned.append(tune(measured[-1], q, k, v))
        for maps, stored, readers in ((key_maps, k, q[0]), (value_maps, v, block.o_proj.weight[...])):
            by_head = np.float64(readers).reshape(len(readers), heads, -1, dim).swapaxes(1, 2)
            maps.append(whitening(stored, by_head.reshape(-1, heads, dim)))

    def keys(calibrations: list, layer: int, k: Array) -> Array:
        return jkv.roundtrip(k, FORMAT, calibration=calibrations[layer])

    unscaled = [dataclasses.replace(c, key_scale=jnp.ones_like(c.key_scale)) for c in measured]
    schemes: dict[str, simulate.Quantizer] = {
        "calibrated": lambda i, k, v: (keys(measured, i, k), jkv.roundtrip(v, FORMAT)),
        "its keys alone": lambda i, k, v: (keys(measured, i, k), v),
        "its values alone": lambda i, k, v: (k, jkv.roundtrip(v, FORMAT)),
        "without key_scale": lambda i, k, v: (keys(unscaled, i, k), jkv.roundtrip(v, FORMAT)),
        "tuned with optax": lambda i, k, v: (keys(tuned, i, k), jkv.roundtrip(v, FORMAT)),
        "keys and values whitened": lambda i, k, v: (whitened(k, *key_maps[i]), whitened(v, *value_maps[i])),
    }
    judge, bits = (simulate.Judge(model, simulate.windows(tokenizer, options)), 8 * FORMAT.bytes_per_element(dim))
    report("tuning", [simulate.row(name, judge.score(scheme, EXACT, bits)) for name, scheme in schemes.items()])


if __name__ == "__main__":
    main()

"""The decode step, the write and prefill, beside the peers. Every result is checked before it is timed."""

import argparse
import functools
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jkv
from benchmarks import peers
from benchmarks.report import RESULTS, in_turn, machine, report
from jkv import reference
from jkv.cache.kvcache import layout_of

ROUNDS = 31
_SAMPLED_STEPS = 32  # a row's first, which all update its noise; `architectures` times such a step
HEADLINE = ("dense", "8bit", "4bit")


class Shape(NamedTuple):
    batch: int
    tokens: int
    dim: int = 128
    ragged: bool = False
    heads: int = 8
    group: int = 4  # query heads for each of those

    def __str__(self) -> str:
        return f"{self.batch} x {self.tokens // 1024}k, dim {self.dim}{', ragged' * self.ragged}"

    def spec(self, preset: str, capacity: int | None = None) -> jkv.CacheSpec:
        spec = jkv.CacheSpec(num_kv_heads=self.heads, head_dim=self.dim, retention=jkv.Full(capacity or self.tokens))
        return spec.with_preset(preset, "bfloat16")


def reference_shape() -> Shape:
    return Shape(4, 8192) if jax.default_backend() == "cpu" else Shape(16, 32768)


SWEEP = [Shape(1, 2**n) for n in (10, 13, 15, 17)] + [Shape(32, 1024), Shape(4, 8192, 64), Shape(4, 8192, ragged=True)]


def random(seed: int, *shape: int) -> Array:
    return jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16)


class Donated:
    """A compiled function of a cache that takes its own output each time. It ends with a trim, to stay level."""

    def __init__(self, function: Callable, cache: jkv.KVCache, *arguments: Array) -> None:
        def level(cache: jkv.KVCache, *arguments: Array) -> Any:
            out, cache = function(cache, *arguments)
            return out, jkv.trim(cache, arguments[0].shape[1])

        start = time.perf_counter()
        self.compiled = jax.jit(level, donate_argnums=0).lower(cache, *arguments).compile()
        self.compile_seconds, self.cache, self.arguments = time.perf_counter() - start, cache, arguments

    def __call__(self) -> Any:
        out, self.cache = self.compiled(self.cache, *self.arguments)
        return jax.block_until_ready((out, self.cache))[0]

    def figures(self) -> dict[str, float]:
        temporaries = self.compiled.memory_analysis().temp_size_in_bytes
        return {"peak MiB": (self.cache.nbytes + temporaries) / 2**20, "compile s": self.compile_seconds}


class Problem:
    """Random tokens of one shape. The newest `count` of each row are the call's own."""

    def __init__(self, shape: Shape, count: int = 1) -> None:
        self.shape, self.count = shape, count
        self.k, self.v = (random(seed, shape.batch, shape.tokens, shape.heads, shape.dim) for seed in (0, 1))
        self.q = random(2, shape.batch, count, shape.heads * shape.group, shape.dim)
        self.lengths = shape.tokens * (np.arange(shape.batch, 0, -1) if shape.ragged else shape.batch) // shape.batch
        self.lengths = np.broadcast_to(self.lengths, shape.batch).astype(np.int32)

    def assert_right(self, out: Any, spec: jkv.CacheSpec, *, learns: bool = True) -> None:
        """Checks the last query of the last row, at its first KV head."""
        tokens, group = (x[-1:, : self.lengths[-1], :1] for x in (self.k, self.v)), self.shape.group
        attention = jax.jit(functools.partial(reference.attention, spec, learns=learns))
        expected = np.float32(attention(self.q[-1:, :, :group], *tokens))[:, -1]  # a prefill learns from its queries
        actual = peers.last_query(out, self.q, group)
        if not (error := np.linalg.norm(actual - expected) / np.linalg.norm(expected)) < 0.03:
            raise AssertionError(f"{spec} is wrong at {self.shape}: relative error {error}")

    def filled(self, empty: jkv.KVCache) -> tuple[jkv.KVCache, Array, Array, Array]:
        """The arguments of the call."""
        held = self.lengths[:, None] - self.count
        cache = jkv.update(empty, self.k, self.v, valid=np.arange(self.shape.tokens) < held)
        k, v = (x[np.arange(len(x))[:, None], held + np.arange(self.count)] for x in (self.k, self.v))
        return cache, self.q, k, v

    def step(self, empty: jkv.KVCache) -> Donated:
        step = Donated(jkv.attend, *self.filled(empty))
        self.assert_right(step(), empty.spec, learns=layout_of(empty).sample_size > 0)
        for _ in range(_SAMPLED_STEPS if self.count == 1 else 0):
            step()
        return step

    def preset(self, name: str, capacity: int | None = None) -> Donated:
        return self.step(jkv.init(self.shape.spec(name, capacity), self.shape.batch))

    def peers(self) -> dict[str, functools.partial]:
        runs, lengths = {}, jnp.asarray(self.lengths) if self.shape.ragged else None
        for name, prepare in peers.peers_for(self.count):
            try:
                runs[name] = prepare(self.q, self.k.swapaxes(1, 2), self.v.swapaxes(1, 2), lengths)
                self.assert_right(runs[name](), self.shape.spec("dense"))
            except Exception as error:  # a peer that cannot run here is reported, and the others go on
                print(f"{name} is left out at {self.shape}: {error!r:.300}", file=sys.stderr)
                runs.pop(name, None)
        return runs


def large_copy() -> tuple[Callable[[], Any], int]:
    """A call that copies a large array, and the bytes that it reads and writes."""
    buffers = [jnp.ones(2**26, jnp.int32), jnp.zeros(2**26, jnp.int32)]
    add = jax.jit(lambda source, _: source + 1, donate_argnums=1, keep_unused=True)

    def copy() -> Array:
        buffers[1] = add(*buffers)
        return buffers[1]

    return copy, 2 * buffers[0].nbytes


def decode(shape: Shape, presets: tuple[str, ...], count: int = 1) -> list[dict[str, Any]]:
    """The floor is the cache's bytes over the bandwidth of a large copy."""
    problem, (copy, copied) = Problem(shape, count), large_copy()
    steps, others = {name: problem.preset(name) for name in presets}, problem.peers()
    times = in_turn({**steps, **others, "copy": copy}, ROUNDS)
    bandwidth, best = copied / times.pop("copy"), min(times[name] for name in others)
    rows = []
    for name, taken in times.items():
        row = {
            "shape": str(shape) + f", {count} queries" * (count > 1),
            "what": name,
            "ms": 1e3 * taken,
            "x fastest peer": best / taken,
        }
        row |= {f"x {peer}": times[peer] / taken for peer in ("two einsums", "dot_product_attention") if peer in times}
        if name in steps:
            held = steps[name].cache.nbytes * problem.lengths.mean() / shape.tokens
            row |= {"floor ms": 1e3 * held / bandwidth, **steps[name].figures()}
        rows.append(row)
    return rows


def scaling() -> list[dict[str, Any]]:
    """What must not depend on the capacity or on paging, and what must grow no faster than the job."""
    shape, rows = reference_shape(), []
    problem, pages = Problem(shape), shape.batch * shape.tokens // 128
    table = np.random.default_rng(0).permutation(pages).reshape(shape.batch, -1)
    token = problem.k[:, :1]
    for name in HEADLINE:
        paged = jkv.set_pages(jkv.init_paged(shape.spec(name), shape.batch, num_pages=pages), table)
        runs = {"step": problem.preset(name), "8x capacity": problem.preset(name, 8 * shape.tokens)}
        runs["paged"] = problem.step(paged)
        times = in_turn(runs, ROUNDS)
        writes = {
            f"write at {capacity // 1024}k": Donated(
                lambda cache, k: (None, jkv.update(cache, k, k)),
                jkv.init(shape.spec(name, capacity), shape.batch),
                token,
            )
            for capacity in (1024, 65536)
        }
        times |= in_turn(writes, 200)
        rows.append({"preset": name} | {f"{what}, ms": 1e3 * taken for what, taken in times.items()})
    return rows


def growth() -> list[dict[str, Any]]:
    """One row's decode step, and a 128-token prefill chunk, behind 8k and 80k tokens."""
    rows = []
    for tokens in (8192, 81920):
        problems = {"decode": Problem(Shape(1, tokens)), "prefill": Problem(Shape(1, tokens), 128)}
        runs = {(what, name): each.preset(name) for what, each in problems.items() for name in ("dense", "4bit")}
        for (what, name), taken in in_turn(runs, 5).items():
            rows.append(
                {"what": what, "preset": name, "tokens": tokens, "ms": 1e3 * taken, **runs[what, name].figures()}
            )
    return rows


def plot(rows: list[dict[str, Any]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4), layout="constrained")
    axes, shapes = figure.subplots(), list(dict.fromkeys(row["shape"] for row in rows))
    names = list(dict.fromkeys(row["what"] for row in rows))
    for i, name in enumerate(names):
        own = [row for row in rows if row["what"] == name]
        places = [shapes.index(row["shape"]) + 0.85 * ((i + 0.5) / len(names) - 0.5) for row in own]
        axes.bar(places, [row["x fastest peer"] for row in own], 0.85 / len(names), label=name)
    axes.set_xticks(range(len(shapes)), [shape.replace(", ", "\n") for shape in shapes])
    axes.set(ylabel="speed, relative to the fastest bf16 peer", title=f"One decode step ({machine()})")
    figure.legend(loc="outside lower center", ncols=len(names))
    figure.savefig(RESULTS / "sweep.png", dpi=110)


def sweep() -> list[dict[str, Any]]:
    shapes = SWEEP + [Shape(32, 32768), Shape(16, 32768, 64), Shape(16, 32768, ragged=True)] * (
        jax.default_backend() != "cpu"
    )
    return [row for shape in shapes for row in decode(shape, HEADLINE)]


def other_shapes() -> list[dict[str, Any]]:
    """One short row, SmolLM2's heads, and a chunk of a prefill."""
    cases = (Shape(1, 1024), 1), (Shape(16, 4096, 64, heads=3, group=3), 1), (Shape(1, 8192), 128)
    return [row for shape, count in cases for row in decode(shape, HEADLINE, count)]


def main() -> None:
    parts = {"decode": functools.partial(decode, reference_shape(), tuple(jkv.PRESETS))}
    parts |= {"shapes": other_shapes, "scaling": scaling, "growth": growth, "sweep": sweep}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    for name in parser.parse_args().only:
        report(name, rows := parts[name]())
        if name == "sweep":
            plot(rows)


if __name__ == "__main__":
    main()

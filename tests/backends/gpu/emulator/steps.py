"""A step on the emulated kernels, beside the same step on the XLA back end.

`python -m tests.backends.gpu.emulator.steps h100 4bit` prints what the busiest block of each kernel executes.
"""

import dataclasses
import functools
import sys
from typing import Any, NamedTuple

import jax
import numpy as np

import jkv
from tests.backends.gpu.emulator.launch import emulated
from tests.support import make_spec, random_calibration, random_qkv

_CAPACITY, _PAGE, _READ = 1024, 128, 128


@dataclasses.dataclass(frozen=True)
class Case:
    """Two rows: one that several blocks share, and one so short that some blocks get nothing."""

    preset: str
    dtype: str = "bfloat16"
    dim: int = 128
    tokens: int = 1
    group: int = 4
    packed: bool = False  # the first row gets one token, and the second the others
    paged: bool = False
    latent: bool = False
    windowed: bool = False  # with sinks and a soft cap, and the ring has wrapped
    calibrated: bool = False
    read: bool = False
    learning: bool = False  # the short row completes its sample

    def __str__(self):
        changed = [each.name for each in dataclasses.fields(self) if getattr(self, each.name) != each.default]
        return "-".join(name if getattr(self, name) is True else str(getattr(self, name)) for name in changed)

    @property
    def spec(self):
        retention = jkv.Window(1000, keep=2) if self.windowed else jkv.Full(_CAPACITY)
        shape = {"latent": True, "value_dim": self.dim - 64} if self.latent else {"heads": 2}
        return make_spec(retention, self.preset, self.dtype, dim=self.dim, **shape)


class Result(NamedTuple):
    output: Any
    stored: Any  # keys, values and positions, as XLA reads them
    aged: Any  # the same, once later tokens have taken their place among the exact ones, so that their codes show
    read: Any  # the same of the newest tokens, as the back end reads them


class _Step:
    def __init__(self, case):
        spec, rng = case.spec, np.random.default_rng(0)
        self._case, self._calibration = case, random_calibration(rng, spec) if case.calibrated else None
        lengths = np.c_[[1168 if case.windowed else 736, 16 if case.learning else 70]]
        _, *self._history = (x.astype(case.dtype) for x in random_qkv(rng, spec, 2, lengths.max(), group=0))
        self._cache = self._extended(jax.jit(self._empty)(), lengths)
        q, *new = random_qkv(rng, spec, 2, case.tokens, case.group)
        self._tokens = [x.astype(case.dtype) for x in (2 * q, *new)]
        self._options = {"softcap": 20.0, "sinks": np.float32(rng.normal(size=q.shape[2]))} if case.windowed else {}
        self._step = jax.jit(self._attend_and_read)

    def on_xla(self):
        return self._result(*self._step(self._cache, *self._tokens))

    def on_emulator(self, chip, **settings):
        with emulated(chip, **settings) as gpu:
            found = jax.block_until_ready(self._step(self._moved(self._cache, "gpu"), *self._tokens))
        return self._result(*found), gpu

    def _attend_and_read(self, cache, *tokens):
        if self._case.packed:
            q, k, v = (x[0] for x in tokens)
            output, cache = jkv.attend_packed(cache, q, k, v, np.int32([0, 1, len(q)]), **self._options)
        else:
            output, cache = jkv.attend(cache, *tokens, **self._options)
        return output, cache, jkv.read(cache, size=_READ) if self._case.read else None

    def _result(self, output, cache, read):
        cache = self._moved(cache, "xla")
        return jax.device_get(Result(output, jkv.read(cache), jkv.read(self._extended(cache, np.c_[[200, 200]])), read))

    def _extended(self, cache, counts):
        return jkv.update(cache, *self._history, valid=np.arange(self._history[0].shape[1]) < counts)

    def _empty(self, backend="xla"):
        spec, options = self._case.spec, {"backend": backend, "calibration": self._calibration}
        if not self._case.paged:
            return jkv.init(spec, 2, **options)
        columns = 11 if self._case.windowed else _CAPACITY // _PAGE
        cache = jkv.init_paged(spec, 2, num_pages=2 * columns, page_size=_PAGE, **options)
        return jkv.set_pages(cache, np.random.default_rng(0).permutation(2 * columns).reshape(2, columns))

    def _moved(self, cache, backend):
        like = jax.eval_shape(lambda: self._empty(backend))
        if self._case.paged:  # which cannot be restored, but both back ends lay out a page alike
            return jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(cache))
        return jkv.restore(jkv.to_payload(cache), like=like)[0]


step_of = functools.cache(_Step)  # so that tests share what it has compiled


def executed_instructions(chip, case):
    """For each kernel of the step, such as "decode", a `Counter` of the opcodes that its busiest block executes."""
    return step_of(case).on_emulator(chip)[1].executed


if __name__ == "__main__":
    for kernel, opcodes in executed_instructions(sys.argv[1], Case(*sys.argv[2:])).items():
        print(kernel, opcodes.total(), dict(opcodes.most_common()))

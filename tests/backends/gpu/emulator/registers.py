"""The registers of a block's 128 threads.

Each is 64 bits a thread and stays in its place, so an instruction binds typed views of its operands once.
"""

import functools

import ml_dtypes
import numpy as np

from tests.backends.gpu.emulator.parsing import stem

THREADS, WARPS, LANES = 128, 4, 32
THREAD = np.arange(THREADS)
WARP, LANE = np.divmod(THREAD, LANES)

_FLOATS = {
    "f64": np.float64,
    "f32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
}
_UNSET = 0x7FFF_DEAD_7FFF_BEEF  # a wild address, and NaN as a float32


def is_float(kind):
    return kind.removesuffix("x2") in _FLOATS


@functools.cache
def dtype_of(kind):
    """Of a PTX type, or of each half of a pair such as `bf16x2`."""
    kind = kind.removesuffix("x2")
    if kind in _FLOATS:
        return np.dtype(_FLOATS[kind])
    return np.dtype(bool if kind == "pred" else f"{'i' if kind[0] == 's' else 'u'}{int(kind[1:]) // 8}")


def bits_of(kind):
    return 8 * dtype_of(kind).itemsize * (2 if kind.endswith("x2") else 1)


def assign(target, value, active):
    np.copyto(target, value, "unsafe", active)


class Registers:
    def __init__(self, stems, symbols, grid):
        """`symbols` has the address of each parameter and shared array."""
        constants = symbols | {"%laneid": LANE}
        sizes = {"%tid": (THREAD, 0, 0), "%ntid": (THREADS, 1, 1), "%ctaid": (0, 0, 0), "%nctaid": grid}
        constants |= {f"{name}.{axis}": x for name, values in sizes.items() for axis, x in zip("xyz", values)}
        self._constants = {name: np.full(THREADS, x, np.uint64) for name, x in constants.items()}
        self._stems, self._variables, self._views = stems | {"_"}, {}, {}

    def reset(self, position):
        """For the block at that position of the grid."""
        for register in self._variables.values():
            register.fill(_UNSET)
        for axis, index in zip("xyz", position):
            self._constants[f"%ctaid.{axis}"].fill(index)

    def view(self, operand, kind):
        """The low bits of a register, a symbol or a literal: `[threads]`, or `[2, threads]` for a pair."""
        if (operand, kind) not in self._views:
            pieces = self.pieces(operand, kind)
            self._views[operand, kind] = pieces[:2] if kind.endswith("x2") else pieces[0]
        return self._views[operand, kind]

    def pieces(self, operand, kind):
        """All 64 bits as `[pieces, threads]`, the lowest first."""
        return self._storage(operand, kind).view(dtype_of(kind)).reshape(THREADS, -1).T

    def views(self, operands, kind):
        return [self.view(each, kind) for each in operands]

    def extending(self, operand, kind):
        """A target for `ld` and `cvt`, which extend an integer to the width of its register."""
        return self.view(operand, kind if is_float(kind) else kind[0] + "64")

    def address(self, operand):
        """A function that gives each thread's `[base+offset]`."""
        base, _, offset = operand.strip("[]").replace(" ", "").partition("+")
        return functools.partial(np.add, self.view(base, "s64"), int(offset or "0", 0))

    def shared_address(self, operand):
        """A function from one thread to its address within shared memory."""
        address = self.address(operand)
        return lambda thread: int(address()[thread]) % 2**32

    def _storage(self, operand, kind):
        if operand in self._constants:
            return self._constants[operand]
        if operand[0] in "-0123456789":
            return _filled(_literal(operand, kind))
        if stem(operand) not in self._stems:
            raise NotImplementedError(f"the operand {operand}")
        if operand not in self._variables:
            self._variables[operand] = _filled(_UNSET)
        return self._variables[operand]


def _filled(value):
    return np.full(THREADS, value % 2**64, np.uint64)


def _literal(text, kind):
    """Its bits."""
    if text[:2].lower() in ("0f", "0d"):
        return int(text[2:], 16)
    if "." in text:
        return int.from_bytes(np.array(float(text), dtype_of(kind)).tobytes(), "little")
    value = int(text.rstrip("U"), 0)
    return int(value != 0) if kind == "pred" else value

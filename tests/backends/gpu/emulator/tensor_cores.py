"""Matrix products of 16-bit floats: `mma` for a warp, and the asynchronous `wgmma` for all four."""

import numpy as np

from tests.backends.gpu.emulator.memory import Fault, swizzled
from tests.backends.gpu.emulator.parsing import elements
from tests.backends.gpu.emulator.registers import LANE, WARP, WARPS, assign, dtype_of
from tests.backends.gpu.emulator.warps import require_whole_warps

_DEPTH = 16  # of each product
# A thread holds two neighbours in one row of each 8 x 8 tile.
_ROW, _COLUMNS = LANE // 4, LANE % 4 * 2 + np.arange(2)[:, None]
_SWIZZLES = {1: 128, 2: 64, 3: 32}


class ProductsInFlight:
    """The registers that belong to a wgmma until its group is waited for. Groups count from 1."""

    def __init__(self, report):
        self.open_group, self.accumulators, self.factors, self._report = 1, {}, {}, report

    def start(self, accumulators, factors):
        self.accumulators |= dict.fromkeys(accumulators, self.open_group)
        self.factors |= dict.fromkeys(factors, self.open_group)

    def finish(self, last_group):
        self.accumulators = {name: group for name, group in self.accumulators.items() if group > last_group}
        self.factors = {name: group for name, group in self.factors.items() if group > last_group}

    def check(self, opcode, written, read):
        """Another instruction uses these registers. A `mov` only renames, since ptxas removes it."""
        if opcode == "mov":
            group = max(self.accumulators.get(name, 0) for name in read)
            for name in written:
                self.accumulators.pop(name, None)
            self.accumulators |= dict.fromkeys(written if group else (), group)
        elif not self.accumulators.keys().isdisjoint(written + read):
            self._report("an accumulator is used before its wait")
        elif not self.factors.keys().isdisjoint(written):
            self._report("a register is written while wgmma reads it")


def _factor_type(statement):
    result, left, right = statement.types[:3]
    if result != "f32" or left != right or left not in ("bf16", "f16"):
        raise NotImplementedError("a product of these types")
    return left


def _fragments(block, operand, kind, rows):
    """A function that gathers `[warps, rows, 16]`. Each register is a tile, and they go down first."""
    pairs, tiles = block.registers.views(elements(operand), kind + "x2"), np.arange(rows // 4)[:, None, None]
    place = WARP, tiles % (rows // 8) * 8 + _ROW, tiles // (rows // 8) * 8 + _COLUMNS

    def gather():
        matrix = np.empty((WARPS, rows, _DEPTH))
        matrix[place] = np.array(pairs)
        return matrix

    return gather


def _accumulator_places(count):
    """Where each of `count` registers lies in `[warps, 16, columns]`."""
    i = np.arange(count)[:, None]
    return WARP, i // 2 % 2 * 8 + _ROW, i // 4 * 8 + _COLUMNS[0] + i % 2


def _mma(statement, block):
    statement.take("sync", "aligned", "m16n8k16", "row", "col")
    kind, (results, left, right, addends) = _factor_type(statement), statement.operands
    left, right = _fragments(block, left, kind, 16), _fragments(block, right, kind, 8)
    results, addends = (block.registers.views(elements(each), "f32") for each in (results, addends))
    places = _accumulator_places(len(results))

    def step(active):
        require_whole_warps(active)
        for result, value in zip(results, (left() @ right().swapaxes(1, 2))[places] + addends):
            assign(result, value, active)

    return step


def _described(block, operand, kind, rows, is_transposed):
    """A function that reads `[rows, 16]` from shared memory, as a matrix descriptor lays it out."""
    descriptors, (row, k) = block.registers.view(operand, "b64"), np.ogrid[:rows, :_DEPTH]

    def read():
        if (descriptors != descriptors[0]).any():
            raise Fault("threads give wgmma different descriptors")
        descriptor = int(descriptors[0])
        start, leading, stride = ((descriptor >> shift & 0x3FFF) * 16 for shift in (0, 16, 32))
        width = _SWIZZLES[descriptor >> 62]
        if is_transposed:
            offsets = 2 * row % width + 2 * row // width * leading + k % 8 * width + k // 8 * stride
        else:
            offsets = row % 8 * width + row // 8 * stride + 2 * k
        bits = block.shared.load_for_wgmma(swizzled(start + offsets, width), block.products.open_group)
        return bits.view(dtype_of(kind)).astype(np.float64)

    return read


def _start_product(statement, block):
    kind, (results, left, right, accumulates, *flags) = _factor_type(statement), statement.operands
    left_sign, right_sign, *transposes = map(int, flags)
    names, factors = elements(results), elements(left) if left[0] == "{" else []
    results, places = block.registers.views(names, "f32"), _accumulator_places(len(names))
    columns, accumulates = 2 * len(names), block.registers.view(accumulates, "pred")
    statement.take(f"m64n{columns}k{_DEPTH}")
    left = _fragments(block, left, kind, 16) if factors else _described(block, left, kind, 64, transposes[0])
    right = _described(block, right, kind, columns, transposes[-1])

    def step(_):
        product = left_sign * right_sign * left().reshape(WARPS, 16, _DEPTH) @ right().T
        for result, value in zip(results, product[places] + np.where(accumulates, results, 0)):
            result[:] = value
        block.products.start(names, factors)

    return step


def _wgmma(statement, block):
    statement.take("sync", "aligned")
    action = statement.take("mma_async", "commit_group", "wait_group", "fence")
    if action == "mma_async":
        return _start_product(statement, block)
    left_in_flight = int(*statement.operands)

    def commit(_):
        block.products.open_group += 1

    def wait(_):
        last_group = block.products.open_group - 1 - left_in_flight
        block.products.finish(last_group)
        block.shared.finish_wgmma(last_group)

    return {"commit_group": commit, "wait_group": wait, "fence": lambda _: None}[action]


DECODERS = {"mma": _mma, "wgmma": _wgmma}

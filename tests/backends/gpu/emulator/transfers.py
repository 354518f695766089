"""Instructions that move data between registers and memory, or from global to shared memory."""

from typing import NamedTuple

import numpy as np

from tests.backends.gpu.emulator.memory import PARAMETER_SPAN, PARAMETER_WINDOW, SHARED_WINDOW, Fault, swizzled
from tests.backends.gpu.emulator.parsing import elements
from tests.backends.gpu.emulator.registers import LANE, WARP, assign, bits_of, dtype_of
from tests.backends.gpu.emulator.warps import require_whole_warps

_SHARED = ("shared", "shared::cta", "shared::cluster")
_TENSOR_MAP_BYTES = 128


class TensorMap(NamedTuple):
    """What TMA knows of an array. Shapes and strides count elements, from the outermost axis."""

    pointer: int
    element_bytes: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int


def _space(statement):
    """A function that tells whether some addresses lie in shared memory."""
    statement.take("v2", "v4", "v8", "nc", "volatile")
    if space := statement.take("global", *_SHARED):
        return lambda _: space != "global"
    return lambda addresses: addresses[0] >= SHARED_WINDOW


def _load(statement, block):
    (kind,), (targets, address) = statement.types, statement.operands
    kind = kind if kind[0] == "s" else f"b{bits_of(kind)}"
    targets, address = [block.registers.extending(x, kind) for x in elements(targets)], block.registers.address(address)
    if statement.take("param", "param::entry"):
        (target,) = targets
        return lambda active: assign(target, block.pointers[(address() - PARAMETER_WINDOW) // PARAMETER_SPAN], active)
    is_shared, dtype = _space(statement), dtype_of(kind)
    size = len(targets) * dtype.itemsize

    def step(active):
        at = address()[active]
        data = block.shared.load(at, size, WARP[active]) if is_shared(at) else block.memory.load(at, size)
        for target, values in zip(targets, data.view(dtype).T):
            target[active] = values

    return step


def _store(statement, block):
    (kind,), (address, sources), is_shared = statement.types, statement.operands, _space(statement)
    address, sources = block.registers.address(address), block.registers.views(elements(sources), kind)

    def step(active):
        at, data = address()[active], np.stack(sources, 1)[active].view(np.uint8)
        if is_shared(at):
            block.shared.store(at, data, WARP[active])
        else:
            block.memory.store(at, data)

    return step


def _convert_address(statement, block):
    window = SHARED_WINDOW if statement.take("global", "param", *_SHARED) in _SHARED else 0
    offset = -window if statement.take("to") else window
    target, source = block.registers.views(statement.operands, "s64")
    return lambda active: assign(target, source + offset, active)


def _matrix_modifiers(statement):
    """A function from rows `[warps, 8, 8]` in memory to those in registers, which is its own inverse."""
    statement.take("sync", "aligned", "m8n8", "x1", "x2", "x4", *_SHARED)
    axes = (0, 2, 1) if statement.take("trans") else (0, 1, 2)
    return lambda rows: np.ascontiguousarray(rows.view(np.uint16).reshape(-1, 8, 8).transpose(axes))


def _load_matrices(statement, block):
    """Eight lanes give the addresses of a matrix's rows, and each lane gets two neighbours in a row."""
    (targets, address), arranged = statement.operands, _matrix_modifiers(statement)
    targets, address = block.registers.views(elements(targets), "b32"), block.registers.address(address)
    matrix = LANE // 8

    def step(active):
        require_whole_warps(active)
        for i, target in enumerate(targets):
            lanes = active & (matrix == i)
            target[active] = arranged(block.shared.load(address()[lanes], 16, WARP[lanes])).view(np.uint32).ravel()

    return step


def _store_matrices(statement, block):
    (address, sources), arranged = statement.operands, _matrix_modifiers(statement)
    address, sources = block.registers.address(address), block.registers.views(elements(sources), "b32")
    matrix = LANE // 8

    def step(active):
        require_whole_warps(active)
        for i, source in enumerate(sources):
            lanes = active & (matrix == i)
            block.shared.store(address()[lanes], arranged(source[active]).view(np.uint8).reshape(-1, 16), WARP[lanes])

    return step


def _transpose_matrix(statement, block):
    (target, source), arranged = block.registers.views(statement.operands, "b32"), _matrix_modifiers(statement)

    def step(active):
        require_whole_warps(active)
        target[active] = arranged(source[active]).view(np.uint32).ravel()

    return step


def _bulk_copy(statement, block):
    """From global to shared memory, by TMA."""
    if not (statement.take("bulk") and statement.take("mbarrier::complete_tx::bytes")):
        raise NotImplementedError("a copy that no mbarrier awaits")
    statement.take("async", "global", *_SHARED)
    fetch = (_box_source if statement.take("tensor") else _run_source)(statement, block)
    target, mbarrier = (block.registers.shared_address(statement.operands[i]) for i in (0, -1))

    def step(active):
        for thread in np.flatnonzero(active):
            start = target(thread)
            data, swizzle, alignment = fetch(thread)
            if start % alignment:
                raise Fault("misaligned target of a copy")
            block.shared.copy_in(swizzled(start + np.arange(data.size), swizzle), data.ravel(), mbarrier(thread))

    return step


def _run_source(statement, block):
    _, address, size, _ = statement.operands
    address, size = block.registers.address(address), block.registers.view(size, "s32")

    def fetch(thread):
        if size[thread] % 16:
            raise Fault("a copy's size is no multiple of 16")
        return block.memory.load(address()[thread] + np.arange(0, size[thread], 16), 16), 16, 16

    return fetch


def _box_source(statement, block):
    statement.take("1d", "2d", "3d", "4d", "5d", "tile")
    _, source, _ = statement.operands
    pointer, coordinates = elements(source)
    pointer, coordinates = block.registers.view(pointer, "s64"), block.registers.views(elements(coordinates), "s32")

    def fetch(thread):
        tensor = block.tensor_maps[pointer[thread] % PARAMETER_SPAN // _TENSOR_MAP_BYTES]
        corner, row_bytes = [int(x[thread]) for x in coordinates[::-1]], tensor.box[-1] * tensor.element_bytes
        if max(tensor.box) > 256 or max(tensor.shape) > 2**32 or row_bytes % 16 or 16 < tensor.swizzle < row_bytes:
            raise Fault(f"a box beyond TMA's limits: {tensor}")
        # A GPU would fill in zeros, but no kernel here means that.
        if any(start < 0 or start + size > end for start, size, end in zip(corner, tensor.box, tensor.shape)):
            raise Fault("a box out of bounds")
        offsets = sum((start + i) * stride for start, i, stride in zip(corner, np.indices(tensor.box), tensor.strides))
        data = block.memory.load(tensor.pointer + offsets.ravel() * tensor.element_bytes, tensor.element_bytes)
        return data, tensor.swizzle, 128

    return fetch


def _mbarrier(statement, block):
    action = statement.take("init", "arrive", "expect_tx", "try_wait", "test_wait")
    counts_bytes = "expect_tx" in statement.text
    statement.take("release", "acquire", "relaxed", "cta", "cluster", *_SHARED)
    has_result = action not in ("init", "expect_tx")
    address, value = [*statement.operands[has_result:], "1"][:2]
    address, value = block.registers.shared_address(address), block.registers.view(value, "s32")

    def change(active):
        for thread in np.flatnonzero(active):
            at, count = address(thread), int(value[thread])
            if action == "init":
                block.shared.create_mbarrier(at, count)
            elif counts_bytes:
                block.shared.mbarrier(at).update(arrivals=int(action == "arrive"), missing_bytes=count)
            else:
                block.shared.mbarrier(at).update(arrivals=count)

    def wait(active):
        block.shared.wait(address(0), value[0] % 2)
        assign(succeeded, True, active)

    if action in ("init", "arrive", "expect_tx"):
        return change
    if not statement.take("parity"):
        raise NotImplementedError("this use of an mbarrier")
    succeeded = block.registers.view(statement.operands[0], "pred")
    return wait


def _fence(statement, block):
    """Within one block, only the fence between the proxies has an effect."""
    is_proxy = statement.take("proxy") and statement.take("async")
    statement.modifiers.clear()
    return lambda _: block.shared.proxy_fence() if is_proxy else None


def _hint(statement, _):
    statement.modifiers.clear()
    return lambda _: None


DECODERS = {
    "ld": _load,
    "st": _store,
    "cvta": _convert_address,
    "ldmatrix": _load_matrices,
    "stmatrix": _store_matrices,
    "movmatrix": _transpose_matrix,
    "cp": _bulk_copy,
    "mbarrier": _mbarrier,
    "fence": _fence,
    "prefetch": _hint,
    "griddepcontrol": _hint,
}

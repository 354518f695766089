"""Instructions by which the threads of a warp exchange their registers."""

import numpy as np

from tests.backends.gpu.emulator.memory import Fault
from tests.backends.gpu.emulator.parsing import elements
from tests.backends.gpu.emulator.registers import LANE, LANES, WARP, WARPS, assign, is_float

_REDUCTIONS = {
    "add": np.add,
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def require_whole_warps(active):
    warps = active.reshape(WARPS, LANES)
    if (warps != warps[:, :1]).any():
        raise Fault("only part of a warp runs an instruction that needs all of it")


def _shuffle(statement, block):
    statement.take("sync")
    mode, (targets, *sources, _) = statement.take("bfly", "idx", "up", "down"), statement.operands
    (target, *in_range), (x, operand, bounds) = elements(targets), block.registers.views(sources, "s32")
    target, in_range = block.registers.view(target, "s32"), block.registers.views(in_range, "pred")
    first_thread = WARP * LANES
    source_lane = {
        "bfly": lambda by, segment: LANE ^ by,
        "idx": lambda by, segment: LANE & segment | by & ~segment,
        "up": lambda by, segment: LANE - by,
        "down": lambda by, segment: LANE + by,
    }[mode]
    within = np.greater_equal if mode == "up" else np.less_equal

    def step(active):
        require_whole_warps(active)
        segment = bounds >> 8 & 31
        lane = source_lane(operand & 31, segment)
        is_valid = within(lane, LANE & segment | bounds & 31 & ~segment)
        assign(target, x[first_thread + np.where(is_valid, lane, LANE)], active)
        for each in in_range:
            assign(each, is_valid, active)

    return step


def _members(x, masks, active):
    """For each thread, its warp's values `[threads, lanes]`, and which of them its mask names."""
    named = (masks[:, None] >> np.arange(LANES) & 1).astype(bool)
    if (named & ~active.reshape(WARPS, LANES)[WARP])[active].any():
        raise Fault("a mask names a thread that does not run the instruction")
    return x.reshape(WARPS, LANES)[WARP], named


def _reduce(statement, block):
    statement.take("sync")
    (kind,), (target, x, masks), name = statement.types, statement.operands, statement.take(*_REDUCTIONS)
    (target, x), masks = block.registers.views([target, x], kind), block.registers.view(masks, "b32")
    combine = {"min": np.minimum, "max": np.maximum}[name] if statement.take("NaN") else _REDUCTIONS[name]
    prepare, most = np.abs if statement.take("abs") else np.positive, np.inf if is_float(kind) else 2**32
    neutral = {"min": most, "max": -most, "and": -1}.get(name, 0)

    def step(active):
        values, named = _members(prepare(x).astype(float if is_float(kind) else int), masks, active)
        assign(target, combine.reduce(values, 1, where=named, initial=neutral), active)

    return step


def _vote(statement, block):
    statement.take("sync")
    (kind,), (target, x, masks), registers = statement.types, statement.operands, block.registers
    target, x, masks = registers.view(target, kind), registers.view(x, "pred"), registers.view(masks, "b32")
    tally = {
        "any": lambda votes, named: votes.any(1, where=named),
        "all": lambda votes, named: votes.all(1, where=named),
        "ballot": lambda votes, named: (votes << np.arange(LANES)).sum(1, where=named),
    }[statement.take("any", "all", "ballot")]
    return lambda active: assign(target, tally(*_members(x, masks, active)), active)


def _elect(statement, block):
    statement.take("sync")
    leader, is_leader = map(block.registers.view, elements(statement.operands[0]), ("b32", "pred"))

    def step(active):
        require_whole_warps(active)
        assign(leader, 0, active)
        assign(is_leader, LANE == 0, active)

    return step


DECODERS = {"shfl": _shuffle, "redux": _reduce, "vote": _vote, "elect": _elect}

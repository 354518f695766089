"""A thread block of one warpgroup: it decodes a kernel once, and schedules its threads."""

import collections
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tests.backends.gpu.emulator import arithmetic, tensor_cores, transfers, warps
from tests.backends.gpu.emulator.memory import (
    PARAMETER_SPAN,
    PARAMETER_WINDOW,
    SHARED_START,
    Fault,
    GlobalMemory,
    SharedMemory,
)
from tests.backends.gpu.emulator.parsing import Statement, elements, parse
from tests.backends.gpu.emulator.registers import THREADS, WARP, Registers

_MOST_INSTRUCTIONS = 3_000_000  # more count as a hang
_JUMPS = ("bra", "ret", "exit")


class Hazard(NamedTuple):
    kernel: str
    what: str
    instruction: str


class Outcome(NamedTuple):
    buffers: list[np.ndarray]
    hazards: list[Hazard]  # the first of each kind
    executed: collections.Counter  # the opcodes of the busiest block


class _Instruction(NamedTuple):
    statement: Statement
    step: Callable[[np.ndarray], None]
    guard: Callable[[np.ndarray], np.ndarray] | None  # from the threads that reach it to those that run it
    is_collective: bool  # it runs once all threads have reached it
    ends_run: bool  # threads may part or meet after it
    written: list[str]
    read: list[str]


def _barrier(statement, block):
    statement.take("sync", "aligned", "cta")
    if statement.take("warp"):
        return lambda _: None
    if statement.operands[1:] not in ([], [str(THREADS)]):
        raise NotImplementedError("a barrier for part of a block")
    return lambda _: block.shared.barrier()


def _jump(statement, _):
    """The scheduler makes it."""
    statement.take("uni")
    return lambda _: None


def _trap(*_):
    def step(_):
        raise Fault("a trap")

    return step


_DECODERS = arithmetic.DECODERS | transfers.DECODERS | warps.DECODERS | tensor_cores.DECODERS
_DECODERS |= {"bar": _barrier, "barrier": _barrier, "trap": _trap} | dict.fromkeys(_JUMPS, _jump)


def _is_collective(statement):
    if statement.opcode in ("bar", "barrier"):
        return "warp" not in statement.modifiers
    return statement.opcode == "wgmma" or not {"try_wait", "test_wait"}.isdisjoint(statement.modifiers)


class Block:
    """Runs as each block of a grid in turn. `pointers` are the kernel's parameters."""

    def __init__(self, ptx, grid=(1, 1, 1), shared_bytes=0, pointers=(), tensor_maps=()):
        entry = parse(ptx)
        if len(entry.parameters) != len(pointers) + bool(tensor_maps):
            raise ValueError(f"{entry.name} has other parameters than its launch passes")
        symbols = {name: PARAMETER_WINDOW + i * PARAMETER_SPAN for i, name in enumerate(entry.parameters)}
        symbols |= dict.fromkeys(entry.shared_symbols, SHARED_START)
        self.name, self.pointers, self.tensor_maps = entry.name, np.array(pointers), tensor_maps
        self.registers = Registers(entry.register_stems, symbols, grid)
        self._grid, self._shared_bytes = grid, shared_bytes
        targets = {statement.target for statement in entry.statements}
        self._code = [self._decode(statement, i + 1 in targets) for i, statement in enumerate(entry.statements)]

    def run_grid(self, buffers, one_warp_at_a_time=False):
        """Warps run in step, or each as far ahead of the lower ones as barriers allow. Blocks run from the last."""
        self.memory, self._hazards, busiest = GlobalMemory(buffers, self._report), {}, []
        with np.errstate(all="ignore"):
            try:
                for number, position in reversed(list(enumerate(np.ndindex(self._grid)))):
                    self._reset(number, position)
                    self._run(one_warp_at_a_time)
                    busiest = max(busiest, self._executed, key=len)
            except Fault as fault:
                self._report(str(fault))
        opcodes = collections.Counter(each.statement.opcode for each in busiest)
        return Outcome(self.memory.buffers(), list(self._hazards.values()), opcodes)

    def _decode(self, statement, is_before_label):
        is_collective, (written, *read) = _is_collective(statement), map(elements, statement.operands or ["_"])
        try:
            step = _DECODERS[statement.opcode](statement, self)
            if statement.modifiers:
                raise NotImplementedError(f"the modifiers {statement.modifiers}")
        except (NotImplementedError, KeyError, ValueError) as error:
            raise NotImplementedError(f"the emulator does not know `{statement.text}` in {self.name}") from error
        ends_run = is_before_label or is_collective or statement.opcode in _JUMPS
        read = [name for names in read for name in names]
        return _Instruction(statement, step, self._guard(statement.guard), is_collective, ends_run, written, read)

    def _guard(self, guard):
        if guard is None:
            return None
        holds = self.registers.view(guard.removeprefix("!"), "pred")
        return (lambda threads: threads & ~holds) if guard[0] == "!" else (lambda threads: threads & holds)

    def _report(self, what):
        self._hazards.setdefault(what, Hazard(self.name, what, self._current.statement.text))

    def _reset(self, number, position):
        self.memory.block, self.shared = number, SharedMemory(self._shared_bytes, self._report)
        self.products, self._executed = tensor_cores.ProductsInFlight(self._report), []
        self.registers.reset(position)

    def _run(self, one_warp_at_a_time):
        """The threads that are furthest behind go first, so that those that parted meet again."""
        end, places, waiting = len(self._code), np.zeros(THREADS, int), np.zeros(THREADS, bool)
        while (ready := (places < end) & ~waiting).any():
            if one_warp_at_a_time:
                ready &= WARP[ready].max() == WARP
            start = int(places[ready].min())
            threads = ready & (places == start)
            places[threads], active = self._run_straight(start, threads)
            last = self._current
            if last.statement.opcode in _JUMPS:
                places[active] = end if last.statement.target is None else last.statement.target
            elif last.is_collective:
                waiting |= active
                if waiting.all() and (places == places[0]).all():
                    last.step(waiting)
                    waiting[:] = False
            if len(self._executed) > _MOST_INSTRUCTIONS:
                raise Fault("a hang")
        if waiting.any():
            raise Fault("threads wait for others that never come")

    def _run_straight(self, start, threads):
        """Up to a jump, a label or a collective. Gives the next place, and the threads that run the last."""
        code, products, place = self._code, self.products, start
        while True:
            self._current = statement, step, guard, is_collective, ends_run, written, read = code[place]
            active, place = guard(threads) if guard else threads, place + 1
            if not is_collective and (guard is None or active.any()):
                if products.accumulators:
                    products.check(statement.opcode, written, read)
                step(active)
            if ends_run:
                self._executed += code[start:place]
                return place, active

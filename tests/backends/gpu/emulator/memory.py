"""Global and shared memory, and the hazards of using them.

A hazard that leaves a result undefined is passed to `report`. One that leaves no way to go on raises `Fault`.
"""

import dataclasses

import numpy as np

from tests.backends.gpu.emulator.registers import WARPS

# Generic addresses. Buffer i lies at `(i + 1) * _BUFFER_SPAN`, so that no stray offset reaches another.
SHARED_WINDOW, PARAMETER_WINDOW = 2**60, 2**59
_BUFFER_SPAN, PARAMETER_SPAN = 2**44, 2**20
SHARED_START = 1024  # CUDA keeps what lies below
FRESH = 0xFF  # bytes that are NaN in every float type
_NOBODY, _SEVERAL, _EVERY_WARP = -1, -2, 2**WARPS - 1


class Fault(Exception):
    """What would end a kernel on a GPU, or hang it."""


def pointer_to(buffer):
    return (buffer + 1) * _BUFFER_SPAN


def swizzled(addresses, width):
    """TMA and wgmma permute the 16-byte pieces of each `width` bytes. A width of 16 changes nothing."""
    return addresses ^ (((addresses >> 7) & (width // 16 - 1)) << 4)


class GlobalMemory:
    """The buffers of a launch, as bytes. Nothing orders its blocks, so none may use what another writes."""

    def __init__(self, buffers, report):
        self.block, self._report = 0, report
        self._bytes, self._sizes = np.concatenate(buffers), np.array([len(each) for each in buffers])
        self._starts = self._sizes.cumsum() - self._sizes
        self._writer, self._reader = np.full((2, len(self._bytes)), _NOBODY, np.int32)  # the block, for each byte

    def buffers(self):
        return np.split(self._bytes, self._starts[1:])

    def load(self, addresses, size):
        """`[addresses, size]` bytes."""
        at = self._locate(addresses, size)
        if self._is_other(self._writer[at]).any():
            self._report("a block reads what another writes")
        self._reader[at] = np.where(self._is_other(self._reader[at]), _SEVERAL, self.block)
        return self._bytes[at]

    def store(self, addresses, data):
        at = self._locate(addresses, data.shape[1])
        if self._is_other(self._writer[at]).any():
            self._report("two blocks write one global address")
        if self._is_other(self._reader[at]).any():
            self._report("a block reads what another writes")
        self._bytes[at], self._writer[at] = data, self.block
        if (self._bytes[at] != data).any():
            self._report("threads store different values to one global address")

    def _is_other(self, blocks):
        return (blocks != _NOBODY) & (blocks != self.block)

    def _locate(self, addresses, size):
        buffers, offsets = np.divmod(addresses - pointer_to(0), _BUFFER_SPAN)
        if buffers.min() < 0 or buffers.max() >= len(self._sizes) or (offsets + size > self._sizes[buffers]).any():
            raise Fault("global address out of bounds")
        if (offsets % size).any():
            raise Fault("misaligned global address")
        return (self._starts[buffers] + offsets)[:, None] + np.arange(size)


@dataclasses.dataclass
class Mbarrier:
    """Its phase ends when all the arrivals and all the expected bytes have come."""

    arrivals: int
    arrived: int = 0
    missing_bytes: int = 0
    phase: int = 0

    def update(self, arrivals=0, missing_bytes=0):
        self.arrived += arrivals
        self.missing_bytes += missing_bytes
        if self.arrived > self.arrivals:
            raise Fault("too many arrivals at an mbarrier")
        if self.arrived == self.arrivals and not self.missing_bytes:
            self.arrived, self.phase = 0, self.phase + 1


class SharedMemory:
    """Copies and products take effect at once, but their bytes count as busy until they are waited for."""

    def __init__(self, size, report):
        size += SHARED_START
        self._bytes, self._report, self._mbarriers = np.full(size, FRESH, np.uint8), report, {}
        # For each byte:
        self._writers, self._readers = np.zeros((2, size), np.uint8)  # a bit for each warp, since the last barrier
        self._unfenced = np.zeros(size, bool)  # stored since the last proxy fence
        self._arriving = np.zeros(size, np.int32)  # the mbarrier of a copy in flight
        self._multiplied = np.zeros(size, np.int32)  # the newest wgmma group in flight that reads it

    def load(self, addresses, size, warps):
        """`[addresses, size]` bytes. `warps` has the warp that gives each address."""
        at, own = self._access(addresses, size, warps)
        if (self._writers[at] & ~own).any():
            self._report("shared read after another warp's write, with no barrier")
        np.bitwise_or.at(self._readers, at, own)
        return self._bytes[at].reshape(-1, size)

    def store(self, addresses, data, warps):
        (at, own), data = self._access(addresses, data.shape[1], warps), data.reshape(-1)
        if (self._readers[at] & ~own).any():
            self._report("shared write after another warp's read, with no barrier")
        if ((self._writers[at] & ~own != 0) & (self._bytes[at] != data)).any():
            self._report("shared write after another warp's write, with no barrier")
        if self._multiplied[at].any():
            self._report("shared write while wgmma reads it")
        self._bytes[at], self._unfenced[at] = data, True
        np.bitwise_or.at(self._writers, at, own)
        if (self._bytes[at] != data).any():
            self._report("threads store different values to one shared address")

    def barrier(self):
        self._writers[:] = self._readers[:] = 0

    def proxy_fence(self):
        self._unfenced[:] = False

    def load_for_wgmma(self, addresses, group):
        """The 16-bit number at each address."""
        at = self._within_bounds(addresses[..., None] + np.arange(2))
        if self._unfenced[at].any():
            self._report("wgmma reads a write with no proxy fence")
        if self._writers[at].any():
            self._report("wgmma reads a write with no barrier")
        if self._arriving[at].any():
            self._report("a copy's target is used before its wait")
        self._multiplied[at] = group
        return self._bytes.view(np.uint16)[addresses // 2]

    def finish_wgmma(self, last_group):
        """A warp waits only for its own part of a product, so a write still needs a barrier."""
        done = (self._multiplied > 0) & (self._multiplied <= last_group)
        self._readers[done], self._multiplied[done] = _EVERY_WARP, 0

    def copy_in(self, addresses, data, mbarrier):
        at = self._within_bounds(addresses)
        if any(users[at].any() for users in (self._readers, self._writers, self._arriving, self._multiplied)):
            self._report("a copy overwrites a buffer in use")
        self._bytes[at], self._arriving[at], self._unfenced[at] = data, mbarrier, False
        self.mbarrier(mbarrier).update(missing_bytes=-len(data))

    def create_mbarrier(self, address, arrivals):
        self._mbarriers[address] = Mbarrier(arrivals)

    def mbarrier(self, address):
        if address not in self._mbarriers:
            raise Fault("an mbarrier is used before its init")
        return self._mbarriers[address]

    def wait(self, mbarrier, parity):
        """All threads are here, so a phase that has not ended never will."""
        if self.mbarrier(mbarrier).phase % 2 == parity:
            raise Fault("deadlock at an mbarrier")
        self._arriving[self._arriving == mbarrier] = 0

    def _access(self, addresses, size, warps):
        """The address of each byte, and the bit of its warp."""
        addresses = addresses & 0xFFFF_FFFF
        at = self._within_bounds((addresses[:, None] + np.arange(size)).reshape(-1))
        if (addresses % size).any():
            self._report("misaligned shared address")
        if self._arriving[at].any():
            self._report("a copy's target is used before its wait")
        return at, (1 << warps).astype(np.uint8).repeat(size)

    def _within_bounds(self, at):
        if at.min() < SHARED_START or at.max() >= len(self._bytes):
            raise Fault("shared address out of bounds")
        return at

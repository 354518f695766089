"""Native code for CPUs. The C++ in `native/` attends and encodes, and XLA moves records into and out of the tiles."""

from collections.abc import Sequence

from jax import Array

from jkv.backends import xla
from jkv.backends.cpu import jobs, library
from jkv.backends.cpu.geometry import KINDS
from jkv.backends.interface import Partial, Queries, Unquantized
from jkv.backends.lowering import Target, native_or_portable
from jkv.cache.layout import Layout
from jkv.cache.record import Part
from jkv.cache.storage import Storage
from jkv.encodings import Encoded, RotatedInt
from jkv.spec.calibration import Calibration


def _attend_in_xla(layout: Layout, storage: Storage, queries: Queries, own: Sequence[Unquantized]) -> Partial:
    return xla.BACKEND.attend(storage, queries, own)


def _is_native(target: Target) -> bool:
    """An export takes XLA, since it must run anywhere. So does a process that got the cache but lacks the kernel."""
    return target.platform == "cpu" and not target.is_export and not library.missing()


_attend = native_or_portable(jobs.attend, _attend_in_xla, _is_native)
_encode = native_or_portable(jobs.encode, xla.BACKEND.encode, _is_native)


class Cpu(xla.Xla):
    def unsupported(self, layout: Layout) -> str | None:
        for part in layout.record.parts:
            if type(part.format.encoding) not in KINDS:
                return f"its kernel decodes the built-in encodings only, got {part.format}"
        return library.missing()

    def encode(self, part: Part, x: Array, calibration: Calibration | None) -> Encoded:
        # Native sums round in another order, which can tip a code over. A float32 cache gets exactly `roundtrip`'s.
        is_native = isinstance(part.format.encoding, RotatedInt) and part.format.dtype.itemsize == 2
        return (_encode if is_native else super().encode)(part, x, calibration)

    def attend(self, storage: Storage, queries: Queries, own: Sequence[Unquantized]) -> Partial:
        return _attend(storage.layout, storage, queries, own)


BACKEND = Cpu()

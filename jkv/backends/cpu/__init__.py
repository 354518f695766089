"""Native code for CPUs: attention is the C++ in `native/`, and writes and reads are XLA's."""

from typing import Any

from jkv.backends.cpu import attend, library
from jkv.backends.cpu.geometry import KINDS
from jkv.backends.xla import Xla
from jkv.state.layout import Layout


class Cpu(Xla):
    attend = staticmethod(attend.attend)

    def unsupported(self, layout: Layout, device: Any) -> str | None:
        for part in layout.record.parts:
            if type(part.format.encoding) not in KINDS:
                return f"its kernel decodes the built-in encodings only, got {part.format}"
        return library.missing()


BACKEND = Cpu()

"""Puts Mosaic modules through the open layout passes: `layout_passes.py GENERATIONS FILE...`, with jaxlib 0.8.1.

Later releases of jaxlib leave these passes to libtpu. This script imports neither jax nor jkv, which need a later one.
It prints what a pass refuses, and then fails.
"""

import re
import sys
from pathlib import Path

from jaxlib.mlir import ir
from jaxlib.mlir._mlir_libs import _jax_mlir_ext
from jaxlib.mlir.passmanager import PassManager
from jaxlib.mosaic.python import tpu

_REFERENCE = r"(memref<.*?>>)"
# From today's spelling of some operations to that of 0.8.1. None of them has a bearing on layouts.
_RESPELLINGS = {
    # The start of a copy has one more kind of operand, which the kernels leave empty.
    r"array<i32: 1, 0, 1, 1, 0, 0, 0>": "array<i32: 1, 0, 1, 1, 0, 0>",
    # The wait for a copy took its semaphore first.
    rf'"tpu.wait_dma"\((%\w+), (%\w+), (%\w+)\) <\{{.*?\}}> : \({_REFERENCE}, {_REFERENCE}, {_REFERENCE}\)': (
        r'"tpu.wait_dma2"(\3, \1, \2) <{operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>}> : (\6, \4, \5)'
    ),
    # Products and stores have new attributes.
    r" transpose_lhs_hint = \w+,": "",
    r"add = false, ": "",
}


def respelled(text):
    for new, old in _RESPELLINGS.items():
        text = re.sub(new, old, text)
    return text


def pipeline(generation):
    chip, mxu = f"hardware-generation={generation}", 128 if generation < 6 else 256
    sizes = f"mxu-contracting-size={mxu} mxu-noncontracting-size={mxu} max-sublanes-in-scratch=72"
    passes = [
        f"tpu-infer-memref-layout{{{chip}}}",
        "canonicalize,cse",
        f"tpu-canonicalize-mosaic{{{chip}}}",
        "canonicalize,cse",
        f"tpu-infer-vector-layout{{{chip}}}",
        f"tpu-relayout-insertion{{{chip}}}",
        f"tpu-apply-vector-layout{{{chip} {sizes}}}",
    ]
    return PassManager.parse(f"builtin.module(func.func({','.join(passes)}))")


def mosaic_context():
    context, dialects = ir.Context(), ir.DialectRegistry()
    _jax_mlir_ext.register_dialects(dialects)
    context.append_dialect_registry(dialects)
    context.enable_multithreading(False)
    context.load_all_available_dialects()
    tpu.register_dialect(context)
    return context


def main(generations, *files):
    with mosaic_context():
        for file in map(Path, files):
            text = respelled(file.read_text())
            for generation in map(int, generations.split(",")):
                print(f"{file.name} on v{generation}", flush=True)  # first, since a pass may abort
                pipeline(generation).run(ir.Module.parse(text).operation)


if __name__ == "__main__":
    main(*sys.argv[1:])

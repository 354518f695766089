"""What the TPU and GPU compilers make of the kernels. Needs no device, and gives counts, never timings.

A compiler reads its dump settings once, so each count is taken in a process of its own.
"""

import argparse
import importlib.util
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax

import jkv
from benchmarks.chips import (
    GPUS,
    HAS_CUDA,
    HAS_LIBTPU,
    as_default,
    backend_for,
    calls_of,
    compile_for,
    compile_with_ptx,
    operations,
    step_shapes,
)
from benchmarks.report import report
from jkv.cache.kvcache import layout_of
from jkv.cache.record import Record


def counts(chip: str, presets: list[str], dim: int = 128, dtype: str = "bfloat16") -> dict[str, dict[str, int]]:
    """The counts of each preset's decode step."""
    with tempfile.TemporaryDirectory() as folder:
        dumps = {
            "LIBTPU_INIT_ARGS": f"--xla_jf_dump_to={folder} --xla_jf_dump_llo_text=true",
            "JAX_PLATFORMS": "cpu",
            "XLA_FLAGS": "",
        }
        code = f"import benchmarks.compilers as c; c._print_counts({chip!r}, {presets!r}, {dim}, {dtype!r}, {folder!r})"
        output = subprocess.check_output([sys.executable, "-c", code], env=os.environ | dumps)
    return json.loads(output.splitlines()[-1])


def _print_counts(chip: str, presets: list[str], dim: int, dtype: str, folder: str) -> None:
    results = {}
    for preset in presets:
        before = set(Path(folder).iterdir())
        spec = jkv.CacheSpec(num_kv_heads=8, head_dim=dim, retention=jkv.Full(32768)).with_preset(preset, dtype)
        shapes = step_shapes(spec, backend_for(chip), batch=16)
        if chip in GPUS:
            compiled, kernels = compile_with_ptx(chip, jkv.attend, *shapes)
            found = _gpu_counts(chip, layout_of(shapes[0]).record, kernels, Path(folder))
        else:
            compiled = compile_for(chip, jkv.attend, *shapes)
            found = _tpu_counts(sorted(set(Path(folder).iterdir()) - before))
            found["paged operations"] = _paged_operations(chip, spec)
        results[preset] = found | ({"operations": len(operations(compiled))} if compiled else {})
    print(json.dumps(results))


def _paged_operations(chip: str, spec: jkv.CacheSpec) -> int:
    cache = jax.eval_shape(lambda: jkv.init_paged(spec, 16, num_pages=4096, backend="tpu"))
    return len(operations(compile_for(chip, jkv.attend, cache, *step_shapes(spec, "tpu", batch=16)[1:])))


def _tpu_counts(files: list[Path]) -> dict[str, int]:
    """The longest innermost loop is one KV head's work on a block of 2048 tokens."""
    (listing,) = (file for file in files if re.search(r"jkv_attend.*\d-final_bundles.txt", file.name))
    bundles = re.findall(r"^ *(?:0x[0-9a-f]+|\d+) +(\w*): *(>*)", listing.read_text(), re.MULTILINE)
    depths = [len(arrows) for _, arrows in bundles]
    loops = []
    for start, (mark, _) in enumerate(bundles):
        if mark == "LB":
            body = list(itertools.takewhile(lambda depth, s=start: depth >= depths[s], depths[start:]))
            loops += [len(body)] * (max(body) == depths[start])
    return {"loop bundles": max(loops), "kernel bundles": len(bundles)}


def _gpu_counts(chip: str, record: Record, sources: list[str], folder: Path) -> dict[str, int]:
    """The loop's are for 64 tokens. A multiprocessor has 64k registers, and hands them out by eights."""
    from jkv.backends.gpu import warps
    from jkv.backends.gpu.chip import current

    kernels = {re.findall(r"\.entry\s+jkv_([a-z]+)", ptx)[0]: _assembled(ptx, folder) for ptx in sources}
    spills = [int(re.findall(r"(\d+) bytes spill stores", report)[0]) for report, _ in kernels.values()]
    report, listing = kernels["decode"]
    loop, registers = _main_loop(listing), int(re.findall(r"Used (\d+) registers", report)[0])
    with as_default(chip):
        with_memory = current().blocks_with(warps.shared_memory(record))
    return {
        "spilled bytes": sum(spills),
        "registers": registers,
        "loop instructions": -(-sum("/*" in line for line in loop) // warps.halves_a_turn(record)),
        "loop barriers": sum("BAR" in line for line in loop),
        "loop I2F": sum("I2F" in line for line in loop),
        "blocks planned": warps.blocks_together(record),
        "blocks that fit": min(with_memory, 2**16 // 128 // (-registers // 8 * -8)),
    }


def _assembled(source: str, folder: Path) -> tuple[str, str]:
    """The report of ptxas, and the machine code."""
    tools = Path(*importlib.import_module("nvidia.cu13").__path__) / "bin"
    (target,), ptx, binary = re.findall(r"(?m)^\.target (\w+)", source), folder / "kernel.ptx", folder / "kernel.cubin"
    ptx.write_text(source)
    command: list[Any] = [tools / "ptxas", "-v", f"-arch={target}", ptx, "-o", binary]
    report = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    return report, subprocess.check_output([tools / "nvdisasm", binary], text=True)


def _main_loop(listing: str) -> list[str]:
    """The shortest backward branch that spans the tensor-core instructions."""
    lines = [line for line in listing.splitlines() if re.search(r"/\*[0-9a-f]{4,}\*/|^\.L_", line)]
    products = [i for i, line in enumerate(lines) if re.search("HG?MMA", line)]
    labels = {line.rstrip(":"): i for i, line in enumerate(lines) if line.startswith(".L_")}
    jumps = [(labels[m[1]], i) for i, line in enumerate(lines) if (m := re.search(r"BRA.*`\((\S+)\)", line))]
    return min((lines[a : b + 1] for a, b in jumps if a < products[0] and b > products[-1]), key=len)


def launches(chip: str, preset: str = "4bit") -> dict[str, int]:
    """Of one layer, for each kind of call."""
    spec = jkv.CacheSpec(num_kv_heads=8, head_dim=128, retention=jkv.Full(32768)).with_preset(preset, "bfloat16")
    calls = calls_of(spec, backend_for(chip))
    return {name: len(operations(compile_for(chip, *call))) for name, call in calls.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chips", nargs="+", default=["v5e", "v6e"] * HAS_LIBTPU + list(GPUS) * HAS_CUDA)
    parser.add_argument("--presets", nargs="+", default=list(jkv.PRESETS))
    parser.add_argument("--dim", type=int, default=128)
    parser.add_argument("--dtype", default="bfloat16")
    options = parser.parse_args()
    results = {chip: counts(chip, options.presets, options.dim, options.dtype) for chip in options.chips}
    report("compilers", [{"chip": c, "preset": p, **row} for c, rows in results.items() for p, row in rows.items()])
    if "h100" in options.chips:
        report("launches", [{"call": name, "launches on an H100": n} for name, n in launches("h100").items()])


if __name__ == "__main__":
    main()

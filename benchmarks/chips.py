"""TPUs and GPUs that can be compiled for without a device, and the steps that are compiled."""

import contextlib
import ctypes
import importlib.util
import os
import re
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies

import jkv

HAS_LIBTPU = importlib.util.find_spec("libtpu") is not None
HAS_CUDA = importlib.util.find_spec("jax_cuda13_plugin") is not None


class Gpu(NamedTuple):
    """As JAX's devices describe it. XLA is told that it is like an H100 in everything else."""

    device_kind: str
    compute_capability: str
    core_count: int
    shared_memory_per_block_optin: int


GPUS = {
    "a100": Gpu("A100", "8.0", 108, 163 * 1024),
    "l4": Gpu("L4", "8.9", 58, 99 * 1024),
    "h100": Gpu("H100", "9.0", 132, 227 * 1024),
    "b200": Gpu("B200", "10.0", 148, 227 * 1024),
    "rtx5090": Gpu("RTX 5090", "12.0", 170, 99 * 1024),
}
_H100 = {
    "threads_per_block_limit": 1024,
    "threads_per_warp": 32,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "core_count": 132,
    "fpus_per_core": 128,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 85 * 10**9,
}


def devices(chip: str) -> list[Any]:
    """Four TPU chips such as `v5e`, or one of the `GPUS`, that can be compiled for but not run on."""
    if chip in GPUS:
        fields = " ".join(f"{name}: {value}" for name, value in _H100.items())
        fields += " cuda_compute_capability {{ major: {} minor: {} }}".format(*GPUS[chip].compute_capability.split("."))
        config = f'gpu_device_info {{ {fields} }} platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"'
        return topologies.get_topology_desc(chip, "cuda", target_config=config, topology="1x1x1").devices
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1",
        TPU_WORKER_HOSTNAMES="localhost",
        TPU_ACCELERATOR_TYPE="v5litepod-4",
        ALLOW_MULTIPLE_LIBTPU_LOAD="1",
    )
    return topologies.get_topology_desc(f"{chip}:2x2", "tpu").devices


def compile_for(chip: str, function: Callable, *arguments: Any) -> Any:
    """Compiles for one chip, with the first argument donated."""
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(devices(chip)[:1]), ("chip",)), jax.P())
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments)
    with as_default(chip):
        return jax.jit(function, donate_argnums=0).lower(*shapes).compile()


def compile_with_ptx(chip: str, function: Callable, *arguments: Any) -> tuple[Any, list[str]]:
    """Also gives the PTX of each kernel that this process has not compiled before.

    Without a device, ptxas is told the first chip of the process, and a wrong name for sm_120a. The PTX is out by
    then, so where ptxas fails, there is only no program.
    """
    compiled, original = None, os.dup(1)
    with tempfile.TemporaryFile("w+") as printed, mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_PTX="1"):
        os.dup2(printed.fileno(), 1)  # the plugin prints through the C library
        try:
            compiled = compile_for(chip, function, *arguments)
        except jax.errors.JaxRuntimeError as error:
            if "ptxas exited" not in str(error):
                raise
        finally:
            ctypes.CDLL(None).fflush(None)
            os.dup2(original, 1)
            os.close(original)
        printed.seek(0)
        return compiled, re.split(r"(?m)^(?=\.version )", printed.read())[1:]


def as_default(chip: str) -> contextlib.AbstractContextManager:
    """Mosaic and the GPU kernels ask the default device what they are traced for. Traces are cached regardless."""
    if chip not in GPUS:
        return contextlib.nullcontext()
    return mock.patch("jax.extend.backend.get_default_device", lambda: GPUS[chip])


def backend_for(chip: str) -> str:
    return "gpu" if chip in GPUS else "tpu"


def step_shapes(spec: jkv.CacheSpec, backend: str, batch: int = 4, tokens: int = 1) -> tuple:
    """A cache, and q, k and v, with four query heads for each KV head."""
    heads = (4 * spec.num_kv_heads, spec.num_kv_heads, spec.num_kv_heads)
    qkv = (jax.ShapeDtypeStruct((batch, tokens, n, spec.head_dim), spec.key_format.dtype) for n in heads)
    return jax.eval_shape(lambda: jkv.init(spec, batch, backend=backend)), *qkv


def calls_of(spec: jkv.CacheSpec, backend: str, tokens: int = 4096) -> dict[str, tuple]:
    """A function and its arguments for each kind of call. Those that take many tokens get `tokens`."""
    pool = jax.eval_shape(lambda: jkv.init_paged(spec, 256, num_pages=4096, backend=backend))
    packed = [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in step_shapes(spec, backend, 1, tokens)[1:]]
    starts, rows = (jax.ShapeDtypeStruct((size,), np.int32) for size in (257, 256))

    def in_rows(cache: jkv.KVCache, rows: Any, *arguments: Any) -> Any:
        return jkv.attend_packed(cache, *arguments, rows=rows)

    return {
        "decode": (jkv.attend, *step_shapes(spec, backend, 16)),
        "paged decode": (jkv.attend, pool, *step_shapes(spec, backend, 256)[1:]),
        "prefill": (jkv.attend, *step_shapes(spec, backend, 1, tokens)),
        "packed, paged": (jkv.attend_packed, pool, *packed, starts),
        "packed, paged, with rows": (in_rows, pool, rows, *packed, starts),
    }


def scanned(stack: jkv.KVCache, q: Any, k: Any, v: Any) -> tuple[Any, jkv.KVCache]:
    """A step of each layer of a stack, with tokens `[layers, ...]`."""

    def step(stack: jkv.KVCache, inputs: tuple) -> tuple:
        layer, *tokens = inputs
        return jkv.attend(stack, *tokens, layer=layer)[::-1]

    return jax.lax.scan(step, stack, (np.arange(len(q)), q, k, v))[::-1]


def operations(compiled: Any) -> list[str]:
    """What the device runs one after another: on a GPU, the launches. Asynchronous copies do not count."""
    entry = compiled.as_text().partition("\nENTRY")[2].partition("\n}")[0]
    free = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "copy-start", "copy-done"}
    return [kind for kind in re.findall(r"^ .*? = .*? ([a-z][a-z0-9-]*)\(", entry, re.MULTILINE) if kind not in free]

"""The three back ends, and the choice among them. The Pallas ones are imported on first use."""

import contextlib
import dataclasses
import importlib
from typing import Any

import jax

from jkv.backends.interface import Backend
from jkv.errors import KVCacheError, one_of
from jkv.state.layout import Layout

BACKENDS = ("xla", "tpu", "gpu")
_GPU_JAX = (0, 11, 2)


def backend_of(layout: Layout) -> Backend:
    module: Any = importlib.import_module(f"jkv.backends.{layout.backend}")
    return module


def unsupported(layout: Layout) -> str | None:
    if layout.backend == "gpu" and jax.__version_info__ < _GPU_JAX:
        return f"it needs jax {'.'.join(map(str, _GPU_JAX))} or later, got {jax.__version__}"
    device = _device(layout)
    if layout.backend == "gpu" and device.platform == "gpu" and _native(device) != "gpu":
        return f"its kernels need a Hopper GPU, got {device.device_kind}"
    return backend_of(layout).unsupported(layout)


def resolve(layout: Layout) -> Layout:
    """The layout with `"auto"` replaced by a back end. A named one that cannot serve it raises."""
    if one_of("backend", layout.backend, ("auto", *BACKENDS)) == "auto":
        native = dataclasses.replace(layout, backend=_native(_device(layout)))
        return dataclasses.replace(layout, backend="xla") if unsupported(native) else native
    if reason := unsupported(layout):
        raise KVCacheError(f'backend "{layout.backend}" cannot run this cache: {reason}', "backend")
    return layout


def interpreted(backend: str, *, detect_races: bool = False) -> contextlib.AbstractContextManager:
    """JAX's interpret mode for a Pallas back end, in which its kernels run on any device."""
    if backend == "tpu":
        from jax.experimental.pallas import tpu

        return tpu.force_tpu_interpret_mode(tpu.InterpretParams(detect_races=detect_races))
    if backend == "gpu" and jax.__version_info__ >= _GPU_JAX:
        from jax.experimental.pallas import mosaic_gpu

        return mosaic_gpu.force_gpu_interpret_mode(mosaic_gpu.InterpretGPUParams(detect_races=detect_races))
    return contextlib.nullcontext()


def _device(layout: Layout) -> Any:
    return jax.devices()[0] if layout.placement is None else layout.placement.mesh.devices.flat[0]


def _native(device: Any) -> str:
    if device.platform == "tpu":
        return "tpu"
    return "gpu" if device.platform == "gpu" and device.compute_capability == "9.0" else "xla"

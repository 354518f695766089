"""The back ends, and the choice among them. Each is imported on first use."""

import dataclasses
import importlib
import os

import jax

from jkv.backends.base import Backend
from jkv.backends.fallback import KernelsOrXla
from jkv.backends.pallas import GPU_JAX, interpreted, warn_once
from jkv.cache.layout import Layout
from jkv.errors import KVCacheError, one_of
from jkv.spec.layer import CacheSpec
from jkv.spec.placement import Placement, first_device
from jkv.spec.reach import Reach

__all__ = ["BACKENDS", "PALLAS", "backend_of", "interpreted", "layout_for", "warn_once"]

# Each but the first bears the name of the platform that "auto" takes it on.
BACKENDS = ("xla", "cpu", "tpu", "gpu")
PALLAS = ("tpu", "gpu")


def backend_of(layout: Layout) -> Backend:
    return _named("xla") if layout.backend == "xla" else KernelsOrXla(_named(layout.backend))


def layout_for(spec: CacheSpec, backend: str, placement: Placement | None, page_size: int) -> Layout:
    """The layout that a back end gives such a cache. A named one that cannot run it raises."""
    if one_of("backend", backend, ("auto", *BACKENDS)) == "auto":
        backend = one_of("JKV_BACKEND", os.environ.get("JKV_BACKEND") or "auto", ("auto", *BACKENDS))
    if backend != "auto":
        if isinstance(found := _layout_or_reason(spec, backend, placement, page_size), str):
            raise KVCacheError(f'backend "{backend}" cannot run this cache: {found}', "backend")
        return found
    if (platform := first_device(placement).platform) in BACKENDS:
        if isinstance(found := _layout_or_reason(spec, platform, placement, page_size), Layout):
            return dataclasses.replace(found, is_auto=platform in PALLAS)
        if platform in PALLAS:
            warn_once(platform, found)
    return layout_for(spec, "xla", placement, page_size)


def _layout_or_reason(spec: CacheSpec, backend: str, placement: Placement | None, page_size: int) -> Layout | str:
    if backend == "gpu" and jax.__version_info__ < GPU_JAX:  # its module would not import
        return f"it needs jax {'.'.join(map(str, GPU_JAX))} or later, got {jax.__version__}"
    layout = Layout(spec, backend, _named(backend).tile(Reach(spec), page_size), placement, page_size)
    return _named(backend).unsupported(layout) or layout


def _named(name: str) -> Backend:
    return importlib.import_module(f"jkv.backends.{name}").BACKEND

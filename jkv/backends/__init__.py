"""The back ends, and the choice among them. Each is imported on first use."""

import importlib

import jax

from jkv.backends.base import Backend
from jkv.backends.pallas import GPU_JAX, interpreted
from jkv.errors import KVCacheError, one_of
from jkv.placement import Placement, first_device
from jkv.spec import CacheSpec
from jkv.state.layout import Layout
from jkv.state.reach import Reach

__all__ = ["BACKENDS", "PALLAS", "backend_of", "interpreted", "layout_for"]

# Each but the first bears the name of the platform that "auto" takes it on.
BACKENDS = ("xla", "cpu", "tpu", "gpu")
PALLAS = ("tpu", "gpu")


def backend_of(layout: Layout) -> Backend:
    return _named(layout.backend)


def layout_for(spec: CacheSpec, backend: str, placement: Placement | None, page_size: int) -> Layout:
    """The layout that a back end gives such a cache. A named one that cannot run it raises."""
    if one_of("backend", backend, ("auto", *BACKENDS)) != "auto":
        return _checked(spec, backend, placement, page_size)
    try:
        return _checked(spec, one_of("platform", first_device(placement).platform, BACKENDS), placement, page_size)
    except KVCacheError:
        return _checked(spec, "xla", placement, page_size)


def _checked(spec: CacheSpec, backend: str, placement: Placement | None, page_size: int) -> Layout:
    if backend == "gpu" and jax.__version_info__ < GPU_JAX:  # its module would not import
        reason: str | None = f"it needs jax {'.'.join(map(str, GPU_JAX))} or later, got {jax.__version__}"
    else:
        layout = Layout(spec, backend, _named(backend).tile(Reach(spec), page_size), placement, page_size)
        reason = _named(backend).unsupported(layout)
    if reason:
        raise KVCacheError(f'backend "{backend}" cannot run this cache: {reason}', "backend")
    return layout


def _named(name: str) -> Backend:
    return importlib.import_module(f"jkv.backends.{name}").BACKEND

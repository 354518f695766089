"""The back ends, and the layout that each gives a cache. Each is imported on first use."""

import os

import jax

from jkv.backends.dispatcher import PALLAS, dispatch, gives_way, named, warn_once
from jkv.backends.pallas import GPU_JAX, interpreted
from jkv.cache.layout import Layout
from jkv.errors import one_of
from jkv.spec.layer import CacheSpec
from jkv.spec.placement import Placement, first_device
from jkv.spec.reach import Reach

__all__ = ["BACKENDS", "PALLAS", "dispatch", "interpreted", "layout_for", "warn_once"]

# Each but the first bears the name of the platform that "auto" takes it on.
BACKENDS = ("xla", "cpu", "tpu", "gpu")


def layout_for(spec: CacheSpec, backend: str, placement: Placement | None, page_size: int) -> Layout:
    """The layout that a back end gives such a cache. A named one that cannot run it raises."""
    if one_of("backend", backend, ("auto", *BACKENDS)) == "auto":
        backend = one_of("JKV_BACKEND", os.environ.get("JKV_BACKEND") or "auto", ("auto", *BACKENDS))
    if is_auto := backend == "auto":
        backend = platform if (platform := first_device(placement).platform) in BACKENDS else "xla"
    if backend == "gpu" and jax.__version_info__ < GPU_JAX:  # its module would not import
        reason: str | None = f"it needs jax {'.'.join(map(str, GPU_JAX))} or later, got {jax.__version__}"
    else:
        tile = named(backend).tile(Reach(spec), page_size)
        layout = Layout(spec, backend, tile, placement, page_size, is_auto and backend in PALLAS)
        reason = named(backend).unsupported(layout)
    return layout_for(spec, "xla", placement, page_size) if gives_way(backend, is_auto, reason) else layout

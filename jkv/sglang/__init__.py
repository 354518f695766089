"""jkv as the KV cache of the sglang-jax engine. `python -m jkv.sglang` starts its server."""

import importlib.util

from jkv.errors import KVCacheError, one_of
from jkv.fitting.fitted import Fitted, check_file
from jkv.saving.container import FilePath
from jkv.spec.layer import PRESETS

__all__ = ["install"]


def install(preset: str = "4bit", *, fitted: Fitted | FilePath | None = None) -> None:
    """Gives a jkv cache to every engine that this process starts from now on, and makes 128 its default page size.

    Args:
        preset: A name in `jkv.PRESETS`.
        fitted: Instead of the preset, a result of `jkv.fit` or the path of a saved one. Prefer the path on a TPU,
            which only the engine's own process may open.

    Raises:
        KVCacheError: If the engine is missing, or of a version that jkv does not know.
    """
    one_of("preset", preset, PRESETS)
    if fitted is not None and not isinstance(fitted, Fitted):
        check_file(fitted)
    if importlib.util.find_spec("sgl_jax") is None:
        raise KVCacheError("jkv.sglang needs sglang-jax, which is not installed", "sglang")
    from jkv.sglang.versions import check_version

    check_version()
    from jkv.sglang.engine import attach

    attach(preset, fitted)

"""Loads the compiled kernel, if the install built one."""

import ctypes
import functools
import importlib.util
import os

import jax
import jaxlib.version

PATH_VARIABLE = "JKV_CPU_PATH"


@functools.cache
def _load() -> ctypes.CDLL | str:
    """The library, or why there is none."""
    spec = importlib.util.find_spec("jkv.backends.cpu._native")
    if spec is None or spec.origin is None:
        return "its kernel was not built; install a C++17 compiler, then install jkv again"
    try:
        library = ctypes.CDLL(spec.origin)
    except OSError as error:
        return f"its kernel does not load: {error}"
    if not hasattr(library, "jkv_step"):
        return "its kernel was built from other sources; install jkv again"
    library.jkv_path.restype = library.jkv_jaxlib.restype = ctypes.c_char_p
    library.jkv_use_path.restype = ctypes.c_bool
    # Registering a handler from newer headers would stop JAX's whole CPU platform from starting.
    built_with = library.jkv_jaxlib().decode()
    if tuple(map(int, built_with.split(".")[:3])) > jaxlib.version.__version_info__:
        return f"its kernel was built for jaxlib {built_with} or later; install jkv again"
    if (wanted := os.environ.get(PATH_VARIABLE)) and not library.jkv_use_path(wanted.encode()):
        return f"{PATH_VARIABLE}={wanted} names no vector path of this processor"
    jax.ffi.register_ffi_target("jkv_step", jax.ffi.pycapsule(library.jkv_step), platform="cpu")
    return library


def missing() -> str | None:
    """Why the kernel cannot run here, if it cannot."""
    return library if isinstance(library := _load(), str) else None


def vector_path() -> str | None:
    """The kernel's instructions: `vnni`, which is AVX-512 with dot products, `avx512`, `avx2`, `neon` or `plain`."""
    return None if isinstance(library := _load(), str) else library.jkv_path().decode()


def status() -> str:
    if reason := missing():
        return f'"auto" takes XLA, which is slower. The "cpu" back end cannot run: {reason}'
    return f'The "cpu" back end runs on its {vector_path()} path'


def use_vector_path(name: str) -> bool:
    """Switches every later call to a path, if this processor has it."""
    return not isinstance(library := _load(), str) and library.jkv_use_path(name.encode())

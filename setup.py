"""Builds the CPU kernel. Everything else is in pyproject.toml. With no compiler, the install goes on without it."""

import importlib.metadata
import importlib.util
import platform
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

NATIVE = Path("jkv/backends/cpu/native")
FLAGS = [
    "-std=c++17",
    "-O2",
    "-g0",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-fvisibility=hidden",
]
# path.cc is compiled once for each vector path of the machine's architecture. job.cc picks one at run time.
AVX512 = ["-mavx512f", "-mavx512dq", "-mavx512bw", "-mfma"]
X86 = {"vnni": [*AVX512, "-mavx512vnni"], "avx512": AVX512, "avx2": ["-mavx2", "-mfma"], "plain": []}
ARM = {"neon": []}
PATHS = {"x86_64": X86, "amd64": X86, "aarch64": ARM, "arm64": ARM}.get(platform.machine().lower(), {"plain": []})
# The kernel is loaded through ctypes, so one build serves every Python. A free-threaded one has no such wheels.
STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")


class BuildKernel(build_ext):
    def build_extension(self, extension: Extension) -> None:
        def compile_path(name: str) -> list[str]:
            folder, flags = f"{self.build_temp}/{name}", [*FLAGS, *PATHS[name], f"-DJKV_PATH={name}"]
            return self.compiler.compile([str(NATIVE / "path.cc")], folder, extra_postargs=flags)

        with ThreadPoolExecutor() as pool:
            extension.extra_objects = [path for paths in pool.map(compile_path, PATHS) for path in paths]
        headers = Path(importlib.util.find_spec("jaxlib").origin).parent / "include"
        version = importlib.metadata.version("jaxlib")
        extension.extra_compile_args = [*FLAGS, "-isystem", str(headers), f'-DJKV_JAXLIB="{version}"']
        super().build_extension(extension)


kernel = Extension(
    "jkv.backends.cpu._native",
    sources=[str(NATIVE / name) for name in ("handler.cc", "job.cc")],
    depends=sorted(map(str, NATIVE.iterdir())),
    language="c++",
    optional=True,
    py_limited_api=STABLE_ABI,
)
wheel = {"py_limited_api": "cp311"} if STABLE_ABI else {}
setup(ext_modules=[kernel], cmdclass={"build_ext": BuildKernel}, options={"bdist_wheel": wheel})

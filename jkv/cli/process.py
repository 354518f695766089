"""What belongs to the process and to no one command: signals, streams, and the libraries' settings."""

import contextlib
import io
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import NoReturn

import jax

from jkv.folders import cache_folder


def take_over() -> None:
    """Settings that outlast a command, and so are not for a program that calls `main` in passing."""
    # transformers imports PyTorch wherever it is installed, which takes seconds, and jkv has no use for it.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if sys.argv[1:2] in (["generate"], ["eval"]):
        _keep_compilations()


def _keep_compilations() -> None:
    """Turns on JAX's persistent cache. What the user has set stays."""
    if jax.config.jax_compilation_cache_dir is None:
        folder = cache_folder() / "compiled"
        with contextlib.suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):  # JAX would warn at every compilation
            return
        jax.config.update("jax_compilation_cache_dir", str(folder))
    # A run's time goes into many short compilations, which JAX would not keep.
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def quiet_libraries() -> None:
    """Their logs quote files unescaped, and what matters in them also arrives as an exception."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "critical")
    os.environ.setdefault("HF_HUB_VERBOSITY", "critical")


@contextlib.contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """A signal that would end the process at once raises `SystemExit`, so that temporary files are removed."""

    def unwind(number: int, _: object) -> NoReturn:
        raise SystemExit(128 + number)

    with contextlib.ExitStack() as handlers:
        for number in signal.Signals if threading.current_thread() is threading.main_thread() else ():
            if number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) == signal.SIG_DFL:
                handlers.callback(signal.signal, number, signal.signal(number, unwind))
        yield


def drop_unwritable_output() -> None:
    """Python flushes both streams as it exits, and would complain of one that is closed or full."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())

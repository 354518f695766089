"""Arguments and reporting that several subcommands share."""

import argparse
import contextlib
import math
from collections.abc import Callable
from typing import Any

import jax

import jkv
from jkv import backends
from jkv.errors import KVCacheError, integer
from jkv.units import parse_count

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def argument(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """Lets argparse show a parser's own message."""

    def parse_or_explain(text: str) -> Any:
        try:
            return parse(text)
        except KVCacheError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parse_or_explain


positive = argument(lambda text: integer("it", parse_count(text), 1))


def add_model(parser: argparse.ArgumentParser, what: str = "a hub name or a folder") -> None:
    parser.add_argument("--model", default=DEFAULT_MODEL, help=f"{what} (default: %(default)s)")


def add_presets(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--preset", nargs="+", action="extend", choices=list(jkv.PRESETS), help="default: all")


def presets(options: argparse.Namespace) -> list[str]:
    return list(dict.fromkeys(options.preset or jkv.PRESETS))


def add_fit(parser: Any, what: str) -> None:
    parser.add_argument("--fit", type=argument(_bits), metavar="BITS", help=f"{what}; see jkv.fit")


def add_keep(parser: argparse.ArgumentParser, what: str) -> None:
    parser.add_argument("--keep", type=positive, metavar="TOKENS", help=f"{what}; it loses more than quantizing does")


def _bits(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise KVCacheError(f"expected a number of bits such as 4.5, got {text!r:.80}", "fit")


def add_backend(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", choices=["auto", *backends.BACKENDS], default="auto")
    parser.add_argument("--interpret", action="store_true", help="run the tpu or gpu kernels without the device")


def check_device(options: argparse.Namespace) -> None:
    is_pallas = options.backend in backends.PALLAS
    if options.interpret and not is_pallas:
        raise KVCacheError("--interpret needs --backend tpu or --backend gpu", "interpret")
    # Planning refuses a back end that this install lacks.
    jkv.plan(jkv.CacheSpec(num_kv_heads=1, head_dim=64, retention=jkv.Full(1)), 1, backend=options.backend)
    if is_pallas and not options.interpret and jax.default_backend() != options.backend:
        raise KVCacheError(f"JAX sees no {options.backend.upper()}; add --interpret to run its kernels", "backend")


def execution_mode(options: argparse.Namespace) -> contextlib.AbstractContextManager:
    return backends.interpreted(options.backend) if options.interpret else contextlib.nullcontext()


def progress_bar(description: str, total: int) -> Any:
    from tqdm import tqdm

    return tqdm(desc=description, total=total, unit="token", leave=False, mininterval=0.5)

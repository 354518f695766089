"""What several subcommands share: arguments, files, and messages with nothing in them that a terminal would obey."""

import argparse
import contextlib
import itertools
import math
import os
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax

import jkv
from jkv import backends
from jkv.errors import KVCacheError, integer
from jkv.units import parse_count

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHARACTERS_PER_TOKEN = 32  # far more than any text has
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_PIECE = 2**16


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
    parser.add_argument("--fit", type=bits, metavar="BITS", help=f"{what}; see jkv.fit")


def add_keep(parser: argparse.ArgumentParser, what: str) -> None:
    parser.add_argument("--keep", type=positive, metavar="TOKENS", help=f"{what}; it loses more than quantizing does")


@argument
def bits(text: str) -> float:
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


def printable(text: str) -> str:
    """With every character that does not print written as its escape."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def say(message: str) -> None:
    """One line on stderr."""
    print(printable(re.sub(r"\s*\n\s*", " ", message.strip())), file=sys.stderr, flush=True)


def write_generated(text: str) -> None:
    """A pipe or a file gets a model's text exactly. A terminal gets its control characters as escapes."""
    if sys.stdout and sys.stdout.isatty():
        text = _CONTROLS.sub(lambda match: printable(match[0]), text)
    print(text, end="", flush=True)


def read_text(path: Path, most: int) -> str:
    """Up to `most` characters of a UTF-8 file."""
    with path.open(encoding="utf-8-sig") as file:
        # In pieces, since one read allocates all that it is asked for.
        pieces = itertools.islice(iter(lambda: file.read(_PIECE), ""), most // _PIECE + 1)
        return checked_text(path, lambda: "".join(pieces)[:most])


def checked_text(source: Path | str, read: Callable[[], str]) -> str:
    try:
        text = read()
    except UnicodeDecodeError as error:
        raise KVCacheError(f"{source} is not UTF-8 text ({error.reason}); save it as UTF-8", "text") from None
    if "\0" in text:
        raise KVCacheError(f"{source} holds NUL bytes, so it is not UTF-8 text; save it as UTF-8", "text")
    return text


def check_output(flag: str, path: Path, inputs: Iterable[Path | None]) -> None:
    """Refuses, before any long work, a file that cannot be written or that is one of the inputs by any name."""
    if not path.parent.is_dir():
        raise KVCacheError(f"{flag}: there is no folder {path.parent}", "path")
    if not path.exists():
        return
    if not path.is_file():
        raise KVCacheError(f"{flag}: {path} exists and is no regular file", "path")
    for source in inputs:
        if source and os.path.exists(source) and path.samefile(source):
            raise KVCacheError(f"{flag} would overwrite the input {source}", "path")

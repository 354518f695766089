"""The `jkv` command. Each module here is one subcommand, with `configure(parser)` and `run(options)`."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from jkv.cli import evaluate, generate, inspect, plan, selftest
from jkv.errors import KVCacheError

_COMMANDS = {"generate": generate, "eval": evaluate, "plan": plan, "inspect": inspect, "selftest": selftest}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="jkv", description="The KV cache for JAX.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.configure(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    options = parser.parse_args(arguments)
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        return _COMMANDS[options.command].run(options) or 0
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (KVCacheError, OSError, MemoryError) as error:
        print(f"jkv {options.command}: error: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130

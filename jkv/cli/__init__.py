"""The `jkv` command. Each subcommand is a module here, with `configure(parser)` and `run(options)`."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from jkv.cli import evaluate, fit, generate, inspect, plan, process, selftest
from jkv.cli.common import say
from jkv.errors import KVCacheError

_COMMANDS = {"generate": generate, "eval": evaluate, "fit": fit, "plan": plan, "inspect": inspect, "selftest": selftest}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        say(f"{self.prog}: error: {message}")
        self.exit(2)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command.

    Args:
        arguments: what follows `jkv`. None takes the process's own, and lets jkv set the process up for itself.

    Returns:
        The exit status.
    """
    if arguments is None:
        process.take_over()
    process.quiet_libraries()
    try:
        with process.unwinding_on_signals():
            return _run(_parser().parse_args(arguments))
    except OSError:  # stderr is gone, so there is nowhere to say why
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        process.drop_unwritable_output()


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jkv", description="The KV cache for JAX.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.configure(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    return parser


def _run(options: argparse.Namespace) -> int:
    """Each warning, and an error, is one line."""
    name = f"jkv {options.command}"
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"{name}: warning: {message}")
            status = _COMMANDS[options.command].run(options)
        print(end="", flush=True)
        return status or 0
    except BrokenPipeError:
        pass
    except (KVCacheError, OSError) as error:
        say(f"{name}: error: {error}")
    except MemoryError as error:
        say(f"{name}: error: out of memory. {error}")
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        say(f"{name}: error: {type(error).__name__}: {error!s:.500} (PYTHONDEVMODE=1 shows the traceback)")
    return 1

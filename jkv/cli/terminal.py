"""Writing text that may come from a file, with nothing in it that a terminal would obey."""

import re
import sys

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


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

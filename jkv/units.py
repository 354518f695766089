"""Sizes and tables as people read and type them."""

import html
import re

from jkv.errors import KVCacheError

_PREFIXES = ("", "k", "m", "g", "t")
_SIZE = re.compile(r"(\d{1,3}(?:[,_ ]\d{3})+|\d*\.?\d+(?:e\d{1,2})?)\s*([kmgt]?)(i?)(b|bytes?|tokens?)?")


def size_text(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if nbytes < 1024 or unit == "TiB":
            break
        nbytes /= 1024
    return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"


def parse_bytes(text: str) -> int:
    """`16GiB` and `16G` count in powers of 1024, `16 GB` in powers of 1000."""
    number, power, binary, unit = _parse(text, "a size such as 16GiB or 500 MB", ("", "b", "byte", "bytes"))
    return int(number * (1000 if unit and not binary else 1024) ** power)


def parse_count(text: str) -> int:
    """`32k` is 32,768, as context lengths are quoted."""
    number, power, _, _ = _parse(text, "a count such as 4096 or 32k", ("", "token", "tokens"))
    if (number * 1024**power) % 1 and not power:
        raise KVCacheError(f"expected a whole number, got {text!r}", "size")
    return int(number * 1024**power)


def _parse(text: str, expected: str, units: tuple[str, ...]) -> tuple[float, int, bool, str]:
    match = _SIZE.fullmatch(text.strip().lower()) if len(text) < 40 else None
    if not match or (match[4] or "") not in units:
        raise KVCacheError(f"expected {expected}, got {text!r:.80}", "size")
    return float(re.sub("[,_ ]", "", match[1])), _PREFIXES.index(match[2]), bool(match[3]), match[4] or ""


def table_text(rows: list[list[str]], left: int = 1) -> str:
    """Aligned columns: the first `left` of them to the left, and the rest, the numbers, to the right."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ([(c.ljust if i < left else c.rjust)(widths[i]) for i, c in enumerate(row)] for row in rows)
    return "\n".join("  ".join(line).rstrip() for line in lines)


def table_html(rows: list[list[str]]) -> str:
    """The first row is the header. Every cell is escaped."""

    def line(tag: str, cells: list[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

    return f"<table>{line('th', rows[0])}{''.join(line('td', row) for row in rows[1:])}</table>"

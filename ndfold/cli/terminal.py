"""Showing text on a terminal."""

from __future__ import annotations

import math
import sys
import unicodedata
from collections.abc import Sequence

_MAX_NAME = 120  # characters; one long name would otherwise widen every row of a table
_LEVELS = " ▁▂▃▄▅▆▇█"


def printable(text: str) -> str:
    """`text` with control and formatting characters spelled out, so that a terminal cannot obey them."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def shortened(name: str) -> str:
    """`name`, printable, and without its middle if it is very long."""
    text, half = printable(name), _MAX_NAME // 2
    return text if len(text) <= _MAX_NAME else f"{text[:half]}...{text[3 - half :]}"


def sparkline(counts: Sequence[int], width: int) -> str:
    """Bars for `counts`, merged into `width` groups. Only an empty one is blank."""
    size = len(counts) // width
    merged = [sum(counts[start : start + size]) for start in range(0, len(counts), size)]
    return "".join(_LEVELS[math.ceil((len(_LEVELS) - 1) * count / max(merged))] for count in merged)


def note(text: str) -> None:
    """One line on stderr."""
    print(f"ndfold: {printable(text)}", file=sys.stderr)


def table(rows: Sequence[Sequence[str]], left: int) -> str:
    """Cells in columns, of which the first `left` are aligned left and the others right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]

    def padded(column: int, cell: str) -> str:
        padding = " " * (widths[column] - _width(cell))
        return cell + padding if column < left else padding + cell

    return "\n".join("  ".join(padded(n, cell) for n, cell in enumerate(row)).rstrip() for row in cells)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else not unicodedata.combining(c) for c in text)

"""Showing text on a terminal."""

from __future__ import annotations

import sys
import unicodedata
from collections.abc import Sequence


def printable(text: str) -> str:
    """`text` with control and formatting characters spelled out, so that a terminal cannot obey them."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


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

    return "\n".join("  ".join(padded(n, cell) for n, cell in enumerate(row)) for row in cells)


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else not unicodedata.combining(c) for c in text)

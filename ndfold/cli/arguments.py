"""The parser, and the flags that every command takes."""

from __future__ import annotations

import argparse
import re
from typing import Any, NoReturn

from ndfold.backends.discovery import backends
from ndfold.cli.terminal import printable


class Parser(argparse.ArgumentParser):
    """Reports a mistake in one line."""

    _intermixing = False

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(allow_abbrev=False, **kwargs)
        # argparse would take the values -1e-3, -inf and -1,0 for flags.
        self._negative_number_matcher = re.compile(r"-(\.?\d|inf)")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Flags may stand between a command's files."""
        if self._subparsers is not None or self._intermixing:
            return super().parse_known_args(args, namespace)
        self._intermixing = True  # some releases of argparse call back here
        try:
            return self.parse_known_intermixed_args(args, namespace)
        finally:
            self._intermixing = False

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"ndfold: {printable(message)} (see '{self.prog} --help')\n")


def add_settings(parser: Parser) -> None:
    group = parser.add_argument_group("how to run")
    group.add_argument("--backend", choices=list(backends()), help="default: the first of these that can run")
    group.add_argument("--memory-limit", metavar="SIZE", help="such as 256MiB; default: most of what is free")

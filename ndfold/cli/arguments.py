"""The parser, and the flags that commands share."""

from __future__ import annotations

import argparse
import json
import re
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from typing import Any, NoReturn

from ndfold.backends.discovery import backends
from ndfold.cli.terminal import printable

# The ends of the names of those storage options that are text, even when they look like a number.
_TEXT_OPTION = re.compile(
    "(key|secret|token|pass(word|wd|phrase)?|user|name|account|(^|_)id"
    "|profile|project|region|bucket|host|revision|version)$",
    re.IGNORECASE,
)


class Parser(argparse.ArgumentParser):
    """Reports a mistake in one line."""

    _has_commands = _intermixing = False

    def __init__(self, configure: Callable[[Parser], None] | None = None, **kwargs: Any) -> None:
        """`configure` adds its arguments once it is used, since a run needs only a few of the parsers."""
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **kwargs)
        self._configure = configure
        # argparse would take the values -1e-3, -inf and -1,0 for flags, and has no public way to say not.
        self._negative_number_matcher = re.compile(r"-(\.?\d|inf)", re.IGNORECASE)

    def add_subparsers(self, **kwargs: Any) -> Any:
        self._has_commands = True
        return super().add_subparsers(**kwargs)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Flags may stand between a command's files."""
        if configure := self._configure:
            self._configure = None
            configure(self)
        if self._has_commands or self._intermixing:
            return super().parse_known_args(args, namespace)
        self._intermixing = True  # some releases of argparse call back here
        try:
            return self.parse_known_intermixed_args(args, namespace)
        finally:
            self._intermixing = False

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"ndfold: {printable(message)} (see '{self.prog} --help')\n")


# argparse quotes the name of this in its errors.
def number(text: str) -> float:
    """A float, or an int if it is written as one or a float could not tell it from the next integer."""
    with suppress(ValueError):
        return int(text)
    rounded = float(text)
    if 2**53 <= abs(rounded) <= 2**64 and (exact := Fraction(text)).denominator == 1:
        return int(exact)
    return rounded


def fractions(text: str) -> tuple[float, ...]:
    with suppress(ValueError):
        values = tuple(float(part) for part in text.split(","))
        if all(0 <= value <= 1 for value in values):
            return values
    raise argparse.ArgumentTypeError(f"takes numbers from 0 to 1, such as 0.5,0.99, and not {text!r}")


def storage_option(text: str) -> tuple[str, Any]:
    """Credentials and names are passed on as typed. Any other value is read as JSON, if it is that."""
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError("write it as KEY=VALUE")  # and do not repeat what may be a secret
    if not _TEXT_OPTION.search(key):
        with suppress(ValueError):
            return key, json.loads(value.lower() if value in ("True", "False") else value)
    return key, value


def add_settings(parser: Parser) -> None:
    group = parser.add_argument_group("how to run")
    group.add_argument(
        "--backend",
        choices=list(backends()),
        help="what does the computing (default: the first of these that can run)",
    )
    group.add_argument(
        "--memory-limit",
        metavar="SIZE",
        help="the most memory to use, such as 256MiB (default: most of what is free)",
    )
    group.add_argument(
        "--cluster",
        metavar="CONFIG",
        help="run on a Dask cluster: give a name such as laptop, a YAML file or a scheduler's address",
    )

"""The ``ndfold`` command: dispatch, signals and exit statuses."""

from __future__ import annotations

import gc
import os
import signal
import sys
import threading
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from types import FrameType
from typing import Any, NoReturn

import ndfold as nf
from ndfold import system
from ndfold.cli import cluster, convert, describe, diff, info, reduce
from ndfold.cli.arguments import Parser
from ndfold.cli.messages import message
from ndfold.cli.terminal import note

COMMANDS = (describe, diff, reduce, convert, cluster, info)

_SIGNALLED = 128  # shells report a process ended by signal n as 128 + n


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and give its exit status."""
    # Names and formulas may hold characters that the terminal's encoding lacks.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    previous = signal.signal(signal.SIGTERM, _unwind)
    if argv is None:  # the process is ours, so spare the collector its walks over what was imported
        gc.freeze()
        # After a KeyboardInterrupt inside any `eval`, even one that is caught, Python ignores our status.
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, _unwind)
        sys.unraisablehook = _signal_again
        warnings.showwarning = _show_warning
    trouble = 1
    try:
        args = _parser().parse_args(argv)
        trouble = args.trouble
        with (
            nf.options(backend=args.backend, memory_limit=args.memory_limit),
            nullcontext() if args.cluster is None else nf.cluster(args.cluster),
        ):
            status = args.run(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _SIGNALLED + signal.SIGINT
    except Exception as error:  # codecs and remote stores each have errors of their own
        if system.is_closed_pipe(error):
            # Python flushes stdout again as it exits, and would complain.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return _SIGNALLED + system.SIGPIPE
        note(message(error))
        return trouble
    finally:
        signal.signal(signal.SIGTERM, previous)
    return status or 0


def _parser() -> Parser:
    parser = Parser(
        prog="ndfold",
        description="Describe, compare, reduce and convert array files of any size.",
        epilog="Run 'ndfold COMMAND --help' to see a command's options and examples.",
    )
    parser.add_argument("--version", action="version", version=f"ndfold {nf.__version__}")
    parser.set_defaults(backend=None, memory_limit=None, cluster=None, trouble=1)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in COMMANDS:
        name = command.__name__.rpartition(".")[2]
        summary = command.__doc__
        own = commands.add_parser(name, help=summary, description=summary, configure=command.configure)
        own.set_defaults(run=command.run)
    return parser


def _show_warning(*args: Any, **_: Any) -> None:
    note(f"warning: {message(args[0])}")


def _unwind(number: int, frame: FrameType | None) -> NoReturn:
    """Exit through an exception, so that a file being written is removed."""
    sys.exit(_SIGNALLED + number)


def _signal_again(lost: sys.UnraisableHookArgs) -> None:
    """Python drops a signal's exception if it arises in a finalizer, and the work would go on."""
    if isinstance(lost.exc_value, SystemExit) and isinstance(status := lost.exc_value.code, int):
        threading.Timer(0.01, system.signal_self, [status - _SIGNALLED]).start()
    else:
        sys.__unraisablehook__(lost)

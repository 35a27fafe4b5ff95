"""The backends, and each setting with where it came from."""

from __future__ import annotations

import platform
from argparse import Namespace

import dask
import numpy as np

import ndfold as nf
from ndfold.backends.discovery import BACKENDS
from ndfold.cli.arguments import Parser, add_settings
from ndfold.cli.terminal import table
from ndfold.runtime import scheduler
from ndfold.settings import Settings, origins
from ndfold.sizes import size_text


def configure(parser: Parser) -> None:
    add_settings(parser)
    parser.set_defaults(run=run)


def run(args: Namespace) -> None:
    chosen = scheduler.current(Settings.current())
    workers, threads, limit, _ = chosen.resources
    where = (
        "this process" if chosen.client is None else f"{workers} workers at {chosen.client.scheduler.address}"
    )
    print(
        f"ndfold {nf.__version__}, Python {platform.python_version()}, "
        f"NumPy {np.__version__}, Dask {dask.__version__}"
    )
    print(
        f"Work runs in {where}. Threads in each: {threads}. Memory for plans in each: {size_text(limit)}.\n"
    )
    backends = [
        [name, str(each.priority), each.obstacle() or f"runs on {each.device()}"]
        for name, each in BACKENDS.items()
    ]
    print(table([["backend", "priority", "state"], *backends], left=3), end="\n\n")
    flags = {name for name in ("backend", "memory_limit") if getattr(args, name) is not None}
    settings = [
        [name, "-" if value in (None, ()) else str(value), "the command line" if name in flags else origin]
        for name, (value, origin) in origins().items()
    ]
    print(table([["setting", "value", "from"], *settings], left=3))

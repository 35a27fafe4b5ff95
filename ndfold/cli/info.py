"""Show the backends, and each setting with where it came from."""

from __future__ import annotations

import platform
from argparse import Namespace
from importlib.metadata import version

import numpy as np

import ndfold as nf
from ndfold.backends.discovery import by_priority
from ndfold.backends.protocol import Backend
from ndfold.cli.arguments import Parser, add_settings
from ndfold.cli.terminal import table
from ndfold.runtime import scheduler
from ndfold.runtime.backend_choice import cluster_obstacle
from ndfold.settings import Settings, origins
from ndfold.sizes import size_text


def configure(parser: Parser) -> None:
    add_settings(parser)


def _state(chosen: scheduler.Scheduler, backend: Backend) -> str:
    if chosen.client is None:
        return backend.obstacle() or f"runs on {backend.device()}"
    return cluster_obstacle(chosen, backend) or "runs on every worker"


def run(args: Namespace) -> None:
    chosen = scheduler.foreseen(Settings.current(), may_wait=False)
    workers, (_, threads, limit, *_) = len(chosen.addresses), chosen.resources
    where = (
        "this process" if chosen.client is None else f"{workers} workers at {chosen.client.scheduler.address}"
    )
    print(
        f"ndfold {nf.__version__}, Python {platform.python_version()}, "
        f"NumPy {np.__version__}, Dask {version('dask')}"
    )
    print(
        f"Work runs in {where}. Threads in each: {threads}. Memory for plans in each: {size_text(limit)}.\n"
    )
    ranked = by_priority(dict(chosen.settings.backend_priority))
    backends = [[each.name, str(priority), _state(chosen, each)] for priority, each in ranked]
    print(table([["backend", "priority", "state"], *backends], left=3), end="\n\n")
    flags = {name for name in ("backend", "memory_limit") if getattr(args, name) is not None}
    settings = [
        [name, "-" if value in (None, ()) else str(value), "the command line" if name in flags else origin]
        for name, (value, origin) in origins().items()
    ]
    print(table([["setting", "value", "from"], *settings], left=3))

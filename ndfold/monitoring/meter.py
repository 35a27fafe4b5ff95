"""Counting what the tasks of this process do, for the dashboard and for verbose output."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any, ClassVar

from ndfold.backends.interpreter import Reader, Tile
from ndfold.backends.memory_space import MemorySpace
from ndfold.backends.protocol import Backend
from ndfold.backends.workspace import Statistics
from ndfold.ir.indexing import Box
from ndfold.sizes import size_text

_TOTALS = ("tasks", "bytes_read", "read_seconds", "kernel_seconds", "write_seconds")


@dataclass
class Counts:
    """Of one thread, which alone writes them."""

    tasks: int = 0
    bytes_read: int = 0
    read_seconds: float = 0.0
    kernel_seconds: float = 0.0
    write_seconds: float = 0.0
    backend: str = ""
    device: str = ""
    workspaces: dict[MemorySpace, Statistics] = field(default_factory=dict)

    def running_on(self, backend: Backend) -> None:
        self.backend, self.device = backend.name, backend.device()
        self.workspaces[backend.memory_space] = backend.memory_space.workspace.statistics

    def reading(self, read: Reader) -> Reader:
        def counted(box: Box, spare: Tile) -> Tile:
            start = perf_counter()
            tile = read(box, spare)
            self.read_seconds += perf_counter() - start
            self.bytes_read += tile.nbytes
            return tile

        return counted


class _Thread(threading.local):
    all_counts: ClassVar[dict[int, Counts]] = {}

    def __init__(self) -> None:
        # A thread's identity is reused after it ends, and then its counts carry on.
        self.counts = self.all_counts.setdefault(threading.get_ident(), Counts())


THREAD = _Thread()


def snapshot() -> dict[str, Any]:
    """The totals of this process since it started, as plain values."""
    threads = list(_Thread.all_counts.values())
    workspaces = [each for counts in threads for each in list(counts.workspaces.values())]
    return {
        "backend": ", ".join(sorted({counts.backend for counts in threads} - {""})),
        "device": ", ".join(sorted({counts.device for counts in threads} - {""})),
        **{name: sum(getattr(counts, name) for counts in threads) for name in _TOTALS},
        "workspace_bytes": sum(each.capacity for each in workspaces),
        "workspace_peak_bytes": sum(each.peak for each in workspaces),
        "workspace_allocations": sum(each.allocations for each in workspaces),
        "workspace_poisoned_bytes": sum(each.poisoned for each in workspaces),
        "workspace_spills": sum(each.spills for each in workspaces),
    }


@contextmanager
def metered(backend: Backend | None, describe: Callable[[], str] | None) -> Iterator[None]:
    """Count one task. If there is a way to `describe` it, its figures go to stderr."""
    counts = THREAD.counts
    before = counts if describe is None else replace(counts)
    if backend is not None:
        counts.running_on(backend)
    yield
    counts.tasks += 1
    if describe is not None:
        _, read, *seconds = (getattr(counts, name) - getattr(before, name) for name in _TOTALS)
        times = "read {:.3f} s, kernels {:.3f} s, write {:.3f} s".format(*seconds)
        where = "" if backend is None else f"{size_text(read)} on {backend.name}; "
        sys.stderr.write(f"ndfold: {describe()}: {where}{times}\n")

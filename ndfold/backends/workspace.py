"""Per-thread arenas for scratch memory, after ND4J's workspaces."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ndfold.ir.dtypes import DType
from ndfold.ir.indexing import Shape

ALIGNMENT = 64  # a cache line, and the widest vector
KEPT_BYTES = 2**26  # a larger arena is given back after each cycle, rather than kept while idle
BYTE: DType = np.dtype(np.uint8)


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def largest_arena(wanted: int) -> int:
    """The largest arena that is kept for a cycle which wants so many bytes."""
    return 2 * wanted + 2**20 if wanted else 0


def allocate(nbytes: int) -> NDArray[np.uint8]:
    raw = np.empty(nbytes + ALIGNMENT, np.uint8)
    skip = -raw.ctypes.data % ALIGNMENT
    return raw[skip : skip + nbytes]


def shaped(memory: Any, offset: int, shape: Sequence[int], dtype: DType) -> NDArray[Any]:
    """Some of a NumPy or CuPy array's bytes, as an array."""
    tile: NDArray[Any] = (
        memory[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape)
    )
    return tile


_NOTHING = allocate(0)


@dataclass
class Statistics:
    """How one thread's workspace has been used. Sizes are in bytes."""

    capacity: int = 0
    peak: int = 0  # the most that was in use at once
    allocations: int = 0  # of the arena
    spills: int = 0
    poisoned: int = 0


class Workspace(threading.local):
    """One arena for each thread, cut by advancing an offset and rewound when a scope ends.

    The outermost scope sets the size, or else the first cycle is learned from. `spill` says what
    happens to a request that does not fit: it is allocated "outside"; it is, and the arena will
    "grow" for the next cycle; or it will "fail". The debug modes "bypass" the arena and its
    statistics, "spill" everything, or "poison" what a scope took as it ends, so that anything
    that still points there reads NaN or -1.
    """

    def __init__(self, allocate: Callable[[int], Any] = allocate) -> None:
        self._allocate = allocate
        self._arena: Any = _NOTHING
        self._used = self._demand = self._learned = self._depth = 0
        self._spill, self._mode = "grow", ""
        self._outside: list[NDArray[np.uint8]] = []  # the spills that are to be poisoned
        self.statistics = Statistics()

    @contextmanager
    def scope(self, reserve: int = 0, spill: str = "grow", mode: str | None = None) -> Iterator[None]:
        """Memory taken within a scope is valid until it ends. An inner scope's arguments are ignored."""
        if not self._depth:
            self._begin_cycle(reserve, spill, mode or "")
        mark, outside = self._used, len(self._outside)
        self._depth += 1
        try:
            yield
        finally:
            if self._mode == "poison":
                for memory in (self._arena[mark : self._used], *self._outside[outside:]):
                    memory.fill(0xFF)
                    self.statistics.poisoned += len(memory)
                del self._outside[outside:]
            self._used = mark
            self._depth -= 1
            if not self._depth:
                if self._spill == "grow" or not self._learned:
                    self._learned = self._demand
                if len(self._arena) > KEPT_BYTES:
                    self.release()

    def _begin_cycle(self, reserve: int, spill: str, mode: str) -> None:
        self._spill, self._mode, self._demand = spill, mode, 0
        wanted = 0 if mode in ("bypass", "spill") else reserve or self._learned
        # Shrink as well as grow, so that one large job does not weigh on all later ones.
        if not wanted <= len(self._arena) <= largest_arena(wanted):
            self.release()
            self._arena = self._allocate(wanted)
            self.statistics.capacity = wanted
            self.statistics.allocations += 1

    def release(self) -> None:
        """Give the arena back. The next cycle makes a new one."""
        self._arena, self.statistics.capacity = _NOTHING, 0

    def take(self, shape: Shape, dtype: DType = BYTE) -> NDArray[Any]:
        nbytes, start, statistics = math.prod(shape) * dtype.itemsize, self._used, self.statistics
        if not self._depth:
            raise RuntimeError("A workspace gives memory only inside a scope.")
        if self._mode == "bypass":
            return shaped(self._allocate(nbytes), 0, shape, dtype)
        end = start + aligned(nbytes)
        fits = end <= len(self._arena)
        if not fits and self._spill == "fail" and self._mode != "spill":
            raise MemoryError(
                f"A workspace of {len(self._arena):,} bytes was asked for {end:,}, "
                "and workspace_spill is 'fail'."
            )
        self._used, self._demand, statistics.peak = end, max(self._demand, end), max(statistics.peak, end)
        if fits:
            memory, offset = (self._arena, start) if nbytes else (self._allocate(0), 0)
            return shaped(memory, offset, shape, dtype)
        statistics.spills += 1
        memory = self._allocate(nbytes)
        if self._mode == "poison":
            self._outside.append(memory)
        return shaped(memory, 0, shape, dtype)


WORKSPACE = Workspace()

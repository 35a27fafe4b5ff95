"""Per-thread arenas for scratch memory, after ND4J's workspaces."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ndfold.expr.dtypes import DType
from ndfold.expr.indexing import Shape

ALIGNMENT = 64  # a cache line, and the widest vector
BYTE: DType = np.dtype(np.uint8)


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def allocate(nbytes: int) -> NDArray[np.uint8]:
    raw = np.empty(nbytes + ALIGNMENT, np.uint8)
    skip = -raw.ctypes.data % ALIGNMENT
    return raw[skip : skip + nbytes]


class Workspace(threading.local):
    """One buffer, cut by advancing an offset and rewound when a scope ends.

    A request that does not fit is allocated outside, and the next outermost scope starts with
    a buffer that would have held it.
    """

    def __init__(self) -> None:
        self._buffer = allocate(0)
        self._used = self._demand = self._depth = 0
        self.spills = 0

    @property
    def capacity(self) -> int:
        return len(self._buffer)

    @contextmanager
    def scope(self, reserve: int = 0) -> Iterator[None]:
        """What is taken inside is valid until the end. `reserve` is the need, if it is known."""
        if not self._depth:
            wanted = reserve or self._demand
            # Shrink as well as grow, so that one large job does not weigh on all later ones.
            if not wanted <= self.capacity <= 2 * wanted + 2**20:
                self._buffer = allocate(0)
                self._buffer = allocate(wanted)
            self._demand = 0
        mark = self._used
        self._depth += 1
        try:
            yield
        finally:
            self._used = mark
            self._depth -= 1

    def take(self, shape: Shape, dtype: DType = BYTE) -> NDArray[Any]:
        nbytes, start = math.prod(shape) * dtype.itemsize, self._used
        self._used += aligned(nbytes)
        self._demand = max(self._demand, self._used)
        if self._used <= self.capacity:
            return np.ndarray(shape, dtype, self._buffer, start)
        self.spills += 1
        return np.ndarray(shape, dtype, allocate(nbytes))


WORKSPACE = Workspace()

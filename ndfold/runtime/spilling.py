"""Pieces of arrays that wait on disk until the tasks that need them run."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ndfold.devices import to_host
from ndfold.ir.dtypes import DType
from ndfold.ir.indexing import Box, as_slice, slowest_first
from ndfold.runtime.limiter import TaskLimiter
from ndfold.runtime.partitions import PieceFormat
from ndfold.storage.blobs import LocalFile
from ndfold.storage.drafts import temporary_directory
from ndfold.storage.location import naming
from ndfold.storage.pieces import Pieces, overlap
from ndfold.storage.protocol import Handle, Stored, Values, byte_strides
from ndfold.storage.strided import Strided


class Spilled:
    """Values in a temporary file, which lasts as long as this object does."""

    def __init__(self, values: Values) -> None:
        descriptor, path = tempfile.mkstemp(prefix="ndfold-chunk-", dir=temporary_directory())
        self.remove = weakref.finalize(self, _remove, path, os.getpid())
        order = slowest_first(values.strides)
        with naming(path), open(descriptor, "wb") as file:
            file.write(np.ascontiguousarray(values.transpose(order)).reshape(-1).view(np.uint8).data)
        strides = byte_strides(values.shape, values.dtype, order)
        self.file = Strided(LocalFile.for_writing(path, path), 0, values.shape, values.dtype, strides, path)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process may not see the file, so it is sent the values."""
        return spilled, (self.file.load(),)


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:  # and not a process that was forked from it
        with suppress(FileNotFoundError):
            os.unlink(path)


def free_disk() -> int:
    """The bytes that this process could spill."""
    try:
        return shutil.disk_usage(temporary_directory()).free
    except OSError:
        return 0


def spilled(values: Any, limiter: TaskLimiter | None = None) -> Any:
    """The values, moved out of memory. A cluster's worker spills what it holds by itself.

    Their file is removed when `limiter` closes, even if an error's traceback still refers to them.
    """
    with suppress(KeyError, ValueError):
        sys.modules["distributed"].get_worker()
        return values
    values = to_host(values)
    if type(values) is not np.ndarray:
        return values
    piece = Spilled(values)
    if limiter is not None:
        limiter.at_close.append(piece.remove)
    return piece


def loaded(piece: Any) -> Any:
    return piece.file.load() if isinstance(piece, Spilled) else piece


def boxes_of(piece: Any, boxes: Sequence[Box]) -> list[Values]:
    """Parts of a piece, by their boxes within it. They are views if it is in memory."""
    if not isinstance(piece, Spilled):
        return [piece[tuple(map(as_slice, box))] for box in boxes]
    layout = PieceFormat(piece.file.dtype, tuple(slowest_first(piece.file.strides)))
    parts = [layout.allocate(tuple(map(len, box))) for box in boxes]
    with piece.file.open() as handle:
        for box, part in zip(boxes, parts, strict=True):
            if part.size:
                handle.read(box, part)
    return parts


class GivenPieces(Stored, Handle):
    """The pieces of one array that a task was given, in memory or spilled, each with its box."""

    def __init__(self, dtype: DType, boxes: Sequence[Box], *pieces: Any) -> None:
        self.dtype, self._pieces = dtype, list(zip(boxes, pieces, strict=True))

    def open(self) -> Handle:
        _, first = self._pieces[0]
        if isinstance(first, Stored):  # a sparse array, which is never cut
            return first.open()
        return self if isinstance(first, Spilled) else Pieces(self._pieces)

    def read(self, box: Box, out: Values) -> None:
        for place, piece in self._pieces:
            if (shared := overlap(box, place)) is not None:
                with piece.file.open() as handle:
                    handle.read(shared.within_piece, out[shared.within_box])

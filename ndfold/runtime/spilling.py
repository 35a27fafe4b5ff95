"""Pieces of arrays that wait on disk until the tasks that need them run."""

from __future__ import annotations

import os
import sys
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ndfold.devices import to_host
from ndfold.ir.dtypes import DType
from ndfold.ir.indexing import Box, slowest_first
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
        weakref.finalize(self, _remove, path, os.getpid())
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


def spilled(values: Any) -> Any:
    """The values, moved out of memory. A cluster's worker spills what it holds by itself."""
    with suppress(KeyError, ValueError):
        sys.modules["distributed"].get_worker()
        return values
    values = to_host(values)
    return Spilled(values) if type(values) is np.ndarray else values


def loaded(piece: Any) -> Any:
    return piece.file.load() if isinstance(piece, Spilled) else piece


class GivenPieces(Stored, Handle):
    """The pieces of one array that a task was given, in memory or spilled, each with its box."""

    def __init__(self, dtype: DType, boxes: Sequence[Box], *pieces: Any) -> None:
        self.dtype, self._pieces = dtype, list(zip(boxes, pieces, strict=True))

    def open(self) -> Handle:
        return self if isinstance(self._pieces[0][1], Spilled) else Pieces(self._pieces)

    def read(self, box: Box, out: Values) -> None:
        for place, piece in self._pieces:
            if (shared := overlap(box, place)) is not None:
                with piece.file.open() as handle:
                    handle.read(shared.within_piece, out[shared.within_box])

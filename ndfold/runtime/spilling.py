"""Chunks that wait on disk, because computing them again might give other values."""

from __future__ import annotations

import os
import sys
import tempfile
import weakref
from contextlib import suppress
from typing import Any

import numpy as np

from ndfold.devices import to_host
from ndfold.storage.drafts import temporary_directory
from ndfold.storage.location import naming
from ndfold.storage.protocol import Values


class Spilled:
    """Values in a temporary file, which lasts as long as this object does."""

    def __init__(self, values: Values) -> None:
        self._shape, self._dtype = values.shape, values.dtype
        descriptor, self._path = tempfile.mkstemp(prefix="ndfold-chunk-", dir=temporary_directory())
        weakref.finalize(self, _remove, self._path, os.getpid())
        with naming(self._path), open(descriptor, "wb") as file:
            file.write(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)

    def load(self) -> Values:
        return np.fromfile(self._path, np.uint8).view(self._dtype).reshape(self._shape)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process may not see the file, so it is sent the values."""
        return spilled, (self.load(),)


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


def loaded(held: Any) -> Any:
    return held.load() if isinstance(held, Spilled) else held

"""Stopping the threads of a local computation that failed or was interrupted."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any


class Gate:
    """Dask's threaded scheduler raises at once and lets running tasks go on, perhaps writing."""

    def __init__(self) -> None:
        self._closed, self._inside = False, 0
        self._changed = threading.Condition()

    def __reduce__(self) -> tuple[Any, ...]:
        return Gate, ()

    def check(self) -> None:
        if self._closed:
            raise CancelledError

    @contextmanager
    def passage(self) -> Iterator[None]:
        with self._changed:
            self.check()
            self._inside += 1
        try:
            yield
        finally:
            with self._changed:
                self._inside -= 1
                self._changed.notify_all()

    def close(self) -> None:
        """Have each task stop at its next block, and wait until all have."""
        with self._changed:
            self._closed = True
            self._changed.wait_for(lambda: not self._inside)

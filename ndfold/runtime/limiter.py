"""Admitting a computation's tasks: only so many at once in a process, and none once it has ended."""

from __future__ import annotations

import socket
import threading
import uuid
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any, ClassVar

from ndfold.errors import ClusterError
from ndfold.runtime.forking import between_forks
from ndfold.version import __version__


class TaskLimiter:
    """Limits how many tasks run at once, and stops them.

    Dask lets running tasks go on after an error or an interrupt, and they may be writing.

    All copies of a limiter that reach one process are the same object.
    """

    _by_name: ClassVar[weakref.WeakValueDictionary[str, TaskLimiter]] = weakref.WeakValueDictionary()
    _finding: ClassVar[threading.Lock] = threading.Lock()

    @classmethod
    def named(cls, name: str, limit: int | None = None, version: str = __version__) -> TaskLimiter:
        """This process's copy of a limiter."""
        with cls._finding:
            return cls._by_name.setdefault(name, cls(limit, name, version))

    def __init__(self, limit: int | None = None, name: str | None = None, version: str = __version__) -> None:
        self.limit, self.name, self._version = limit, name or uuid.uuid4().hex, version
        self.passed = 0  # tasks that have left
        self.at_close: list[Callable[[], Any]] = []  # called once no task is at work
        self._closed, self._inside = False, 0
        self._changed = threading.Condition()

    def __reduce__(self) -> tuple[Any, ...]:
        return TaskLimiter.named, (self.name, self.limit, self._version)

    def check(self) -> None:
        if self._closed:
            raise CancelledError

    @contextmanager
    def admitted(self) -> Iterator[None]:
        if self._version != __version__:
            raise ClusterError(
                f"A worker on {socket.gethostname()} has ndfold {__version__}, "
                f"and the client has {self._version}."
            )
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._inside != self.limit)
            self.check()
            self._inside += 1
        try:
            with between_forks():
                yield
        finally:
            with self._changed:
                self._inside -= 1
                self.passed += 1
                self._changed.notify_all()

    def close(self) -> None:
        """Have each task stop after its block or batch, and wait until all have."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._inside)
        while self.at_close:
            self.at_close.pop()()

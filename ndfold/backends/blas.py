"""Keeping BLAS from starting threads of its own beside Dask's, which already fill the cores."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property

from threadpoolctl import ThreadpoolController


class _Threads:
    """BLAS has one setting for the whole process, so the last task to leave puts it back."""

    def __init__(self) -> None:
        self._lock, self._inside, self._restore = threading.Lock(), 0, ExitStack()

    @cached_property
    def _libraries(self) -> ThreadpoolController:
        return ThreadpoolController().select(user_api="blas")

    @contextmanager
    def one(self) -> Iterator[None]:
        with self._lock:
            limit = self._libraries.limit(limits=1)  # by every task, as OpenMP has a setting for each thread
            if not self._inside:
                self._restore.enter_context(limit)
            self._inside += 1
        try:
            yield
        finally:
            with self._lock:
                self._inside -= 1
                if not self._inside:
                    self._restore.close()


one_blas_thread = _Threads().one

"""What surrounds every task, whichever stage it belongs to."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np

from ndfold.backends.discovery import RUNNING, named
from ndfold.monitoring.meter import metered
from ndfold.runtime.limiter import TaskLimiter
from ndfold.settings import Settings


class TaskContext(NamedTuple):
    """All the tasks of one stage share it. A stage that runs no kernels has no `backend`."""

    label: str
    backend: str | None
    settings: Settings
    limiter: TaskLimiter
    frugal: bool  # memory is too short for a thread to keep its workspace between tasks

    @contextmanager
    def running(self, part: Callable[[], str], workspace_bytes: int = 0) -> Iterator[ExitStack]:
        """Admit a task, meter it and give it a workspace. `part` says what it covers, for verbose output."""
        settings, backend = self.settings, None if self.backend is None else named(self.backend)
        describe = (lambda: f"{self.label} [{part()}]") if settings.verbose else None
        with self.limiter.admitted(), metered(backend, describe), ExitStack() as cleanup:
            if backend is not None:
                cleanup.callback(RUNNING.reset, RUNNING.set(backend))
                space = backend.memory_space
                cleanup.enter_context(space.running())
                if self.frugal:
                    cleanup.callback(space.workspace.release)
                mode = settings.workspace_mode or ("poison" if settings.debug else None)
                spill = settings.workspace_spill if workspace_bytes else "grow"
                cleanup.enter_context(space.workspace.scope(workspace_bytes, spill, mode))
            # Kernels give no floating-point warnings, so NumPy's ops do not either.
            cleanup.enter_context(np.errstate(all="ignore"))
            for hook, value in settings.around_task:
                cleanup.enter_context(hook(value))
            yield cleanup

"""Finding backends, and choosing one: the one named, or else the first by priority that can run."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import cache
from importlib.metadata import entry_points

from ndfold.backends.cuda import CUDABackend, CuPyBackend
from ndfold.backends.llvm import LLVMBackend
from ndfold.backends.numpy import NumPyBackend
from ndfold.backends.protocol import Backend
from ndfold.errors import BackendError
from ndfold.settings import Settings

ENTRY_POINTS = "ndfold.backends"
RUNNING = ContextVar[Backend | None]("the backend of the running task", default=None)


@cache
def backends() -> dict[str, Backend]:
    """The built-in backends and those of other packages, by name."""
    found: dict[str, Backend] = {
        each.name: each for each in (CUDABackend(), LLVMBackend(), CuPyBackend(), NumPyBackend())
    }
    for point in entry_points(group=ENTRY_POINTS):
        try:
            backend = point.load()()
        except Exception as error:
            raise BackendError(
                f"The backend {point.name} ({point.value}) failed to load: {error!r}."
            ) from error
        found.setdefault(backend.name, backend)
    return found


def named(name: str) -> Backend:
    if name not in backends():
        raise ValueError(f"Unknown backend {name!r}. Choose from: {', '.join(backends())}.")
    return backends()[name]


def by_priority(changed: Mapping[str, int]) -> list[tuple[int, Backend]]:
    """Each backend with its priority, highest first."""
    priorities = {each: each.priority for each in backends().values()}
    priorities |= {named(name): priority for name, priority in changed.items()}
    return sorted(((priority, each) for each, priority in priorities.items()), key=lambda pair: -pair[0])


def choose(
    settings: Settings, obstacle: Callable[[Backend], str | None] = lambda each: each.obstacle()
) -> Backend:
    """The backend to use. `obstacle` says why a backend cannot run where the work is to be done."""
    ranked = [each for _, each in by_priority(dict(settings.backend_priority))]
    reasons = []
    for backend in ranked if settings.backend is None else [named(settings.backend)]:
        forbidden = settings.fallback and backend.generates_code
        reason = "fallback (NDFOLD_FALLBACK) forbids generated code" if forbidden else obstacle(backend)
        if reason is None:
            return backend
        reasons.append(f"The {backend.name} backend cannot run: {reason}.")
    raise BackendError(" ".join(reasons))

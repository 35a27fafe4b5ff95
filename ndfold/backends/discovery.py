"""Choosing a backend: the one named, or else the first by priority that can run."""

from __future__ import annotations

from ndfold.backends.llvm import LLVMBackend
from ndfold.backends.numpy import NumPyBackend
from ndfold.backends.protocol import Backend
from ndfold.errors import BackendError

BACKENDS: dict[str, Backend] = {
    backend.name: backend for backend in sorted([LLVMBackend(), NumPyBackend()], key=lambda b: -b.priority)
}


def choose(name: str | None, fallback: bool = False) -> Backend:
    """With `fallback`, the one that generates no code."""
    if fallback:
        if name not in (None, NumPyBackend.name):
            raise BackendError(
                f"The {name} backend was asked for, but fallback (NDFOLD_FALLBACK) forbids generated code."
            )
        name = NumPyBackend.name
    if name is not None and name not in BACKENDS:
        raise ValueError(f"Unknown backend {name!r}. Choose from: {', '.join(BACKENDS)}.")
    reasons = []
    for backend in BACKENDS.values() if name is None else [BACKENDS[name]]:
        obstacle = backend.obstacle()
        if obstacle is None:
            return backend
        reasons.append(f"The {backend.name} backend cannot run: {obstacle}.")
    raise BackendError(" ".join(reasons))

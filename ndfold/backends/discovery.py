"""Choosing a backend: the one named, or else the first by priority that can run."""

from __future__ import annotations

from ndfold.backends.llvm import LLVMBackend
from ndfold.backends.numpy import NumPyBackend
from ndfold.backends.protocol import Backend
from ndfold.errors import BackendError

BACKENDS: dict[str, Backend] = {
    backend.name: backend for backend in sorted([LLVMBackend(), NumPyBackend()], key=lambda b: -b.priority)
}


def choose(name: str | None) -> Backend:
    if name is not None and name not in BACKENDS:
        raise ValueError(f"Unknown backend {name!r}. Choose from: {', '.join(BACKENDS)}.")
    reasons = []
    for backend in BACKENDS.values() if name is None else [BACKENDS[name]]:
        obstacle = backend.obstacle()
        if obstacle is None:
            return backend
        reasons.append(f"The {backend.name} backend cannot run: {obstacle}.")
    raise BackendError(" ".join(reasons))

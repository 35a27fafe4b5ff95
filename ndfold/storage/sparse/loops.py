"""Choosing the backend whose loops move a sparse array's entries."""

from __future__ import annotations

from dataclasses import replace

from ndfold.backends.discovery import RUNNING, choose
from ndfold.backends.entry_loops import EntryLoops
from ndfold.backends.protocol import Backend
from ndfold.settings import Settings

FEWEST_COMPILED = 2**13  # entries; fewer are not worth a kernel that may have to be compiled first


def loops_for(size: int) -> EntryLoops:
    """Those for so many entries."""
    return EntryLoops() if size < FEWEST_COMPILED else host_backend().entry_loops


def host_backend() -> Backend:
    """It runs on the CPU, even if a device's backend is asked for."""
    if (backend := RUNNING.get()) is None:
        settings = Settings.current()
        backend = choose(
            settings if settings.backend == "numpy" else replace(settings, backend=None),
            lambda each: "it has a device" if each.memory_space.on_device else each.obstacle(),
        )
    return backend

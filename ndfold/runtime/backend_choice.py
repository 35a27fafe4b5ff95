"""Choosing the best backend that every process which will run tasks has."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from ndfold.backends.discovery import backends, choose, named
from ndfold.backends.protocol import Backend
from ndfold.ir.node import Expr
from ndfold.ir.rewriting import nodes
from ndfold.runtime import clients
from ndfold.runtime.offloading import repays_the_trip
from ndfold.runtime.scheduler import Scheduler
from ndfold.settings import Settings


def selected(
    scheduler: Scheduler, exprs: Sequence[Expr], on_host: bool = False, ends_on_device: bool = False
) -> tuple[Backend, int]:
    """The backend, and the bytes that a plan may use on each worker's device.

    A cluster's workers have few threads beside their devices, so they use those for all that they can.
    """
    client, settings = scheduler.client, scheduler.settings
    if on_host and settings.backend is not None and named(settings.backend).memory_space.on_device:
        settings = replace(settings, backend=None)
    dtypes = cache(lambda: {expr.dtype for expr in nodes(*exprs)})

    def obstacle(backend: Backend) -> str | None:
        if on_host and backend.memory_space.on_device:
            return "sparse work runs on the CPU"
        reason = backend.obstacle() if client is None else cluster_obstacle(scheduler, backend)
        if reason is None and backend.memory_space.on_device:
            is_asked_for = settings.backend is not None or backend.name in dict(settings.backend_priority)
            if client is None and not (is_asked_for or ends_on_device or repays_the_trip(exprs)):
                return "the CPU is quicker than a copy to the device"
            return next(
                (f"it has no arrays of {dtype}" for dtype in dtypes() if not backend.holds(dtype)), None
            )
        return reason

    backend = choose(settings, obstacle)
    if not backend.memory_space.on_device or settings.device_memory_limit:
        return backend, settings.device_memory_limit or 0
    if client is None:
        return backend, backend.device_memory()
    free = clients.answers(client, (_ask, backend.name, "device_memory"), scheduler.addresses)
    return backend, min(free.values(), default=0)


def supposed(settings: Settings, name: str) -> tuple[Backend, int]:
    """A backend to plan for, wherever it may run. A device is taken to be large enough."""
    return named(name), settings.device_memory_limit or 2**62


def cluster_obstacle(scheduler: Scheduler, backend: Backend) -> str | None:
    """Why some worker cannot run `backend`. Each is asked once."""
    client, name = scheduler.client, backend.name
    if not scheduler.addresses:  # they cannot be asked, and need not have a device
        return "no worker could be asked" if backend.memory_space.on_device else None
    known = clients.KnownCluster.of(client).obstacles
    if unasked := [worker for worker in scheduler.addresses if (name, worker) not in known]:
        clients.check(client)
        answers = clients.answers(client, (_ask, name, "obstacle"), unasked)
        known.update(((name, worker), answer) for worker, answer in answers.items())
    if backend.memory_space.on_device and not any((name, worker) in known for worker in scheduler.addresses):
        return "no worker answered"
    return next(
        (f"on the worker {w}, {reason}" for w in scheduler.addresses if (reason := known.get((name, w)))),
        None,
    )


async def _ask(name: str, question: str) -> Any:
    """In a thread, because starting a device takes seconds that a worker's event loop cannot spare."""
    return await asyncio.to_thread(
        lambda: getattr(backends()[name], question)() if name in backends() else "it is not installed"
    )

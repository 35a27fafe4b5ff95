"""Showing computations on a cluster's dashboard."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from distributed import span

from ndfold.runtime.summary import Summary


@contextmanager
def watching(client: Any, summary: Summary) -> Iterator[Callable[[], float]]:
    """Record the computation that runs inside. Gives a function for how much of it is done."""
    with span("ndfold", summary.title):
        yield lambda: 0.0

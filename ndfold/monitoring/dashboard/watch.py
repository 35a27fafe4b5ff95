"""What runs in the client: telling the scheduler of computations, which never fail because of it."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any

from distributed import span

from ndfold.monitoring.dashboard.plugin import Monitor
from ndfold.monitoring.summary import Summary, short_list

PATIENCE = 3  # seconds to wait for the scheduler's answer; a slower message is still delivered

_log = logging.getLogger(__name__)


def install(client: Any) -> None:
    """Add the page and the metrics to the client's scheduler, unless it has them."""
    if client not in Monitor.clients:
        client.register_plugin(Monitor())
        Monitor.clients.add(client)


def _try_to_install(client: Any) -> None:
    try:
        install(client)
    except Exception as error:
        _log.warning("The dashboard page could not be installed: %r", error)


def _plain(summary: Summary) -> dict[str, Any]:
    return summary._asdict() | {
        "sources": short_list(summary.sources),
        "targets": short_list(summary.targets),
        "stages": [tuple(stage) for stage in summary.stages],
    }


def expect(client: Any, summary: Summary) -> None:
    """Have a computation recorded whenever its tasks arrive, whoever sends them."""
    _try_to_install(client)
    _ask(client, "ndfold_expect", summary=_plain(summary))


@contextmanager
def watching(client: Any, summary: Summary) -> Iterator[Callable[[], float]]:
    """Record the computation that runs inside. Gives a function for how much of it is done."""
    _try_to_install(client)
    with span("ndfold", summary.title) as span_id:
        done = 0.0

        def fraction() -> float:
            nonlocal done
            done = _ask(client, "ndfold_fraction", span=span_id) or done
            return done

        try:
            if not _ask(client, "ndfold_begin", span=span_id, client=client.id, summary=_plain(summary)):
                Monitor.clients.discard(client)  # it may have reconnected to a new scheduler
            yield fraction
        except BaseException as error:
            failed = isinstance(error, Exception) and not isinstance(error, CancelledError)
            # Only the type is told: anyone who reaches the port sees it, and a message may quote data.
            state = "failed" if failed else "cancelled"
            _ask(
                client, "ndfold_end", span=span_id, state=state, error=type(error).__name__ if failed else ""
            )
            raise
        _ask(client, "ndfold_end", span=span_id, state="done")


def _ask(client: Any, handler: str, /, **arguments: Any) -> Any:
    """The answer of one of the plugin's handlers, or None if there is none in time."""
    try:
        call = getattr(client.scheduler, handler)(**arguments)
        return asyncio.run_coroutine_threadsafe(call, client.loop.asyncio_loop).result(PATIENCE)
    except Exception:
        _log.debug("The scheduler did not answer %s", handler, exc_info=True)
        return None

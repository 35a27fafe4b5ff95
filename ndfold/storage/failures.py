"""Telling transient failures from permanent ones, whichever library raised them."""

from __future__ import annotations

import random
from typing import Any

ATTEMPTS = 5
FIRST_PAUSE = 0.1  # seconds. Each pause is about twice the one before.
LONGEST_PAUSE = 10.0  # whatever a server asks for

_BUSY = {408, 429, *range(500, 600)} - {501, 505}  # those two say that a request is not supported
# Python's classes, aiohttp's, and those of httpx. They go by name, since neither need be installed.
_BROKEN = {
    *("ConnectionError", "TimeoutError", "FSTimeoutError"),
    *("ClientConnectionError", "ClientPayloadError"),
    *("NetworkError", "RemoteProtocolError", "TimeoutException"),
}


class CutShortError(ConnectionError):
    """A response began and did not end."""


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind an error, if there is one."""
    status = getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", None)
    return status if isinstance(status, int) else None


def is_transient(error: BaseException) -> bool:
    if (status := status_of(error)) is not None:
        return status in _BUSY
    kinds = {kind.__name__ for kind in type(error).__mro__}
    return not kinds.isdisjoint(_BROKEN) and "ClientSSLError" not in kinds


def pause(attempt: int, error: BaseException) -> float:
    """Seconds to wait after a failed attempt, with jitter so that workers do not all retry together."""
    headers: Any = getattr(getattr(error, "response", error), "headers", None) or {}
    retry_after = str(headers.get("Retry-After", ""))
    own = FIRST_PAUSE * 2.0 ** (attempt - 1) * random.uniform(0.75, 1.25)
    return min(max(own, int(retry_after) if retry_after.isdecimal() else 0), LONGEST_PAUSE)

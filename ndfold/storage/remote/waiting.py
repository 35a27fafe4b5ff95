"""Waiting for many requests at once. Coroutines run on fsspec's event loop, and other calls on threads."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

from ndfold.collector import collector_slowed
from ndfold.storage.location import CONNECTIONS, Location

T = TypeVar("T")
U = TypeVar("U")

REQUESTS = CONNECTIONS  # that one caller has under way
THREADS = 48


def started(work: Coroutine[Any, Any, T]) -> Future[T]:
    from fsspec.asyn import get_loop  # only now: it is slow to import, and local files do without it

    return asyncio.run_coroutine_threadsafe(work, get_loop())


def finished(work: Coroutine[Any, Any, T]) -> T:
    future = started(work)
    try:
        return future.result()
    finally:
        future.cancel()  # if the wait was interrupted


async def gathered(request: Callable[[T], Awaitable[U]], items: Sequence[T]) -> list[U]:
    """The result of a request for each item. The first error cancels the rest."""
    if len(items) == 1:
        return [await request(items[0])]
    results: list[Any] = [None] * len(items)
    left = enumerate(items)

    async def work() -> None:
        for n, item in left:
            results[n] = await request(item)

    workers = [asyncio.create_task(work()) for _ in items[:REQUESTS]]
    try:
        with collector_slowed():
            await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
    return results


async def on_a_thread(call: Callable[..., T], *args: Any) -> T:
    """The loop's own threads would not do: a call that waits for the loop would hold one that it needs."""
    return await asyncio.wrap_future(_threads(os.getpid()).submit(call, *args))


@cache
def _threads(_process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(THREADS, "ndfold-remote")


def at_once(call: Callable[[T], U], items: Iterable[T]) -> list[U]:
    """The result of a call for each item, where calls spend their time waiting for a server."""
    if len(items := list(items)) < 2:
        return list(map(call, items))
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(call, items))


def for_each(call: Callable[[T], U], items: Iterable[T], places: Iterable[Location]) -> list[U]:
    """As `at_once`, if the `places` that the calls read are remote. For local ones, threads only cost."""
    return list(map(call, items)) if any(place.is_local for place in places) else at_once(call, items)

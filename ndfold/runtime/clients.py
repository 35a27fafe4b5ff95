"""Running on a `distributed.Client`, however it was made."""

from __future__ import annotations

import asyncio
import pkgutil
import threading
import uuid
import warnings
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar

from dask.tokenize import normalize_token

from ndfold.errors import ClusterError, Message, Parameter
from ndfold.monitoring.progress import progress_bar
from ndfold.monitoring.summary import Summary
from ndfold.runtime.limiter import TaskLimiter
from ndfold.runtime.shortening import shortened
from ndfold.settings import Settings
from ndfold.sizes import size_text
from ndfold.version import __version__

STOP_SECONDS = 5  # how long an interrupted computation waits for workers, which may be unreachable
SMALLEST_WORKER = 240 * 2**20  # Dask pauses a worker at 80% of its limit, and an idle one holds 180 MiB

_SCHEDULER = "the scheduler"


class KnownCluster:
    """What has been learnt of the processes of one client's cluster, so that each is asked only once."""

    _by_client: ClassVar[weakref.WeakKeyDictionary[Any, KnownCluster]] = weakref.WeakKeyDictionary()

    def __init__(self) -> None:
        self.limits: dict[str, int] = {}  # the memory of each worker that was last seen
        self.idle: dict[str, int] = {}  # the bytes that each worker holds between tasks
        self.checked: set[str] = set()  # those that have this release of ndfold
        # By backend and worker: why it cannot run there.
        self.obstacles: dict[tuple[str, str], str | None] = {}

    @classmethod
    def of(cls, client: Any) -> KnownCluster:
        return cls._by_client.setdefault(client, cls())


class _Unhashed(dict[Any, Any]):
    """A graph whose keys are new. To name it, Dask would otherwise pickle each task several times."""


normalize_token.register(_Unhashed, lambda _: uuid.uuid4().hex)


def check_held(graph: Mapping[Any, Any], client: Any) -> None:
    """Refuse a persisted array whose pieces `client` cannot reach."""
    future: Any = next(iter(graph.values()), None)
    owner = getattr(future, "client", None)
    if owner is not None and (client is None or owner.status != "running" or future.status == "cancelled"):
        raise ClusterError(
            "The array was persisted on a cluster that has closed or restarted, or is not running this "
            "computation. Use it there, or compute or save it while that cluster is up."
        )


def workers(client: Any) -> dict[str, Any]:
    found: dict[str, Any] = client.scheduler_info(n_workers=-1).get("workers", {})
    KnownCluster.of(client).limits = {address: worker["memory_limit"] for address, worker in found.items()}
    return found


def answers(client: Any, call: tuple[Any, ...], asked: Sequence[str], on_error: str = "ignore") -> Any:
    """`client.run`, which by itself would wait half a minute for a worker that has just died."""

    async def ask(waiting: set[str]) -> Any:
        while waiting:
            running = asyncio.ensure_future(client.run(*call, workers=sorted(waiting), on_error=on_error))
            try:
                while not (await asyncio.wait([running], timeout=0.25))[0]:
                    if gone := waiting - set(await client.nthreads()):
                        waiting -= gone
                        break
                else:
                    return running.result()
            finally:
                running.cancel()  # also if the client has closed, or asyncio would log the task's error
        return {}

    return client.sync(ask, set(asked))


def check(client: Any) -> None:
    """Refuse, by name, each process that was last seen and cannot run this release of ndfold."""
    checked, limits = KnownCluster.of(client).checked, KnownCluster.of(client).limits
    for address, limit in limits.items():
        if limit and limit < SMALLEST_WORKER:
            raise ClusterError(
                f"The worker {address} has a memory_limit of {size_text(limit)}, at which Dask would "
                f"pause it for good. Give each worker at least {size_text(SMALLEST_WORKER)}."
            )
    # The question must not need ndfold at the other end.
    ask, versions = (pkgutil.resolve_name, "ndfold:__version__"), {}
    if unchecked := sorted(limits.keys() - checked):
        versions = answers(client, ask, unchecked, on_error="return")
    if _SCHEDULER not in checked:
        try:
            versions[_SCHEDULER] = client.run_on_scheduler(*ask)
        except (ImportError, AttributeError) as error:
            versions[_SCHEDULER] = error
    # A worker that cannot be reached has probably just died, and Dask will deal with that.
    problems = [
        f"{where if where == _SCHEDULER else f'the worker {where}'} "
        + (f"has ndfold {found}" if isinstance(found, str) else f"cannot import ndfold ({found})")
        for where, found in versions.items()
        if found != __version__ and not isinstance(found, OSError)
    ]
    if problems:
        more = f" and {len(problems) - 5:,} more" if len(problems) > 5 else ""
        raise ClusterError(
            f"This is ndfold {__version__}, but {', '.join(problems[:5])}{more}. "
            "Install the same release there."
        )
    checked.update(versions)


def _warn_if_overcommitted(client: Any) -> None:
    """Warn of a `memory_limit` above a worker's own. It is no error, as it bounds the client too."""
    asked = Settings.current().memory_limit
    least = min(filter(None, KnownCluster.of(client).limits.values()), default=0)
    if asked and least and asked > least:
        warnings.warn(
            Message(
                Parameter("memory_limit"),
                f" is {size_text(asked)}, but a worker has only {size_text(least)}, so a plan that "
                "uses it will stall or kill that worker. Leave it unset, or start larger workers.",
            ),
            stacklevel=1,
        )


def announce(client: Any, summary: Summary) -> None:
    """Tell the dashboard of a graph that other code may run. An asynchronous client cannot wait to do so."""
    from ndfold.monitoring import dashboard  # only now, as distributed is slow to import

    if not client.asynchronous:
        dashboard.expect(client, summary)


def run(
    client: Any,
    tasks: Mapping[Any, Any],
    keys: list[Any],
    limiter: TaskLimiter,
    summary: Summary,
    progress: bool,
    keep: bool = False,
) -> Any:
    """The values of `keys` or, to `keep` them on the workers, their finished futures."""
    from ndfold.monitoring import dashboard  # only now, as distributed is slow to import

    check(client)
    _warn_if_overcommitted(client)
    try:
        with dashboard.watching(client, summary) as fraction, progress_bar(summary.title, fraction, progress):
            # Dask holds messages back for 10 ms after the last one, such as the release of a result.
            client.scheduler_comm.next_deadline = None
            if not keep:
                tasks, keys = shortened(tasks, keys)
                return client.get(_Unhashed(tasks), keys)
            futures = client.get(_Unhashed(tasks), keys, sync=False)
            for future in futures:  # wait, so that the sources are free to change afterwards
                if (error := future.exception()) is not None:
                    raise error
            return futures
    except BaseException as error:
        stopping = threading.Thread(target=_stop, args=(client, limiter.name), daemon=True)
        stopping.start()
        stopping.join(STOP_SECONDS)
        if isinstance(error, Exception) and not stopping.is_alive() and client.status == "running":
            workers(client)
            check(client)  # a worker that joined meanwhile may be the cause
        raise


def _stop(client: Any, name: str) -> None:
    with suppress(Exception):
        client.run(_close_limiter, name, on_error="ignore")


async def _close_limiter(name: str) -> None:
    await asyncio.to_thread(TaskLimiter.named(name).close)

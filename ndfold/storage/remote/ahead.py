"""Fetching parts of remote files before they are read, so that a task rarely waits for a server."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Awaitable, Callable, Generator, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import Context, ContextVar
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

from ndfold.collector import collector_slowed
from ndfold.storage.remote.store import Reply
from ndfold.storage.remote.waiting import REQUESTS, started

LONGEST_RUN = 2**22  # in bytes, of parts that share a request
GAP = 2**9  # in bytes. Parts that are no further apart share a request.
_OVERHEAD = 2**11  # the memory that keeps track of one part, and the gap beside it
_REQUEST_BYTES = 2**15  # the memory that keeps track of one request
_REMEMBERED = 4096  # parts. One that is expected again so soon is most likely in its handle's cache.
_CONNECTIONS = 2 * REQUESTS


class Connection(Protocol):
    async def fetch(self, key: str, places: Sequence[Any]) -> Sequence[Any]:
        """What lies at each place. Only the connection knows what a key and a place mean."""


class Origin(Hashable, Protocol):
    def connect(self) -> Connection: ...


class Part(NamedTuple):
    """Bytes that a read takes from a remote file. Those with one `origin` and `key` are fetched together."""

    origin: Origin
    key: str
    place: Hashable
    nbytes: int  # or an estimate from above

    @property
    def memory(self) -> int:
        """A response arrives in pieces, which are then joined."""
        return 2 * self.nbytes + _OVERHEAD


@dataclass(eq=False)
class _Batch:
    """Parts that are fetched together, and take memory until the last of them is read."""

    window: _Window
    position: int  # the memory of all that its window started before it
    parts: list[Part] = field(default_factory=list)
    memory: int = 0
    unread: int = 0
    results: Future[Sequence[Any]] = field(init=False)


class _Window:
    """Those of a series of parts that are under way or have arrived, within `room` bytes."""

    def __init__(self, parts: Iterable[Part], room: int) -> None:
        self.room, self.batches = room, dict[_Batch, None]()
        self._parts, self._put_back = iter(parts), list[Part]()  # the next of those comes last
        self._used = self._position = 0
        self._is_full = False  # the next part did not fit, and nothing has been removed since

    def refill(self, is_wanted: Callable[[Part], bool]) -> list[_Batch]:
        """Take on more parts. It waits until there is room for many, since neighbours may share requests."""
        has_room = self.room - self._used >= min(self.room // 4, 2 * LONGEST_RUN)
        if self._is_full or not has_room or 4 * len(self.batches) > 3 * REQUESTS:
            return []
        old, filling = len(self.batches), dict[tuple[Origin, str], _Batch]()
        taken = set[Part]()
        while part := self._put_back.pop() if self._put_back else next(self._parts, None):
            if part in taken or not is_wanted(part):
                continue
            if (batch := filling.get(part[:2])) and 2 * (batch.memory + part.memory) > self.room:
                batch = None  # so that one arrives while another is read
            memory, count = part.memory + (0 if batch else _REQUEST_BYTES), len(self.batches) + (not batch)
            if self.batches and (self._used + memory > self.room or count > REQUESTS):
                self._put_back.append(part)
                if batch and count > 1 and batch is next(reversed(self.batches)):  # it can wait to be whole
                    self._put_back += reversed(batch.parts)
                    self._position -= batch.memory
                    self.remove(batch)
                self._is_full = True
                break
            if batch is None:
                batch = filling[part[:2]] = _Batch(self, self._position)
                self.batches[batch] = None
            batch.parts.append(part)
            taken.add(part)
            batch.memory += memory
            self._used, self._position = self._used + memory, self._position + memory
        return list(self.batches)[old:]

    def passed_by(self, finished: _Batch) -> Iterator[_Batch]:
        """Those that were started so long before that they will not be read, and would block the window."""
        for batch in self.batches:
            if (distance := finished.position - batch.position) <= self.room // 2:
                return
            if distance > self.room or batch.unread == len(batch.parts):
                yield batch

    def remove(self, batch: _Batch) -> None:
        self._used, self._is_full = self._used - batch.memory, False
        del self.batches[batch]


def _connected(origin: Origin) -> Connection:
    return Context().run(origin.connect)  # with no `current` one, since connecting may read too


class ReadAhead:
    """Fetches the `expected` parts in their order, holding at most `room` bytes. One thread uses it.

    What is expected only affects the speed: any part can be read at any time.
    """

    def __init__(self, expected: Iterable[Part] = (), room: int = 0) -> None:
        self._expected = _Window((part for part in expected if part.memory + _REQUEST_BYTES <= room), room)
        self._pending: dict[Part, tuple[_Batch, int]] = {}
        self._recent: OrderedDict[Part, None] = OrderedDict()
        self.connection: Callable[[Origin], Any] = lru_cache(_CONNECTIONS)(_connected)

    def read(self, parts: Sequence[Part], room: int) -> Generator[Any]:
        """Each part in turn. Those that were not expected may hold `room` more bytes, or one part's."""
        own = _Window(parts, room)
        try:
            for part in parts:
                self._start(self._expected.refill(self._is_new))
                self._start(own.refill(lambda each: each not in self._pending))
                if part not in self._pending:
                    self._start(_Window([part], 0).refill(bool))
                yield self._take(part)
        finally:
            self._drop(own.batches)

    def _is_new(self, part: Part) -> bool:
        return part not in self._recent and part not in self._pending

    def _start(self, batches: Iterable[_Batch]) -> None:
        for batch in batches:
            origin, key, *_ = batch.parts[0]
            batch.results = started(self.connection(origin).fetch(key, [part.place for part in batch.parts]))
            batch.unread = len(batch.parts)
            for n, part in enumerate(batch.parts):
                self._pending[part], self._recent[part] = (batch, n), None
        while len(self._recent) > _REMEMBERED:
            self._recent.popitem(last=False)

    def _take(self, part: Part) -> Any:
        batch, n = self._pending.pop(part)
        result, window = batch.results.result()[n], batch.window
        batch.unread -= 1
        if not batch.unread:
            self._drop([batch, *window.passed_by(batch)])
        return result

    def _drop(self, batches: Iterable[_Batch]) -> None:
        for batch in list(batches):
            batch.window.remove(batch)
            if batch.unread:
                batch.results.cancel()
                for part in batch.parts:
                    if self._pending.get(part, (None,))[0] is batch:
                        del self._pending[part]

    def close(self) -> None:
        self._drop(self._expected.batches)


_current: ContextVar[ReadAhead | None] = ContextVar("ahead", default=None)
current = _current.get  # the one that this thread's task reads through, if any


@contextmanager
def reading_ahead(expected: Iterable[Part], room: int) -> Iterator[None]:
    """Have the handles that this thread opens read through one `ReadAhead`."""
    before = _current.set(ahead := ReadAhead(expected, room))
    try:
        with collector_slowed():
            yield
    finally:
        _current.reset(before)
        ahead.close()


async def merged(
    fetch: Callable[[list[tuple[int, int]]], Awaitable[Sequence[Reply]]], spans: Sequence[tuple[int, int]]
) -> list[Reply]:
    """Some spans of a file, with one request for each run of neighbours."""
    runs: list[tuple[int, int]] = []
    run_of = {}
    for start, length in sorted(spans):
        if runs and start <= sum(runs[-1]) + GAP and start + length - runs[-1][0] <= LONGEST_RUN:
            runs[-1] = runs[-1][0], max(runs[-1][1], start + length - runs[-1][0])
        else:
            runs.append((start, length))
        run_of[start, length] = len(runs) - 1
    replies = await fetch(runs)

    def cut(start: int, length: int) -> Reply:
        (data, version), offset = replies[n := run_of[start, length]], start - runs[n][0]
        return Reply(data[offset : offset + length], version)

    return [cut(*span) for span in spans]

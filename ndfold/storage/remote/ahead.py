"""Fetching parts of remote files before they are read, so that a task rarely waits for a server."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Awaitable, Callable, Generator, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

from ndfold.storage.remote.store import Reply
from ndfold.storage.remote.waiting import REQUESTS, started

BATCH_BYTES = 2**22  # of the parts of one file that are fetched together
GAP = 2**9  # in bytes. Parts that are no further apart share a request.
_OVERHEAD = 2**11  # the memory that keeps track of one part, and the gap beside it
_REQUEST_BYTES = 2**15  # the memory that keeps track of one request
_REMEMBERED = 4096  # parts. One that is expected again so soon is most likely in its handle's cache.
_CONNECTIONS = 2 * REQUESTS


class Connection(Protocol):
    async def fetch(self, key: str, places: Sequence[Any]) -> Sequence[Any]:
        """What lies at each of some places in one file."""


class Origin(Hashable, Protocol):
    def connect(self) -> Connection: ...


class Part(NamedTuple):
    """Bytes that a read takes from a remote file. Only its `origin` knows what `key` and `place` mean."""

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
    """Parts of one file that are fetched together, and take memory until the last of them is read."""

    window: _Window
    position: int  # the memory of all that its window started before it
    parts: list[Part] = field(default_factory=list)
    memory: int = _REQUEST_BYTES
    unread: int = 0
    results: Future[Sequence[Any]] = field(init=False)


class _Window:
    """Those of a series of parts that are under way or have arrived, within `room` bytes."""

    def __init__(self, parts: Iterable[Part], room: int) -> None:
        self.parts, self.room, self.used, self.position = iter(parts), room, 0, 0
        self.next: Part | None = None
        self.batches: dict[_Batch, None] = {}

    def refill(self, is_wanted: Callable[[Part], bool]) -> list[_Batch]:
        """Take on more parts. It waits until there is room for many, since neighbours may share requests."""
        if 4 * self.used > 3 * self.room or 4 * len(self.batches) > 3 * REQUESTS:
            return []
        new, filling, taken = [], dict[tuple[Origin, str], _Batch](), set[Part]()
        while part := self.next or next(self.parts, None):
            self.next = None
            if part in taken or not is_wanted(part):
                continue
            batch = filling.get(part[:2])
            is_first = batch is None or batch.memory + part.memory > 2 * BATCH_BYTES
            memory = part.memory + is_first * _REQUEST_BYTES
            if self.used and (self.used + memory > self.room or len(self.batches) + is_first > REQUESTS):
                self.next = part
                break
            if batch is None or is_first:
                new.append(batch := _Batch(self, self.position))
                filling[part[:2]], self.batches[batch] = batch, None
            batch.parts.append(part)
            taken.add(part)
            batch.memory += part.memory
            self.used, self.position = self.used + memory, self.position + memory
        return new


class ReadAhead:
    """Fetches the `expected` parts in their order, holding at most `room` bytes. One thread uses it.

    What is expected only affects the speed: any part can be read at any time.
    """

    def __init__(self, expected: Iterable[Part] = (), room: int = 0) -> None:
        self._expected = _Window((part for part in expected if part.memory + _REQUEST_BYTES <= room), room)
        self._pending: dict[Part, tuple[_Batch, int]] = {}
        self._recent: OrderedDict[Part, None] = OrderedDict()
        self.connection: Callable[[Origin], Any] = lru_cache(_CONNECTIONS)(lambda origin: origin.connect())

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
            # Those that were started long before this one will not be read, and would block the window.
            passed = (each for each in window.batches if each.position + window.room // 2 < batch.position)
            self._drop([batch, *(each for each in passed if each.unread == len(each.parts))])
        return result

    def _drop(self, batches: Iterable[_Batch]) -> None:
        for batch in list(batches):
            batch.window.used -= batch.memory
            del batch.window.batches[batch]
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
        if runs and start <= sum(runs[-1]) + GAP:
            runs[-1] = runs[-1][0], max(runs[-1][1], start + length - runs[-1][0])
        else:
            runs.append((start, length))
        run_of[start, length] = len(runs) - 1
    replies = await fetch(runs)

    def cut(start: int, length: int) -> Reply:
        (data, version), offset = replies[n := run_of[start, length]], start - runs[n][0]
        return Reply(data[offset : offset + length], version)

    return [cut(*span) for span in spans]

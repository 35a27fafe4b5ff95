"""A web server. Requests use fsspec's session directly, because fsspec drops the headers of a response."""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import Any, TypeVar

from ndfold.storage import failures
from ndfold.storage.remote.bodies import body_of
from ndfold.storage.remote.store import Pages, Reply, Span, Store, range_header
from ndfold.storage.remote.waiting import finished, gathered
from ndfold.storage.versions import SECOND, Version, nanoseconds

T = TypeVar("T")

STALL_SECONDS = 60  # without a byte, after which a request has timed out

_CONTENT_RANGE = re.compile(r"bytes (?:(\d+)-(\d+)|\*)/(\d+)?")
_PARTIAL, _PAST_THE_END = 206, 416
_NEW_CONNECTIONS = 4
_ACCEPTED_SECONDS = 0.01  # after which a server has most likely taken a connection off its queue


class HttpStore(Store):
    """A store whose responses are HTTP, and so give a file's version and the time at the server."""

    _date: int | None = None

    async def _get(self, path: str, span: Span) -> Reply:
        raise NotImplementedError

    async def _head(self, path: str) -> Version:
        raise NotImplementedError

    async def _with_retries(self, request: Callable[[], Awaitable[T]]) -> T:
        with self.location.reporting():
            for attempt in range(1, failures.ATTEMPTS):
                try:
                    return await request()
                except Exception as error:
                    await asyncio.sleep(self._pause_after(error, attempt))
            return await request()

    async def look(self, path: str) -> Version:
        return await self._with_retries(partial(self._head, path))

    async def fetch(self, path: str, spans: Sequence[Span]) -> list[Reply]:
        return await gathered(lambda span: self._with_retries(partial(self._get, path, span)), spans)

    def _stat(self, path: str) -> Version:
        return finished(self._head(path))

    def read(self, path: str, spans: Sequence[Span]) -> list[Reply]:
        return finished(self.fetch(path, spans))

    def now(self) -> int | None:
        return self._date

    def _note_date(self, headers: Mapping[str, str]) -> None:
        if not (date := nanoseconds(headers.get("date", ""))):
            return
        # Some proxies repeat the date of the response that they stored, and others give their own.
        age = int(text) * SECOND if (text := headers.get("age", "")).isdecimal() else 0
        date = min(date, date + age, key=lambda each: abs(each - time.time_ns()))
        self._date = max(date, self._date or 0)

    def _version(self, headers: Mapping[str, str]) -> Version:
        """The version that a response gives. The names of its `headers` must be found in lower case."""
        self._note_date(headers)
        size = None
        if part := _CONTENT_RANGE.match(headers.get("content-range", "")):
            size = part[3]
        elif headers.get("content-encoding", "identity") == "identity":
            size = headers.get("content-length")
        return Version.reported(size, headers.get("last-modified", ""), headers.get("etag", ""))

    async def _reply(self, response: Any, span: Span) -> Reply:
        """What aiohttp's response to a GET brings, which must be what was asked for."""
        part = _CONTENT_RANGE.match(response.headers.get("content-range", ""))
        if span and not (part and part[1]):
            return Reply(await _part_of_whole(response, span))
        if span and part and not _begins_with(part, span):
            raise OSError("the server sent another range than the one that was asked for.")
        data = await body_of(response)
        # Some servers repeat the range that was asked for, even if it goes past the end of the file.
        if part and part[1] and part[3] and len(data) < min(int(part[2]) + 1, int(part[3])) - int(part[1]):
            raise failures.CutShortError("the response was cut short")
        version = self._version(response.headers)
        return Reply(data, version if version.shows_changes else None)


def _begins_with(part: re.Match[str], span: tuple[int, int]) -> bool:
    if span[0] >= 0:
        return int(part[1]) == span[0]
    return int(part[1]) == max(int(part[3] or int(part[2]) + 1) + span[0], 0)


async def _part_of_whole(response: Any, span: tuple[int, int]) -> bytes:
    """A span, from a response that names no range. A long file is not read far past the span's length."""
    (start, length), data = span, b""
    while len(data) <= length and (more := await response.content.read(length + 1)):
        data += more
    if len(data) > length:
        raise OSError("the server does not support ranged reads. Download the file first.")
    return data if response.status == _PARTIAL else data[start:]


class _Pace:
    """Spaces out the requests to a server that needs a new connection for each, as HTTP/1.0 does.

    Python's own server stalls for a second if over five connections wait to be accepted.
    """

    def __init__(self) -> None:
        self.is_needed, self._turns = True, asyncio.Semaphore(_NEW_CONNECTIONS)

    async def sent(self, request: Callable[[], Awaitable[Any]]) -> Any:
        if not self.is_needed:
            return await request()
        async with self._turns:
            response = asyncio.ensure_future(request())
            try:
                await asyncio.wait([response], timeout=_ACCEPTED_SECONDS if self.is_needed else 0)
            except asyncio.CancelledError:
                response.cancel()
                raise
        return await response


@lru_cache(maxsize=64)
def _pace(_loop: object, _server: str) -> _Pace:
    return _Pace()


class Web(HttpStore):
    _present: str | None = None  # a URL that a read has found
    _answers_head: bool | asyncio.Future[bool] = False

    @cached_property
    def _options(self) -> dict[str, Any]:
        import aiohttp  # which only a URL of the web needs

        options = {"allow_redirects": True, **self.filesystem.kwargs}
        # A compressed response would have another size, and often another ETag.
        options["headers"] = {**options.get("headers", {}), "Accept-Encoding": "identity"}
        if "timeout" not in self.filesystem.client_kwargs:
            stall = aiohttp.ClientTimeout(sock_connect=STALL_SECONDS, sock_read=STALL_SECONDS)
            options.setdefault("timeout", stall)
        return options

    async def _response(self, method: str, url: str, span: Span) -> Any:
        """aiohttp's response, which the caller closes."""
        options = self._options
        if span:
            options = options | {"headers": options["headers"] | {"Range": range_header(span)}}
        session = await self.filesystem.set_session()
        pace = _pace(asyncio.get_running_loop(), url.split("/", 3)[2])
        response = await pace.sent(
            partial(getattr(session, method), self.filesystem.encode_url(url), **options)
        )
        pace.is_needed = response.version < (1, 1)
        if response.status != _PAST_THE_END:
            response.raise_for_status()
        return response

    async def _described(self, method: str, url: str) -> Version:
        async with await self._response(method, url, None) as response:
            return self._version(response.headers)

    async def _head(self, path: str) -> Version:
        try:
            version = await self._described("head", path)
            self._answers_head = True
            if version.size >= 0 or version.tag:
                return version
        except Exception as error:
            # Some servers answer 500 to a method that they lack.
            if (failures.is_transient(error) and failures.status_of(error) != 500) or await self._has_head():
                raise
        return await self._described("get", path)  # a signed URL allows only this method

    async def _has_head(self) -> bool:
        """Whether the server is known to answer HEAD, so that an absent file takes only one request."""
        if self._answers_head is False and self._present:
            self._answers_head = asyncio.ensure_future(self._is_answered(self._present))
        known = self._answers_head
        return known if isinstance(known, bool) else await asyncio.shield(known)

    async def _is_answered(self, url: str) -> bool:
        with suppress(Exception):
            await self._described("head", url)
            return True
        return False

    async def _get(self, path: str, span: Span) -> Reply:
        async with await self._response("get", path, span) as response:
            if response.status == _PAST_THE_END:
                return Reply(b"")
            self._present = path
            return await self._reply(response, span)

    def download(self, path: str, target: str) -> None:
        self.retried(lambda: finished(self._save(path, target)))

    async def _save(self, url: str, target: str) -> None:
        async with await self._response("get", url, None) as response:
            with open(target, "wb") as file:
                async for data in response.content.iter_chunked(2**20):
                    file.write(data)

    def listing(self, path: str, cuts: Sequence[str] | None) -> list[Pages]:
        """An index page, if there is one, gives no versions."""
        return []

    def is_unsettled(self, version: Version) -> bool:
        if version.tag in ("", f"{version.modified // SECOND:x}-{version.size:x}"):  # as nginx makes them
            return super().is_unsettled(version._replace(tag=""))
        return self._is_recent(version)  # other servers make their ETags of the date in other ways

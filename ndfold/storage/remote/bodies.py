"""Receiving the body of aiohttp's response.

aiohttp copies a body twice and hands it over in pieces, which takes three times as long as to receive it.
So the rest of a long body goes from the connection straight to its place.
"""

from __future__ import annotations

import asyncio
from typing import Any

import numpy as np

from ndfold.storage.failures import CutShortError
from ndfold.storage.remote.store import Data

_LONG_BODY = 2**19  # in bytes. A shorter one arrives in a piece or two.


async def body_of(response: Any) -> Data:
    if (response.content_length or 0) < _LONG_BODY or "content-encoding" in response.headers:
        return bytes(await response.read())
    left = body = np.empty(response.content_length, np.uint8).data
    while piece := response.content.read_nowait():
        left[: len(piece)], left = piece, left[len(piece) :]
    if left and response.connection and (transport := response.connection.transport):
        transport.set_protocol(receiver := _Receiver(transport, response.content, left))
        await response.content.read()  # which raises if the connection stalls or breaks
        left = receiver.left
    if left:
        raise CutShortError("the response was cut short")
    return body


class _Receiver(asyncio.BufferedProtocol):
    """Stands in for aiohttp's protocol until `left` is full, and leaves timeouts and errors to it."""

    def __init__(self, transport: asyncio.Transport, content: Any, left: memoryview) -> None:
        self._transport, self._content, self.left = transport, content, left
        self._aiohttp: Any = transport.get_protocol()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self.left

    def buffer_updated(self, nbytes: int) -> None:
        self.left = self.left[nbytes:]
        if self.left:
            self._aiohttp.data_received(b"\0")  # a sign of life, in the place of those bytes
        else:
            self._transport.set_protocol(self._aiohttp)
            self._content.feed_eof()

    def connection_lost(self, exc: Exception | None) -> None:
        self._aiohttp.connection_lost(exc)

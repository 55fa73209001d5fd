"""Reads request bodies within a limit for each, and a limit for all that are arriving at once."""

import asyncio
import zlib
from collections.abc import AsyncIterator

from starlette.types import Receive

from abreast_server.replies import Refusal

Headers = dict[bytes, bytes]

STALL_SECONDS = 60
_WINDOW_BITS = {b"gzip": 16 + zlib.MAX_WBITS, b"deflate": zlib.MAX_WBITS}


async def pieces_of(receive: Receive, headers: Headers, limit: int) -> AsyncIterator[bytes]:
    if int(headers.get(b"content-length", 0)) > limit:
        raise _too_large(limit)
    size, more = 0, True
    while more:
        try:
            async with asyncio.timeout(STALL_SECONDS):
                message = await receive()
        except TimeoutError:
            raise Refusal("bad_request", f"the body stalled for {STALL_SECONDS} s") from None
        if message["type"] != "http.request":
            raise Refusal("bad_request", "the body stopped before its end")
        piece, more = message.get("body", b""), message.get("more_body", False)
        if (size := size + len(piece)) > limit:
            raise _too_large(limit)
        yield piece


class BodyReader:
    def __init__(self, limit: int, most_bytes: int) -> None:
        self._limit, self._most_bytes = limit, max(most_bytes, limit)
        self._arriving = 0
        self._inflating = asyncio.Lock()  # one at a time, since each may grow to the limit

    async def read(self, receive: Receive, headers: Headers) -> bytes:
        encoding = headers.get(b"content-encoding", b"identity").lower()
        if encoding != b"identity" and encoding not in _WINDOW_BITS:
            raise Refusal("bad_request", "Content-Encoding must be gzip, deflate or identity")
        body = bytearray()
        try:
            async for piece in pieces_of(receive, headers, self._limit):
                if self._arriving + len(piece) > self._most_bytes:
                    raise Refusal("overloaded", "too many bytes are arriving at once: try again shortly")
                body += piece
                self._arriving += len(piece)
            if encoding == b"identity":
                return bytes(body)
            async with self._inflating:
                return await asyncio.to_thread(self._inflate, body, _WINDOW_BITS[encoding])
        finally:
            self._arriving -= len(body)

    def _inflate(self, body: bytearray, window_bits: int) -> bytes:
        inflater = zlib.decompressobj(window_bits)
        try:
            inflated = inflater.decompress(body, self._limit + 1)
        except zlib.error as error:
            raise Refusal("bad_request", f"the body cannot be decompressed: {error}") from None
        if len(inflated) > self._limit:
            raise _too_large(self._limit, " once decompressed")
        if not inflater.eof or inflater.unused_data:
            raise Refusal("bad_request", "the body is not one whole compressed stream")
        return inflated


def _too_large(limit: int, when: str = "") -> Refusal:
    return Refusal("too_large", f"the body passes the limit of {limit} bytes{when}")

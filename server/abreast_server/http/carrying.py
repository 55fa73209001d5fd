"""A request that carries its program's blobs ahead of its examples, so that one replica gets them all."""

from collections.abc import Awaitable, Callable

from starlette.types import Message, Receive

from abreast.wire import BLOB_HEAD
from abreast_server.http.bodies import Headers
from abreast_server.replies import Refusal

HEADER = b"abreast-blobs"

Upload = Callable[[str, Headers, Receive], Awaitable[object]]


async def unload(headers: Headers, receive: Receive, upload: Upload) -> tuple[Headers, Receive]:
    """Hands each blob to `upload` as a request of its own, and returns the request that is left."""
    count, length = headers[HEADER], headers.get(b"content-length", b"")
    if not (count.isdigit() and len(count) < 10 and length.isdigit()) or b"content-encoding" in headers:
        raise Refusal("bad_request", "Abreast-Blobs takes a count, a Content-Length and no compression")
    body = _Body(receive, int(length))
    for _ in range(int(count)):
        digest, size = BLOB_HEAD.unpack(await body.read(BLOB_HEAD.size))
        await upload(digest.hex(), {b"content-length": b"%d" % size}, body.section(size))
    return headers | {b"content-length": b"%d" % body.left}, body.section(body.left)


class _Body:
    def __init__(self, receive: Receive, length: int) -> None:
        self._receive, self.left = receive, length
        self._arrived = memoryview(b"")

    def section(self, size: int) -> Receive:
        """The next `size` bytes, as if they were a whole body."""
        if size > self.left:
            raise Refusal("bad_request", "the body is shorter than the blobs that it announces")
        end, more = self.left - size, True

        async def receive() -> Message:
            nonlocal more
            if not more:
                return await self._receive()  # which tells of a caller who leaves
            if not self._arrived and self.left > end:
                if (message := await self._receive())["type"] != "http.request":
                    return message
                self._arrived = memoryview(message.get("body", b""))
            piece, self._arrived = self._arrived[: self.left - end], self._arrived[self.left - end :]
            self.left -= len(piece)
            more = self.left > end
            return {"type": "http.request", "body": bytes(piece), "more_body": more}

        return receive

    async def read(self, size: int) -> bytes:
        receive, data = self.section(size), b""
        while len(data) < size:
            if (message := await receive())["type"] != "http.request":
                raise Refusal("bad_request", "the body stopped before its end")
            data += message["body"]
        return data

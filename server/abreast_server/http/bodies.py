"""Reads request bodies within a limit for each, and a limit for all that are arriving at once."""

import asyncio

from starlette.types import Receive

from abreast_server.replies import Refusal

_STALL_SECONDS = 60


class BodyReader:
    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._arriving = 0

    async def read(self, receive: Receive, headers: dict[bytes, bytes], limit: int) -> bytes:
        if int(headers.get(b"content-length", 0)) > limit:
            raise _too_large(limit)
        if headers.get(b"content-encoding", b"identity") != b"identity":
            raise Refusal("bad_request", "this route takes no compressed body")
        pieces: list[bytes] = []
        size = 0
        try:
            message = await receive()
            while message["type"] == "http.request":
                pieces.append(message.get("body", b""))
                size += len(pieces[-1])
                self._arriving += len(pieces[-1])
                if size > limit:
                    raise _too_large(limit)
                if not message.get("more_body"):
                    return b"".join(pieces)
                if self._arriving > max(self._most_bytes, limit):
                    raise Refusal("overloaded", "too many bytes are arriving at once: try again shortly")
                async with asyncio.timeout(_STALL_SECONDS):
                    message = await receive()
        except TimeoutError:
            pass
        finally:
            self._arriving -= size
        raise Refusal("bad_request", "the body stopped before its end")


def _too_large(limit: int) -> Refusal:
    return Refusal("too_large", f"the body passes the limit of {limit} bytes")

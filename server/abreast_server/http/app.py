"""The ASGI app. Routes that carry examples are answered here: FastAPI's stack would double their cost."""

import asyncio
import math
import re

from starlette.types import Receive, Scope, Send

from abreast.wire import MEDIA_TYPE
from abreast_server.front import Front
from abreast_server.http.access import Access
from abreast_server.http.api import PUBLIC_PATHS, build_api
from abreast_server.http.bodies import BodyReader
from abreast_server.replies import Refusal, Reply, error_reply
from abreast_server.scheduler import Ticket
from abreast_server.workers.pool import StartError

_METHODS = {"/v1/functions": "POST", "/v1/batches": "POST", "/v1/programs": "POST", "/v1/blobs": "PUT"}
_DIGEST = re.compile("[0-9a-f]{64}")
_JSON = (b"content-type", b"application/json")
_BINARY = (b"content-type", MEDIA_TYPE.encode())
_EXTRA_HEADERS = {
    401: (b"www-authenticate", b"Bearer"),
    429: (b"retry-after", b"1"),
    503: (b"retry-after", b"1"),
}


class HttpApp:
    def __init__(self, front: Front) -> None:
        self.front = front
        self._access = Access(front.settings)
        self._bodies = BodyReader(front.settings.queue_bytes)
        self._api = build_api(front, self._access)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._api(scope, receive, send)
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        route, _, name = path.rpartition("/")
        headers = dict(scope["headers"])
        try:
            self._access.check(headers, (scope.get("server") or ("",))[0], path in PUBLIC_PATHS)
            if (method := _METHODS.get(route)) is None:
                return await self._api(scope, receive, send)
            if scope["method"] != method:
                raise Refusal("method_not_allowed", f"this route takes {method}")
            if route == "/v1/blobs":
                reply = await self._upload(name, headers, receive)
            else:
                reply = await self._run(route, name, headers, receive)
        except Refusal as refusal:
            reply = refusal.reply()
        fields = [_BINARY if reply.binary else _JSON, (b"content-length", b"%d" % len(reply.body))]
        if reply.status in _EXTRA_HEADERS:
            fields.append(_EXTRA_HEADERS[reply.status])
        await send({"type": "http.response.start", "status": reply.status, "headers": fields})
        return await send({"type": "http.response.body", "body": reply.body})

    async def _run(self, route: str, target: str, headers: dict[bytes, bytes], receive: Receive) -> Reply:
        front, program = self.front, route == "/v1/programs"
        if route != "/v1/functions":
            codec = "binary"
        else:
            codec = "json" if headers.get(b"content-type", b"").startswith(_JSON[1]) else "untyped"
        if program:
            _check_digest(target)
        elif not front.functions:
            await self._wait_for_start()
        loop = asyncio.get_running_loop()
        reply: asyncio.Future[Reply] = loop.create_future()
        ticket = Ticket(codec, await self._bodies.read(receive, headers, front.settings.body_bytes), reply)
        if (timeout := headers.get(b"abreast-timeout")) is None:
            front.admit(target, ticket, program=program)
            return await reply
        seconds = _seconds(timeout)
        front.admit(target, ticket, program=program)
        timer = loop.call_later(
            seconds, ticket.answer, error_reply("deadline", f"no result in {seconds:g} s")
        )
        try:
            return await reply
        finally:
            timer.cancel()

    async def _upload(self, digest: str, headers: dict[bytes, bytes], receive: Receive) -> Reply:
        self.front.require_programs()
        _check_digest(digest)
        limit = min(self.front.settings.blob_bytes, self.front.settings.cache_bytes)
        await self.front.blobs.put(digest, await self._bodies.read(receive, headers, limit))
        return Reply(b"{}")

    async def _wait_for_start(self) -> None:
        try:
            await self.front.started()
        except StartError:
            raise Refusal("unavailable", "the server has not started: see its log") from None


def _check_digest(digest: str) -> None:
    if not _DIGEST.fullmatch(digest):
        raise Refusal("bad_request", "a digest is a SHA-256, as 64 lower-case hex digits")


def _seconds(header: bytes) -> float:
    try:
        seconds = float(header)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise Refusal("bad_request", "Abreast-Timeout must be a positive number of seconds")
    return seconds

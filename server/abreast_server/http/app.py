"""The ASGI app. Routes that carry examples are answered here: FastAPI's stack would double their cost."""

import asyncio
import contextlib

import msgspec
from starlette.types import Receive, Scope, Send

from abreast.wire import MEDIA_TYPE
from abreast_server.front import Front
from abreast_server.http import carrying
from abreast_server.http.access import Access
from abreast_server.http.api import PUBLIC_PATHS, build_api
from abreast_server.http.bodies import Headers, pieces_of
from abreast_server.http.calls import Calls, checked_digest, route_for
from abreast_server.http.status import status_page
from abreast_server.replies import SHUTTING_DOWN, Refusal, Reply

_STATUS_FIELDS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}


def fields_of(status: int, binary: bool, extra: dict[str, str] | None = None) -> list[tuple[bytes, bytes]]:
    """A reply's headers, but for its length."""
    fields = {"content-type": MEDIA_TYPE if binary else "application/json"}
    fields |= _STATUS_FIELDS.get(status, {}) | (extra or {})
    return [(name.encode(), value.encode()) for name, value in fields.items()]


class HttpApp:
    def __init__(self, front: Front) -> None:
        self.front = front
        self.access = Access(front.settings)
        self._calls = Calls(front)
        self._api = build_api(front, self.access)
        self._api.state.calls = self._calls

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._api(scope, receive, send)
        path, headers = _path(scope), dict(scope["headers"])
        try:
            self.access.check(headers, (scope.get("server") or ("",))[0], path in PUBLIC_PATHS)
            reply = await self._answer(scope["method"], path, headers, receive)
        except Refusal as refusal:
            reply = _refused(refusal, path)
        if reply is None:
            return await self._api(scope, receive, send)
        return await _send(reply, send)

    async def _answer(self, method: str, path: str, headers: Headers, receive: Receive) -> Reply | None:
        if route := route_for(path, headers):
            _require(method, "POST")
            if route.program and carrying.HEADER in headers:
                headers, receive = await carrying.unload(headers, receive, self._upload)
            body = await self._calls.read(headers, receive)
            return await self._calls.run(route.target, route.codec, body, headers, receive, route.program)
        if path.startswith("/v1/blobs/"):
            _require(method, "PUT")
            return await self._upload(path.removeprefix("/v1/blobs/"), headers, receive)
        if path == "/metrics":
            await self.front.gather_metrics()
        if path == "/":
            _require(method, "GET", "HEAD")
            return status_page()
        return None

    async def _upload(self, digest: str, headers: Headers, receive: Receive) -> Reply:
        self.front.require_programs()
        if headers.get(b"content-encoding", b"identity") != b"identity":
            raise Refusal("bad_request", "this route takes no compressed body")
        limit = min(self.front.settings.blob_bytes, self.front.settings.cache_bytes)
        await self.front.blobs.put(checked_digest(digest), pieces_of(receive, headers, limit))
        return Reply(b"{}")


class UnmountedApp(HttpApp):
    """For the uvicorn of `abreast serve`, which cancels a request only when the drain has run out."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        except asyncio.CancelledError:
            with contextlib.suppress(RuntimeError):  # its reply has begun
                await _send(_refused(SHUTTING_DOWN, _path(scope)), send)


def _path(scope: Scope) -> str:
    return str(scope["path"].removeprefix(scope.get("root_path", "")))


def _refused(refusal: Refusal, path: str) -> Reply:
    reply = refusal.reply()
    if path.startswith("/v2"):
        reply.body = msgspec.json.encode({"error": str(refusal)})
    return reply


async def _send(reply: Reply, send: Send) -> None:
    fields = fields_of(reply.status, reply.binary, reply.headers)
    fields.append((b"content-length", b"%d" % len(reply.body)))
    await send({"type": "http.response.start", "status": reply.status, "headers": fields})
    await send({"type": "http.response.body", "body": reply.body})


def _require(method: str, *allowed: str) -> None:
    if method not in allowed:
        raise Refusal("method_not_allowed", f"this route takes {allowed[0]}")

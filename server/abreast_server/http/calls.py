"""From a request that carries examples to its reply."""

import asyncio
import math
import re
from typing import Any, NamedTuple

from starlette.types import Receive

from abreast_server.front import Front
from abreast_server.http.bodies import BodyReader, Headers
from abreast_server.replies import Refusal, Reply
from abreast_server.scheduler import Ticket
from abreast_server.workers.pool import StartError

_DIGEST = re.compile("[0-9a-f]{64}")
_WATCH_AFTER_SECONDS = 0.02  # watching for a disconnect takes a task, which a quick call is better without


class Route(NamedTuple):
    target: str
    codec: str
    program: bool


def route_for(path: str, headers: Headers) -> Route | None:
    """None unless the path is one that examples are posted to."""
    folder, _, name = path.rpartition("/")
    if folder == "/v1/functions":
        kind = headers.get(b"content-type", b"").lower()
        if kind.startswith(b"multipart/"):  # a function of bytes would be given the envelope
            raise Refusal("bad_request", "send a file as the whole body, as curl --data-binary @FILE does")
        return Route(name, "json" if kind.startswith(b"application/json") else "untyped", False)
    if folder == "/v1/programs":
        return Route(checked_digest(name), "binary", True)
    return Route(name, "binary", False) if folder == "/v1/batches" else None


def checked_digest(digest: str) -> str:
    if not _DIGEST.fullmatch(digest):
        raise Refusal("bad_request", "a digest is a SHA-256, as 64 lower-case hex digits")
    return digest


def timeout_of(headers: Headers) -> float | None:
    if (header := headers.get(b"abreast-timeout")) is None:
        return None
    try:
        seconds = float(header)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise Refusal("bad_request", "Abreast-Timeout must be a positive number of seconds")
    return seconds


class Calls:
    """For any ASGI route. Both methods raise Refusal."""

    def __init__(self, front: Front) -> None:
        self._front = front
        self._bodies = BodyReader(front.settings.body_bytes, front.settings.queue_bytes)

    async def read(self, headers: Headers, receive: Receive) -> bytes:
        return await self._bodies.read(receive, headers)

    async def run(
        self, target: str, codec: str, body: bytes, headers: Headers, receive: Receive, program: bool = False
    ) -> Reply:
        """The body must have been read to its end."""
        front, loop = self._front, asyncio.get_running_loop()
        seconds = timeout_of(headers)
        future: asyncio.Future[Reply] = loop.create_future()
        ticket = Ticket(codec, body, future)
        pending: list[asyncio.TimerHandle | asyncio.Task[None]] = []

        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                await asyncio.sleep(_WATCH_AFTER_SECONDS)
            ticket.answer(Refusal("bad_request", "the caller has left").reply())

        try:
            if seconds:
                pending.append(front.expire(target, ticket, seconds))
            pending.append(
                loop.call_later(_WATCH_AFTER_SECONDS, lambda: pending.append(loop.create_task(watch())))
            )
            if not (program or front.functions):
                pending.append(starting := loop.create_task(self._started(ticket)))
                either: list[asyncio.Future[Any]] = [starting, future]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not future.done():
                front.admit(target, ticket, program)
            reply = await future
        finally:
            future.cancel()
            for each in pending:
                each.cancel()
        fields = {**(reply.headers or {}), "x-request-id": f"{ticket.id:016x}"}
        return Reply(reply.body, reply.status, reply.binary, fields)

    async def _started(self, ticket: Ticket) -> None:
        try:
            await self._front.started()
        except StartError:
            ticket.answer(Refusal("unavailable", "the server has not started: see its log").reply())

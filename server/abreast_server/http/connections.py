"""uvicorn's HTTP connection, with a shortcut that takes a plain call straight to the queue.

A task and an ASGI exchange cost more than a small model's example does. Every other request goes to uvicorn's
parser and the ASGI app, and so does every refusal of a head.
"""

import asyncio
import functools
from typing import Any

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from abreast_server.http.app import HttpApp, fields_of
from abreast_server.http.heads import LONGEST_HEAD, Head, Heads
from abreast_server.replies import Refusal, Reply, error_reply
from abreast_server.scheduler import Ticket, next_request_id
from abreast_server.workers.messages import Pieces

MOST_HEADER_BYTES = 64 << 10
_MOST_RESERVED = 128 << 20  # for bodies that are arriving by the shortcut; past it they go the long way
_LONGEST_JOINED = 64 << 10  # a longer reply is not worth copying to save a write
_SHORTEST_PIECE = 16 << 10  # on average, of a body that is queued unjoined


class Shortcut:
    """What one server's connections share."""

    def __init__(self, app: HttpApp, listening_on: str) -> None:
        self.front = app.front
        self.heads = Heads(app, listening_on)
        self.reserved = 0

    def protocol(self) -> type[asyncio.Protocol]:
        return type("Connection", (Connection,), {"_shortcut": self})


class Connection(HttpToolsProtocol):
    _shortcut: Shortcut

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._head: Head | None = None  # of a call whose body is arriving
        self._pieces: list[bytes] = []
        self._lacking = 0
        self._call: _Call | None = None
        self._ahead = b""  # sent before the reply to that call, or before it could be written
        self._parsing = False  # whether uvicorn is inside a request
        self._header_bytes: int | None = None  # while it is inside a head
        self._active = self._closing = False
        self._unsent = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watchdog = self.loop.call_later(self.timeout_keep_alive, self._close_if_idle)

    def connection_lost(self, exc: Exception | None) -> None:
        self._watchdog.cancel()
        if self._head:
            self._shortcut.reserved -= self._head.length
        if self._call:
            self._call.leave()
        self._head, self._call, self._pieces = None, None, []
        super().connection_lost(exc)

    def shutdown(self) -> None:
        if self._call or self._head:
            self._closing = True
        else:
            super().shutdown()

    def data_received(self, data: bytes) -> None:
        self._active = True
        if head := self._head:
            return self._add_piece(head, data)
        if self._call or self._ahead:
            return self._hold(data)
        if self._parsing or (self.cycle is not None and not self.cycle.response_complete):
            return self._parse(data)
        if self.flow.write_paused:  # a caller who reads no replies gets no more made
            return self._hold(data)
        end = data.find(b"\r\n\r\n", 0, LONGEST_HEAD)
        if end < 0 or not (head := self._shortcut.heads[data[:end]]):
            return self._parse(data)
        if self.timeout_keep_alive_task is not None:
            self._unset_keepalive_if_required()
        if len(data) - end - 4 == head.length:
            return self._admit(head, data[end + 4 :])
        if self._shortcut.reserved + head.length > _MOST_RESERVED:
            return self._parse(data)
        self._shortcut.reserved += head.length
        self._head, self._lacking = head, head.length
        return self._add_piece(head, data[end + 4 :])

    def reply(self, reply: Reply, request_id: int) -> None:
        self._call, self._active = None, True
        transport, body = self.transport, reply.body
        if transport.is_closing():
            return
        dated = self.server_state.default_headers  # empty until uvicorn's first tick
        head = _head_template(reply.status, reply.binary, self._closing) % (
            b"%s: %s\r\n" % dated[0] if dated else b"",
            request_id,
            len(body),
        )
        if len(body) <= _LONGEST_JOINED:
            transport.write(head + body)
        else:
            transport.writelines((head, body))
        if self._closing:
            transport.close()
        elif self._ahead:
            self.loop.call_soon(self._release)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._ahead:
            self.loop.call_soon(self._release)

    def on_message_begin(self) -> None:
        self._parsing, self._header_bytes = True, 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        super().on_headers_complete()

    def on_response_complete(self) -> None:
        self._active = True
        super().on_response_complete()

    def on_message_complete(self) -> None:
        self._parsing = False
        super().on_message_complete()

    def _parse(self, data: bytes) -> None:
        inside = self._header_bytes is not None
        super().data_received(data)
        if inside and self._header_bytes is not None:
            self._header_bytes += len(data)
            if self._header_bytes > MOST_HEADER_BYTES:
                self._closing = True
                self.reply(error_reply("too_large", "the headers are too long"), next_request_id())

    def _add_piece(self, head: Head, data: bytes) -> None:
        self._pieces.append(data[: self._lacking])
        if len(data) < self._lacking:
            self._lacking -= len(data)
            return
        body, self._head, self._pieces = Pieces(self._pieces, head.length), None, []
        self._shortcut.reserved -= head.length
        if len(data) > self._lacking:
            self._hold(data[self._lacking :])
        self._admit(head, body if len(body) > _SHORTEST_PIECE * len(body.pieces) else bytes(body))

    def _admit(self, head: Head, body: bytes | Pieces) -> None:
        call = self._call = _Call(self)
        ticket, front = Ticket(head.codec, body, call, call.id), self._shortcut.front
        if head.seconds:
            call.deadline = front.expire(head.target, ticket, head.seconds)
        try:
            front.admit(head.target, ticket, head.program)
        except Refusal as refusal:
            call.set_result(refusal.reply())

    def _hold(self, data: bytes) -> None:
        self._ahead += data
        self.flow.pause_reading()

    def _release(self) -> None:
        if self._ahead and not (self._call or self.flow.write_paused or self.transport.is_closing()):
            data, self._ahead = self._ahead, b""
            self.flow.resume_reading()
            self.data_received(data)

    def _close_if_idle(self) -> None:
        """uvicorn's own timer covers only the pause after a reply of its own."""
        unsent = self.transport.get_write_buffer_size()
        answering = self._call or (self.cycle is not None and not self.cycle.response_complete)
        if self._active or unsent != self._unsent or (answering and not unsent):
            self._active, self._unsent = False, unsent
            self._watchdog = self.loop.call_later(self.timeout_keep_alive, self._close_if_idle)
        else:
            self.transport.abort()


class _Call:
    """One per request, so that a late result can never be taken for the next request's."""

    __slots__ = ("connection", "deadline", "id")

    def __init__(self, connection: Connection) -> None:
        self.connection: Connection | None = connection
        self.deadline: asyncio.TimerHandle | None = None
        self.id = next_request_id()

    def done(self) -> bool:
        return self.connection is None

    def set_result(self, reply: Reply) -> None:
        if connection := self.connection:
            self.leave()
            connection.reply(reply, self.id)

    def leave(self) -> None:
        self.connection = None
        if self.deadline:
            self.deadline.cancel()
            self.deadline = None


@functools.cache
def _head_template(status: int, binary: bool, closing: bool) -> bytes:
    fields = fields_of(status, binary, {"connection": "close"} if closing else None)
    lines = b"".join(b"%s: %s\r\n" % field for field in fields)
    return STATUS_LINE[status] + lines + b"%sx-request-id: %016x\r\ncontent-length: %d\r\n\r\n"

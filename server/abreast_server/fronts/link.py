"""One end of the connection between a supervisor and a front."""

import asyncio
import socket
from collections.abc import Callable
from typing import Any, cast

import msgspec

from abreast_server.fronts.messages import Message
from abreast_server.workers.messages import LENGTH, frame


class Link(asyncio.Protocol):
    """`parcels` is a second socket, for descriptors. Each goes ahead of the message that speaks of it."""

    def __init__(self, kinds: Any, receive: Callable[["Link", Any], None], parcels: socket.socket) -> None:
        self.parcels = parcels
        self.closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._decode, self._receive = msgspec.msgpack.Decoder(kinds).decode, receive
        self._received = bytearray()

    async def open(self, connection: socket.socket) -> None:
        await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=connection)

    def send(self, message: Message) -> None:
        if not self._transport.is_closing():
            self._transport.write(frame(message))

    def close(self) -> None:
        """Once all that was sent has left."""
        self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        received = self._received
        received += data
        while len(received) >= LENGTH.size:
            if len(received) < (end := LENGTH.size + LENGTH.unpack_from(received)[0]):
                break
            message = self._decode(received[LENGTH.size : end])
            del received[:end]
            self._receive(self, message)

    def connection_lost(self, exc: Exception | None) -> None:
        self.parcels.close()
        self.closed.set_result(None)

"""The entry point of one front among several."""

import asyncio
import contextlib
import gc
import json
import os
import socket
import sys
from collections import deque
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import msgspec
import uvloop

from abreast_server.announcing import log_to_stderr
from abreast_server.front import Front
from abreast_server.fronts import messages
from abreast_server.fronts.borrowing import Borrower
from abreast_server.fronts.link import Link
from abreast_server.http.listening import http_server
from abreast_server.metrics import Totals
from abreast_server.settings import Settings
from abreast_server.workers.messages import LENGTH, AppSource
from abreast_server.workers.placing import connected
from abreast_server.workers.pool import StartError


class _Questions:
    """Of one kind, which the supervisor answers in order."""

    def __init__(self, link: Link, question: messages.Message) -> None:
        self._link, self._question = link, question
        self._waiting: deque[asyncio.Future[Any]] = deque()

    def ask(self) -> asyncio.Future[Any]:
        self._waiting.append(answer := asyncio.get_running_loop().create_future())
        self._link.send(self._question)
        return answer

    def answer(self, message: messages.Message) -> None:
        if not (answer := self._waiting.popleft()).done():
            answer.set_result(message)


class _SupervisorsFolder:
    def __init__(self, link: Link) -> None:
        self.folder: Path | None = None
        self._link, self._opening = link, _Questions(link, messages.OpenFolder())

    async def open(self) -> Path:
        answer = await self._opening.ask()
        if answer.path is None:
            raise OSError(answer.errno, os.strerror(answer.errno))
        return Path(answer.path)

    def added(self, digest: str, size: int) -> None:
        self._link.send(messages.BlobUsed(digest, size))

    def used(self, digest: str) -> None:
        self._link.send(messages.BlobUsed(digest))

    def close(self) -> None:
        self.folder = None

    def receive(self, message: messages.Folder) -> None:
        self.folder = Path(message.path) if message.path else None
        if message.asked:
            self._opening.answer(message)


class SharingFront(Front):
    def __init__(self, settings: Settings, connection: socket.socket, parcels: socket.socket) -> None:
        self._connection, self._link = connection, Link(messages.ToFront, self._receive, parcels)
        self._folder = _SupervisorsFolder(self._link)
        self._measuring = _Questions(self._link, messages.Measure())
        self._borrowers: dict[str, Borrower] = {}
        super().__init__(settings, self._folder)

    @contextlib.asynccontextmanager
    async def running(self, app: AppSource | None) -> AsyncIterator[None]:
        async with connected(self.settings):
            async with self._pools(app, self._borrower):
                await self._link.open(self._connection)
                self._link.closed.add_done_callback(_end_with_supervisor)
                self._link.send(messages.Up())
                yield
            self._link.closed.remove_done_callback(_end_with_supervisor)
            self._link.send(messages.Down())
            self._link.close()
            await self._link.closed

    async def gather_metrics(self) -> None:
        self.metrics.registry = Totals((await self._measuring.ask()).families)

    def _borrower(self, app: AppSource | None) -> Borrower:
        name, blobs = ("served", None) if app else ("submitted", self.blobs)
        self._borrowers[name] = Borrower(name, self.settings, self.metrics, blobs, self._link)
        return self._borrowers[name]

    def _receive(self, link: Link, message: messages.ToFront) -> None:
        match message:
            case messages.PoolMessage():
                self._borrowers[message.pool].receive(message)
            case messages.Folder():
                self._folder.receive(message)
            case messages.Measure():
                link.send(messages.Measured(self.metrics.snapshot()))
            case messages.Measured():
                self._measuring.answer(message)


def _end_with_supervisor(closed: object) -> None:
    os._exit(1)


async def main(connection: socket.socket, parcels: socket.socket, listener: socket.socket) -> None:
    (size,) = LENGTH.unpack(connection.recv(LENGTH.size, socket.MSG_WAITALL))
    setup = msgspec.msgpack.decode(connection.recv(size, socket.MSG_WAITALL), type=messages.Setup)
    front = SharingFront(Settings(**json.loads(setup.settings)), connection, parcels)
    server = http_server(front, listener)
    async with front.running(setup.app):
        gc.freeze()
        await server.serve([listener])


if __name__ == "__main__":
    log_to_stderr()
    try:
        uvloop.run(main(*(socket.socket(fileno=int(each)) for each in sys.argv[1:])))
    except StartError as error:
        sys.exit(f"abreast: cannot start: {error}")

"""The line to a local worker: a socket for messages, and a tray of shared memory for long bodies."""

import asyncio
import mmap
import os
import socket
import tempfile
from typing import cast

import msgspec

from abreast_server.workers.interface import WorkerLost
from abreast_server.workers.messages import LENGTH, Outcome, Pieces, Work, frame

_LONG_BODY = 32 << 10
_FIRST_READ = 64 << 10
_decode_outcome = msgspec.msgpack.Decoder(Outcome).decode


def new_tray(size: int) -> int:
    """A descriptor. Only the pages that are written take memory."""
    if hasattr(os, "memfd_create"):
        tray = os.memfd_create("abreast-tray")
    else:
        tray, path = tempfile.mkstemp()
        os.unlink(path)
    os.ftruncate(tray, size)
    return tray


class Channel:
    """It owns both descriptors. Not a transport, which would read replies meant for another front."""

    cut_off = False

    def __init__(self, socket_fd: int, tray_fd: int) -> None:
        self.descriptors = [socket_fd, tray_fd]
        self._socket, self._tray = socket.socket(fileno=socket_fd), mmap.mmap(tray_fd, 0)
        self._socket.setblocking(False)
        self._loop = asyncio.get_running_loop()
        self._listening = False
        self._answer: asyncio.Future[memoryview] = self._loop.create_future()
        self._scratch = self._message = memoryview(bytearray(_FIRST_READ))
        self._received = 0

    async def run(self, work: Work) -> Outcome:
        sizes = list(map(len, work.bodies))
        if _LONG_BODY * len(sizes) < sum(sizes) <= len(self._tray):
            self._tray.seek(0)
            for body in cast(list[bytes | Pieces], work.bodies):
                for piece in body.pieces if isinstance(body, Pieces) else [body]:
                    self._tray.write(piece)
            work = msgspec.structs.replace(work, bodies=[], on_tray=sizes)
        return _decode_outcome(await self.exchange(work))

    async def fetch(self, files: dict[str, str]) -> dict[str, str]:
        return files

    async def exchange(self, message: msgspec.Struct) -> memoryview:
        """The answer's bytes, which the next exchange may overwrite."""
        self._answer = self._loop.create_future()
        if not self._listening:
            self._listening = True
            self._loop.add_reader(self._socket, self._read)
        try:
            await self._loop.sock_sendall(self._socket, frame(message))
            return await self._answer
        except OSError:
            raise WorkerLost from None
        finally:
            self._answer.cancel()

    def release(self) -> None:
        if self._listening:
            self._listening = False
            self._loop.remove_reader(self._socket)

    def close(self) -> None:
        self._lose()
        self._socket.close()
        self._tray.close()
        os.close(self.descriptors[1])

    def _read(self) -> None:
        try:
            count = self._socket.recv_into(self._message[self._received :])
        except BlockingIOError:
            return None
        except OSError:
            count = 0
        if not count:
            return self._lose()
        received = self._received = self._received + count
        if received < LENGTH.size:
            return None
        end = LENGTH.size + LENGTH.unpack_from(self._message)[0]
        if received == end:
            if not self._answer.done():
                self._answer.set_result(self._message[LENGTH.size : end])
            self._message, self._received = self._scratch, 0
        elif end > len(self._message):
            self._message = memoryview(bytearray(end))
            self._message[:received] = self._scratch[:received]
        return None

    def _lose(self) -> None:
        if self._listening and not self._answer.done():
            self._answer.set_exception(WorkerLost())
        self.release()

"""The interface of a worker, and a worker that is a process on this machine."""

import asyncio
import contextlib
import os
import signal
import socket
import sys
from typing import Protocol, cast

import msgspec

from abreast_server.workers.messages import LENGTH, Assignment, Hello, Outcome, Work, frame

_SOCKET_BYTES = 4 << 20
_LONG_BODY = 32 << 10
_SECRETS = ("ABREAST_API_KEY", "ABREAST_SSL_KEYFILE_PASSWORD")
_decode_outcome = msgspec.msgpack.Decoder(Outcome).decode


class WorkerLost(Exception):
    """The worker has died."""


class Worker(Protocol):
    async def start(self) -> Hello: ...

    async def run(self, work: Work) -> Outcome:
        """Never two at once."""

    async def ended(self) -> str:
        """Waits for the worker to die, and says how it did."""

    async def stop(self) -> None: ...


class ProcessWorker:
    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._process: asyncio.subprocess.Process | None = None
        self._sockets = contextlib.ExitStack()

    async def start(self) -> Hello:
        channel, their_channel = socket.socketpair()
        for end in (channel, their_channel):  # fewer trips for a batch of images; the kernel may grant less
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
        # Nothing is sent on the lifeline. It closes however the front ends, and the worker then exits.
        lifeline, their_lifeline = socket.socketpair()
        self._sockets.enter_context(lifeline)
        with their_channel, their_lifeline:
            loop = asyncio.get_running_loop()
            transport, self._channel = await loop.create_unix_connection(_Channel, sock=channel)
            self._sockets.callback(transport.abort)
            inherited = their_channel.fileno(), their_lifeline.fileno()
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-u", "-m", "abreast_server.workers.main", *map(str, inherited)),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=inherited,
                env=_environment(self._assignment.threads),
            )
        return msgspec.msgpack.decode(await self._channel.exchange(self._assignment), type=Hello)

    async def run(self, work: Work) -> Outcome:
        sizes = list(map(len, bodies := work.bodies))
        if sum(sizes) <= _LONG_BODY * len(sizes):
            return _decode_outcome(await self._channel.exchange(work))
        work = msgspec.structs.replace(work, bodies=[], trailing=sizes)
        return _decode_outcome(await self._channel.exchange(work, *bodies))

    async def ended(self) -> str:
        assert self._process, "the worker has not started"
        code = await self._process.wait()
        return f"exit status {code}" if code >= 0 else f"signal {-code}, {signal.strsignal(-code)}"

    async def stop(self) -> None:
        self._sockets.close()
        if self._process:
            # The whole group: compilers and whatever else the worker has started.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            with contextlib.suppress(ProcessLookupError):
                self._process.kill()  # in case it has yet to make its group
            await self._process.wait()


class _Channel(asyncio.Protocol):
    """Sends a message and gets one back, with one wake-up where a stream would take two."""

    def __init__(self) -> None:
        self._received = bytearray()
        self._answer: asyncio.Future[memoryview] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._loop = asyncio.get_running_loop()

    def exchange(self, message: msgspec.Struct, *trailing: bytes) -> asyncio.Future[memoryview]:
        if self._transport.is_closing():
            raise WorkerLost
        self._answer = self._loop.create_future()
        self._transport.write(frame(message))
        if trailing:
            self._transport.writelines(trailing)
        return self._answer

    def data_received(self, data: bytes) -> None:
        received = self._received
        received += data
        if len(received) >= LENGTH.size and len(received) == LENGTH.size + LENGTH.unpack_from(received)[0]:
            self._received = bytearray()
            if self._answer and not self._answer.done():
                self._answer.set_result(memoryview(received)[LENGTH.size :])

    def connection_lost(self, exc: Exception | None) -> None:
        if self._answer and not self._answer.done():
            self._answer.set_exception(WorkerLost())


def _environment(threads: int) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in _SECRETS}
    defaults = {
        # Idle threads spin through the Python between two ops, but not on and on: the front needs the cores.
        "GOMP_SPINCOUNT": "30000",
        # oneDNN keeps about a megabyte for each size of layer that it has met, 1,024 of them by default.
        "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "96",
        "LRU_CACHE_CAPACITY": "96",
        "MALLOC_ARENA_MAX": "1",  # else each thread keeps large buffers of its own
        "PYTHONHASHSEED": "0",
    }
    return {**defaults, **inherited, "OMP_NUM_THREADS": str(threads)}

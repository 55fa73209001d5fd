"""The interface of a worker, and a worker that is a process on this machine."""

import asyncio
import contextlib
import os
import signal
import socket
import sys
from typing import Protocol

import msgspec

from abreast_server.workers.messages import LENGTH, Assignment, Hello, Outcome, Work, frame

_READ_AHEAD_BYTES = 64 << 20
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
        # Nothing is sent on the lifeline. It closes however the front ends, and the worker then exits.
        lifeline, their_lifeline = socket.socketpair()
        self._sockets.enter_context(lifeline)
        with their_channel, their_lifeline:
            self._reader, self._writer = await asyncio.open_unix_connection(
                sock=channel, limit=_READ_AHEAD_BYTES
            )
            self._sockets.callback(self._writer.transport.abort)
            inherited = their_channel.fileno(), their_lifeline.fileno()
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-u", "-m", "abreast_server.workers.main", *map(str, inherited)),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=inherited,
                env=_environment(self._assignment.threads),
                start_new_session=True,  # Ctrl+C must reach the front alone, which then drains
            )
        return msgspec.msgpack.decode(await self._exchange(self._assignment), type=Hello)

    async def run(self, work: Work) -> Outcome:
        return _decode_outcome(await self._exchange(work))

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
            await self._process.wait()

    async def _exchange(self, message: msgspec.Struct) -> bytes:
        try:
            self._writer.write(frame(message))
            (size,) = LENGTH.unpack(await self._reader.readexactly(LENGTH.size))
            return await self._reader.readexactly(size)
        except (asyncio.IncompleteReadError, ConnectionError, RuntimeError):  # uvloop's, once it has closed
            raise WorkerLost from None


def _environment(threads: int) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in _SECRETS}
    # By default OpenMP's idle threads spin for milliseconds, on cores that the front needs.
    defaults = {"GOMP_SPINCOUNT": "3000", "PYTHONHASHSEED": "0"}
    return {**defaults, **inherited, "OMP_NUM_THREADS": str(threads)}

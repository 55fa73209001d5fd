"""Workers that are processes on this machine."""

import asyncio
import contextlib
import os
import signal
import socket
import sys

import msgspec

from abreast_server import machine
from abreast_server.scheduler import LARGEST_BUDGET
from abreast_server.settings import Settings
from abreast_server.workers.assigning import assignment_for
from abreast_server.workers.channel import Channel, new_tray
from abreast_server.workers.messages import AppSource, Assignment, Hello

_SOCKET_BYTES = 4 << 20
_SECRETS = ("ABREAST_API_KEY", "ABREAST_SSL_KEYFILE_PASSWORD")


class LocalPlacement:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def count(self, hello: Hello | None) -> int:
        """Only a worker can tell whether there are GPUs, so by default the first one starts alone."""
        return self._settings.workers or (hello.gpus or machine.cpu_workers() if hello else 1)

    def worker(self, app: AppSource | None, index: int) -> "ProcessWorker":
        workers = self._settings.workers or machine.cpu_workers()
        threads, memory = max(machine.cores() // workers, 1), machine.memory() // workers
        return ProcessWorker(assignment_for(self._settings, app, index, threads, memory))


class ProcessWorker:
    line: Channel

    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._process: asyncio.subprocess.Process | None = None
        self._sockets = contextlib.ExitStack()

    @property
    def address(self) -> list[int]:
        return self.line.descriptors

    async def start(self) -> Hello:
        channel, their_channel = socket.socketpair()
        for end in (channel, their_channel):  # fewer trips for a long message; the kernel may grant less
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
        # Nothing is sent on the lifeline. It closes however the front ends, and the worker then exits.
        lifeline, their_lifeline = socket.socketpair()
        self._sockets.enter_context(lifeline)
        with their_channel, their_lifeline:
            tray = new_tray(LARGEST_BUDGET + min(self._assignment.body_bytes, machine.memory()))
            self.line = Channel(channel.detach(), tray)
            self._sockets.callback(self.line.close)
            inherited = their_channel.fileno(), tray, their_lifeline.fileno()
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-u", "-m", "abreast_server.workers.main", *map(str, inherited)),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=inherited,
                env=_environment(self._assignment.threads),
            )
        return msgspec.msgpack.decode(await self.line.exchange(self._assignment), type=Hello)

    async def ended(self) -> str:
        assert self._process, "the worker has not started"
        return ending(await self._process.wait())

    async def stop(self) -> None:
        self._sockets.close()
        if self._process:
            # The whole group: compilers and whatever else the worker has started.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            with contextlib.suppress(ProcessLookupError):
                self._process.kill()  # in case it has yet to make its group
            await self._process.wait()


def ending(code: int) -> str:
    return f"exit status {code}" if code >= 0 else f"signal {-code}, {signal.strsignal(-code)}"


def _environment(threads: int) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in _SECRETS}
    defaults = {
        # Idle threads spin through the Python between two ops, but not on and on: the front needs the cores.
        "GOMP_SPINCOUNT": "30000",
        # oneDNN keeps about a megabyte for each size of layer that it has met, 1,024 of them by default.
        "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "96",
        "LRU_CACHE_CAPACITY": "96",
        "MALLOC_ARENA_MAX": "1",  # else each thread keeps large buffers of its own
        # These caches keep the scraps beside aligned buffers, so that freed tensors never join up again.
        "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0",
        "PYTHONHASHSEED": "0",
    }
    return {**defaults, **inherited, "OMP_NUM_THREADS": str(threads)}

"""The process that starts several fronts. It owns the workers and the uploads, and speaks no HTTP."""

import asyncio
import contextlib
import errno
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator, Coroutine
from typing import Any

from abreast_server.blobs import BlobFolder
from abreast_server.fronts import messages
from abreast_server.fronts.lending import Lender
from abreast_server.fronts.link import Link
from abreast_server.http.listening import require_tls_files
from abreast_server.metrics import Family, Metrics
from abreast_server.settings import Settings
from abreast_server.workers.messages import AppSource
from abreast_server.workers.placing import placing
from abreast_server.workers.pools import Pools
from abreast_server.workers.process import ending

_MEASURE_SECONDS = 2  # a front that takes longer counts with its last figures
_EXIT_SECONDS = 5  # after the drain


class FrontDied(RuntimeError):
    """Its callers have lost their connections. The other fronts have drained."""


class Supervisor(Pools[Lender]):
    def __init__(self, settings: Settings, listeners: list[socket.socket]) -> None:
        super().__init__(settings)
        require_tls_files(settings)
        self._listeners = listeners
        self._metrics, self._blobs = Metrics(), BlobFolder(settings.cache_bytes)
        self._links: list[Link] = []
        self._processes: list[asyncio.subprocess.Process] = []
        self._up = asyncio.Semaphore(0)
        self._draining = False
        self._figures: dict[Link, list[Family]] = {}
        self._measuring = asyncio.Lock()
        self._measured: dict[Link, asyncio.Future[None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    @contextlib.asynccontextmanager
    async def running(self, app: AppSource | None) -> AsyncIterator[None]:
        with contextlib.closing(self._blobs):
            async with placing(self.settings, app) as placement:
                for stop in (signal.SIGINT, signal.SIGTERM):
                    asyncio.get_running_loop().add_signal_handler(stop, self.drain, stop)
                async with self._pools(app, lambda own: Lender(placement, own, self._metrics, self._links)):
                    await asyncio.gather(*(self._spawn(each, app) for each in self._listeners))
                    yield

    async def started(self) -> None:
        await super().started()
        for _ in self._listeners:
            await self._up.acquire()

    async def serve(self) -> None:
        """Until every front has ended. One that ends unasked ends them all."""
        for listener in self._listeners:
            listener.close()  # or it would take connections that no front accepts
        ends = [asyncio.create_task(each.wait()) for each in self._processes]
        if self._draining:
            self._signal(signal.SIGTERM)
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        first = next(each for each in self._processes if each.returncode is not None)
        asked = self._draining
        if not asked:
            self.drain()
        codes = await asyncio.gather(*ends)
        # A signal to every process may reach a front first, which then exits with 0.
        if code := next((each for each in codes if each not in (0, -signal.SIGTERM)), 0):
            raise FrontDied(f"a front ended with {ending(code)}")
        if not asked and first.returncode:
            raise FrontDied(f"a front ended with {ending(first.returncode)}")

    def drain(self, cause: int = signal.SIGTERM) -> None:
        """A second Ctrl+C cuts the drain short."""
        self._signal(cause if self._draining else signal.SIGTERM)
        self._draining = True
        latest = self.settings.drain_seconds + _EXIT_SECONDS
        asyncio.get_running_loop().call_later(latest, self._signal, signal.SIGKILL)

    def _signal(self, number: int) -> None:
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError):
                process.send_signal(number)

    async def _spawn(self, listener: socket.socket, app: AppSource | None) -> None:
        (ours, theirs), (parcels, their_parcels) = socket.socketpair(), socket.socketpair()
        with theirs, their_parcels:
            link = Link(messages.ToSupervisor, self._receive, parcels)
            await link.open(ours)
            # The key has been read, and its file may be a pipe.
            settings = self.settings.model_copy(update={"api_key_file": None})
            link.send(messages.Setup(settings.model_dump_json(), app))
            link.closed.add_done_callback(lambda _: self._forget(link, "its front has died"))
            self._links.append(link)
            inherited = theirs.fileno(), their_parcels.fileno(), listener.fileno()
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "abreast_server.fronts.main", *map(str, inherited)),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=inherited,
                preexec_fn=os.setpgrp,  # Ctrl+C must reach this process alone, which passes it on
            )
            self._processes.append(process)

    def _forget(self, front: Link, fault: str | None) -> None:
        if front in self._links:
            self._links.remove(front)
            for pool in filter(None, (self._served, self._submitted)):
                pool.forget(front, fault)

    def _receive(self, front: Link, message: messages.ToSupervisor) -> None:
        match message:
            case messages.Want() | messages.Return() | messages.Tier():
                if pool := self._served if message.pool == "served" else self._submitted:
                    pool.receive(front, message)
            case messages.BlobUsed(digest, None):
                self._blobs.used(digest)
            case messages.BlobUsed(digest, int(size)):
                self._blobs.added(digest, size)
            case messages.OpenFolder():
                self._begin(self._open_folder(front))
            case messages.Measure():
                self._begin(self._measure(front))
            case messages.Measured():
                self._figures[front] = message.families
                if measured := self._measured.pop(front, None):
                    measured.set_result(None)
            case messages.Up():
                self._up.release()
            case messages.Down():
                self._forget(front, None)

    def _begin(self, job: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(job))
        task.add_done_callback(self._tasks.remove)

    async def _open_folder(self, asker: Link) -> None:
        before = self._blobs.folder
        try:
            folder = await self._blobs.open()
        except OSError as error:
            return asker.send(messages.Folder(True, None, error.errno or errno.EIO))
        for front in self._links if folder != before else [asker]:
            front.send(messages.Folder(front is asker, str(folder)))
        return None

    async def _measure(self, asker: Link) -> None:
        async with self._measuring:
            for front in self._links:
                if front not in self._measured:
                    self._measured[front] = asyncio.get_running_loop().create_future()
                    front.send(messages.Measure())
            if waits := [self._measured[front] for front in self._links]:
                await asyncio.wait(waits, timeout=_MEASURE_SECONDS)
        theirs = [family for families in self._figures.values() for family in families]
        asker.send(messages.Measured(self._metrics.snapshot() + theirs))

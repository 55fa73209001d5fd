"""Keeps a set of workers alive."""

import asyncio
import logging
from collections.abc import Callable

from abreast_server import machine
from abreast_server.blobs import BlobStore
from abreast_server.metrics import Metrics
from abreast_server.replies import error_reply
from abreast_server.scheduler import Ticket
from abreast_server.settings import Settings
from abreast_server.workers.feeding import Feeder
from abreast_server.workers.process import Worker, WorkerLost

log = logging.getLogger("abreast")

_LONGEST_PAUSE = 30.0


class StartError(RuntimeError):
    """A worker could not start. The message may hold the app's traceback, so it is not for callers."""


class Pool:
    """With `blobs` it runs submitted programs, and starts on first use. Without, it runs the app."""

    def __init__(
        self,
        new_worker: Callable[[int], Worker],
        settings: Settings,
        metrics: Metrics,
        blobs: BlobStore | None,
    ) -> None:
        self.alive = 0
        self._new_worker, self._settings, self._metrics = new_worker, settings, metrics
        self._name = "served" if blobs is None else "submitted"
        self._feeder = Feeder(self._name, settings, metrics, blobs)
        self.functions = self._feeder.functions
        self._settled = asyncio.Event()
        self._start_error: StartError | None = None
        self._supervisors: list[asyncio.Task[None]] = []
        metrics.queued.labels(self._name).set_function(lambda: self._feeder.scheduler.requests)
        metrics.workers.labels(self._name).set_function(lambda: self.alive)

    def start(self) -> None:
        """Only a worker can tell whether there are GPUs, so by default the first one starts alone."""
        self._grow_to(self._settings.workers or 1)

    async def started(self) -> None:
        await self._settled.wait()
        if self._start_error:
            raise self._start_error

    async def stop(self) -> None:
        for task in self._supervisors:
            task.cancel()
        await asyncio.gather(*self._supervisors, return_exceptions=True)
        self._settle(StartError("the server stopped before it was ready"))
        self._feeder.scheduler.answer_all(error_reply("unavailable", "the server is shutting down"))

    def add(self, target: str, ticket: Ticket) -> None:
        if not self._supervisors:
            self.start()
        self._feeder.add(target, ticket)

    def _grow_to(self, count: int) -> None:
        indices = range(len(self._supervisors), count)
        self._supervisors += [asyncio.create_task(self._supervise(index)) for index in indices]

    async def _supervise(self, index: int) -> None:
        pause = 1.0
        while True:
            worker = self._new_worker(index)
            try:
                await self._greet(worker)
                pause = 1.0
                log.warning("replacing %s worker %d: %s", self._name, index, await self._keep_busy(worker))
                continue
            except Exception as error:
                if self._settled.is_set() or self._feeder.scheduler.requests:  # else `started` raises it
                    log.error("%s worker %d cannot run: %s", self._name, index, error)
                self._settle(error if isinstance(error, StartError) else StartError(repr(error)))
            finally:
                await worker.stop()
            if not self.alive:
                reply = error_reply("unavailable", "no worker can start: see the log")
                self._feeder.scheduler.answer_all(reply)
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def _greet(self, worker: Worker) -> None:
        try:
            hello = await worker.start()
        except WorkerLost:
            raise StartError(f"the worker died while starting ({await worker.ended()})") from None
        if hello.error:
            raise StartError(hello.error)
        if not self.functions:
            self.functions.update(hello.functions)
            for name, info in self.functions.items():
                self._metrics.set_tier(name, info.tier)
        for name, first in self.functions.items():
            if name not in hello.functions or hello.functions[name].weights != first.weights:
                raise StartError(
                    f"the weights of {name!r} differ from the first worker's: the app's files have changed, "
                    "or it draws weights from a generator that has no seed"
                )
        self._grow_to(self._settings.workers or hello.gpus or machine.cpu_workers())

    def _settle(self, error: StartError | None) -> None:
        if not self._settled.is_set():
            self._start_error = error
            self._settled.set()

    async def _keep_busy(self, worker: Worker) -> str:
        """Returns, once the worker is of no more use, the reason."""
        self.alive += 1
        if self.alive == len(self._supervisors):
            self._settle(None)
        feeding, ended = asyncio.create_task(self._feeder.feed(worker)), asyncio.create_task(worker.ended())
        try:
            await asyncio.wait([feeding, ended], return_when=asyncio.FIRST_COMPLETED)
        finally:
            self.alive -= 1
            feeding.cancel()
            ended.cancel()
            await asyncio.wait([feeding, ended])
        if not feeding.cancelled():
            return feeding.result()
        self._metrics.restarts.labels(self._name, "").inc()
        return f"it died while idle ({ended.result()})"

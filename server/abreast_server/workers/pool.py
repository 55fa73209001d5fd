"""Keeps a set of workers alive."""

import abc
import asyncio
import logging

from abreast_server.blobs import BlobStore
from abreast_server.metrics import Metrics
from abreast_server.replies import SHUTTING_DOWN, Reply, error_reply
from abreast_server.scheduler import Ticket
from abreast_server.settings import Settings
from abreast_server.workers.feeding import Feeder
from abreast_server.workers.interface import Placement, Worker, WorkerLost
from abreast_server.workers.messages import AppSource, FunctionInfo

log = logging.getLogger("abreast")

_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0


class StartError(RuntimeError):
    """A worker could not start. The message may hold the app's traceback, so it is not for callers."""


class CutOff(StartError):
    """The worker's actor died, or its node did, as it was starting."""


class Startup:
    """How a pool's first start has ended, once it has."""

    def __init__(self) -> None:
        self.settled = asyncio.Event()
        self._error: str | None = None

    def settle(self, error: str | None) -> None:
        if not self.settled.is_set():
            self._error = error
            self.settled.set()

    async def wait(self) -> None:
        await self.settled.wait()
        if self._error is not None:
            raise StartError(self._error)


class Pool(abc.ABC):
    """Its workers run the app, or without one, submitted programs. A subclass gives them work."""

    def __init__(self, placement: Placement, app: AppSource | None, metrics: Metrics) -> None:
        self.name = "served" if app else "submitted"
        self.functions: dict[str, FunctionInfo] = {}
        self.startup = Startup()
        self.alive = 0
        self._placement, self._app, self._metrics = placement, app, metrics
        self._supervisors: list[asyncio.Task[None]] = []
        metrics.workers.labels(self.name).set_function(lambda: self.alive)

    def start(self) -> None:
        if not self._supervisors:
            self._grow_to(self._placement.count(None))

    async def stop(self) -> None:
        for task in self._supervisors:
            task.cancel()
        await asyncio.gather(*self._supervisors, return_exceptions=True)
        self._settle("the server stopped before it was ready")
        self._refuse_all(SHUTTING_DOWN.reply())

    @abc.abstractmethod
    async def _use(self, worker: Worker) -> str:
        """Returns the reason if the worker is lost in a batch. Is cancelled if its end is noticed first."""

    @abc.abstractmethod
    def _refuse_all(self, reply: Reply) -> None: ...

    @abc.abstractmethod
    def _is_wanted(self) -> bool:
        """Whether a request is waiting."""

    def _grow_to(self, count: int) -> None:
        indices = range(len(self._supervisors), count)
        self._supervisors += [asyncio.create_task(self._supervise(index)) for index in indices]

    async def _supervise(self, index: int) -> None:
        pause = _FIRST_PAUSE
        while True:
            worker = self._placement.worker(self._app, index)
            try:
                await self._greet(worker)
                pause = _FIRST_PAUSE
                log.warning("replacing %s worker %d: %s", self.name, index, await self._keep_busy(worker))
                continue
            except Exception as error:
                if self.startup.settled.is_set() or self._is_wanted():  # else the start-up fails with it
                    log.error("%s worker %d cannot run: %s", self.name, index, error)
                # A replacement may be put on a node that is not yet known to be lost.
                moving = isinstance(error, CutOff) and pause == _FIRST_PAUSE and self.startup.settled.is_set()
                self._settle(str(error) if isinstance(error, StartError) else repr(error))
            finally:
                await worker.stop()
            if not (self.alive or moving):
                self._refuse_all(error_reply("unavailable", "no worker can start: see the log"))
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
        self._grow_to(self._placement.count(hello))

    def _settle(self, error: str | None) -> None:
        self.startup.settle(error)

    async def _keep_busy(self, worker: Worker) -> str:
        """Returns, once the worker is of no more use, the reason."""
        self.alive += 1
        feeding, ended = asyncio.create_task(self._use(worker)), asyncio.create_task(worker.ended())
        if self.alive == len(self._supervisors):
            asyncio.get_running_loop().call_soon(self._settle, None)  # once the worker is in use
        try:
            await asyncio.wait([feeding, ended], return_when=asyncio.FIRST_COMPLETED)
        finally:
            self.alive -= 1
            feeding.cancel()
            ended.cancel()
            await asyncio.wait([feeding, ended])
        if not feeding.cancelled():
            return feeding.result()
        self._metrics.restarts.labels(self.name, "").inc()
        return f"it died while idle ({ended.result()})"


class OwnPool(Pool):
    """The workers of a front that has them to itself."""

    def __init__(
        self,
        placement: Placement,
        app: AppSource | None,
        settings: Settings,
        metrics: Metrics,
        blobs: BlobStore,
    ) -> None:
        super().__init__(placement, app, metrics)
        self._feeder = Feeder(self.name, settings, metrics, None if app else blobs)
        self.functions = self._feeder.functions

    def add(self, target: str, ticket: Ticket) -> None:
        if not self._supervisors:
            self.start()
        self._feeder.add(target, ticket)

    async def stop(self) -> None:
        self._feeder.stopping = True
        await super().stop()

    async def _use(self, worker: Worker) -> str:
        return await self._feeder.feed(worker.line)

    def _refuse_all(self, reply: Reply) -> None:
        self._feeder.scheduler.answer_all(reply)

    def _is_wanted(self) -> bool:
        return self._feeder.scheduler.requests > 0

"""Keeps a set of workers alive, and each one fed from a shared queue."""

import asyncio
import logging
import time
from collections.abc import Callable

from abreast_server.blobs import BlobStore
from abreast_server.metrics import SUBMITTED, Metrics
from abreast_server.replies import error_reply, missing_reply
from abreast_server.scheduler import Batch, Scheduler, Ticket
from abreast_server.settings import Settings
from abreast_server.workers.messages import FunctionInfo, Outcome, Work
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
        self.functions: dict[str, FunctionInfo] = {}
        self.alive = 0
        self._new_worker, self._settings, self._metrics, self._blobs = new_worker, settings, metrics, blobs
        self._name = "served" if blobs is None else "submitted"
        self._scheduler = Scheduler(time.monotonic, settings.queue_requests, settings.queue_bytes)
        self._queued = asyncio.Event()
        self._settled = asyncio.Event()
        self._start_error: StartError | None = None
        self._supervisors: list[asyncio.Task[None]] = []
        metrics.queued.labels(self._name).set_function(lambda: self._scheduler.requests)

    def start(self) -> None:
        self._supervisors = [asyncio.create_task(self._supervise(n)) for n in range(self._settings.workers)]

    async def started(self) -> None:
        await self._settled.wait()
        if self._start_error:
            raise self._start_error

    async def stop(self) -> None:
        for task in self._supervisors:
            task.cancel()
        await asyncio.gather(*self._supervisors, return_exceptions=True)
        self._settle(StartError("the server stopped before it was ready"))
        self._scheduler.answer_all(error_reply("unavailable", "the server is shutting down"))

    def add(self, target: str, ticket: Ticket) -> None:
        if not self._supervisors:
            self.start()
        self._scheduler.add(target, ticket)
        self._queued.set()

    async def _supervise(self, index: int) -> None:
        pause = 1.0
        while True:
            worker = self._new_worker(index)
            try:
                await self._greet(worker)
                pause = 1.0
                log.warning("replacing %s worker %d: %s", self._name, index, await self._keep_busy(worker))
                self._metrics.restarts.labels(self._name).inc()
                continue
            except Exception as error:
                if self._settled.is_set() or self._blobs is not None:
                    log.error("%s worker %d cannot run: %s", self._name, index, error)
                self._settle(error if isinstance(error, StartError) else StartError(repr(error)))
            finally:
                await worker.stop()
            if not self.alive:
                self._scheduler.answer_all(error_reply("unavailable", "no worker can start: see the log"))
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def _greet(self, worker: Worker) -> None:
        try:
            hello = await worker.start()
        except WorkerLost:
            raise StartError(f"the worker died while starting ({await worker.ended()})") from None
        if hello.error:
            raise StartError(hello.error)
        self.functions = self.functions or hello.functions
        for name, first in self.functions.items():
            if name not in hello.functions or hello.functions[name].weights != first.weights:
                raise StartError(
                    f"the weights of {name!r} differ from the first worker's: the app's files have changed, "
                    "or it draws weights from a generator that has no seed"
                )

    def _settle(self, error: StartError | None) -> None:
        if not self._settled.is_set():
            self._start_error = error
            self._settled.set()

    async def _keep_busy(self, worker: Worker) -> str:
        """Returns, once the worker is of no more use, the reason."""
        self.alive += 1
        if self.alive == self._settings.workers:
            self._settle(None)
        feeding, ended = asyncio.create_task(self._feed(worker)), asyncio.create_task(worker.ended())
        try:
            await asyncio.wait([feeding, ended], return_when=asyncio.FIRST_COMPLETED)
            return ended.result() if ended.done() else feeding.result()
        finally:
            self.alive -= 1
            feeding.cancel()
            ended.cancel()
            await asyncio.wait([feeding, ended])

    async def _feed(self, worker: Worker) -> str:
        while True:
            while (batch := self._scheduler.take()) is None:
                self._queued.clear()
                await self._queued.wait()
            try:
                async with asyncio.timeout(self._settings.run_seconds):
                    outcome = await self._run(worker, batch)
            except TimeoutError:
                message = f"it ran past the limit of {self._settings.run_seconds:g} s"
                self._blame(batch, len(batch.tickets) == 1, "run_time_limit", message)
                return message
            except BaseException as error:
                # One death proves nothing: the worker may have been killed from outside.
                self._blame(batch, batch.tickets[0].suspect, "worker_died", "it killed its worker twice")
                if isinstance(error, WorkerLost):
                    return "it died during a batch"
                raise
            for ticket, reply in zip(batch.tickets, outcome.replies, strict=True):
                ticket.answer(reply)
            waited = batch.began - batch.tickets[0].arrived
            self._metrics.record(self._label(batch), outcome, waited, self._scheduler.finish(batch))
            if outcome.tier:
                self.functions[batch.target].tier = outcome.tier

    async def _run(self, worker: Worker, batch: Batch) -> Outcome:
        codecs, bodies = [each.codec for each in batch.tickets], [each.body for each in batch.tickets]
        blobs: dict[str, bytes] = {}
        while True:
            sizes = {digest: len(blob) for digest, blob in blobs.items()}
            outcome = await worker.run(Work(batch.target, codecs, bodies, sizes), list(blobs.values()))
            if not outcome.needs or self._blobs is None:
                return outcome
            blobs |= {each: blob for each in outcome.needs if (blob := self._blobs.get(each)) is not None}
            if missing := [digest for digest in outcome.needs if digest not in blobs]:
                return Outcome([missing_reply(missing)] * len(bodies))

    def _blame(self, batch: Batch, proven: bool, code: str, message: str) -> None:
        if proven:
            batch.tickets[0].answer(error_reply(code, f"the request was stopped: {message}"))
            self._metrics.errors.labels(self._label(batch), code).inc()
        else:
            self._scheduler.retry_apart(batch)
            self._queued.set()

    def _label(self, batch: Batch) -> str:
        return batch.target if self._blobs is None else SUBMITTED

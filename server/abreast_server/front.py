"""The front: admits requests to the queues of its worker pools. It knows neither torch nor HTTP."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from abreast_server import machine
from abreast_server.blobs import BlobStore
from abreast_server.metrics import SUBMITTED, Metrics
from abreast_server.replies import Refusal, error_reply, missing_reply
from abreast_server.scheduler import Ticket
from abreast_server.settings import LEAST_PROGRAM_BYTES, Settings
from abreast_server.workers.messages import AppSource, Assignment, FunctionInfo
from abreast_server.workers.pool import Pool
from abreast_server.workers.process import ProcessWorker, Worker

_LONGEST_DEADLINE = 7 * 86400.0  # the loop's timers overflow


class Front:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.metrics = Metrics()
        self.blobs = BlobStore(settings.cache_bytes)
        self._served: Pool | None = None
        self._submitted: Pool | None = None

    @contextlib.asynccontextmanager
    async def running(self, app: AppSource | None) -> AsyncIterator[None]:
        """Starts the app's workers without waiting for them, and stops every worker at the end."""
        self._submitted = self._pool(None)
        if app is not None:
            self._served = self._pool(app)
        if first := self._first_pool():
            first.start()
        try:
            yield
        finally:
            pools = [pool for pool in (self._served, self._submitted) if pool]
            self._served = self._submitted = None
            await asyncio.gather(*(pool.stop() for pool in pools))
            self.blobs.close()

    async def started(self) -> None:
        """Waits until every function has answered its example. Raises StartError if the app cannot load."""
        if first := self._first_pool():
            await first.started()

    @property
    def functions(self) -> dict[str, FunctionInfo]:
        return self._served.functions if self._served else {}

    @property
    def ready(self) -> bool:
        return first.alive > 0 if (first := self._first_pool()) else self._submitted is not None

    def admit(self, target: str, ticket: Ticket, program: bool = False) -> None:
        """Queues a request for a function's name or a program's digest, or raises Refusal.

        Every codec comes through here. The body stays opaque until a worker decodes it.
        """
        if self._submitted is None:
            raise Refusal("unavailable", "the service is not running; a mounted one needs its lifespan")
        if program:
            self.require_programs()
            if target not in self.blobs:
                return ticket.answer(missing_reply([target]))
        pool = self._submitted if program else self._served
        if pool is None or not (program or target in pool.functions):
            served = ", ".join(self.functions) or "none"
            raise Refusal("not_found", f"no function is named {target[:100]!r}; those served are: {served}")
        try:
            return pool.add(target, ticket)
        except Refusal as refusal:
            self._count(target, refusal.code)
            raise

    def expire(self, target: str, ticket: Ticket, seconds: float) -> asyncio.TimerHandle:
        """Cancel the timer once the request is answered."""

        def expired() -> None:
            self._count(target, "deadline")
            ticket.answer(error_reply("deadline", f"no result in {seconds:g} s"))

        return asyncio.get_running_loop().call_later(min(seconds, _LONGEST_DEADLINE), expired)

    def require_programs(self) -> None:
        if not self.settings.programs:
            raise Refusal("forbidden", "this server runs no submitted functions: call a served one by name")

    def _first_pool(self) -> Pool | None:
        """The one that starts with the server. Only a worker can tell whether there is a GPU."""
        return self._served or (self._submitted if self.settings.device == "cuda" else None)

    def _count(self, target: str, code: str) -> None:
        self.metrics.errors.labels(target if target in self.functions else SUBMITTED, code).inc()

    def _pool(self, app: AppSource | None) -> Pool:
        settings = self.settings
        workers = settings.workers or machine.cpu_workers()
        threads = settings.threads or max(machine.cores() // workers, 1)
        program_bytes = settings.program_bytes or max(machine.memory() // (2 * workers), LEAST_PROGRAM_BYTES)

        def new_worker(index: int) -> Worker:
            limits = settings.request_examples, settings.reply_bytes, program_bytes
            return ProcessWorker(Assignment(app, index, settings.device, threads, *limits))

        return Pool(new_worker, settings, self.metrics, self.blobs if app is None else None)

"""The front: admits requests to the queues of its worker pools. It knows neither torch nor HTTP."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Protocol

from abreast_server.blobs import BlobFolder, BlobStore, Keeper
from abreast_server.metrics import SUBMITTED, Metrics
from abreast_server.replies import Refusal, error_reply, missing_reply
from abreast_server.scheduler import Ticket
from abreast_server.settings import Settings
from abreast_server.workers.messages import AppSource
from abreast_server.workers.placing import placing
from abreast_server.workers.pool import OwnPool
from abreast_server.workers.pools import AnyPool, Pools

_LONGEST_DEADLINE = 7 * 86400.0  # the loop's timers overflow


class Queue(AnyPool, Protocol):
    def add(self, target: str, ticket: Ticket) -> None: ...


class Front(Pools[Queue]):
    def __init__(self, settings: Settings, keeper: Keeper | None = None) -> None:
        super().__init__(settings)
        self.metrics = Metrics()
        self.blobs = BlobStore(settings.cache_bytes, keeper or BlobFolder(settings.cache_bytes))

    @contextlib.asynccontextmanager
    async def running(self, app: AppSource | None) -> AsyncIterator[None]:
        """Starts the app's workers without waiting for them, and stops every worker at the end."""
        with contextlib.closing(self.blobs):
            async with (
                placing(self.settings, app) as placement,
                self._pools(
                    app, lambda own: OwnPool(placement, own, self.settings, self.metrics, self.blobs)
                ),
            ):
                yield

    async def gather_metrics(self) -> None:
        """Makes `metrics.registry` show the whole server, as a lone front's always does."""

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

    def _count(self, target: str, code: str) -> None:
        self.metrics.errors.labels(target if target in self.functions else SUBMITTED, code).inc()

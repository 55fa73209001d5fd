"""A front's side of a shared pool: its own queue, fed to whichever workers it has on loan.

A batch is made only once a worker is in hand. So it never waits behind another front's, and can be neither
blamed nor timed out for what that one does.
"""

import asyncio
import functools
import socket
import time
from dataclasses import dataclass

from abreast.budget import AIM_SECONDS
from abreast_server.blobs import BlobStore
from abreast_server.fronts import messages
from abreast_server.fronts.link import Link
from abreast_server.metrics import Metrics
from abreast_server.replies import SHUTTING_DOWN
from abreast_server.scheduler import LINGER_SECONDS, Batch, Ticket
from abreast_server.settings import Settings
from abreast_server.workers.feeding import Feeder
from abreast_server.workers.interface import Line
from abreast_server.workers.placing import line_to
from abreast_server.workers.pool import Startup

# After another front's slow batch, a front may keep the worker for this share of that time. Otherwise its
# quick calls would get one batch for each slow one.
_OWED_SHARE = 0.5


@dataclass(eq=False)
class _Loan:
    id: int
    line: Line
    feeding: asyncio.Task[str]
    change: asyncio.Future[None] | None = None
    held: bool = False
    recalled: bool = False
    began: float | None = None  # its latest batch, since it was granted
    owed_until: float = 0.0

    def changed(self) -> None:
        if self.change and not self.change.done():
            self.change.set_result(None)


class Borrower(Feeder):
    def __init__(
        self, pool: str, settings: Settings, metrics: Metrics, blobs: BlobStore | None, link: Link
    ) -> None:
        super().__init__(pool, settings, metrics, blobs)
        self.startup = Startup()
        self.alive = 0
        self._link = link
        self._by_id: dict[int, _Loan] = {}
        self._by_line: dict[Line, _Loan] = {}
        self._wanting = False

    def start(self) -> None:
        """The supervisor starts the workers."""

    async def stop(self) -> None:
        self.stopping = True
        feedings = [loan.feeding for loan in self._by_id.values()]
        for feeding in feedings:
            feeding.cancel()
        await asyncio.gather(*feedings, return_exceptions=True)
        self.scheduler.answer_all(SHUTTING_DOWN.reply())

    def add(self, target: str, ticket: Ticket) -> None:
        self.scheduler.add(target, ticket)
        if self._idle or not self._wanting:
            self._wake()

    def receive(self, message: messages.PoolMessage) -> None:
        match message:
            case messages.Grant():
                self._wanting &= not message.wanted
                if loan := self._by_id.get(message.worker):
                    loan.held, loan.recalled, loan.began = True, False, None
                    loan.owed_until = time.monotonic() + _OWED_SHARE * min(message.last_turn, AIM_SECONDS)
                    loan.changed()
                else:
                    self._link.send(messages.Return(self._pool, message.worker))
            case messages.Recall() if loan := self._by_id.get(message.worker):
                loan.recalled = True
                loan.changed()
            case messages.Joined() if not self.stopping:
                line = line_to(message.actor or socket.recv_fds(self._link.parcels, 1, 2)[1])
                loan = _Loan(message.worker, line, asyncio.create_task(self.feed(line)))
                self._by_id[loan.id] = self._by_line[line] = loan
                self.alive += 1
                loan.feeding.add_done_callback(functools.partial(self._drop, loan))
            case messages.Gone() if loan := self._by_id.get(message.worker):
                loan.line.cut_off |= message.cut_off
                loan.feeding.cancel()
            case messages.Described():
                self.functions.update(message.functions)
            case messages.Tier():
                self.functions[message.function].tier = message.tier
            case messages.Settled():
                self.startup.settle(message.error)
            case messages.RefuseAll():
                self.scheduler.answer_all(message.reply)

    async def _next_batch(self, line: Line, paused: list[Batch]) -> Batch:
        loan, lingered = self._by_line[line], False
        last_turn = 0.0 if loan.began is None else time.monotonic() - loan.began
        while True:
            owed = loan.owed_until - time.monotonic()
            its_turn = loan.held and (not loan.recalled or loan.began is None or owed > 0)
            if its_turn and (batch := self.scheduler.take(paused)):
                loan.began = batch.began
                if self.scheduler.has_queue:
                    self._wake()
                return batch
            if not (loan.held and loan.recalled):
                await self._wait(loan, None)
            elif owed > LINGER_SECONDS and loan.began is not None and not lingered:
                lingered = True
                await self._wait(loan, LINGER_SECONDS)
            else:
                line.release()
                self._link.send(messages.Return(self._pool, loan.id, last_turn, again=bool(paused)))
                loan.held, last_turn = False, 0.0
                if self.scheduler.has_queue:
                    self._wake()

    async def _wait(self, loan: _Loan, seconds: float | None) -> None:
        """For a word from the supervisor or, with the worker in hand, a request."""
        loop = asyncio.get_running_loop()
        change = loan.change = loop.create_future()
        timer = loop.call_later(seconds, loan.changed) if seconds else None
        if loan.held:
            self._idle.append(change)
        try:
            await change
        finally:
            if timer:
                timer.cancel()
            if change in self._idle:
                self._idle.remove(change)

    def _wake(self) -> bool:
        if super()._wake():
            return True
        if self.scheduler.has_queue and not (self._wanting or self.stopping):
            self._wanting = True
            self._link.send(messages.Want(self._pool))
        return False

    def _report_tier(self, function: str, tier: str) -> None:
        self._link.send(messages.Tier(self._pool, function, tier))

    def _drop(self, loan: _Loan, feeding: asyncio.Task[str]) -> None:
        del self._by_id[loan.id], self._by_line[loan.line]
        self.alive -= 1
        loan.line.close()
        if loan.held:
            fault = None if feeding.cancelled() else str(feeding.exception() or feeding.result())
            self._link.send(messages.Return(self._pool, loan.id, fault=fault))
        self._wake()

"""The supervisor's side of a pool: it lends each worker to one front at a time, first come first served.

A front keeps a worker until it is recalled, so turns cost nothing while no other front waits.
"""

import asyncio
import contextlib
import itertools
import socket
from dataclasses import dataclass
from typing import NamedTuple

from abreast_server.fronts import messages
from abreast_server.fronts.link import Link
from abreast_server.metrics import Metrics
from abreast_server.replies import Reply
from abreast_server.workers.interface import Placement, Worker
from abreast_server.workers.messages import AppSource
from abreast_server.workers.pool import Pool

_VERDICT_SECONDS = 2


@dataclass(eq=False)
class _Loan:
    id: int
    verdict: asyncio.Future[str | None]  # its holder's: why it is lost, or None if it was idle
    holder: Link | None = None
    recalled: bool = False
    gone: bool = False
    last_turn: float = 0.0


class _Wish(NamedTuple):
    front: Link
    loan: _Loan | None  # None: any


class Lender(Pool):
    def __init__(
        self, placement: Placement, app: AppSource | None, metrics: Metrics, fronts: list[Link]
    ) -> None:
        super().__init__(placement, app, metrics)
        self._fronts = fronts
        self._loans: dict[int, _Loan] = {}
        self._wishes: list[_Wish] = []
        self._ids = itertools.count()

    def receive(self, front: Link, message: messages.Want | messages.Return | messages.Tier) -> None:
        match message:
            case messages.Want():
                self.start()
                self._wishes.append(_Wish(front, None))
            case messages.Return() if loan := self._loans.get(message.worker):
                self._take_back(front, loan, message)
            case messages.Tier():
                self.functions[message.function].tier = message.tier
                self._metrics.set_tier(message.function, message.tier)
                self._tell_all(message)
        self._lend()

    def forget(self, front: Link, fault: str | None) -> None:
        """With a fault, a worker that it has not returned may be half way through a message."""
        self._wishes = [wish for wish in self._wishes if wish.front is not front]
        for loan in self._loans.values():
            if loan.holder is front:
                if fault:
                    self._metrics.restarts.labels(self.name, "").inc()
                self._take_back(front, loan, messages.Return(self.name, loan.id, fault=fault))
        self._lend()

    async def _use(self, worker: Worker) -> str:
        loan = _Loan(next(self._ids), asyncio.get_running_loop().create_future())
        self._introduce(worker, loan)
        self._loans[loan.id] = loan
        self._lend()
        try:
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([loan.verdict])
            loan.gone = True
            self._wishes = [wish for wish in self._wishes if wish.loan is not loan]
            self._tell_all(messages.Gone(self.name, loan.id, worker.line.cut_off))
            if loan.holder:  # only it knows whether a batch was running
                await asyncio.wait([loan.verdict], timeout=_VERDICT_SECONDS)
        finally:
            del self._loans[loan.id]
        if loan.verdict.done() and (fault := loan.verdict.result()):
            return fault
        raise asyncio.CancelledError

    def _refuse_all(self, reply: Reply) -> None:
        self._tell_all(messages.RefuseAll(self.name, reply))

    def _is_wanted(self) -> bool:
        return bool(self._wishes)

    def _settle(self, error: str | None) -> None:
        super()._settle(error)
        self._tell_all(messages.Settled(self.name, error))

    def _introduce(self, worker: Worker, loan: _Loan) -> None:
        worker.line.release()
        if loan.id == 0:
            self._tell_all(messages.Described(self.name, self.functions))
        if isinstance(address := worker.address, list):
            for front in self._fronts:
                with contextlib.suppress(OSError):  # it has ended
                    socket.send_fds(front.parcels, [b"w"], address)
        self._tell_all(messages.Joined(self.name, loan.id, address if isinstance(address, str) else None))

    def _take_back(self, front: Link, loan: _Loan, message: messages.Return) -> None:
        loan.holder, loan.last_turn = None, message.last_turn
        if message.fault or loan.gone:
            loan.gone = True
            loan.verdict.set_result(message.fault)
            return
        if (wish := _Wish(front, None)) in self._wishes:  # it has had its turn
            self._wishes.remove(wish)
            self._wishes.append(wish)
        if message.again:
            self._wishes.append(_Wish(front, loan))

    def _lend(self) -> None:
        for loan in self._loans.values():
            if loan.gone or not self._wishes or (loan.holder and loan.recalled):
                continue
            wishes = [wish for wish in self._wishes if wish.loan in (None, loan)]
            if wishes and loan.holder is None:
                loan.holder, loan.recalled = wishes[0].front, False
                met = [wish for wish in wishes if wish.front is loan.holder]
                self._wishes = [wish for wish in self._wishes if wish not in met]
                wanted = any(wish.loan is None for wish in met)
                loan.holder.send(messages.Grant(self.name, loan.id, wanted, loan.last_turn))
        for loan in self._loans.values():
            if (holder := loan.holder) and not loan.recalled:
                loan.recalled = any(w.front is not holder and w.loan in (None, loan) for w in self._wishes)
                if loan.recalled:
                    holder.send(messages.Recall(self.name, loan.id))

    def _tell_all(self, message: messages.Message) -> None:
        for front in self._fronts:
            front.send(message)

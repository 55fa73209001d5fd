"""Decides what a free worker runs next. It never waits for a batch to fill, and knows no I/O."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from abreast.budget import Budget
from abreast_server.replies import Refusal, Reply

# A request's cost is its bytes, which grow with both the count and the length of its examples.
REQUEST_COST = 64
FIRST_BUDGET = 4 << 10
LARGEST_BUDGET = 32 << 20
_BUDGETS_KEPT = 1024


class Caller(Protocol):
    """Whoever waits for a reply, such as a future. Once it is done, its work is dropped."""

    def done(self) -> bool: ...

    def set_result(self, reply: Reply, /) -> None: ...


@dataclass(slots=True)
class Ticket:
    codec: str
    body: bytes
    caller: Caller
    arrived: float = 0.0
    suspect: bool = False  # it was in a batch that lost its worker, so it runs alone

    def answer(self, reply: Reply) -> None:
        if not self.caller.done():
            self.caller.set_result(reply)


@dataclass(slots=True)
class Batch:
    target: str
    began: float
    tickets: list[Ticket] = field(default_factory=list)
    cost: int = 0


class Scheduler:
    def __init__(self, clock: Callable[[], float], most_requests: int, most_bytes: int) -> None:
        self._clock = clock
        self._most_requests, self._most_bytes = most_requests, most_bytes
        self._queues: dict[str, deque[Ticket]] = {}  # never empty ones
        self._budgets: dict[str, Budget] = {}
        self.requests = 0
        self.bytes = 0

    def add(self, target: str, ticket: Ticket) -> None:
        size = len(ticket.body)
        if self.requests and (self.requests >= self._most_requests or self.bytes + size > self._most_bytes):
            raise Refusal("overloaded", "the queue is full: try again shortly")
        ticket.arrived = self._clock()
        if (queue := self._queues.get(target)) is None:
            queue = self._queues[target] = deque()
        queue.append(ticket)
        self.requests += 1
        self.bytes += size

    def take(self) -> Batch | None:
        """The oldest request, and those behind it for the same target up to that target's budget."""
        while self._queues:
            target = min(self._queues, key=lambda name: self._queues[name][0].arrived)
            if (batch := self._fill(target)).tickets:
                return batch
        return None

    def finish(self, batch: Batch) -> float:
        """Learns from how long the batch took, and returns that in seconds."""
        seconds = self._clock() - batch.began
        self._budget(batch.target).record(batch.cost, seconds)
        return seconds

    def retry_apart(self, batch: Batch) -> None:
        """Puts the requests back at the head of their queue, each to run alone."""
        for ticket in batch.tickets:
            ticket.suspect = True
            self.requests += 1
            self.bytes += len(ticket.body)
        self._queues.setdefault(batch.target, deque()).extendleft(reversed(batch.tickets))

    def answer_all(self, reply: Reply) -> None:
        while batch := self.take():
            for ticket in batch.tickets:
                ticket.answer(reply)

    def _fill(self, target: str) -> Batch:
        queue, budget = self._queues[target], self._budget(target).size
        batch = Batch(target, self._clock())
        tickets = batch.tickets
        while queue:
            ticket = queue[0]
            size = len(ticket.body)
            if tickets and (
                ticket.suspect or tickets[0].suspect or batch.cost + size + REQUEST_COST > budget
            ):
                return batch
            queue.popleft()
            self.requests -= 1
            self.bytes -= size
            if not ticket.caller.done():
                tickets.append(ticket)
                batch.cost += size + REQUEST_COST
        del self._queues[target]
        return batch

    def _budget(self, target: str) -> Budget:
        if target not in self._budgets:
            if len(self._budgets) >= _BUDGETS_KEPT:
                del self._budgets[next(iter(self._budgets))]
            self._budgets[target] = Budget(FIRST_BUDGET, LARGEST_BUDGET)
        return self._budgets[target]

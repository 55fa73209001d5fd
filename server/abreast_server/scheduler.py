"""Decides what a free worker runs next. A request that finds it idle never waits. It knows no I/O.

Requests wait in lanes, oldest first. Each function has one lane for single examples and one for bulk, and the
lane that has had the least time goes next. So a flood in one lane delays another by one batch.
"""

import itertools
import secrets
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from abreast.budget import Budget
from abreast_server.counting import holds_several
from abreast_server.replies import Refusal, Reply
from abreast_server.workers.messages import Pieces

# A request's cost is its bytes, which grow with both the count and the length of its examples.
REQUEST_COST = 64
FIRST_BUDGET = 4 << 10
LARGEST_BUDGET = 32 << 20
SINGLE_CODECS = frozenset({"json", "untyped"})
MOST_PAUSED = 8  # at one worker, which holds each one's examples and results
LINGER_SECONDS = 0.002
_LONG_TURN_SECONDS = 10 * LINGER_SECONDS
_LINGER_PRICE = 4  # a worker's idle time costs a lane more than its work does
_REGROUP_AFTER = 40  # lingers, so that a wait in vain costs little
_MANY_MORE = 4
_LIGHT_SECONDS = 25e-6  # for each request
_FEWEST_HALVED = 16
_LANES_KEPT = 1024
_PURGE_SECONDS = 0.1

next_request_id = itertools.count(secrets.randbits(28) << 36).__next__


class Caller(Protocol):
    """Whoever waits for a reply, such as a future. Once it is done, its work is dropped."""

    def done(self) -> bool: ...

    def set_result(self, reply: Reply, /) -> None: ...


@dataclass(slots=True)
class Ticket:
    codec: str
    body: bytes | Pieces
    caller: Caller
    id: int = field(default_factory=next_request_id)
    arrived: float = 0.0
    suspect: bool = False  # it was in a batch that lost its worker, so it runs alone
    culprits: dict[int, str] | None = None  # once it has lost one alone: error codes, by place of example
    stranded: int = 0  # times that it met a worker that was lost through no fault of its own

    def answer(self, reply: Reply) -> None:
        if not self.caller.done():
            self.caller.set_result(reply)


@dataclass(slots=True, eq=False)
class Lane:
    target: str
    bulk: bool
    served: float = 0.0  # seconds, on the scheduler's virtual clock
    last_turn: float = 0.0  # seconds
    is_light: bool = False  # its requests cost the front about as much as they cost a worker
    returning: int = 0  # callers who were answered while others were waiting
    budget: Budget = field(default_factory=lambda: Budget(FIRST_BUDGET, LARGEST_BUDGET))
    queue: deque[Ticket] = field(default_factory=deque)

    def end_turn(self, requests: int, seconds: float) -> None:
        self.last_turn, self.returning = seconds, requests if self.queue else 0
        self.is_light = not self.bulk and seconds < _LIGHT_SECONDS * (requests + _FEWEST_HALVED)

    def most_to_take(self) -> int:
        """Light callers go in two groups, so that the front answers one while a worker runs the other."""
        queued = len(self.queue)
        return (queued + self.returning + 1) // 2 if self.is_light and queued >= _FEWEST_HALVED else queued


@dataclass(slots=True, eq=False)
class Batch:
    """A worker may run a long one in slices. Between them it is paused, and takes turns as a lane does."""

    lane: Lane
    tickets: list[Ticket]
    bytes: int
    began: float  # its current slice
    served: float
    seconds: float = 0.0
    progress: int | None = None  # examples run, once it has been paused

    @property
    def abandoned(self) -> bool:
        return all(ticket.caller.done() for ticket in self.tickets)


class Scheduler:
    def __init__(self, clock: Callable[[], float], most_requests: int, most_bytes: int) -> None:
        self._clock = clock
        self._most_requests, self._most_bytes = most_requests, most_bytes
        self._lanes: dict[tuple[str, bool], Lane] = {}
        self._waiting: list[Lane] = []  # those with a queue
        self._virtual_now = 0.0
        self._next_purge = 0.0
        self.requests = 0  # queued or paused
        self.bytes = 0

    @property
    def has_queue(self) -> bool:
        """Whether there is work that any worker could take."""
        return bool(self._waiting)

    def add(self, target: str, ticket: Ticket) -> None:
        size = len(ticket.body)
        ticket.arrived = self._clock()
        if self.requests >= self._most_requests or self.bytes + size > self._most_bytes:
            self._make_room(size, ticket.arrived)
        key = target, ticket.codec not in SINGLE_CODECS and _is_bulk(ticket)
        lane = self._lanes.get(key) or self._new_lane(key)
        if not lane.queue:
            self._wake(lane)
        lane.queue.append(ticket)
        self.requests += 1
        self.bytes += size

    def take(self, paused: list[Batch]) -> Batch | None:
        """A new batch, or one out of `paused`, which holds those of the worker that asks."""
        while True:
            lanes = [lane for lane in self._waiting if not lane.bulk or len(paused) < MOST_PAUSED]
            lane = min(lanes, key=_turn, default=None)
            batch = min(paused, key=lambda each: each.served, default=None)
            if batch and (lane is None or batch.served < lane.served):
                paused.remove(batch)
                self._count(batch, -1)
                batch.began = self._clock()
            elif lane is None:
                return None
            else:
                batch = self._fill(lane)
            if batch.tickets:
                self._virtual_now = max(self._virtual_now, batch.served)
                return batch

    def ran(self, batch: Batch, progress: int | None, paused: list[Batch]) -> float:
        """Charges a slice, and returns its seconds. With `progress`, more of the batch is left."""
        seconds = self._clock() - batch.began
        batch.lane.end_turn(len(batch.tickets), seconds)
        batch.seconds += seconds
        batch.served += seconds
        if batch.progress is None:
            batch.lane.served += seconds
        if progress is not None:
            batch.progress = progress
            paused.append(batch)
            self._count(batch, 1)
        elif not batch.tickets[0].suspect:
            batch.lane.budget.record(batch.bytes + REQUEST_COST * len(batch.tickets), batch.seconds)
        return seconds

    def should_linger(self, lane: Lane, paused: list[Batch]) -> bool:
        """Whether to hold a long turn back a moment for the callers of `lane`, who have just been answered.

        Otherwise callers who wait for each reply would get one quick batch for each slow one of another lane.
        """
        if lane.queue or not self.requests:
            return False
        rivals = [(each.served, each.last_turn) for each in self._waiting]
        rivals += [(each.served, each.lane.last_turn) for each in paused]
        served, turn = min(rivals, default=(0.0, 0.0))
        return served > lane.served and turn > max(_LONG_TURN_SECONDS, 4 * lane.last_turn)

    def should_regroup(self, batch: Batch, paused: list[Batch]) -> bool:
        """Whether to let the many callers of a long batch, who have just been answered, come back together.

        Otherwise the first of them would get a batch to itself each time, which is a costly way to run it.
        """
        is_long = batch.lane.last_turn > _REGROUP_AFTER * LINGER_SECONDS
        return is_long and not paused and _MANY_MORE * (self.requests + 1) <= len(batch.tickets)

    def lingered(self, lane: Lane, since: float) -> None:
        lane.served += _LINGER_PRICE * (self._clock() - since)

    def put_back(self, batch: Batch) -> None:
        """Returns the requests of a batch that was running to the head of their lane."""
        if not batch.lane.queue:
            self._wake(batch.lane)
        batch.lane.queue.extendleft(reversed(batch.tickets))
        self._count(batch, 1)

    def put_back_paused(self, paused: list[Batch]) -> None:
        while paused:
            self._count(paused[-1], -1)
            self.put_back(paused.pop())

    def answer_all(self, reply: Reply) -> None:
        while batch := self.take([]):
            for ticket in batch.tickets:
                ticket.answer(reply)

    def _fill(self, lane: Lane) -> Batch:
        queue, room, most = lane.queue, lane.budget.size, lane.most_to_take()
        tickets: list[Ticket] = []
        queued, taken = len(queue), 0
        while queue:
            ticket = queue[0]
            size = len(ticket.body)
            if tickets and (size + REQUEST_COST > room or ticket.suspect or len(tickets) == most):
                break
            queue.popleft()
            self.bytes -= size
            if not ticket.caller.done():
                tickets.append(ticket)
                taken += size
                room = 0 if ticket.suspect else room - size - REQUEST_COST
        else:
            self._waiting.remove(lane)
        self.requests -= queued - len(queue)
        return Batch(lane, tickets, taken, self._clock(), lane.served)

    def _wake(self, lane: Lane) -> None:
        lane.served = max(lane.served, self._virtual_now)  # time spent idle earns no credit
        self._waiting.append(lane)

    def _count(self, batch: Batch, sign: int) -> None:
        self.requests += sign * len(batch.tickets)
        self.bytes += sign * batch.bytes

    def _new_lane(self, key: tuple[str, bool]) -> Lane:
        if len(self._lanes) >= _LANES_KEPT and (
            idle := next((each for each, lane in self._lanes.items() if not lane.queue), None)
        ):
            del self._lanes[idle]
        lane = self._lanes[key] = Lane(*key)
        return lane

    def _make_room(self, size: int, now: float) -> None:
        """Callers who have left must not keep others out."""
        if now >= self._next_purge:
            self._next_purge = now + _PURGE_SECONDS
            for lane in self._waiting:
                gone = [ticket for ticket in lane.queue if ticket.caller.done()]
                self.requests -= len(gone)
                self.bytes -= sum(len(ticket.body) for ticket in gone)
                lane.queue = deque(ticket for ticket in lane.queue if not ticket.caller.done())
            self._waiting = [lane for lane in self._waiting if lane.queue]
        if self.requests and (self.requests >= self._most_requests or self.bytes + size > self._most_bytes):
            raise Refusal("overloaded", "the queue is full: try again shortly")


def _is_bulk(ticket: Ticket) -> bool:
    return len(ticket.body) > FIRST_BUDGET or holds_several(ticket.codec, bytes(ticket.body))


def _turn(lane: Lane) -> tuple[float, float]:
    return lane.served, lane.queue[0].arrived

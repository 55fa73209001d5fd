"""Feeds workers from one queue, and decides who is at fault when one of them is lost."""

import asyncio
import math
import time
from typing import cast

from abreast_server.blobs import BlobStore
from abreast_server.metrics import SUBMITTED, Metrics
from abreast_server.replies import Reply, error_reply, missing_reply
from abreast_server.scheduler import LINGER_SECONDS, SINGLE_CODECS, Batch, Lane, Scheduler, Ticket
from abreast_server.settings import Settings
from abreast_server.workers.interface import Line
from abreast_server.workers.messages import FunctionInfo, Outcome, Work
from abreast_server.workers.reporting import Reporter

MOST_CULPRITS = 8  # in one request; each costs a worker
MOST_STRANDINGS = 16  # after which a request is taken for the cause


class _Alarm:
    """Cancels the current task once `due` has passed. Setting that is cheaper than a timer for each batch."""

    def __init__(self, longest_wait: float) -> None:
        self.due, self.rang = math.inf, False
        self._longest_wait, self._task = longest_wait, asyncio.current_task()
        self._check()

    def stop(self) -> None:
        self._timer.cancel()

    def _check(self) -> None:
        left = self.due - time.monotonic()
        if left > 0:
            self._timer = asyncio.get_running_loop().call_later(min(left, self._longest_wait), self._check)
        elif self._task:
            self.rang = True
            self._task.cancel()


class Feeder:
    """With `blobs` it is for submitted programs."""

    def __init__(self, pool: str, settings: Settings, metrics: Metrics, blobs: BlobStore | None) -> None:
        self.functions: dict[str, FunctionInfo] = {}
        self.scheduler = Scheduler(time.monotonic, settings.queue_requests, settings.queue_bytes)
        self.stopping = False
        self._pool, self._run_seconds, self._metrics, self._blobs = pool, settings.run_seconds, metrics, blobs
        self._idle: list[asyncio.Future[None]] = []
        self._reporter = Reporter()
        metrics.queued.labels(pool).set_function(lambda: self.scheduler.requests)

    def add(self, target: str, ticket: Ticket) -> None:
        self.scheduler.add(target, ticket)
        if self._idle:
            self._wake()

    def label(self, target: str) -> str:
        return target if self._blobs is None else SUBMITTED

    async def feed(self, line: Line) -> str:
        """Runs batches until the worker is lost in one, and returns the reason."""
        loop = asyncio.get_running_loop()
        paused: list[Batch] = []
        alarm = _Alarm(self._run_seconds)
        try:
            while True:
                batch = await self._next_batch(line, paused)
                first = batch.tickets[0]
                # Workers that die together are noticed one by one, and a suspect has no second chance.
                probing = first.suspect and batch.progress is None
                try:
                    alarm.due = batch.began + self._run_seconds
                    if probing:
                        await line.run(Work(first.id, batch.lane.target, [], [], abandoned=True))
                        probing = False
                    outcome = await self._run(line, batch, alarm)
                    alarm.due = math.inf
                except BaseException:  # cancelled too: by the alarm, or as the worker's end is noticed
                    if self.stopping:
                        self.scheduler.put_back(batch)
                        return "it was still running a batch when the drain ended"
                    if (probing or line.cut_off) and first.stranded < MOST_STRANDINGS:
                        self._excuse(batch)
                        return "its actor or its node was lost" if line.cut_off else "it died while idle"
                    return self._blame(batch, "run_time_limit" if alarm.rang else "worker_died")
                waited = batch.began - first.arrived if batch.progress is None else None
                seconds = self.scheduler.ran(batch, outcome.progress, paused)
                if self.scheduler.requests:  # the worker runs its next batch while these replies are written
                    loop.call_soon(self._deliver, batch, outcome, waited, seconds)
                else:
                    self._deliver(batch, outcome, waited, seconds)
                if outcome.progress is None and self.scheduler.should_linger(batch.lane, paused):
                    await self._linger(batch.lane)
                elif self.scheduler.should_regroup(batch, paused):
                    await asyncio.sleep(LINGER_SECONDS)
        finally:
            alarm.stop()
            self.scheduler.put_back_paused(paused)
            self._wake()

    async def _next_batch(self, line: Line, paused: list[Batch]) -> Batch:
        while (batch := self.scheduler.take(paused)) is None:
            self._idle.append(turn := asyncio.get_running_loop().create_future())
            await turn
        if self._idle and self.scheduler.requests:
            self._wake()
        return batch

    async def _linger(self, lane: Lane) -> None:
        since, turn = time.monotonic(), asyncio.get_running_loop().create_future()
        self._idle.append(turn)
        try:
            await asyncio.wait([turn], timeout=LINGER_SECONDS)
        finally:
            if turn in self._idle:
                self._idle.remove(turn)
        self.scheduler.lingered(lane, since)

    def _wake(self) -> bool:
        """The worker that was busy last has the warmest caches. False if none is idle."""
        while self._idle:
            if not (turn := self._idle.pop()).done():
                turn.set_result(None)
                return True
        return False

    async def _run(self, line: Line, batch: Batch, alarm: _Alarm) -> Outcome:
        first = batch.tickets[0]
        if batch.progress is not None:
            return await line.run(Work(first.id, batch.lane.target, [], [], abandoned=batch.abandoned))
        codecs, bodies = [each.codec for each in batch.tickets], [each.body for each in batch.tickets]
        work = Work(first.id, batch.lane.target, codecs, cast("list[bytes]", bodies), first.suspect)
        if first.culprits is not None:
            work.culprits = {place: (code, self._stopped(code)) for place, code in first.culprits.items()}
        while (outcome := await line.run(work)).needs and self._blobs is not None:
            files = {digest: path for digest in outcome.needs if (path := self._blobs.path(digest))}
            if files.keys() >= set(outcome.needs):
                left, alarm.due = alarm.due - time.monotonic(), math.inf  # moving weights is not running
                files = await line.fetch(files)
                alarm.due = time.monotonic() + left
            if missing := [digest for digest in outcome.needs if digest not in files]:
                return Outcome([missing_reply(missing)] * len(bodies))
            work.blobs |= files
        return outcome

    def _deliver(self, batch: Batch, outcome: Outcome, waited: float | None, seconds: float) -> None:
        target = batch.lane.target
        for ticket, reply in zip(batch.tickets, outcome.replies, strict=False):
            if not ticket.caller.done():
                ticket.caller.set_result(reply)
        self._metrics.record(self.label(target), outcome, waited, seconds)
        if outcome.traces:
            self._reporter.failed(self.label(target), _failed(batch.tickets, outcome.replies), outcome.traces)
        if outcome.tier and outcome.tier != self.functions[target].tier:
            self.functions[target].tier = outcome.tier
            self._report_tier(target, outcome.tier)

    def _report_tier(self, function: str, tier: str) -> None:
        self._metrics.set_tier(function, tier)

    def _excuse(self, batch: Batch) -> None:
        """Several workers may go down with one machine, and a request may meet each of them in turn."""
        for ticket in batch.tickets:
            ticket.stranded += 1
        self.scheduler.put_back(batch)
        self._metrics.restarts.labels(self._pool, "").inc()

    def _blame(self, batch: Batch, code: str) -> str:
        """Narrows the search: from a batch to one request, then to one example of it."""
        first, label = batch.tickets[0], self.label(batch.lane.target)
        self._metrics.restarts.labels(self._pool, label).inc()
        guilty = False
        if not first.suspect and (code == "worker_died" or len(batch.tickets) > 1):
            for ticket in batch.tickets:  # one death proves nothing: it may have been killed from outside
                ticket.suspect = True
        elif first.codec in SINGLE_CODECS or (first.suspect and batch.progress is None):
            guilty = True  # a suspect that holds several examples reports progress before it runs any
        elif first.culprits is None or batch.progress is None:
            first.suspect, first.culprits = True, {}
        else:
            guilty = batch.progress in first.culprits or len(first.culprits) == MOST_CULPRITS
            first.culprits[batch.progress] = code
        if guilty or first.culprits:
            self._reporter.failed(label, [first], [self._stopped(code)])
        if guilty:
            first.answer(error_reply(code, self._stopped(code)))
            self._metrics.errors.labels(label, code).inc()
        else:
            self.scheduler.put_back(batch)
        return f"a batch of {label} ended in {code}"

    def _stopped(self, code: str) -> str:
        limit = f"ran past the limit of {self._run_seconds:g} s"
        return f"the example was stopped: it {'killed its worker' if code == 'worker_died' else limit}"


def _failed(tickets: list[Ticket], replies: list[Reply]) -> list[Ticket]:
    """Those that may hold a failure. A reply with many examples lists its failures inside a 200."""
    pairs = zip(tickets, replies, strict=False)
    return [
        each for each, reply in pairs if reply.status != 200 or each.codec not in SINGLE_CODECS
    ] or tickets

from concurrent.futures import Future

import pytest

from abreast_server.replies import Refusal
from abreast_server.scheduler import Scheduler, Ticket


class Bench:
    def __init__(self, most_requests=10**6, most_bytes=10**9):
        self.now = 0.0
        self.scheduler = Scheduler(lambda: self.now, most_requests, most_bytes)

    def add(self, target, body=b"x" * 100):
        self.now += 1e-6
        ticket = Ticket("json", body, Future())
        self.scheduler.add(target, ticket)
        return ticket

    def settled_batch_size(self, seconds_for):
        for _ in range(20):
            while self.scheduler.requests < 2000:
                self.add("f")
            batch = self.scheduler.take()
            self.now += seconds_for(len(batch.tickets))
            self.scheduler.finish(batch)
        return len(batch.tickets)


def test_a_lone_request_does_not_wait():
    bench = Bench()
    ticket = bench.add("f")
    assert bench.scheduler.take().tickets == [ticket]
    assert bench.scheduler.take() is None


def test_the_oldest_goes_first_and_brings_its_kind():
    bench = Bench()
    first, other, second = bench.add("f"), bench.add("g"), bench.add("f")
    assert bench.scheduler.take().tickets == [first, second]
    assert bench.scheduler.take().tickets == [other]


def test_batches_follow_measured_cost():
    assert Bench().settled_batch_size(lambda count: 1e-6 * count) == 2000
    assert 100 <= Bench().settled_batch_size(lambda count: 1e-3 * count) <= 250


def test_a_high_fixed_cost_does_not_end_batching():
    assert Bench().settled_batch_size(lambda count: 2 + 1e-4 * count) == 2000


def test_work_for_a_caller_who_has_left_is_dropped():
    bench = Bench()
    gone, waiting = bench.add("f"), bench.add("g")
    gone.caller.cancel()
    assert bench.scheduler.take().tickets == [waiting]
    assert (bench.scheduler.requests, bench.scheduler.bytes) == (0, 0)


def test_the_requests_of_a_lost_batch_run_first_and_alone():
    bench = Bench()
    lost = [bench.add("f"), bench.add("f")]
    batch = bench.scheduler.take()
    later = [bench.add("f"), bench.add("f")]
    bench.scheduler.retry_apart(batch)
    assert [bench.scheduler.take().tickets for _ in range(3)] == [lost[:1], lost[1:], later]


@pytest.mark.parametrize("limit", [{"most_requests": 2}, {"most_bytes": 250}])
def test_the_queue_is_bounded(limit):
    bench = Bench(**limit)
    bench.add("f"), bench.add("g")
    with pytest.raises(Refusal, match="queue is full"):
        bench.add("f")
    bench.scheduler.take()
    bench.add("f")

from concurrent.futures import Future

import pytest

from abreast.wire import parts as wire
from abreast_server import v2
from abreast_server.replies import Refusal
from abreast_server.scheduler import MOST_PAUSED, Scheduler, Ticket


class Bench:
    def __init__(self, most_requests=10**6, most_bytes=10**9):
        self.now = 0.0
        self.scheduler = Scheduler(lambda: self.now, most_requests, most_bytes)
        self.paused = []

    def add(self, target, body=b"x" * 100, codec="json"):
        self.now += 1e-6
        ticket = Ticket(codec, body, Future())
        self.scheduler.add(target, ticket)
        return ticket

    def take(self):
        return self.scheduler.take(self.paused)

    def spend(self, batch, seconds, progress=None):
        self.now += seconds
        self.scheduler.ran(batch, progress, self.paused)

    def settled_batch_size(self, seconds_for):
        for _ in range(20):
            while self.scheduler.requests < 2000:
                self.add("f")
            batch = self.take()
            self.spend(batch, seconds_for(len(batch.tickets)))
        return len(batch.tickets)


def test_a_lone_request_does_not_wait():
    bench = Bench()
    ticket = bench.add("f")
    assert bench.take().tickets == [ticket]
    assert bench.take() is None


def test_the_oldest_goes_first_and_brings_its_kind():
    bench = Bench()
    first, other, second = bench.add("f"), bench.add("g"), bench.add("f")
    assert bench.take().tickets == [first, second]
    assert bench.take().tickets == [other]


def test_batches_follow_measured_cost():
    assert Bench().settled_batch_size(lambda count: 5e-5 * count) == 2000
    assert 100 <= Bench().settled_batch_size(lambda count: 1e-3 * count) <= 250


@pytest.mark.parametrize(("seconds", "sizes"), [(0.0005, [32] * 4), (0.005, [64] * 4)])
def test_only_callers_of_a_light_function_go_in_two_groups(seconds, sizes):
    bench, answered, taken = Bench(), 64, []
    for _ in range(8):
        if not bench.scheduler.requests:
            for _ in range(answered):
                bench.add("f", b"")
            answered = 0
        batch = bench.take()
        for _ in range(answered):
            bench.add("f", b"")
        bench.spend(batch, seconds)
        taken.append(answered := len(batch.tickets))
    assert taken[-4:] == sizes


def test_a_high_fixed_cost_does_not_end_batching():
    assert Bench().settled_batch_size(lambda count: 2 + 1e-4 * count) == 2000


def test_work_for_a_caller_who_has_left_is_dropped():
    bench = Bench()
    gone, waiting = bench.add("f"), bench.add("g")
    gone.caller.cancel()
    assert bench.take().tickets == [waiting]
    assert (bench.scheduler.requests, bench.scheduler.bytes) == (0, 0)


def test_the_requests_of_a_lost_batch_run_first_and_alone():
    bench = Bench()
    lost = [bench.add("f"), bench.add("f")]
    batch = bench.take()
    later = [bench.add("f"), bench.add("f")]
    for ticket in lost:
        ticket.suspect = True
    bench.scheduler.put_back(batch)
    assert [bench.take().tickets for _ in range(3)] == [lost[:1], lost[1:], later]


@pytest.mark.parametrize("limit", [{"most_requests": 2}, {"most_bytes": 250}])
def test_the_queue_is_bounded(limit):
    bench = Bench(**limit)
    bench.add("f"), bench.add("g")
    with pytest.raises(Refusal, match="queue is full"):
        bench.add("f")
    bench.take()
    bench.add("f")


def test_callers_who_have_left_make_room():
    bench = Bench(most_requests=2)
    gone, waiting = bench.add("g"), bench.add("f")
    gone.caller.cancel()
    later = bench.add("f")
    assert bench.take().tickets == [waiting, later]
    assert (bench.take(), bench.scheduler.requests, bench.scheduler.bytes) == (None, 0, 0)


@pytest.mark.parametrize("single", ["f", "g"])
def test_a_backlog_of_bulk_delays_a_single_request_by_one_batch(single):
    bench = Bench()
    for _ in range(100):
        bench.add("f", bytes(10_000), "binary")
    for _ in range(5):
        running = bench.take()
        ticket = bench.add(single)
        bench.spend(running, 0.25)
        batch = bench.take()
        assert batch.tickets == [ticket]
        bench.spend(batch, 0.001)


def binary(count):
    return wire.encode(wire.pack([(0.5, "text")] * count)), "binary"


def inference(count):
    body = b'{"inputs": [{"name": "x", "shape": [%d, 3], "datatype": "FP32"}]}' % count
    return v2.wrap("f", len(body), body + bytes(12 * count)), "v2"


@pytest.mark.parametrize("request_of", [binary, inference])
def test_a_short_request_is_bulk_if_it_holds_several_examples(request_of):
    bench, codec = Bench(), request_of(1)[1]
    several = bench.add("f", *request_of(2))
    damaged = [v2.wrap("f", 2000, b"[" * 2000), b"\x91\x81\xa1k" + b"\x91" * 1500][codec == "binary"]
    singles = [bench.add("f"), bench.add("f", *request_of(1)), bench.add("f", damaged, codec)]
    assert [bench.take().tickets, bench.take().tickets] == [[several], singles]


def test_busy_functions_share_time_equally_whatever_came_before():
    bench, seconds, spent = Bench(), {"slow": 0.2, "quick": 0.01}, {"slow": 0, "quick": 0}
    for _ in range(50):
        bench.add("slow")
        bench.spend(bench.take(), 1)
    bench.add("slow"), bench.add("quick")
    for _ in range(1000):
        target = (batch := bench.take()).lane.target
        bench.add(target)
        bench.spend(batch, seconds[target])
        spent[target] += seconds[target]
    assert spent["slow"] == pytest.approx(spent["quick"], abs=1.3)


def test_a_paused_batch_takes_turns_and_still_counts_as_queued():
    bench = Bench()
    bench.add("f", bytes(10_000), "binary")
    long = bench.take()
    for progress in range(1, 4):
        bench.spend(long, 0.25, progress)
        assert (bench.scheduler.requests, bench.scheduler.bytes) == (1, 10_000)
        single = bench.add("f")
        assert bench.take().tickets == [single]
        assert bench.take() is long
    assert (bench.scheduler.requests, bench.scheduler.bytes) == (0, 0)


def test_a_worker_holds_few_paused_batches_and_gives_them_back():
    bench = Bench()
    tickets = [bench.add(f"f{n}", bytes(10_000), "binary") for n in range(2 * MOST_PAUSED)]
    for _ in range(100):
        bench.spend(bench.take(), 0.25, progress=1)
    assert len(bench.paused) == MOST_PAUSED
    bench.scheduler.put_back_paused(bench.paused)
    assert {batch.tickets[0].id for batch in iter(bench.take, None)} == {ticket.id for ticket in tickets}
    assert (bench.scheduler.requests, bench.scheduler.bytes) == (0, 0)


def test_callers_who_wait_for_each_reply_get_their_share_beside_a_slow_function():
    bench = Bench()
    bench.add("slow")
    slow = bench.take()
    bench.add("slow"), bench.add("quick")
    bench.spend(slow, 0.2)
    turns = 0
    while (batch := bench.take()).lane.target == "quick":
        turns += 1
        bench.spend(batch, 0.001)
        if bench.scheduler.should_linger(batch.lane, bench.paused):
            bench.add("quick")
            bench.scheduler.lingered(batch.lane, since=bench.now - 0.00025)
    assert turns == pytest.approx(100, abs=2)
    bench.spend(batch, 0.2)
    assert not bench.scheduler.should_linger(batch.lane, bench.paused)


@pytest.mark.parametrize(
    ("callers", "seconds", "queued", "waits"),
    [(32, 0.2, 0, True), (1, 0.2, 0, False), (32, 0.001, 0, False), (32, 0.2, 30, False)],
    ids=["many after a long batch", "a lone caller", "a quick batch", "a full batch is waiting"],
)
def test_callers_are_let_come_back_together_only_where_it_pays(callers, seconds, queued, waits):
    bench = Bench()
    for _ in range(callers):
        bench.add("f", b"x")
    batch = bench.take()
    for _ in range(queued):
        bench.add("f")
    bench.spend(batch, seconds)
    assert bench.scheduler.should_regroup(batch, bench.paused) is waits

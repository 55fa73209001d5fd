"""HTTP as it comes off a socket, by the shortcut and by the ASGI app."""

import contextlib
import gzip
import json
import os
import re
import signal
import socket
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from tests.server.soak import APP, KINDS, MANNERS, soak
from tests.servers import post, serve, wait_until

from abreast_server.scheduler import Ticket
from abreast_server.workers.reporting import Reporter

ROUTE = "/v1/functions/affine"
LIMIT = 1 << 20


@pytest.fixture(scope="module")
def exact():
    with serve(APP, "--workers", 1, "--threads", 1, "--body-bytes", LIMIT) as server:
        yield server


def affine(number, *headers):
    return post(ROUTE, b'{"x": [%d]}' % number, *headers)


def exchange(server, pieces, replies):
    """Each reply's result, or else its status."""
    with socket.create_connection(server.address, 60) as caller, caller.makefile("rb") as incoming:
        caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(ConnectionError):  # it may refuse before all is sent
            for piece in pieces:
                caller.sendall(piece)
                time.sleep(0.002)
        outcomes = []
        for _ in range(replies):
            head = b"".join(iter(lambda: incoming.readline() or b"\r\n", b"\r\n"))
            body = incoming.read(int(re.search(rb"content-length: (\d+)", head)[1]))
            status = int(head[9:12])
            outcomes.append(json.loads(body).get("result", 200) if status == 200 else status)
        return outcomes


def test_a_request_may_be_cut_anywhere(exact):
    data = affine(1) + affine(2)
    for cut in range(1, len(data), 3):
        assert exchange(exact, [data[:cut], data[cut:]], 2) == [[4], [7]]


def test_pipelined_requests_of_both_kinds_are_answered_in_order(exact):
    chunked = (
        f"POST {ROUTE} HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n".encode()
        + b'4\r\n{"x"\r\n6\r\n: [2]}\r\n0\r\n\r\n'
    )
    probe = b"GET /health/live HTTP/1.1\r\nHost: localhost\r\n\r\n"
    requests = [affine(0), affine(1), chunked, probe, affine(3), post("/v1/functions/none", b"{}"), affine(4)]
    expected = [[1], [4], [7], 200, [10], 404, [13]]
    assert exchange(exact, [b"".join(requests)], 7) == expected
    assert exchange(exact, requests, 7) == expected


def test_a_body_that_looks_like_a_request_is_not_one(exact):
    inner = affine(1)
    outer = post("/nowhere", inner)
    assert exchange(exact, [outer[: -len(inner)], inner, affine(2)], 2) == [404, [7]]


@pytest.mark.parametrize(
    ("header", "status"),
    [
        ("Content-Length: 3", 400),
        ("Transfer-Encoding: chunked", 400),
        ("Origin: https://page.example", 403),
        ("Abreast-Timeout: soon", 400),
        ("Content-Encoding: br", 400),
    ],
)
def test_the_shortcut_lets_no_bad_head_through(exact, header, status):
    assert exchange(exact, [affine(1), affine(1, header)], 2) == [[4], status]


def test_endless_headers_are_refused(exact):
    pieces = [b"GET / HTTP/1.1\r\nHost: localhost\r\nLong: ", *[b"a" * 8192] * 9]
    assert exchange(exact, pieces, 1) == [413]


def test_long_bodies_and_long_replies_keep_to_their_callers(exact):
    def send(number):
        xs = list(range(number, number + 9000 * number))
        return exact.call("affine", x=xs).json()["result"] == [3 * x + 1 for x in xs]

    with ThreadPoolExecutor(6) as threads:
        assert all(threads.map(send, [*range(1, 13)] * 2))


def test_a_long_body_is_refused_before_it_is_sent(exact):
    assert exchange(exact, [post(ROUTE, bytes(LIMIT + 1))[:200]], 1) == [413]


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
def test_compressed_bodies_are_bounded(exact, encoding, compress):
    def send(body):
        return exchange(exact, [post(ROUTE, body, f"Content-Encoding: {encoding}")], 1)[0]

    good = b'{"x": [1]}'
    assert send(compress(good.ljust(LIMIT))) == [4]
    assert send(compress(good.ljust(LIMIT + 1))) == 413
    assert [send(each) for each in (good, compress(good)[:-3], compress(good) + b"more")] == [400] * 3


@pytest.mark.parametrize("headers", [{}, {"connection": "close"}], ids=["shortcut", "ASGI"])
def test_the_log_has_the_traceback_under_the_requests_id(exact, headers):
    reply = exact.call("negate", headers, text="one\nforged line")
    assert (reply.status_code, "Traceback" in reply.text, "exact.py" in reply.text) == (422, False, False)
    exact.wait_for_log(rf"{reply.headers['x-request-id']}:\nTraceback.*\n( .*\n)*.*exact\.py")
    assert "\nforged" not in exact.log()


def test_callers_cannot_flood_the_log(caplog):
    now, tickets = [0.0], [Ticket("json", b"", None)]
    reporter = Reporter(lambda: now[0])
    for _ in range(1000):
        reporter.failed("f", tickets, ["cause"])
    now[0] += 1
    reporter.failed("f", tickets, ["cause"])
    assert len(caplog.records) == 201
    assert "800 earlier reports were left out" in caplog.messages[-1]


def test_metrics_are_kept_for_each_function(exact):
    before = exact.metric("abreast_batch_size_sum", function="look_up")
    assert [exact.call("look_up", index=index, tag=0).status_code for index in (1, 5000)] == [200, 422]
    assert exact.metric("abreast_batch_size_sum", function="look_up") == before + 2
    assert exact.metric("abreast_errors_total", function="look_up", code="function_error") >= 1
    assert exact.metric("abreast_tier", function="look_up", abreast_tier="plan") == 1
    assert exact.metric("abreast_queue_seconds_count", function="look_up") >= 2


def test_a_function_sees_a_weight_that_another_has_changed(exact):
    for value in (2, 5):
        assert exact.call("set_weight", value=value).json() == {"result": 9 * value}
        assert exact.call("product", x=[1, 2, 3]).json() == {"result": [6 * value] * 3}


def test_a_short_soak_in_which_a_worker_is_killed(exact):
    """It checks every reply. Only the long one can judge memory."""
    (worker,) = exact.workers()
    before = exact.metric("abreast_batch_size_sum", function="negate")
    with ThreadPoolExecutor() as threads:
        soaking = threads.submit(soak, exact, 8000, stages=1)
        wait_until(
            lambda: soaking.done() or exact.metric("abreast_batch_size_sum", function="negate") > before
        )
        os.kill(worker, signal.SIGKILL)
        tally, _ = soaking.result()
    assert tally.keys() == {*KINDS, *MANNERS}
    assert exact.metric("abreast_worker_restarts_total") == 1

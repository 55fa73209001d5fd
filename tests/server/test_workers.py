import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from tests.servers import ROOT, SERVE, environment, is_running, post, running, serve, wait_until

from abreast import submit
from abreast.wire import parts as wire
from abreast.wire.arrays import as_ndarrays

APPS = ROOT / "tests/server/apps"


@pytest.fixture(scope="module")
def faulty():
    with serve(APPS / "faulty.py", "--workers", 1, "--run-seconds", 2, "--queue-requests", 8) as server:
        server.offset = server.call("shift", number=0, order="work").json()["result"]
        yield server


def send(server, orders, meanwhile=lambda: None):
    """Sends each order with its position as its number, behind a slow one so that they share a batch."""
    with server.held_up("shift", number=-1, order="dawdle") as threads:
        replies = [
            threads.submit(server.call, "shift", number=n, order=each) for n, each in enumerate(orders)
        ]
        meanwhile()
    outcomes = []
    for number, reply in enumerate(each.result() for each in replies):
        if reply.is_success:
            assert reply.json()["result"] == pytest.approx(number + server.offset)
        outcomes.append("ok" if reply.is_success else (reply.status_code, reply.json()["error"]["code"]))
    return outcomes


@pytest.mark.parametrize(
    ("order", "outcome"),
    [
        ("die", (500, "worker_died")),
        ("poison", (500, "worker_died")),
        ("hang", (504, "run_time_limit")),
        ("exhaust", (500, "out_of_memory")),
    ],
)
def test_a_harmful_example_fails_alone(faulty, order, outcome):
    assert send(faulty, ["work", order, "work"]) == ["ok", outcome, "ok"]


def bulk(server, orders):
    body = wire.encode(wire.pack((float(number), order) for number, order in enumerate(orders)))
    outcomes = wire.unpack(
        wire.decode(server.http.post("/v1/batches/shift", content=body).content), as_ndarrays
    )
    for number, outcome in enumerate(outcomes):
        assert type(outcome) is wire.Failure or outcome == pytest.approx(number + server.offset)
    return [outcome.code if type(outcome) is wire.Failure else "ok" for outcome in outcomes]


def test_an_example_that_kills_its_worker_is_found_within_one_request(faulty):
    restarts = faulty.metric("abreast_worker_restarts_total", function="shift")
    assert (
        bulk(faulty, ["work"] * 70 + ["die"] + ["work"] * 29) == ["ok"] * 70 + ["worker_died"] + ["ok"] * 29
    )
    assert faulty.metric("abreast_worker_restarts_total", function="shift") == restarts + 3


def test_a_long_request_outlasts_the_run_limit_and_lets_others_in(faulty):
    assert send(faulty, ["work"]) == ["ok"]  # the worker is up
    with ThreadPoolExecutor() as threads:
        long = threads.submit(bulk, faulty, ["say begun", *["plod"] * 800, "say ended"])
        faulty.wait_for_log("say begun")
        assert faulty.call("shift", number=1, order="say between").is_success
        assert long.result() == ["ok"] * 802
    assert re.findall("say (begun|between|ended)", faulty.log()) == ["begun", "between", "ended"]


@pytest.mark.parametrize("headers", [[], ["Connection: close"]], ids=["shortcut", "ASGI"])
def test_work_for_a_caller_who_has_left_is_dropped(faulty, headers):
    request = post("/v1/functions/shift", b'{"number": 1, "order": "say unwanted"}', *headers)
    with (
        faulty.held_up("shift", number=0, order="dawdle"),
        socket.create_connection(faulty.address) as caller,
    ):
        caller.sendall(request)
        caller.shutdown(socket.SHUT_WR)
        assert caller.recv(1) == b""
    assert faulty.call("shift", number=0, order="work").is_success
    assert "unwanted" not in faulty.log()


def test_a_long_request_stops_when_its_deadline_passes(faulty):
    body = wire.encode(wire.pack((0.0, order) for order in [*["plod"] * 2000, "say too late"]))
    reply = faulty.http.post("/v1/batches/shift", content=body, headers={"abreast-timeout": "0.2"})
    assert reply.json()["error"]["code"] == "deadline"
    wait_until(lambda: not faulty.metric("abreast_queued_requests"))
    assert bulk(faulty, ["work"] * 2) == ["ok"] * 2
    assert "too late" not in faulty.log()
    assert faulty.metric("abreast_errors_total", function="shift", code="deadline") == 1


def test_killing_the_worker_loses_no_request(faulty):
    (worker,) = faulty.workers()

    def kill():
        wait_until(lambda: faulty.metric("abreast_queued_requests"))
        os.kill(worker, signal.SIGKILL)
        wait_until(lambda: faulty.http.get("/health/ready").status_code == 503)

    assert send(faulty, ["work"] * 3, kill) == ["ok"] * 3
    assert faulty.http.get("/health/ready").status_code == 200


def test_overload_is_refused(faulty):
    assert set(send(faulty, ["work"] * 20)) == {"ok", (429, "overloaded")}


def test_sigterm_drains_and_ends_the_workers(faulty):
    """The last to use this server."""
    (worker,) = faulty.workers()

    def terminate():
        wait_until(lambda: faulty.metric("abreast_queued_requests"))
        faulty.process.terminate()

    assert send(faulty, ["work"], terminate) == ["ok"]
    assert faulty.process.wait(30) == 0
    assert not is_running(worker)


def test_an_app_that_fails_to_load_exits_with_its_traceback(tmp_path):
    (tmp_path / "app.py").write_text("import math\nmath.sqrt(-1)\n")
    command = [*SERVE, tmp_path / "app.py", "--port", "0"]
    ended = subprocess.run(command, capture_output=True, text=True, env=environment(), timeout=90)
    assert ended.returncode == 1
    assert 'app.py", line 2' in ended.stderr


def test_a_server_told_to_use_cuda_exits_if_there_is_none():
    command, hidden = [*SERVE, "--device", "cuda", "--port", "0"], environment(CUDA_VISIBLE_DEVICES="")
    ended = subprocess.run(command, capture_output=True, text=True, env=hidden, timeout=90)
    assert ended.returncode == 1
    assert ended.stderr == "abreast: cannot start: the device is set to cuda, but torch finds no GPU\n"


def test_a_worker_with_other_weights_is_refused(tmp_path):
    (tmp_path / "app.py").write_text(
        "import os, torch, abreast_server\n"
        "service, weight = abreast_server.Service(), torch.tensor(os.getpid())\n"
        "service.function(example=torch.ones(1), name='f', tier='loop')(lambda x: x * weight)\n"
    )
    command = [*SERVE, tmp_path / "app.py", "--port", "0", "--workers", "2"]
    ended = subprocess.run(command, capture_output=True, text=True, env=environment(), timeout=90)
    assert ended.returncode == 1
    assert "the weights of 'f' differ" in ended.stderr


def test_a_mounted_service_works_and_its_worker_dies_with_it():
    with running([sys.executable, APPS / "mounted.py"], "startup complete") as server:
        assert server.http.get("/own").json() == "the app's own route"
        assert server.http.post("/models/v1/functions/double", json={"x": [1]}).json() == {"result": [2]}
        assert server.http.get("/models/openapi.json").json()["servers"] == [{"url": "/models"}]
        assert submit("double", [[3.0]], server.url + "/models").result()[0].tolist() == [6]
        (worker,) = server.workers()
        server.process.kill()
        wait_until(lambda: not is_running(worker), 10)

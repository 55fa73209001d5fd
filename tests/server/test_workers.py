import os
import signal
import subprocess
import sys

import pytest
from tests.servers import ROOT, SERVE, environment, is_running, running, serve, wait_until

from abreast import submit

APPS = ROOT / "tests/server/apps"


@pytest.fixture(scope="module")
def faulty():
    with serve(APPS / "faulty.py", "--run-seconds", 1.5, "--queue-requests", 8) as server:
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
    [("die", (500, "worker_died")), ("hang", (504, "run_time_limit")), ("exhaust", (500, "out_of_memory"))],
)
def test_a_harmful_example_fails_alone(faulty, order, outcome):
    assert send(faulty, ["work", order, "work"]) == ["ok", outcome, "ok"]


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

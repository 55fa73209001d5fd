"""Two fronts that share workers. Each test says which front a request goes through."""

import contextlib
import hashlib
import os
import re
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch
from tests.oracle import assert_same, loop
from tests.server.soak import APP, KINDS, MANNERS, soak
from tests.server.test_workers import APPS, bulk
from tests.servers import SERVE, children, environment, family, is_running, serve, signal_family, wait_until

from abreast import submit


@contextlib.contextmanager
def faulty_server(*flags):
    with (
        serve(APPS / "faulty.py", "--fronts", 2, *flags) as server,
        server.through_each_front(2, "shift", number=0, order="work") as server.fronts,
    ):
        server.offset = server.call("shift", number=0, order="work").json()["result"]
        for front in server.fronts:
            front.offset = server.offset
        yield server


@pytest.fixture(scope="module")
def faulty():
    with faulty_server("--workers", 1, "--run-seconds", 1.5, "--cache-bytes", 1 << 20) as server:
        yield server


def outcome(front, number, order):
    reply = front.call("shift", number=number, order=order)
    if not reply.is_success:
        return reply.json()["error"]["code"]
    assert reply.json()["result"] == pytest.approx(number + front.offset)
    return "ok"


def workers(server):
    return children(server.process.pid, "workers.main")


def restarts(server):
    return server.metric("abreast_worker_restarts_total")


@pytest.mark.parametrize(
    ("order", "code", "lost"), [("hang", "run_time_limit", 1), ("dawdle and die", "worker_died", 2)]
)
def test_a_request_that_only_waited_for_a_worker_that_another_front_lost_is_not_blamed(
    faulty, order, code, lost
):
    one, other = faulty.fronts
    pauses, before = faulty.log().count("pausing"), restarts(faulty)
    with ThreadPoolExecutor() as threads:
        harmful = threads.submit(outcome, one, 1, order)
        wait_until(lambda: faulty.log().count("pausing") > pauses)
        number = 2
        while not harmful.done():
            assert outcome(other, number := number + 1, "work") == "ok"
    assert (harmful.result(), number > 2) == (code, True)
    assert restarts(faulty) == before + lost
    assert faulty.metric("abreast_errors_total", code=code) == 1


def test_a_long_request_lets_the_other_front_in_and_outlives_the_worker_that_held_it(faulty):
    one, other = faulty.fronts
    assert outcome(one, 0, "work") == "ok"
    (worker,) = workers(faulty)
    with ThreadPoolExecutor() as threads:
        long = threads.submit(bulk, one, ["say begun", *["plod"] * 400, "say ended"])
        faulty.wait_for_log("say begun")
        assert outcome(other, 1, "say between") == "ok"
        os.kill(worker, signal.SIGKILL)
        assert outcome(other, 2, "work") == "ok"
        assert long.result() == ["ok"] * 402
    assert re.findall("say (begun|between|ended)", faulty.log()) == ["begun", "between", "begun", "ended"]


def test_each_front_shows_the_whole_servers_metrics(faulty):
    before = faulty.metric("abreast_batch_size_sum", function="shift")
    for number, front in enumerate(faulty.fronts, 1):
        assert bulk(front, ["work"] * 10 * number) == ["ok"] * 10 * number
    for front in faulty.fronts:
        assert front.metric("abreast_batch_size_sum", function="shift") == before + 30
        assert front.metric("abreast_workers", pool="served") == 1
        assert front.metric("abreast_tier", function="shift", abreast_tier="loop") == 1


def test_an_upload_through_one_front_serves_all_under_one_limit(faulty):
    def upload(front, data):
        digest = hashlib.sha256(data).hexdigest()
        assert front.http.put(f"/v1/blobs/{digest}", content=data).is_success
        return digest

    def answer(front, digest):
        return front.http.post(f"/v1/programs/{digest}", content=b"").json()["error"]["code"]

    one, other = faulty.fronts
    first = upload(one, b"a" * 600_000)
    assert answer(other, first) == "bad_program"  # so a worker has read it
    second = upload(other, b"b" * 600_000)
    wait_until(lambda: answer(one, first) == "missing")
    assert answer(one, second) == "bad_program"
    model, xs = torch.nn.Linear(8, 3).requires_grad_(False), torch.randn(500, 8)
    assert_same(submit(model, xs, faulty.url).result(), loop(model, xs))


def test_a_port_that_fronts_share_is_not_shared_with_another_server(faulty):
    command = [*SERVE, "--fronts", "2", "--port", str(faulty.address[1])]
    ended = subprocess.run(command, capture_output=True, text=True, env=environment(), timeout=90)
    assert (ended.returncode, "cannot listen" in ended.stderr) == (1, True)


def test_sigterm_drains_every_front_and_leaves_no_process(faulty):
    """The last to use this server. Every process gets the signal, as from systemd."""
    one, other = faulty.fronts
    processes, replaced = family(faulty.process.pid), faulty.log().count("replacing")
    with one.held_up("shift", number=0, order="dawdle") as threads:
        waiting = threads.submit(outcome, other, 1, "work")
        wait_until(lambda: waiting.done() or faulty.metric("abreast_queued_requests"))
        signal_family(faulty.process.pid, signal.SIGTERM)
    assert (waiting.result(), faulty.process.wait(30)) == ("ok", 0)
    assert faulty.log().count("replacing") == replaced
    assert not any(map(is_running, processes))


def test_a_free_worker_is_used_while_another_hangs_and_a_dead_front_ends_the_server():
    with faulty_server(
        "--workers", 2, "--threads", 1, "--drain-seconds", 0, "--run-seconds", "inf"
    ) as server:
        one, other = server.fronts
        processes = family(server.process.pid)
        with one.held_up("shift", number=0, order="hang"):
            assert [outcome(other, number, "work") for number in range(20)] == ["ok"] * 20
            assert restarts(server) == 0
            os.kill(children(server.process.pid, "fronts.main")[0], signal.SIGKILL)
            assert server.process.wait(30) == 1
        assert "abreast: stopped: a front ended with signal 9" in server.log()
        assert not any(map(is_running, processes))


def test_a_soak_through_three_fronts_in_which_a_worker_and_then_the_server_is_killed():
    with serve(APP, "--fronts", 3, "--workers", 2, "--threads", 1) as server:
        before = server.metric("abreast_batch_size_sum", function="negate")
        with ThreadPoolExecutor() as threads:
            soaking = threads.submit(soak, server, 8000, stages=1)
            wait_until(
                lambda: soaking.done() or server.metric("abreast_batch_size_sum", function="negate") > before
            )
            os.kill(workers(server)[0], signal.SIGKILL)
            tally, _ = soaking.result()
        assert tally.keys() == {*KINDS, *MANNERS}
        assert restarts(server) == 1
        processes = family(server.process.pid)
        server.process.kill()
        wait_until(lambda: not any(map(is_running, processes)), 20)


@pytest.mark.parametrize("fronts", [1, 2])
def test_a_killed_watcher_leaves_no_server_and_what_outlasts_the_drain_gets_a_503(fronts):
    flags = ["--reload", "--fronts", fronts, "--workers", 1, "--drain-seconds", 0]
    with serve(APPS / "faulty.py", *flags) as server, ThreadPoolExecutor() as threads:
        processes = family(server.process.pid)
        replies = [threads.submit(server.call, "shift", number=0, order="hang")]
        server.wait_for_log("pausing")
        replies.append(threads.submit(server.call, "shift", {"connection": "close"}, number=0, order="work"))
        wait_until(lambda: server.metric("abreast_queued_requests"))
        server.process.kill()
        assert [each.result().json()["error"]["code"] for each in replies] == ["unavailable"] * 2
        wait_until(lambda: not any(map(is_running, processes)), 20)
        assert "Traceback" not in server.log()


def test_fronts_name_the_remedy_for_an_encrypted_key_once(tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey ed25519 -passout pass:secret -subj /CN=test"
    subprocess.run([*make.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    flags = ["--fronts", "2", "--ssl-certfile", certificate, "--ssl-keyfile", key]
    command = [*SERVE, "--port", "0", *flags]
    ended = subprocess.run(command, capture_output=True, text=True, env=environment(), timeout=90)
    assert (ended.returncode, ended.stderr.count("\n")) == (1, 1)
    assert "set ABREAST_SSL_KEYFILE_PASSWORD" in ended.stderr
    with serve(*flags, ABREAST_SSL_KEYFILE_PASSWORD="secret") as server:
        assert httpx.get(f"{server.url}/health/ready", verify=False).is_success


def test_reload_restarts_the_fronts_and_reports_an_app_that_cannot_load(tmp_path):
    app = tmp_path / "app.py"
    shutil.copy(APPS / "faulty.py", app)
    with serve(app, "--reload", "--fronts", 2, "--workers", 1) as server:
        processes = family(server.process.pid)
        assert len(processes) >= 5
        app.write_text("import math\nmath.sqrt(-1)\n")
        server.wait_for_log(r'cannot start: Traceback(.*\n)*.*app.py", line 2')
        assert server.log().count("ValueError") == 1
        wait_until(lambda: sum(map(is_running, processes)) <= 2)  # the watcher, and its resource tracker
        with pytest.raises(httpx.TransportError):
            server.http.get("/health/live")

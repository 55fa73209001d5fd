"""Jobs through a proxy that balances, refuses and drops requests."""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from subprocess import PIPE

import httpx
import pytest
import torch
from tests.oracle import assert_same, loop
from tests.server.apps import everyday as app
from tests.servers import serve, wait_until

from abreast import Client, ServerError, UnreachableError, submit

DROP = "drop"
SAME_FUNCTION = """
import sys, torch, abreast
torch.manual_seed(7)
model, x = torch.nn.Linear(32, 32), torch.full((32,), float(sys.argv[2]))
client = abreast.Client(sys.argv[1])
handle = client.register(model, x)
print("registered", flush=True)
sys.stdin.read()
torch.testing.assert_close(client.call(handle, x), model(x).detach())
"""


@contextlib.contextmanager
def proxy(urls, interfere=lambda number, body: None):
    """Round robin. `interfere` gives a status to answer with, or DROP to lose the reply. Logs what passes."""
    numbers, passed = itertools.count(), []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            number, body = next(numbers), self.rfile.read(int(self.headers["content-length"]))
            status, content = interfere(number, body), b"<html>from the proxy</html>"
            if status in (None, DROP):
                headers = {name: value for name, value in self.headers.items() if name.lower() != "host"}
                url = urls[number % len(urls)] + self.path
                reply = http.request(self.command, url, content=body, headers=headers)
                passed.append((self.command, self.path, len(body), reply.status_code))
                if status == DROP:
                    return
                status, content = reply.status_code, reply.content
            self.send_response(status)
            self.end_headers()
            self.wfile.write(content)

        do_PUT = do_POST

        def log_message(self, *arguments):
            pass

    with httpx.Client(timeout=90) as http, ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{listener.server_port}", passed
        finally:
            listener.shutdown()


def test_a_job_outlives_overload_gateway_errors_lost_replies_and_a_body_limit(server):
    def interfere(number, body):
        return 413 if len(body) > 2000 else {2: 429, 4: 502, 5: DROP, 7: 504, 8: DROP}.get(number)

    xs = torch.randn(1000, 4)
    with proxy([server.url], interfere) as (url, _), Client(url) as client:
        client.call("classify", xs[0])
        assert_same(client.submit("classify", xs).result(), loop(app.classify, xs))


def test_retries_start_with_the_first_reply_and_have_an_end(server):
    statuses = [502, None]
    with (
        proxy([server.url], lambda number, body: statuses[number] if number < 2 else 429) as (url, _),
        Client(url, retry_seconds=0.2) as client,
    ):
        with pytest.raises(UnreachableError, match="HTTP 502"):
            client.call("classify", torch.ones(4))
        client.call("classify", torch.ones(4))
        with pytest.raises(ServerError, match=r"tried again for 0\.2 s"):
            client.call("classify", torch.ones(4))


def test_replicas_behind_round_robin_all_come_to_hold_the_program(server):
    model, xs = torch.nn.Linear(600, 600).requires_grad_(False), torch.randn(300, 600)

    def branch(x):
        return model(x) if x[0] > 0 else model(-x)[:3]

    with (
        serve("--threads", 1) as other,
        proxy([server.url, other.url]) as (url, passed),
        Client(url) as client,
    ):
        handle = client.register(model, xs[0])
        assert_same([client.call(handle, x) for x in xs[:12]], loop(model, xs[:12]))
        assert [(size < 9999, status) for *_, size, status in passed[-6:]] == [(True, 200)] * 6
        assert_same(submit(branch, xs, url).result(), loop(branch, xs))


@pytest.mark.parametrize("body", [b"short", bytes(32) + b"\xff" * 8, bytes(40)], ids=["head", "size", "hash"])
def test_a_request_that_misdescribes_its_blobs_is_refused(server, body):
    reply = server.http.post(f"/v1/programs/{'0' * 64}", content=body, headers={"abreast-blobs": "1"})
    assert reply.json()["error"]["code"] == "bad_request"


@contextlib.contextmanager
def frozen(pids):
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


def test_two_processes_share_one_upload_and_one_batch(server):
    def start(number):
        command = [sys.executable, "-c", SAME_FUNCTION, url, str(number)]
        process = stack.enter_context(subprocess.Popen(command, stdin=PIPE, stdout=PIPE))
        assert process.stdout.readline() == b"registered\n"
        return process

    def batches_of_two():
        name, labels = "abreast_batch_size_bucket", {"function": "(submitted)"}
        return server.metric(name, le="2.0", **labels) - server.metric(name, le="1.0", **labels)

    def queued():
        return server.metric("abreast_queued_requests", pool="submitted")

    with proxy([server.url]) as (url, passed), Client(server.url) as client, contextlib.ExitStack() as stack:
        processes = [start(1), start(2)]
        handle, before = client.register(torch.neg, torch.ones(2)), batches_of_two()
        with frozen(server.workers()):
            # These fill the workers' hands, so that the two requests wait together.
            blockers = []
            while not queued():
                blockers.append(client.submit(handle, torch.ones(3, 2)))
                time.sleep(0.1)
            waiting = queued()
            for process in processes:
                process.stdin.close()
            wait_until(lambda: queued() >= waiting + 2)
        assert [process.wait(120) for process in processes] == [0, 0]
        assert all(len(job.result()) == 3 for job in blockers)
    assert [method for method, *_ in passed].count("PUT") == 3  # the program, a weight and a bias
    assert batches_of_two() == before + 1

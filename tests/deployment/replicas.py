"""Two servers behind real nginx, configured as the docs say. `make nginx-check` runs it."""

import contextlib
import re
import socket
import subprocess
import tempfile
from pathlib import Path

import httpx
import pytest
import torch
from tests.oracle import assert_same, loop
from tests.server.apps import everyday as app
from tests.servers import ROOT, free_port, serve, wait_until

from abreast import Client

KEY = "one key for both"
_AROUND = """
daemon off;
master_process off;
pid nginx.pid;
events {}
http {
    log_format brief "$request_method $status $request_length";
    access_log access.log brief;
    %s
    %s
}
"""
_FOLDERS = " ".join(
    f"{each}_temp_path {each};" for each in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
)


class Balanced:
    def __init__(self, url, replicas, log):
        self.url, self.replicas, self._log = url, replicas, log

    def passed(self):
        """The method, status and bytes of each request so far."""
        lines = map(str.split, self._log.read_text().splitlines())
        return [(method, int(status), int(size)) for method, status, size in lines]

    def examples(self, function):
        return [each.metric("abreast_batch_size_sum", function=function) for each in self.replicas]


@pytest.fixture(scope="module")
def balanced():
    (config,) = re.findall(r"```nginx\n(.*?)```", (ROOT / "docs/deploying.md").read_text(), re.DOTALL)
    with contextlib.ExitStack() as stack:
        flags = [app.__file__, "--workers", 1, "--threads", 1]
        replicas = [stack.enter_context(serve(*flags, ABREAST_API_KEY=KEY)) for _ in range(2)]
        port, folder = free_port(), Path(stack.enter_context(tempfile.TemporaryDirectory()))
        ports = {"8000": port, "8001": replicas[0].address[1], "8002": replicas[1].address[1]}
        config = re.sub(r"(?<=127\.0\.0\.1:)800\d", lambda match: str(ports[match[0]]), config)
        (folder / "nginx.conf").write_text(_AROUND % (_FOLDERS, config))
        command = ["nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
        nginx = stack.enter_context(subprocess.Popen(command))
        stack.callback(nginx.terminate)

        def listening():
            assert nginx.poll() is None, "nginx has exited"
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        wait_until(listening)
        yield Balanced(f"http://127.0.0.1:{port}", replicas, folder / "access.log")


@pytest.fixture
def client(balanced):
    with Client(balanced.url, api_key=KEY) as client:
        yield client


def test_both_replicas_answer_a_served_function(balanced, client):
    xs = torch.randn(3000, 4)
    assert_same([client.call("classify", x) for x in xs[:10]], loop(app.classify, xs[:10]))
    assert balanced.examples("classify") == [5, 5]
    assert_same(client.submit("classify", xs).result(), loop(app.classify, xs))
    assert httpx.post(f"{balanced.url}/v1/functions/classify", json={"x": [1, 2, 3, 4]}).status_code == 401


def test_a_miss_at_one_replica_and_an_upload_to_the_other_do_not_loop(balanced, client):
    model, xs = torch.nn.Linear(600, 600).requires_grad_(False), torch.randn(300, 600)
    handle = client.register(model, xs[0])  # its weight is over nginx's default limit on a body
    assert_same([client.call(handle, x) for x in xs[:20]], loop(model, xs[:20]))
    passed = balanced.passed()
    assert 0 < sum(status == 409 for _, status, _ in passed) <= 8
    assert [(status, size < 9999) for _, status, size in passed[-10:]] == [(200, True)] * 10
    assert min(balanced.examples("(submitted)")) >= 5

    def branch(x):
        return model(x) if x[0] > 0 else model(-x)[:3]

    assert_same(client.submit(branch, xs).result(), loop(branch, xs))


def test_jobs_outlive_a_replica(balanced, client):
    """The last to use these servers."""
    model, xs = torch.nn.Linear(4, 4).requires_grad_(False), torch.randn(2000, 4)

    def inputs():
        yield from xs[:1000]
        balanced.replicas[0].process.kill()
        yield from xs[1000:]

    jobs = [client.submit(model, inputs()), client.submit("classify", inputs())]
    assert_same([job.result() for job in jobs], [loop(model, xs), loop(app.classify, xs)])
    assert balanced.replicas[0].process.wait() == -9

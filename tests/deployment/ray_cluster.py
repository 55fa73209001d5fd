"""`abreast serve --ray` on a real cluster of two worker nodes. `make ray-check` runs it."""

import contextlib
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from tests.deployment import ray_nodes
from tests.oracle import assert_same, loop
from tests.servers import SERVE, environment, family, free_port, kill_family, wait_until

from abreast import Client

KEY = "a-key-that-must-stay-on-the-server"
APP = """
import json, os, time, torch, abreast_server, neighbour

service = abreast_server.Service()
weight = torch.load(os.path.join(os.path.dirname(__file__), "weight.pt"))


def plod(x):
    time.sleep(0.002)
    if x[0] == neighbour.DEADLY:
        os._exit(3)
    return x


@service.function(example=torch.zeros(4), preprocess=plod)
def project(x):
    return x @ weight


def look_around(seconds):
    time.sleep(seconds)
    return torch.zeros(())


def report(_):
    return json.dumps([dict(os.environ), sorted(os.listdir(os.path.dirname(__file__)))])


@service.function(example=0.0, preprocess=look_around, postprocess=report, tier="loop")
def where(x):
    return x
"""
WEIGHT = torch.randn(4, 3)


@pytest.fixture(scope="module")
def cluster():
    with ray_nodes.cluster() as cluster:
        for name in "ab":
            cluster.start_node(name, cpus=2, gpus=1)
        (folder := cluster.servers_disk / "app").mkdir()
        for name, text in {"app.py": APP, "neighbour.py": "DEADLY = 1234", "key": KEY, ".env": KEY}.items():
            (folder / name).write_text(text)
        torch.save(WEIGHT, folder / "weight.pt")
        cluster.app = folder / "app.py"
        yield cluster


def processes(cluster, matching):
    """How many of each live node's processes have that in their command line."""
    counts = dict.fromkeys(cluster.nodes, 0)
    for name, node in cluster.nodes.items():
        for pid in family(node):
            with contextlib.suppress(OSError):
                counts[name] += matching in Path(f"/proc/{pid}/cmdline").read_text()
    return {name: count for name, count in counts.items() if count}


def workers(cluster):
    return processes(cluster, "abreast_server.workers.main")


def is_vacated(cluster):
    return not workers(cluster) and not processes(cluster, "ray::AbreastWorker")


def test_by_default_each_gpu_gets_a_worker_that_has_the_app_but_not_the_key(cluster):
    flags = ["--fronts", 2, "--run-seconds", 2, "--api-key-file", cluster.app.with_name("key")]
    with (
        cluster.serve(cluster.app, *flags, ABREAST_API_KEY=KEY) as server,
        server.through_each_front(2, "where", seconds=0) as fronts,
        Client(server.url, api_key=KEY) as client,
        ThreadPoolExecutor() as threads,
    ):
        assert workers(cluster) == {"a": 1, "b": 1}
        for front in fronts:
            seen = front.call("where", seconds=0).json()["result"]
            assert '"CUDA_VISIBLE_DEVICES": "0"' in seen
            assert '"app.py", "neighbour.py", "weight.pt"]' in seen
            assert (KEY in seen, '".env"' in seen) == (False, False)
        assert KEY not in cluster.jobs()

        xs = torch.randn(5, 4)
        xs[2, 0] = 1234
        calls = [threads.submit(server.call, "project", x=x.tolist()) for x in xs]
        replies = [each.result().json() for each in calls]
        assert replies.pop(2)["error"]["code"] == "worker_died"
        assert_same([torch.tensor(each["result"]) for each in replies], list(xs[[0, 1, 3, 4]] @ WEIGHT))

        # A node that goes silent is no example's fault, even if that outlasts the run limit.
        wait_until(lambda: server.metric("abreast_workers") == 2)
        silent = family(cluster.nodes["a"])
        for pid in silent:
            os.kill(pid, signal.SIGSTOP)
        calls = [threads.submit(front.call, "where", seconds=0.5) for front in fronts]
        assert ['"NODE": "b"' in each.result().json()["result"] for each in calls] == [True, True]
        assert_same(client.submit("project", xs[:2]).result(), list(xs[:2] @ WEIGHT))
        kill_family(cluster.nodes["a"])

        cluster.start_node("c", cpus=2, gpus=1)
        wait_until(lambda: workers(cluster) == {"b": 1, "c": 1})
        server.process.kill()
        wait_until(lambda: is_vacated(cluster), 30)


def test_killing_a_node_during_jobs_loses_nothing(cluster):
    model = torch.nn.Sequential(torch.nn.Linear(4, 2200), torch.nn.Linear(2200, 2200)).requires_grad_(False)
    xs = torch.randn(1500, 4)
    with (
        cluster.serve(cluster.app, "--device", "cpu", "--workers", 2, "--threads", 1) as server,
        Client(server.url) as client,
    ):
        handle = client.register(model, xs[0])  # its weights take more than one piece to move
        wait_until(lambda: server.metric("abreast_workers") == 4)
        assert list(workers(cluster).values()) == [2, 2]
        doomed, spared = workers(cluster)

        # A stopped worker holds on to its batch, so each job is sure to have one on the node as it dies.
        for pid in family(cluster.nodes[doomed]):
            if "workers.main" in Path(f"/proc/{pid}/cmdline").read_text():
                os.kill(pid, signal.SIGSTOP)
        by_name = [client.submit("project", part) for part in xs.chunk(3)]
        submitted = [client.submit(handle, part) for part in xs.chunk(3)]
        for function in ("project", "(submitted)"):
            wait_until(lambda name=function: server.metric("abreast_batch_size_sum", function=name) > 200)
        kill_family(cluster.nodes[doomed])

        assert_same([y for job in by_name for y in job.result()], loop(lambda x: x @ WEIGHT, xs))
        assert_same([y for job in submitted for y in job.result()], loop(model, xs))
        assert server.metric("abreast_errors_total") == 0
        wait_until(lambda: server.metric("abreast_workers") == 4 and workers(cluster) == {spared: 4})
        assert server.metric("abreast_worker_restarts_total", function="") == 2

        server.process.terminate()
        assert server.process.wait(30) == 0
        wait_until(lambda: is_vacated(cluster), 30)
    assert not list(cluster.servers_disk.parent.glob(f"{spared}/abreast-*"))


def test_requests_wait_while_the_only_worker_moves_to_another_node(cluster):
    cluster.start_node("d", cpus=2)
    with cluster.serve(cluster.app, "--device", "cpu", "--workers", 1) as server:
        (doomed,) = workers(cluster)
        kill_family(cluster.nodes[doomed])
        assert f'"NODE": "{doomed}"' not in server.call("where", seconds=0).json()["result"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--ray", "127.0.0.1:{port}"], "cannot join the Ray cluster at 127.0.0.1:"),
        (["--ray", "{address}", "--api-key", KEY], "set ABREAST_API_KEY instead of --api-key"),
    ],
    ids=["wrong address", "key in the command line"],
)
def test_a_server_that_cannot_join_says_why(cluster, flags, message):
    command = [*SERVE, "--port", "0", *(x.format(port=free_port(), address=cluster.address) for x in flags)]
    ended = subprocess.run(
        command, capture_output=True, text=True, env=environment(**cluster.env), timeout=90
    )
    assert (ended.returncode, message in ended.stderr, "Traceback" in ended.stderr) == (1, True, False)

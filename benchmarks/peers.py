"""Starts Abreast on its defaults, or a peer at one of its best settings, on loopback."""

import contextlib
import json
import os
import signal
import sys
import tempfile

import httpx
from tests.servers import ROOT, free_port, kill_family, running, serve, signal_family, wait_until

from benchmarks.loading import call, request_bodies

PYTHON = ROOT / ".venv-peers/bin/python"
ABREAST = "Abreast"
PEERS = {
    "mosec, batches of 32": {"kind": "mosec", "batch": 32, "workers": 1, "threads": 1},
    "mosec, batches of 8": {"kind": "mosec", "batch": 8, "workers": 2, "threads": 1},
    "mosec, unbatched": {"kind": "mosec", "batch": 1, "workers": 2, "threads": 1},
    "mosec, one worker": {"kind": "mosec", "batch": 1, "workers": 1, "threads": 2},
    "LitServe, batches of 32": {"kind": "litserve", "batch": 32, "workers": 1, "threads": 1},
    "LitServe, unbatched": {"kind": "litserve", "batch": 1, "workers": 2, "threads": 1},
    "FastAPI, unbatched": {"kind": "fastapi", "batch": 1, "workers": 2, "threads": 1},
}


@contextlib.contextmanager
def start(name, *workloads, flags=()):
    """The server, once it has answered each workload. Abreast's compile cache starts empty."""
    env = {"WORKLOADS": " ".join(workloads), "PYTHONPATH": str(ROOT)}
    with tempfile.TemporaryDirectory() as cache, contextlib.ExitStack() as stack:
        if name == ABREAST:
            started = serve(ROOT / "benchmarks/apps/batched.py", *flags, ABREAST_CACHE_DIR=cache, **env)
        else:
            peer = PEERS[name]
            python = sys.executable if peer["kind"] == "fastapi" else PYTHON
            env |= {
                "PEER": json.dumps(peer),
                "PORT": str(free_port()),
                "OMP_NUM_THREADS": str(peer["threads"]),
            }
            env["PATH"] = os.pathsep.join([os.path.dirname(python), os.environ["PATH"]])
            started = running([python, "-m", "benchmarks.apps.peer"], "", **env)
        server = stack.enter_context(started)
        if name != ABREAST:  # LitServe's workers would outlive it
            stack.callback(kill_family, server.process.pid)
        for workload in workloads:
            wait_until(lambda workload=workload: _answers(server, workload))
        yield server


@contextlib.contextmanager
def frozen(servers):
    """An idle server may poll or compile, at the cost of the one that is being timed."""
    for server in servers:
        signal_family(server.process.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for server in servers:
            signal_family(server.process.pid, signal.SIGCONT)


def _answers(server, workload):
    assert server.process.poll() is None, server.log()
    with contextlib.suppress(httpx.TransportError):
        return call(server, workload, request_bodies(workload)[0]).is_success

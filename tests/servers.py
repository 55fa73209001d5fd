"""Starts real servers on loopback, for tests and benchmarks."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parent.parent
SERVE = [sys.executable, "-m", "abreast_server", "serve"]


def environment(**extra):
    """This process's environment, without any Abreast settings of the person who runs the tests."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("ABREAST_")}
    if "PYTEST_CURRENT_TEST" in inherited:  # tests that want several ask, whatever the machine
        inherited["ABREAST_FRONTS"] = "1"
    return inherited | extra


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.02)
    return value


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return bool(state.strip()) and not state.strip().startswith("Z")


def children(pid, matching="."):
    listing = subprocess.run(["pgrep", "-P", str(pid), "-f", matching], capture_output=True, text=True)
    return [int(child) for child in listing.stdout.split()]


def family(pid):
    """It, and all its descendants."""
    for each in (pids := [pid]):
        pids += children(each)
    return pids


def signal_family(pid, number):
    for each in family(pid):
        with contextlib.suppress(ProcessLookupError):
            os.kill(each, number)


def kill_family(pid):
    signal_family(pid, signal.SIGKILL)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def post(path, body, *headers):
    """A request's bytes."""
    lines = [f"POST {path} HTTP/1.1", "Host: localhost", f"Content-Length: {len(body)}", *headers, "", ""]
    return "\r\n".join(lines).encode() + body


def _mib(pid, field):
    return int(re.search(rf"{field}: +(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())[1]) / 1024


class Server:
    def __init__(self, process, log_path, http):
        self.process, self._log_path, self.http = process, log_path, http
        self.url = None

    @property
    def address(self):
        return self.http.base_url.host, self.http.base_url.port

    def log(self):
        return self._log_path.read_text()

    def wait_for_log(self, pattern):
        def found():
            running = self.process.poll() is None
            match = re.search(pattern, self.log())
            assert match or running, f"the server has exited:\n{self.log()}"
            return match

        return wait_until(found)

    def call(self, name, headers=None, /, **arguments):
        return self.http.post(f"/v1/functions/{name}", json=arguments, headers=headers)

    @contextlib.contextmanager
    def held_up(self, name, **arguments):
        """Threads to send requests from, while the worker is inside a call that has logged "pausing"."""
        pauses = self.log().count("pausing")
        with ThreadPoolExecutor(32) as threads:
            threads.submit(self.call, name, **arguments)
            wait_until(lambda: self.log().count("pausing") > pauses)
            yield threads

    def metric(self, name, **labels):
        """The sum of the samples that have this name and these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())

    def workers(self):
        """And its fronts, if it has several."""
        return children(self.process.pid)

    @contextlib.contextmanager
    def through_each_front(self, count, name, **arguments):
        """The server as seen over one connection to each front. A request's id begins with its front's."""
        found = {}
        with contextlib.ExitStack() as stack:
            while len(found) < count:
                limits = httpx.Limits(max_connections=1, keepalive_expiry=None)
                http = httpx.Client(base_url=self.url, headers=self.http.headers, timeout=90, limits=limits)
                view = Server(self.process, self._log_path, stack.enter_context(http))
                found.setdefault(view.call(name, **arguments).headers["x-request-id"][:7], view)
            yield list(found.values())

    def memory(self):
        """The proportional set size of each of its processes, in MiB, by id."""
        sizes = {}
        for pid in (pids := [self.process.pid]):
            with contextlib.suppress(OSError, TypeError):  # it has just ended
                sizes[pid] = _mib(pid, "Pss")
                pids += children(pid)
        return sizes

    def private_memory(self):
        """In MiB, of the front and its workers. Unlike `memory`, other processes do not change it."""
        return sum(_mib(pid, "Anonymous") for pid in [self.process.pid, *self.workers()])


@contextlib.contextmanager
def running(command, ready, **env):
    """Any server that prints its URL, and then a line that matches `ready`."""
    key = env.get("ABREAST_API_KEY")
    headers = {"authorization": f"Bearer {key}"} if key else {}
    with tempfile.NamedTemporaryFile() as log, httpx.Client(timeout=90, headers=headers) as http:
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=ROOT, env=environment(**env))
        try:
            server = Server(process, Path(log.name), http)
            server.url = http.base_url = server.wait_for_log(r"https?://127\.0\.0\.1:\d+").group()
            server.wait_for_log(ready)
            yield server
        finally:
            process.terminate()
            try:
                process.wait(5)
            except subprocess.TimeoutExpired:
                kill_family(process.pid)
            process.wait()


def serve(*arguments, port=0, **env):
    """`abreast serve ARGUMENTS`, once it is ready."""
    return running([*SERVE, *map(str, arguments), "--port", str(port)], r"Ready\.", **env)

"""A real Ray cluster on this machine: a head that runs no workers, and nodes that can be killed.

Ray asks cloud metadata services as it starts, and binds one port to every interface. So it runs only in a
network namespace that has nothing but loopback, with a scratch home that says it is in no cloud.

Run as a module, this is the process that starts the nodes, with Ray's own means of doing so on one machine.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.servers import ROOT, environment, kill_family, serve

LOOPBACK = "127.0.0.1"
# By default Ray takes about 20 s to give up on a node.
_HEALTH_CHECKS = {"initial_delay_ms": 0, "period_ms": 500, "timeout_ms": 3000, "failure_threshold": 3}


class Cluster:
    """Nodes see an empty folder in place of `servers_disk`, which holds the server's temporary files."""

    def __init__(self, folder):
        self.folder, self.servers_disk, home = folder, folder / "server", folder / "home"
        for each in (self.servers_disk, home):
            each.mkdir()
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        self.env = {
            "HOME": str(home),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_TMPDIR": str(folder),
            "TMPDIR": str(self.servers_disk),
        }
        self.nodes = {}  # the ids of their raylets, by name
        hiding = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', self.servers_disk]
        self.process = subprocess.Popen(
            [*hiding, sys.executable, "-m", __name__],
            env=environment(**self.env),
            cwd=ROOT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def start_node(self, name, cpus, gpus=0):
        """Ray counts GPUs, and assigns them, without looking for them."""
        (disk := self.folder / name).mkdir()
        self.address, self.nodes[name] = self._ask([{"NODE": name, "TMPDIR": str(disk)}, cpus, gpus])

    def jobs(self):
        """All that Ray has recorded of them, as text."""
        return self._ask(None)

    def serve(self, *arguments, **env):
        return serve(*arguments, "--ray", self.address, **self.env, **env)

    def _ask(self, order):
        print(json.dumps(order), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


@contextlib.contextmanager
def cluster():
    _require_only_loopback()
    # Not pytest's folder, which is too long for the paths of Ray's sockets.
    with tempfile.TemporaryDirectory(prefix="ray") as folder, (started := Cluster(Path(folder))).process:
        try:
            started.start_node("head", cpus=0)
            yield started
        finally:
            kill_family(started.process.pid)


def _require_only_loopback():
    interfaces = [name for _, name in socket.if_nameindex()]
    assert interfaces == ["lo"], f"run this through make, which leaves only loopback; here are {interfaces}"


def _obey():
    _require_only_loopback()
    assert Path("~/ray_bootstrap_config.yaml").expanduser().exists(), "start this through `cluster`"
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    from ray.cluster_utils import Cluster

    nodes = Cluster()
    for order in map(json.loads, sys.stdin):
        if order is None:
            answer = str(nodes.global_state.job_table())
        else:
            env, cpus, gpus = order
            os.environ.update(env)
            checks = {f"health_check_{name}": value for name, value in _HEALTH_CHECKS.items()}
            node = nodes.add_node(
                num_cpus=cpus,
                num_gpus=gpus,
                node_ip_address=LOOPBACK,
                include_dashboard=False,
                **({} if nodes.head_node else {"_system_config": checks}),
            )
            answer = nodes.address, node.all_processes["raylet"][0].process.pid
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    _obey()

"""What a batch costs with its worker behind a Ray actor, against a local worker. `make bench-ray` runs it.

    python -m benchmarks.cluster [--seconds 2] [--rounds 3]

The front's processor time is what limits the workers that it can feed. Ray's nodes are on this machine, so
these figures hold no network.
"""

import argparse
import os
import statistics
from pathlib import Path

from tests.deployment import ray_nodes
from tests.servers import ROOT, serve

from benchmarks.loading import load

APP = ROOT / "benchmarks/apps/batched.py"
FLAGS = ["--fronts", 1, "--workers", 1, "--threads", 1]
LOADS = [("mlp", 1), ("mlp", 256), ("photo", 16)]


def counters(server):
    user, system = Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    seconds = (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
    names = ("batch_size_count", "batch_size_sum", "run_seconds_sum")
    return [seconds, *(server.metric(f"abreast_{name}") for name in names)]


def measure(server, workload, connections, seconds):
    before = counters(server)
    rate = load(server, workload, connections, seconds)["rate"]
    front, batches, requests, running = (b - a for a, b in zip(before, counters(server), strict=True))
    return {
        "requests/s": rate,
        "batch size": requests / batches,
        "round trip µs": 1e6 * running / batches,
        "front µs/batch": 1e6 * front / batches,
        "front µs/request": 1e6 * front / requests,
    }


def compare(servers, workload, connections, seconds, rounds):
    for server in servers.values():
        load(server, workload, connections, 1)
    runs = {name: [] for name in servers}
    for _ in range(rounds):
        for name, server in servers.items():
            runs[name].append(measure(server, workload, connections, seconds))
    print(f"\n{f'{workload}, {connections} connections':24}", *(f"{each:>17}" for each in runs["local"][0]))
    for name, figures in runs.items():
        medians = (statistics.median(each[column] for each in figures) for column in figures[0])
        print(f"  {name:22}", *(f"{each:17,.1f}" for each in medians), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    os.environ["WORKLOADS"] = "mlp photo"
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    with ray_nodes.cluster() as cluster:
        cluster.start_node("node", cpus=1)
        with serve(APP, *FLAGS) as local, cluster.serve(APP, *FLAGS) as remote:
            for workload, connections in LOADS:
                compare(
                    {"local": local, "Ray": remote}, workload, connections, options.seconds, options.rounds
                )


if __name__ == "__main__":
    main()

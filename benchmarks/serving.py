"""Requests a second over HTTP: Abreast on its defaults, beside each peer at its best settings.

    python -m benchmarks.serving [SCENARIO ...] [--quick] [--seconds 5] [--rounds 3] [--chart FILE]

Load comes from wrk, on this machine. Abreast starts last, with an empty compile cache, and its first round
begins 3 s after its first reply. `make bench-serve` installs the peers; --quick needs none.
"""

import argparse
import contextlib
import functools
import json
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from benchmarks import peers
from benchmarks.loading import call, load, request_bodies
from benchmarks.peers import ABREAST
from benchmarks.timing import alternate

WARM_SECONDS = 3
_BATCHED, _UNBATCHED, _FASTAPI = "mosec, batches of 32", "mosec, unbatched", "FastAPI, unbatched"
_ONE_WORKER = "mosec, one worker"


class Scenario(NamedTuple):
    workloads: list[str]  # loaded at once, each with `connections`
    connections: int
    peers: list[str]
    target: str = ""
    figure: str = "rate"


SCENARIOS = {
    "mlp": Scenario(["mlp"], 64, [_BATCHED, "LitServe, batches of 32", _FASTAPI], "1.25x mosec"),
    "embed": Scenario(["embed"], 64, [_UNBATCHED, "LitServe, unbatched", _FASTAPI], "3x"),
    "latency": Scenario(["mlp"], 1, [_ONE_WORKER, _UNBATCHED, _FASTAPI], "1x mosec", "p50_ms"),
    "crowd": Scenario(["mlp"], 1000, [_BATCHED, _FASTAPI]),
    "mixed": Scenario(["mlp", "embed"], 32, [_BATCHED, _FASTAPI]),
    "resnet": Scenario(["resnet"], 32, ["mosec, batches of 8", _UNBATCHED, _FASTAPI]),
    "photo": Scenario(["photo"], 16, [_UNBATCHED, _FASTAPI]),
}
QUICK = Scenario(["embed"], 64, [_FASTAPI], "2x")


def compare(title, scenario, seconds, rounds):
    """Prints and returns {(workload, server): median figure}."""
    runs = {name: [] for name in [ABREAST, *scenario.peers]}
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as threads:

        def measure(name, seconds):
            run = functools.partial(load, servers[name], connections=scenario.connections, seconds=seconds)
            with peers.frozen([server for other, server in servers.items() if other != name]):
                return [figures[scenario.figure] for figures in threads.map(run, scenario.workloads)]

        def turn(name):
            runs[name].append(measure(name, seconds))
            return runs[name][-1][0]

        servers = {}
        for name in reversed(runs):
            servers[name] = stack.enter_context(peers.start(name, *scenario.workloads))
            measure(name, WARM_SECONDS if name == ABREAST else 1)
        alternate({name: functools.partial(turn, name) for name in runs}, rounds)
        for workload in scenario.workloads:
            check_results(servers.values(), workload)
    medians = {}
    for index, workload in enumerate(scenario.workloads):
        unit = "requests/s" if scenario.figure == "rate" else "ms p50"
        print(f"\n{title}: {workload}, {unit} at {scenario.connections} connections")
        for name, figures in runs.items():
            values = [each[index] for each in figures]
            median = medians[workload, name] = statistics.median(values)
            ratio = (medians[workload, ABREAST] / median) ** (1 if scenario.figure == "rate" else -1)
            note = f"first round {values[0]:,.5g}" if name == ABREAST else f"Abreast is {ratio:.2f}x"
            print(f"  {name:24} {median:9,.5g}   {note}")
    print(f"  target: {scenario.target}" if scenario.target else "", flush=True)
    return medians


def check_results(servers, workload):
    for body in request_bodies(workload)[:8]:
        first, *others = (torch.tensor(call(each, workload, body).json()["result"]) for each in servers)
        for other in others:
            torch.testing.assert_close(other, first, rtol=1e-4, atol=1e-4)


def memory(workload, seconds):
    """One server at a time, since processes that share a library each count a part of it."""
    sizes = {}
    for name in (ABREAST, _ONE_WORKER):
        with peers.start(name, workload) as server:
            load(server, workload, 64, seconds)
            while name == ABREAST and len(server.memory()) > 1 + len(server.workers()):  # it is compiling
                time.sleep(1)
            load(server, workload, 64, 2)
            busy = sum(server.memory().values())
            time.sleep(2)
            sizes[name] = busy, sum(server.memory().values())
    print(f"\nmemory: {workload}, MiB of PSS with one worker, as load ends and 2 s later")
    for name, (busy, idle) in sizes.items():
        print(f"  {name:24} {busy:9,.0f} {idle:9,.0f}")
    ratios = [f"{ours / theirs:9.2f}" for ours, theirs in zip(*sizes.values(), strict=True)]
    print(f"  {'ratio (target 1.25)':24}", *ratios, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    everything = [*SCENARIOS, "memory"]
    parser.add_argument("scenarios", nargs="*", default=everything, help=", ".join(everything))
    parser.add_argument("--quick", action="store_true", help="only embed, beside FastAPI")
    parser.add_argument("--seconds", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", help="where to draw mlp and embed")
    options = parser.parse_args()
    chosen = {"embed": QUICK} if options.quick else {name: SCENARIOS.get(name) for name in options.scenarios}
    results = {
        name: compare(name, each, options.seconds, options.rounds) for name, each in chosen.items() if each
    }
    for workload in ("mlp", "embed") if "memory" in chosen else ():
        memory(workload, options.seconds)
    if options.chart:
        rates = {each: {name: rate for (_, name), rate in results[each].items()} for each in ("mlp", "embed")}
        subprocess.run(
            [peers.PYTHON, "-m", "benchmarks.charts", json.dumps(rates), options.chart], check=True
        )


if __name__ == "__main__":
    main()

"""Requests a second over HTTP: Abreast on its defaults, beside unbatched FastAPI with two workers.

    python -m benchmarks.serving [embed] [mlp] [--seconds 8] [--rounds 3]

Load comes from wrk, on this machine. The target, for embed at 64 connections, is 2x.
"""

import argparse
import functools
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from tests.servers import ROOT, running, serve

from benchmarks.timing import alternate
from benchmarks.workloads import embed_texts

TARGETS = {"embed": 2.0}
CONNECTIONS = 64

# Sends the lines of a file in turn, and prints the figures as JSON.
WRK_SCRIPT = """
local requests, sent = {}, 0
function init(args)
  for body in io.lines(args[1]) do
    requests[#requests + 1] = wrk.format("POST", nil, {["Content-Type"] = "application/json"}, body)
  end
end
function request()
  sent = sent + 1
  return requests[sent % #requests + 1]
end
function done(summary, latency)
  local errors = summary.errors
  print(string.format('{"rate": %f, "p50_ms": %f, "errors": %d}', 1e6 * summary.requests / summary.duration,
    latency:percentile(50) / 1e3, errors.status + errors.connect + errors.read + errors.write))
end
"""


def request_bodies(workload):
    if workload == "embed":
        return [{"text": text} for text in embed_texts(4000, seed=0)]
    return [{"x": x.round(decimals=4).tolist()} for x in torch.randn(1000, 64, dtype=torch.float64)]


def load(server, workload, bodies, connections, seconds):
    """wrk's figures: {"rate", "p50_ms"}."""
    with tempfile.TemporaryDirectory() as folder:
        script, lines = Path(folder, "post.lua"), Path(folder, "bodies.jsonl")
        script.write_text(WRK_SCRIPT)
        lines.write_text("\n".join(map(json.dumps, bodies)))
        options = ["-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=60s", "-s", script]
        command = ["wrk", *options, f"{server.url}/v1/functions/{workload}", "--", lines]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    figures = json.loads(re.search(r"^\{.*", output, re.MULTILINE).group())
    assert not figures.pop("errors"), output
    for body in bodies[:CONNECTIONS]:  # lets the server finish what wrk left in its queue
        server.call(workload, **body)
    return figures


def compare(workload, seconds, rounds):
    bodies = request_bodies(workload)
    uvicorn = [sys.executable, "-m", "uvicorn", "benchmarks.apps.unbatched:app", "--no-access-log"]
    two_workers = [*uvicorn, "--host=127.0.0.1", "--port=0", "--workers=2"]
    with (
        serve(ROOT / "benchmarks/apps/batched.py", WORKLOAD=workload, PYTHONPATH=str(ROOT)) as abreast,
        running(two_workers, r"(?s)(startup complete.*){2}", WORKLOAD=workload, OMP_NUM_THREADS="1") as peer,
    ):
        servers = {"Abreast": abreast, "FastAPI": peer}
        for body in bodies[:20]:
            ours, theirs = (server.call(workload, **body).json()["result"] for server in servers.values())
            torch.testing.assert_close(torch.tensor(ours), torch.tensor(theirs), rtol=1e-4, atol=1e-5)

        def medians(figure, connections, seconds, rounds):
            def measure(server):
                return load(server, workload, bodies, connections, seconds)[figure]

            return alternate(
                {name: functools.partial(measure, each) for name, each in servers.items()}, rounds
            )

        medians("rate", CONNECTIONS, 2, 1)  # warm-up
        rates, latencies = medians("rate", CONNECTIONS, seconds, rounds), medians("p50_ms", 1, 1, rounds)
    for name in servers:
        print(
            f"{workload:6} {name:8} {rates[name]:9,.0f} requests/s at {CONNECTIONS} connections;"
            f" p50 {latencies[name]:6.2f} ms at 1"
        )
    target = f" (target {TARGETS[workload]:g}x)" if workload in TARGETS else ""
    print(f"{workload:6} ratio    {rates['Abreast'] / rates['FastAPI']:9.2f}x{target}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=["embed", "mlp"])
    parser.add_argument("--seconds", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for workload in arguments.workloads:
        compare(workload, arguments.seconds, arguments.rounds)


if __name__ == "__main__":
    main()

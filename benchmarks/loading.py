"""Loads a server with wrk, one example a request."""

import functools
import json
import random
import re
import subprocess
import tempfile
from pathlib import Path

from benchmarks.apps import images
from benchmarks.workloads import embed_texts

# Sends the bodies of a file in turn, each after a line with its length, and prints the figures as JSON.
_SCRIPT = """
local requests, sent = {}, 0
function init(args)
  local file = io.open(args[1], "rb")
  for length in file:lines() do
    local body = file:read(tonumber(length))
    requests[#requests + 1] = wrk.format("POST", nil, {["Content-Type"] = args[2]}, body)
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


@functools.cache
def request_bodies(workload):
    rng = random.Random(0)
    if workload in images.BYTES:
        return [rng.randbytes(images.BYTES[workload]) for _ in range(8)]
    if workload == "embed":
        return [json.dumps({"text": text}).encode() for text in embed_texts(4000, seed=0)]
    return [json.dumps({"x": [round(rng.gauss(), 4) for _ in range(64)]}).encode() for _ in range(1000)]


def call(server, workload, body):
    return server.http.post(
        f"/v1/functions/{workload}", content=body, headers={"content-type": _type(workload)}
    )


def load(server, workload, connections, seconds):
    """wrk's figures: {"rate", "p50_ms"}."""
    bodies = request_bodies(workload)
    with tempfile.TemporaryDirectory() as folder:
        script, data = Path(folder, "post.lua"), Path(folder, "bodies")
        script.write_text(_SCRIPT)
        data.write_bytes(b"".join(b"%d\n%s" % (len(body), body) for body in bodies))
        options = ["-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=60s", "-s", script]
        command = ["wrk", *options, f"{server.url}/v1/functions/{workload}", "--", data, _type(workload)]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    figures = json.loads(re.search(r"^\{.*", output, re.MULTILINE).group())
    assert not figures.pop("errors"), output
    for body in bodies[:4]:  # lets the server finish what wrk left in its queue
        call(server, workload, body)
    return figures


def _type(workload):
    return "application/octet-stream" if workload in images.BYTES else "application/json"

"""Serves a small model written for one example, sends it requests and a job, and reports. Run: make demo"""

import contextlib
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import torch
from prometheus_client.parser import text_string_to_metric_families
from torch import nn

from abreast import submit
from abreast_server import Service

torch.manual_seed(0)
layers = [layer for _ in range(4) for layer in (nn.Linear(1024, 1024), nn.GELU())]
model = nn.Sequential(nn.Linear(64, 1024), *layers, nn.Linear(1024, 10)).eval().requires_grad_(False)
service = Service()


@service.function(example=torch.zeros(64))
def classify(x):
    return model(x).softmax(-1)


@contextlib.contextmanager
def server():
    """Runs `abreast serve` on this file, and gives its URL."""
    command = [sys.executable, "-m", "abreast_server", "serve", __file__, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[-1]
            if not any(line.startswith("Ready") for line in process.stdout):
                sys.exit("the server did not start")
            yield url
        finally:
            process.terminate()


def batch_sizes(http, function):
    metrics = {family.name: family for family in text_string_to_metric_families(http.get("/metrics").text)}
    samples = [each for each in metrics["abreast_batch_size"].samples if each.labels["function"] == function]
    totals = {each.name.rpartition("_")[2]: each.value for each in samples}
    top = next(each.labels["le"] for each in samples if each.value == totals["count"])
    mean = totals["sum"] / totals["count"]
    return f"{totals['count']:.0f} batches, {mean:.1f} examples on average, at most {float(top):.0f}"


def timed(work):
    began = time.perf_counter()
    results = work()
    return torch.stack(results), len(results) / (time.perf_counter() - began)


def report(title, sizes, results, expected):
    torch.testing.assert_close(results, expected)
    print(f"\n{title}\n  batch sizes: {sizes}")
    print(f"  largest difference from direct calls: {(results - expected).abs().max():.1e}")


def main():
    xs = 30 * torch.randn(10_000, 64)
    print("Starting a server, and timing a loop...")
    with server() as url, httpx.Client(base_url=url, timeout=60) as http, ThreadPoolExecutor(32) as callers:
        expected, loop_rate = timed(lambda: [classify(x) for x in xs])

        def request(x):
            return torch.tensor(http.post("/v1/functions/classify", json={"x": x.tolist()}).json()["result"])

        results = torch.stack(list(callers.map(request, xs[:1000])))
        report(
            "1,000 single requests from 32 callers", batch_sizes(http, "classify"), results, expected[:1000]
        )

        submit(classify, xs[:100], url).result()  # starts a worker for submitted functions, and uploads
        results, rate = timed(lambda: submit(classify, xs, url).result())
        report("submit(classify, 10,000 inputs, url)", batch_sizes(http, "(submitted)"), results, expected)
        print(f"  {rate:,.0f} examples/s, {rate / loop_rate:.1f}x a loop's {loop_rate:,.0f}")


if __name__ == "__main__":
    main()

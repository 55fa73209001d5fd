"""Examples a second through jobs and the other bulk interfaces, beside the targets.

    python -m benchmarks.jobs [mlp] [interfaces] [embed] [scaling] [sweep] [--rounds 3]

`mlp` needs wrk and the peers' environment, which `make bench-jobs` sets up.
"""

import argparse
import asyncio
import functools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import tritonclient.http as triton

from abreast import AsyncClient, Client, submit
from abreast_engine import plan
from benchmarks import loading, peers, workloads
from benchmarks.timing import alternate, seconds

# Streams an iterator's examples through the server, and prints the seconds and its peak memory in MiB.
STREAM = """
import re, sys, time, numpy, abreast
rows = numpy.random.rand(1000, 64).astype("float32")
count, began = int(sys.argv[2]), time.perf_counter()
assert sum(1 for _ in abreast.submit("mlp", (rows[n % 1000] for n in range(count)), sys.argv[1])) == count
peak = re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]
print(time.perf_counter() - began, int(peak) / 1024)
"""


def rate(run, count):
    return lambda: count / seconds(run)


def report(rates, baseline, target=None):
    for name, each in rates.items():
        aim = f" (target {target:g}x)" if target and name != baseline else ""
        print(f"  {name:44} {each:10,.0f}/s {each / rates[baseline]:7.2f}x{aim}", flush=True)


def checked_jobs(url, jobs, expected):
    """A measure for each of {name: (fn, make_inputs)}, once its results have proved right."""

    def run(fn, make_inputs):
        return submit(fn, make_inputs(), url).result()

    for job in jobs.values():
        results = torch.stack(list(map(torch.as_tensor, run(*job)[: len(expected)])))
        torch.testing.assert_close(results, expected, rtol=1e-3, atol=1e-4)
    return {name: lambda job=job: _job_rate(run, job) for name, job in jobs.items()}


def _job_rate(run, job):
    results = []
    taken = seconds(lambda: results.append(run(*job)))
    return len(results[0]) / taken


def mlp(rounds):
    model, xs = workloads.mlp().requires_grad_(False), torch.randn(200_000, 64)
    tensors, peer = list(xs), "mosec, batches of 32"
    jobs = {
        "by name, an array": ("mlp", xs.numpy),
        "by name, a tensor": ("mlp", lambda: xs),
        "by name, a list of tensors": ("mlp", lambda: tensors),
        "as a program, a tensor": (model, lambda: xs),
        "as a program, a list of tensors": (model, lambda: tensors),
    }
    with peers.start(peers.ABREAST, "mlp") as ours, peers.start(peer, "mlp") as theirs:
        mosec = {peer: lambda: loading.load(theirs, "mlp", connections=64, seconds=2)["rate"]}
        report(alternate(mosec | checked_jobs(ours.url, jobs, model(xs[:1000])), rounds), peer, 10)


def interfaces(rounds):
    model, xs = workloads.mlp().requires_grad_(False), torch.randn(100_000, 64)
    array, lists = xs.numpy(), xs.tolist()
    with peers.start(peers.ABREAST, "mlp") as server, tempfile.TemporaryDirectory() as folder:
        jobs = {
            "job, a generator": ("mlp", lambda: (row for row in array)),
            "job, a generator of tensors": ("mlp", lambda: (row for row in xs)),
            "job, lists of floats": ("mlp", lambda: lists),
        }
        measures = checked_jobs(None, {"job in this process": (model, lambda: xs)}, model(xs[:1000]))
        measures |= checked_jobs(server.url, jobs, model(xs[:1000]))
        np.save(Path(folder, "in.npy"), array)
        Path(folder, "in.jsonl").write_text("\n".join(map(json.dumps, lists)))
        for name in ("in.npy", "in.jsonl"):
            options = ["-o", Path(folder, "out.jsonl"), "--overwrite", "--url", server.url]
            command = [sys.executable, "-m", "abreast_server", "run", "mlp", Path(folder, name), *options]
            run = functools.partial(subprocess.run, command, check=True, capture_output=True)
            measures[f"abreast run {name}, with start-up"] = rate(run, len(xs))
        with (
            triton.InferenceServerClient(server.url.removeprefix("http://")) as v2,
            Client(server.url) as client,
        ):

            def infer(count, calls):
                inputs = [triton.InferInput("x", [count, 64], "FP32").set_data_from_numpy(array[:count])]
                return rate(lambda: [v2.infer("mlp", inputs) for _ in range(calls)], count * calls)

            measures["tritonclient, 4,096 a request"] = infer(4096, 25)
            measures["tritonclient, one at a time"] = infer(1, 300)
            measures["Client.call, one at a time"] = rate(
                lambda: [client.call("mlp", x) for x in array[:300]], 300
            )
            measures["AsyncClient.call, 10,000 at once"] = rate(
                lambda: asyncio.run(call_at_once(server.url, array[:10_000])), 10_000
            )
            report(alternate(measures, rounds), "job in this process")


async def call_at_once(url, xs):
    async with AsyncClient(url) as client:
        return await asyncio.gather(*(client.call("mlp", x) for x in xs))


def embed(rounds):
    tokenize, encode = workloads.minilm()
    texts = workloads.embed_texts(1200, seed=1)
    ids, planned = list(map(tokenize, texts)), plan(encode)
    planned.warm(ids[:200])
    with peers.start(peers.ABREAST, "embed") as server, Client(server.url) as client:
        jobs = {
            "by name, from text": ("embed", lambda: texts),
            "a handle, from token ids": (client.register(encode, ids[0]), lambda: ids),
        }
        measures = checked_jobs(server.url, jobs, torch.stack([encode(each).detach() for each in ids[:20]]))
        local = {"plan(...).map": rate(lambda: planned.map(ids), len(ids))}
        report(alternate(local | measures, rounds), "plan(...).map", 0.9)


def scaling(rounds):
    with peers.start(peers.ABREAST, "mlp") as server:

        def stream(count):
            command = [sys.executable, "-c", STREAM, server.url, str(count)]
            return tuple(map(float, subprocess.run(command, check=True, capture_output=True).stdout.split()))

        counts = {count: functools.partial(stream, count) for count in (200_000, 2_000_000)}
        for count, (taken, mib) in alternate(counts, rounds | 1).items():
            print(
                f"  {count:9,} examples from a generator: {taken:5.2f} s, {mib:.0f} MiB at the client's peak"
            )


def epidemic(contacts, recovery):
    susceptible, infected, days = torch.tensor(0.99), torch.tensor(0.01), 0
    while infected > 1e-3 and days < 200:
        new = contacts * susceptible * infected
        susceptible, infected, days = susceptible - new, infected + new - recovery * infected, days + 1
    return days, 1 - susceptible


def flight(launch):
    speed, angle, drag = launch
    place, velocity = torch.zeros(2), speed * torch.stack([angle.cos(), angle.sin()])
    gravity = torch.tensor([0.0, -9.81])
    while place[1] >= 0:
        velocity = velocity + 0.02 * (gravity - drag * velocity.norm() * velocity)
        place = place + 0.02 * velocity
    return place[0]


def sweep(rounds):
    rates = [(0.3 + 0.4 * a, 0.1 + 0.3 * b) for a, b in torch.rand(100_000, 2).tolist()]
    launches = torch.rand(100_000, 3) * torch.tensor([15, 1.2, 0.05]) + torch.tensor([5, 0.2, 0])
    for fn, inputs, sample in ((epidemic, rates, rates[:500]), (flight, launches, list(zip(launches[:500])))):
        measures = {
            f"{fn.__name__}, a loop": rate(lambda fn=fn, sample=sample: [fn(*each) for each in sample], 500),
            f"{fn.__name__}, a job": rate(
                lambda fn=fn, inputs=inputs: submit(fn, inputs).result(), len(inputs)
            ),
        }
        report(alternate(measures, rounds), f"{fn.__name__}, a loop", 20)


def main():
    parts = {each.__name__: each for each in (mlp, interfaces, embed, scaling, sweep)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for name in arguments.parts:
        print(name)
        parts[name](arguments.rounds)


if __name__ == "__main__":
    main()

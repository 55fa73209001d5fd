"""Eager vmap beside torch.func.vmap and a loop: `python -m benchmarks.vmap [SECTION ...]`."""

import sys
import warnings

import torch
from torch.func import functional_call, grad

from abreast_engine import vmap
from benchmarks.timing import median_seconds
from benchmarks.workloads import MINILM, mlp

BATCH = 32
MOST_TIME = 1.1  # of torch.func.vmap's, on real models
LEAST_SPEEDUP = 20  # over a loop, on the simulation


def beside_torch(name, fn, inputs, rounds):
    """Prints the two times. Returns whether ours meets the target."""
    runs = {"ours": lambda: vmap(fn, fallback="error")(inputs), "torch": lambda: torch.func.vmap(fn)(inputs)}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")  # torch's loop over attention
        torch.testing.assert_close(runs["ours"](), runs["torch"](), rtol=1e-2, atol=1e-3)
        times = median_seconds(runs, rounds, warm_up=False)
    ratio = times["ours"] / times["torch"]
    print(
        f"{name}: {times['ours'] * 1e3:.0f} ms, torch.func.vmap {times['torch'] * 1e3:.0f} ms, {ratio:.2f}x"
    )
    return ratio <= MOST_TIME


def model_and_inputs(name):
    from transformers import AutoModel

    torch.manual_seed(0)
    if name == "MiniLM":
        return AutoModel.from_pretrained(MINILM).eval(), torch.randint(1000, 20000, (BATCH, 32))
    return AutoModel.from_pretrained("microsoft/resnet-50").eval(), torch.randn(BATCH, 3, 224, 224)


def forward(name, rounds):
    model, inputs = model_and_inputs(name)
    with torch.no_grad():
        return beside_torch(f"{name}, forward", lambda x: model(x[None]).pooler_output[0], inputs, rounds)


def gradients(name, rounds):
    model, inputs = model_and_inputs(name)
    weights = {key: weight.detach() for key, weight in model.named_parameters()}
    gradient = grad(lambda weights, x: functional_call(model, weights, x[None]).pooler_output.square().mean())

    def norms(x):  # each gradient is 90 MB, too much to keep for both contenders
        return torch.stack([part.norm() for part in gradient(weights, x).values()])

    return beside_torch(f"{name}, per-example gradients", norms, inputs, rounds)


def overhead():
    """Time per op on tensors so small that the kernels cost next to nothing."""
    x, weight = torch.randn(64, 8), torch.randn(8, 8) / 3
    chains = {
        "elementwise": lambda x: (x * x).sin() + 1,
        "elementwise, shared operand": lambda x: x * weight[0] + weight[1] - weight[2],
        "matmul, reduction, view": lambda x: (x @ weight).softmax(0).view(8),
    }

    def repeated(step):
        def fn(x):
            for _ in range(20):
                x = step(x)
            return x

        return fn

    cases = {f"{name}, µs a call in fn": (repeated(step), x, 60) for name, step in chains.items()}
    cases["identity, µs"] = (lambda x: x, x, 1)
    cases["MLP, µs"] = (mlp(), torch.randn(64, 64), 1)
    with torch.no_grad():
        for name, (fn, inputs, count) in cases.items():
            runs = {"ours": vmap(fn), "torch": torch.func.vmap(fn)}
            times = median_seconds({k: lambda run=run, x=inputs: run(x) for k, run in runs.items()}, calls=50)
            ours, theirs = (time / count * 1e6 for time in times.values())
            print(f"{name}: {ours:.1f}, torch.func.vmap {theirs:.1f}")
    return True


def flight(speed, drag):
    """How far a ball flies before it lands."""
    distance, height, forward, upward = speed * 0, speed * 0 + 1, speed * 0.8, speed * 0.6
    while height > 0:
        slowing = 1 - drag * (forward * forward + upward * upward).sqrt() * 0.02
        forward, upward = forward * slowing, upward * slowing - 9.81 * 0.02
        distance, height = distance + forward * 0.02, height + upward * 0.02
    return distance


def simulation():
    torch.manual_seed(0)
    count, sample = 100_000, 1000
    speed, drag = 5 + 25 * torch.rand(count), 0.02 * torch.rand(count)
    runs = []

    def counted(*example):
        runs.append(None)
        return flight(*example)

    def loop():
        return torch.stack([flight(*example) for example in zip(speed[:sample], drag[:sample], strict=True)])

    torch.testing.assert_close(vmap(counted)(speed, drag)[:sample], loop())
    times = median_seconds({"ours": lambda: vmap(flight)(speed, drag), "loop": loop}, 3, warm_up=False)
    speedup = times["loop"] * count / sample / times["ours"]
    print(f"while loop, {count} examples, {len(runs)} paths: {times['ours']:.2f} s, {speedup:.0f}x a loop")
    return speedup >= LEAST_SPEEDUP


def branch():
    model, x = mlp(), torch.randn(8192, 64)
    with torch.no_grad():
        runs = {
            "straight": lambda: vmap(model)(x),
            "branch": lambda: vmap(lambda x: model(x) if x[0] > 0 else model(-x))(x),
        }
        times = median_seconds(runs, calls=3)
    print(f"two-way branch: {times['branch'] / times['straight']:.2f}x the time of a run without one")
    return times["branch"] <= 2 * times["straight"]


SECTIONS = {
    "overhead": overhead,
    "branch": branch,
    "simulation": simulation,
    "minilm": lambda: forward("MiniLM", 9),
    "resnet": lambda: forward("ResNet-50", 5),
    "minilm-gradients": lambda: gradients("MiniLM", 9),
    "resnet-gradients": lambda: gradients("ResNet-50", 3),
}

if __name__ == "__main__":
    missed = [name for name in sys.argv[1:] or SECTIONS if not SECTIONS[name]()]
    sys.exit(f"Missed the target: {', '.join(missed)}" if missed else 0)

"""Plans on examples of one shape, beside a loop, torch.func.vmap, torch.compile of it, and batched code."""

import argparse
import statistics
import sys
import warnings
from functools import partial

import torch

from abreast_engine import plan
from abreast_engine.programs.agreement import agree
from abreast_engine.torch_private.nests import tree_flatten
from benchmarks.functions import CASES
from benchmarks.timing import alternate, seconds

SIZES = (1, 16, 256, 4096)
TARGETS = {"cpu": 2.5, "cuda": 2.0}  # times torch.func.vmap, in the geometric mean
LOOPED = 64  # the loop is timed on so many examples, and scaled
SECONDS_A_TURN = 0.02


def measure(run, device):
    def finished():
        run()
        if device == "cuda":
            torch.cuda.synchronize()

    finished()
    return partial(seconds, finished, max(int(SECONDS_A_TURN / seconds(finished)), 1))


def compare(case, size, device, with_compile):
    """Seconds a batch for each contender that can run the function."""
    torch.manual_seed(0)
    fn, by_hand, shapes = case(device)
    inputs = [torch.randn(size, *shape, device=device) for shape in shapes]
    examples = list(zip(*inputs, strict=True))
    planned = plan(fn)
    planned.warm(examples)
    assert agree(tree_flatten(planned(*inputs))[0], tree_flatten(by_hand(*inputs))[0]), case.__name__
    contenders = {"plan": planned, "vmap": torch.func.vmap(fn), "by hand": by_hand}
    if with_compile:
        torch.compiler.reset()
        contenders["compiled"] = torch.compile(torch.func.vmap(fn), dynamic=False)
    measures = {"loop": measure(lambda: [fn(*example) for example in examples[:LOOPED]], device)}
    for name, contender in contenders.items():
        try:
            measures[name] = measure(partial(contender, *inputs), device)
        except RuntimeError:
            if name == "plan":
                raise
    times = alternate(measures)
    return times | {"loop": times["loop"] * max(size / LOOPED, 1)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the cases to run; all by default")
    parser.add_argument("--device", choices=TARGETS, default="cpu")
    parser.add_argument(
        "--no-compile", action="store_true", help="leave out torch.compile, which is slow to start"
    )
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.backends.cudnn.allow_tf32 = False
    peers = ("loop", "vmap", "compiled", "by hand")
    ratios = {peer: [] for peer in peers}
    print(f"{'function':20}{'batch':>6}{'plan µs':>10}" + "".join(f"{peer:>10}" for peer in peers))
    for case in CASES:
        for size in SIZES if case.__name__ in (options.names or [case.__name__]) else ():
            with torch.no_grad():
                times = compare(case, size, options.device, not options.no_compile)
            row = {peer: times[peer] / times["plan"] for peer in peers if peer in times}
            for peer, ratio in row.items():
                ratios[peer].append(ratio)
            cells = "".join(f"{row[peer]:9.2f}x" if peer in row else f"{'-':>10}" for peer in peers)
            print(f"{case.__name__:20}{size:6}{times['plan'] * 1e6:10.0f}{cells}", flush=True)
    means = {peer: statistics.geometric_mean(values) for peer, values in ratios.items() if values}
    print("geometric mean:", ", ".join(f"{mean:.2f}x {peer}" for peer, mean in means.items()))
    target, worst = TARGETS[options.device], min(ratios["vmap"])
    print(f"targets: {target}x vmap; no case slower than vmap (worst: {worst:.2f}x); 1x compiled")
    return int(means["vmap"] < target or worst < 1 or means.get("compiled", 1) < 1)


if __name__ == "__main__":
    sys.exit(main())

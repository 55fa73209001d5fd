"""Compares vmap with the loop over PyTorch's OpInfo database. `make opinfo` runs all of it.

python -m tests.engine.rules.opinfo [--checks results,gradients] [--shard 0/2] [entry ...]

With OPINFO_DEVICE=cuda it runs on a GPU.
"""

import argparse
import collections
import contextlib
import enum
import functools
import random
import sys
import warnings

import torch
from tests.engine.rules.opinfo_samples import BATCH, ENTRIES, EXCLUDED, dtype_for, error_samples, samples
from torch.utils import _pytree as pytree

from abreast_engine.batching.events import watch
from abreast_engine.batching.vmap import vmap
from abreast_engine.errors import EngineError

CHECKS = ("results", "inference", "in-place", "gradients", "backward", "errors")


class Verdict(enum.IntEnum):
    """An entry gets the worst verdict of its calls."""

    NOT_COMPARABLE = 0
    RULES = 1
    FALLBACK = 2
    REFUSED = 3
    WRONG = 4


def judge(name, check, limit=None):
    """The entry's verdict and the reason for it, from all its calls or a seeded sample of `limit` calls."""
    op = ENTRIES[name]
    dtype = dtype_for(op, torch.float64 if check in ("gradients", "backward") else torch.float32)
    variant = op.inplace_variant if check == "in-place" else op.op
    differentiable = op.supports_autograd or check not in ("gradients", "backward")
    if name in EXCLUDED or dtype is None or variant is None or not differentiable:
        return Verdict.NOT_COMPARABLE, EXCLUDED.get(name, "does not run here")
    with warnings.catch_warnings(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        warnings.simplefilter("ignore")
        drawn = error_samples(op) if check == "errors" else samples(op, dtype)
        calls = [(n, sample, dims) for n, sample in enumerate(drawn) for dims in sample.in_dims()]
        if limit is not None and len(calls) > limit:
            calls = random.Random(name + check).sample(calls, limit)
        worst = Verdict.NOT_COMPARABLE, "does not run here" if calls else "takes no tensor"
        for n, sample, dims in calls:
            verdict, reason = _compare(functools.partial(sample.call, variant), sample.variants, dims, check)
            if verdict > worst[0]:
                worst = verdict, f"sample {n}, in_dims {dims}: {reason}"
    return worst


def _compare(call, variants, dims, check):
    def inputs(dims):
        pairs = zip(variants, dims, strict=True)
        made = [each[0].clone() if d is None else torch.stack(each, d) for each, d in pairs]
        return [x.requires_grad_(check == "backward" and x.is_floating_point()) for x in made]

    def batch_first(tensors):
        return [x.movedim(d or 0, 0) if d else x for x, d in zip(tensors, dims, strict=True)]

    fn = functools.partial(_gradients, call) if check == "gradients" else lambda *xs: _tensors(call(xs))
    with torch.inference_mode() if check == "inference" else contextlib.nullcontext():
        alone, together = inputs([d and 0 for d in dims]), inputs(dims)
        try:
            expected = _loop(fn, alone, dims, check)
        except _NoOracle:
            return Verdict.NOT_COMPARABLE, ""
        except Exception as error:
            if check == "gradients":  # torch's formulas skip some checks for tensor subclasses
                return Verdict.NOT_COMPARABLE, ""
            expected = error
        _seed()
        try:
            with watch() as events:
                actual = vmap(fn, dims, randomness="same")(*together)
        except EngineError as error:
            # With a momentum of 0, the loop's write to shared statistics leaves no trace to notice.
            writes_statistics = "_norm" in call.args[0].__name__ and "from outside" in str(error)
            if isinstance(expected, Exception) or writes_statistics:
                return Verdict.NOT_COMPARABLE, ""
            return Verdict.REFUSED, str(error)
        except Exception as error:
            if not isinstance(expected, Exception):
                with contextlib.suppress(type(error)):  # some ops refuse the strides of a slice of the batch
                    fn(*(x if d is None else x.select(d, 0) for x, d in zip(together, dims, strict=True)))
                    return Verdict.REFUSED, repr(error)
            if check != "errors":
                return Verdict.NOT_COMPARABLE, ""
            return (
                (Verdict.RULES, "")
                if type(error) is type(expected)
                else (Verdict.WRONG, f"{error!r}, not {expected!r}")
            )
        if isinstance(expected, Exception):
            return Verdict.WRONG, f"no error, but alone: {expected!r}"
        try:
            _assert_close(actual, expected)
            _assert_close(batch_first(together), alone)  # what was written to the arguments
            if check == "backward":
                wanted = _oracle(_pulled_back, expected, alone)
                _assert_close(batch_first(_pulled_back(actual, together)), wanted)
        except _NoOracle:
            return Verdict.NOT_COMPARABLE, ""
        except (AssertionError, RuntimeError) as error:
            return Verdict.WRONG, " ".join(str(error).split())
    return (Verdict.FALLBACK, f"{events[0].kind} {events[0].cause}") if events else (Verdict.RULES, "")


def _seed():
    for generator in (torch.default_generator, *torch.cuda.default_generators):
        generator.manual_seed(0)


class _NoOracle(Exception):
    """The loop gives nothing that vmap could return."""


def _oracle(fn, *args):
    try:
        return fn(*args)
    except RuntimeError:
        raise _NoOracle from None


def _loop(fn, inputs, dims, check):
    shared = [(x, x.detach().clone()) for x, d in zip(inputs, dims, strict=True) if d is None]
    if check == "in-place" and dims[0] is None:
        raise _NoOracle
    if check == "gradients" and not all(x.isfinite().all() for x in inputs):
        raise _NoOracle  # torch's formulas for tensor subclasses spread NaN differently
    results = []
    for i in range(BATCH):
        _seed()
        results.append(fn(*(x if d is None else x[i] for x, d in zip(inputs, dims, strict=True))))
        # A write to a shared tensor would carry one example's data to the next, and vmap refuses it.
        if not all(torch.allclose(x, before, 0, 0, equal_nan=True) for x, before in shared):
            raise _NoOracle
    if any([x.shape for x in result] != [x.shape for x in results[0]] for result in results):
        raise _NoOracle
    resized = check == "in-place" and results[0][0].numel() != inputs[0][0].numel()
    if resized:
        raise _NoOracle
    return [torch.stack(column) for column in zip(*results, strict=True)]


def _tensors(result):
    return [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]


def _gradients(call, *inputs):
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    return _pulled_back(_tensors(call(inputs)), inputs)


def _pulled_back(outputs, inputs):
    """The gradients of a sum that weighs each output element differently, and each example too."""
    real = [torch.view_as_real(y.resolve_conj()) if y.is_complex() else y for y in outputs if y.requires_grad]
    wanted = [x for x in inputs if x.requires_grad]
    if not real or not wanted:
        return [torch.zeros(x.shape) for x in inputs]
    weights = [
        (torch.arange(y.numel(), device=y.device).view(y.shape).cos() + y.detach().nan_to_num().tanh()).to(
            y.dtype
        )
        for y in real
    ]
    grads = iter(torch.autograd.grad(real, wanted, weights, allow_unused=True, materialize_grads=True))
    return [next(grads).to_dense() if x.requires_grad else torch.zeros(x.shape) for x in inputs]


def _assert_close(actual, expected):
    for got, want in zip(actual, expected, strict=True):
        tolerance = 2e-2 if want.dtype in (torch.half, torch.bfloat16) else 1e-4
        # A small element may be the difference of large ones.
        finite = want.detach()[want.isfinite()] if want.is_floating_point() else torch.ones(0)
        scale = max(1, finite.abs().max().item() / 10) if finite.numel() else 1
        torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance * scale, equal_nan=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entries", nargs="*", default=list(ENTRIES))
    parser.add_argument("--checks", default=",".join(CHECKS))
    parser.add_argument("--shard", default="0/1")
    parser.add_argument("--limit", type=int, help="calls per entry")
    options = parser.parse_args()
    shard, shards = map(int, options.shard.split("/"))
    torch.set_num_threads(1)
    failed = False
    for check in options.checks.split(","):
        counts = collections.Counter()
        for name in options.entries[shard::shards]:
            verdict, reason = judge(name, check, options.limit)
            counts[verdict.name.lower() if verdict else f"not comparable ({reason})"] += 1
            failed |= verdict >= Verdict.REFUSED
            if verdict > Verdict.RULES:
                print(f"{check}: {name}: {verdict.name}: {reason[:300]}", flush=True)
        print(f"== {check}:", ", ".join(f"{n} {what}" for what, n in sorted(counts.items())), flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main())

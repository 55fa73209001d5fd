"""Compares vmap with the loop."""

import torch
from tests.oracle import assert_same, loop
from torch.utils import _pytree as pytree

from abreast_engine import vmap
from abreast_engine.batching.events import watch


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def looped(fn, in_dims=0):
    """vmap's meaning: the results of the examples, stacked; or the first example's error."""

    def run(*args):
        dims = in_dims if isinstance(in_dims, tuple) else (in_dims,) * len(args)
        pairs = list(zip(args, dims, strict=True))
        size = next(arg.shape[dim] for arg, dim in pairs if dim is not None)
        outcomes = loop(
            fn, [tuple(x if d is None else x.select(d, i) for x, d in pairs) for i in range(size)]
        )
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return pytree.tree_map(lambda *leaves: torch.stack(leaves), *outcomes)

    return run


def check(fn, *args, in_dims=0, fallback="error", **options):
    """Asserts that results and writes to arguments are the loop's. Returns what kept vmap from one batch."""
    ours, theirs = (pytree.tree_map_only(torch.Tensor, torch.clone, args) for _ in range(2))
    with watch() as events:
        actual = vmap(fn, in_dims, fallback=fallback, **options)(*ours)
    assert_same(actual, looped(fn, in_dims)(*theirs))
    assert_same(ours, theirs)
    return events


def counted(fn):
    """`fn`, with the number of its runs in `.runs`."""

    def run(*args):
        run.runs += 1
        return fn(*args)

    run.runs = 0
    return run

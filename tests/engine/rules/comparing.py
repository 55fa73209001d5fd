"""The one comparison that the tests of rules make."""

import torch
from tests.oracle import assert_same, loop
from torch.utils import _pytree as pytree

from abreast_engine.batching.events import watch
from abreast_engine.batching.vmap import vmap


def examples(inputs, in_dims):
    size = next(x.shape[d] for x, d in zip(inputs, in_dims, strict=True) if d is not None)
    pairs = list(zip(inputs, in_dims, strict=True))
    return [tuple(x if d is None else x.select(d, i) for x, d in pairs) for i in range(size)]


def assert_batches(fn, *inputs, in_dims=0, **tolerances):
    """vmap gives what the loop gives, or raises its first error; and a result takes no loop or split."""
    in_dims = in_dims if isinstance(in_dims, tuple) else (in_dims,) * len(inputs)
    expected = loop(fn, examples(inputs, in_dims))
    errors = [outcome for outcome in expected if isinstance(outcome, Exception)]
    with watch() as events:
        (actual,) = loop(vmap(fn, in_dims), [inputs])
    if errors:
        assert_same(actual, errors[0])
    else:
        assert_same(actual, pytree.tree_map(lambda *column: torch.stack(column), *expected), **tolerances)
        assert not events

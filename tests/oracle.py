"""The one oracle: call the function on each example alone."""

import numpy as np
import torch
from torch.utils import _pytree as pytree


def loop(fn, examples):
    """What each example gives alone: its result, or the exception that it raises."""
    outcomes = []
    for example in examples:
        try:
            outcomes.append(fn(*example) if type(example) is tuple else fn(example))
        except Exception as error:
            outcomes.append(error)
    return outcomes


def assert_same(actual, expected, rtol=1e-4, atol=1e-5):
    """Same structure, types, dtypes and shapes; values equal to rounding; errors equal in type and text."""
    actual_leaves, actual_structure = pytree.tree_flatten(actual)
    expected_leaves, expected_structure = pytree.tree_flatten(expected)
    assert actual_structure == expected_structure, f"{actual!r} != {expected!r}"
    for got, want in zip(actual_leaves, expected_leaves, strict=True):
        assert type(got) is type(want), f"{got!r} != {want!r}"
        if isinstance(want, Exception):
            assert str(got) == str(want)
        elif isinstance(want, torch.Tensor | np.ndarray | np.generic | float):
            torch.testing.assert_close(got, want, rtol=rtol, atol=atol, equal_nan=True)
        else:
            assert got == want

import itertools

import pytest
import torch
from tests.engine.rules.comparing import assert_batches

from abreast_engine.batching.vmap import vmap

DTYPES = [
    torch.bool,
    torch.uint8,
    torch.int32,
    torch.int64,
    torch.half,
    torch.float,
    torch.double,
    torch.cfloat,
    torch.cdouble,
]


def values(shape, dtype):
    return (torch.rand(shape) * 5).to(dtype)


@pytest.mark.filterwarnings("ignore:ComplexHalf support")
@pytest.mark.parametrize("shape", [(), (2,)])
@pytest.mark.parametrize("in_dims", [(0, 0), (0, None), (None, 0)])
def test_0d_examples_promote_as_alone(shape, in_dims):
    for first, second in itertools.product(DTYPES, repeat=2):
        x = values(() if in_dims[0] is None else (3,), first)
        y = values(shape if in_dims[1] is None else (3, *shape), second)
        assert_batches(
            lambda x, y: (x + y, torch.where(x != 0, x, y)), x, y, in_dims=in_dims, rtol=2e-3, atol=1e-3
        )


def test_a_0d_divisor_is_not_rounded_to_half_precision():
    def quotients(x, y):
        return x // y, x.div(y, rounding_mode="trunc"), x.clone().div_(y, rounding_mode="floor")

    assert_batches(quotients, torch.ones(2, 3).half(), torch.tensor([0.5001, 0.25001]))


def test_broadcasts_across_levels_and_ranks():
    x, y, z = torch.randn(2), torch.randn(4, 3, 5), torch.randn(6, 1)
    actual = vmap(lambda a: vmap(lambda b: a * b + z, in_dims=1)(y.mT.flatten(0, 1)[:5]))(x)
    expected = torch.stack([torch.stack([a * b + z for b in y.mT.flatten(0, 1)[:5].unbind(1)]) for a in x])
    torch.testing.assert_close(actual, expected)


def test_in_place_keeps_the_dtype_of_a_0d_target():
    assert_batches(lambda x, y: x.clone().add_(y), torch.randn(3), torch.randn(3, dtype=torch.double))


def test_in_place_does_not_grow_its_target():
    assert_batches(lambda x, y: x.clone().add_(y), torch.randn(3, 2), torch.randn(3, 1, 2))


def test_requires_grad_reads_as_alone():
    x = torch.randn(3, 2, requires_grad=True)
    assert_batches(lambda x: x * 2 if x.requires_grad else x, x)

import itertools

import pytest
import torch
from tests.engine.rules.comparing import assert_batches

REDUCTIONS = [
    torch.sum,
    torch.mean,
    torch.nansum,
    torch.amax,
    torch.logsumexp,
    torch.any,
    torch.argmax,
    torch.var,
    torch.aminmax,
    torch.linalg.vector_norm,
]


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("shape", [(), (4,), (2, 4), (0, 4)])
def test_reductions_take_every_form_of_dim(reduce, shape):
    x = torch.randn(*shape, 3)
    for dim, keepdim in itertools.product([0, -1, [0], [1, 0], [], None, 2, -3], [False, True]):
        assert_batches(lambda x, dim=dim, keepdim=keepdim: reduce(x, dim=dim, keepdim=keepdim), x, in_dims=-1)


@pytest.mark.parametrize(
    "fn", [lambda x: x.roll(1), lambda x: x.flip(0), lambda x: x.cumsum(0), lambda x: x.sort()]
)
def test_0d_examples_stay_in_place(fn):
    assert_batches(fn, torch.randn(5))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.softmax(-3),
        lambda x: x.select(-3, 0),
        lambda x: torch.cat([x, x], -3),
        lambda x: x.permute(-3, 0),
    ],
)
def test_a_dim_out_of_range_does_not_reach_the_batch(fn):
    assert_batches(fn, torch.randn(2, 2, 2))

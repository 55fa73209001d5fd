"""Where a rule or decomposition could be more forgiving than the op."""

import pytest
import torch
from tests.engine.rules.comparing import assert_batches
from torch.nn import functional

BAGS, OFFSETS = torch.tensor([0, 1, 2, 1, 0]), torch.tensor([0, 3])


@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: functional.scaled_dot_product_attention(
            x, x.flip(0), x.nan_to_num(0, 0, 0), is_causal=True
        ),
        lambda x: functional.group_norm(torch.arange(24.0).view(2, 4, 3).sin(), 2, x[1], x[0]),
        lambda x: functional.embedding_bag(BAGS, x, OFFSETS, mode="max"),
        lambda x: functional.pdist(x, torch.inf),
        lambda x: torch.addmm(x[0], x, x, alpha=0),
    ],
)
def test_values_that_are_not_finite(fn, value):
    x = torch.randn(3, 4, 4, generator=torch.Generator().manual_seed(0))
    x[1, 1, 2] = value
    with torch.inference_mode():
        assert_batches(fn, x)


@pytest.mark.parametrize("fn", [torch.trace, lambda x: torch.isin(x, x), lambda x: torch.dist(x, x)])
def test_decompositions_refuse_what_the_op_does(fn):
    assert_batches(fn, torch.randn(3, 2, 2) > 0)


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
@pytest.mark.parametrize("fn", [torch.mul, torch.div, lambda x, s: x.clone().mul_(s)])
def test_half_precision_is_scaled_by_an_unrounded_factor(fn, dtype):
    x = torch.linspace(0.01, 0.5, 12).view(3, 4).to(dtype)
    assert_batches(fn, x, torch.tensor([1e5, 3.0, 1.003]), rtol=0, atol=0)


@pytest.mark.parametrize(
    "fn", [lambda x, s: x.masked_fill(x > 0, s), lambda x, s: torch.full((2,), s, dtype=x.dtype)]
)
def test_fill_value_must_fit(fn):
    assert_batches(fn, torch.ones(3, 2, dtype=torch.int8), torch.tensor([1, 300, 2]))

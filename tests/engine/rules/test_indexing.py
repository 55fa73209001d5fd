import itertools

import pytest
import torch
from tests.engine.rules.comparing import assert_batches
from torch.nn import functional

LOOKUPS = [
    lambda x, i: x[i],
    lambda x, i: x.index_select(0, i),
    lambda x, i: x.index_select(1, i),
    lambda x, i: x.gather(0, i[:, None]),
    lambda x, i: x[0].take(i),
    lambda x, i: x.index_put((i,), torch.tensor(1.0)),
    lambda x, i: x.index_fill(0, i, 1.0),
    lambda x, i: x.index_add(0, i, x[:2]),
    lambda x, i: x.index_copy(0, i, x[:2]),
    lambda x, i: x.scatter(0, i[:, None], 1.0),
    lambda x, i: functional.embedding(i, x),
    lambda x, i: functional.one_hot(i, 4),
    lambda x, i: functional.nll_loss(x[:2], i),
    lambda x, i: functional.multi_margin_loss(x[:2], i),
]


@pytest.mark.parametrize("fn", LOOKUPS)
@pytest.mark.parametrize("bad", [4, -1, -5])
@pytest.mark.parametrize("table_dim", [0, None])
def test_an_index_out_of_range_does_as_alone(fn, bad, table_dim):
    table = torch.randn(4, 4) if table_dim is None else torch.randn(3, 4, 4)
    assert_batches(fn, table, torch.tensor([[0, 1], [2, bad], [1, 3]]), in_dims=(table_dim, 0))


SUBSCRIPTS = [
    lambda i, j: (i, j),
    lambda i, j: (slice(None), i, j),
    lambda i, j: (i, slice(None), j),
    lambda i, j: (slice(None), i, slice(None), j),
    lambda i, j: (..., j),
    lambda i, j: (torch.tensor([True, False, True]), slice(None), i),
]


@pytest.mark.parametrize("subscript", SUBSCRIPTS)
def test_subscripts_place_their_dims_as_alone(subscript):
    def fn(x, i, j):
        where = subscript(i, j)
        y = x + 0 * (i.sum() + j.sum())
        y[where] = x[where] * 2
        return x[where], y

    inputs = torch.randn(5, 3, 3, 3, 3), torch.randint(3, (5, 4, 1)), torch.randint(-3, 3, (5, 2))
    for in_dims in list(itertools.product([0, None], repeat=3))[:-1]:
        chosen = [x[0] if d is None else x for x, d in zip(inputs, in_dims, strict=True)]
        assert_batches(fn, *chosen, in_dims=in_dims)


def test_a_write_through_a_mask_needs_no_split():
    def fn(x, row):
        x = x.clone()
        x[x[:, 0] > 0] = row
        x[x < -1] = 0.5
        return x

    assert_batches(fn, torch.randn(6, 5, 2), torch.randn(6, 2))


def test_index_fill_of_a_shared_tensor_keeps_examples_apart():
    index, value = torch.tensor([[0], [1], [2]]), torch.tensor([1.0, 2.0, 3.0])
    assert_batches(lambda x, i, v: x.index_fill(0, i, v), torch.zeros(4), index, value, in_dims=(None, 0, 0))

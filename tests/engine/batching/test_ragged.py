"""vmap over a nested tensor."""

import pytest
import torch
from tests.engine.batching.compare import counted, randn
from tests.oracle import assert_same

from abreast_engine import vmap

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors is in prototype")

EXAMPLES = [randn(length, 3, seed=seed) for seed, length in enumerate([2, 5, 1, 2, 5, 0])]
SCALES = randn(6, seed=9)


@pytest.fixture(params=[torch.jagged, torch.strided], ids=str)
def ragged(request):
    return torch.nested.nested_tensor(EXAMPLES, layout=request.param)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, s: x.sum(0) * s,
        lambda x, s: x.softmax(0) * s,
        lambda x, s: x.T,
        lambda x, s: x @ x.T,
        lambda x, s: x if s > 0 else x[:1],
    ],
)
def test_as_alone(fn, ragged):
    assert_same(list(vmap(fn, fallback="error")(ragged, SCALES).unbind()), list(map(fn, EXAMPLES, SCALES)))


def test_equal_shapes_run_together_and_stack(ragged):
    fn = counted(lambda x: x.sum(0))
    assert not vmap(fn)(ragged).is_nested
    assert fn.runs == 4


def test_writes_land(ragged):
    vmap(lambda x, s: x.add_(s).sum())(ragged, SCALES)
    assert_same(list(ragged.unbind()), list(map(torch.add, EXAMPLES, SCALES)))


def test_gradients_flow():
    examples = [example.clone().requires_grad_() for example in EXAMPLES]
    vmap(lambda x: x.square().sum())(
        torch.nested.as_nested_tensor(examples, layout=torch.jagged)
    ).sum().backward()
    assert_same([example.grad for example in examples], [2 * example for example in EXAMPLES])


def test_only_dim_0(ragged):
    with pytest.raises(ValueError, match="dim 0"):
        vmap(torch.sin, 2)(ragged)

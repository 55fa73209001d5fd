import pytest
import torch
from tests.engine.rules.comparing import assert_batches
from torch.nn import functional

from abreast_engine.batching.vmap import vmap
from abreast_engine.errors import VmapError

VIEWS = [
    lambda x: x.view(-1),
    lambda x: x.t()[1:],
    lambda x: x.diagonal(),
    lambda x: x.unbind(1)[2],
    lambda x: x.split(2)[1],
    lambda x: x[None].squeeze(),
    lambda x: x.unfold(1, 2, 2),
    lambda x: x.view(torch.int32),
    lambda x: x.as_strided((2, 2), (1, 5)),
    lambda x: x[1:].as_strided((2,), (3,)),
]


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("in_dim", [0, 1, 2])
def test_a_write_to_a_view_reaches_its_base(view, in_dim):
    def fn(x):
        x = x * 2
        view(x).zero_()
        return x

    assert_batches(fn, torch.randn(4, 4, 4), in_dims=in_dim)


def test_squeeze_keeps_a_batch_of_one():
    assert_batches(torch.squeeze, torch.randn(1, 1, 3))


def test_as_strided_cannot_read_the_next_example():
    with pytest.raises(VmapError, match="other examples"):
        vmap(lambda x: x.as_strided((4,), (1,)))(torch.randn(4, 3)[:3])


@pytest.mark.parametrize(
    "make", [torch.clone, torch.zeros_like, lambda x, **options: x.to(torch.half, **options)]
)
def test_channels_last_is_the_examples_own(make):
    def fn(x):
        y = make(x, memory_format=torch.channels_last)
        return y, torch.tensor(y.stride())

    assert_batches(fn, torch.randn(3, 2, 3, 4, 5))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: torch.cat([x, x]),
        lambda x: x.roll(1, 1),
        lambda x: functional.pad(x, (1, 1)),
        lambda x: functional.max_pool2d(x[None], 2),
        lambda x: functional.conv2d(x, torch.ones(2, 3, 2, 2)),
    ],
)
def test_results_from_a_permuted_image_can_be_viewed_as_alone(fn):
    assert_batches(lambda image: fn(image.permute(2, 0, 1)).view(-1), torch.randn(2, 6, 6, 3))


def test_joining_keeps_channels_last():
    def fn(x):
        x = x.permute(0, 3, 1, 2)
        return torch.cat([x, x], 1).permute(0, 2, 3, 1).view(-1)

    assert_batches(fn, torch.randn(3, 2, 4, 4, 5))

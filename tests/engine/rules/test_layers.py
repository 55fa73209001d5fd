"""Rules for what neural networks are made of, beyond what OpInfo reaches."""

import pytest
import torch
from tests.engine.rules.comparing import assert_batches
from torch import nn
from torch.nn import functional

from abreast_engine.batching.vmap import vmap

LAYERS = {
    "conv": (lambda: nn.Conv2d(4, 6, 3, groups=2), (2, 4, 5, 5)),
    "1x1 conv": (lambda: nn.Conv2d(4, 6, 1, stride=2), (2, 4, 5, 5)),
    "transposed conv": (lambda: nn.ConvTranspose1d(4, 2, 3, stride=2), (2, 4, 5)),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 2, 3), dim=2), (1, 4, 5)),
    "batch norm": (lambda: nn.BatchNorm2d(4).eval(), (2, 4, 3, 3)),
    "group norm": (lambda: nn.GroupNorm(2, 4), (2, 4, 3)),
    "instance norm": (lambda: nn.InstanceNorm1d(4, affine=True), (2, 4, 5)),
    "layer norm": (lambda: nn.LayerNorm(4), (2, 3, 4)),
    "rms norm": (lambda: nn.RMSNorm(4), (2, 3, 4)),
    "lstm": (lambda: nn.LSTM(4, 3, num_layers=2, bidirectional=True), (5, 2, 4)),
    "lstm without bias": (lambda: nn.LSTM(4, 3, bias=False, batch_first=True), (2, 5, 4)),
    "gru": (lambda: nn.GRU(4, 3), (5, 2, 4)),
    "encoder": (lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True), (2, 5, 8)),
}


@pytest.fixture(params=LAYERS)
def layer(request):
    """A function of (parameters, x), its parameters, and three inputs."""
    torch.manual_seed(0)
    make, shape = LAYERS[request.param]
    module = make()

    def fn(parameters, x):
        out = torch.func.functional_call(module, parameters, x)
        return out[0] if isinstance(out, tuple) else out

    return (
        fn,
        {name: torch.randn_like(p) / 2 for name, p in module.named_parameters()},
        torch.randn(3, *shape),
    )


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_nan_stays_in_its_example(layer, mode):
    fn, parameters, x = layer
    x[1].view(-1)[0] = torch.nan
    with mode():
        assert_batches(lambda x: fn(parameters, x), x)


@pytest.mark.parametrize("own_parameters", [False, True])
def test_gradients_are_each_examples_own(layer, own_parameters):
    fn, parameters, x = layer

    def gradients(x, *values):
        loss = lambda values, x: fn(dict(zip(parameters, values, strict=True)), x).sin().sum()  # noqa: E731
        return torch.func.grad(loss, (0, 1))(values, x)

    values = [p + torch.randn(3, *p.shape) / 4 if own_parameters else p for p in parameters.values()]
    in_dims = (0, *[0 if own_parameters else None] * len(values))
    assert_batches(gradients, x, *values, in_dims=in_dims, rtol=1e-3, atol=1e-4)


def test_lstm_gradients_reach_its_state():
    lstm = nn.LSTM(4, 3)

    def gradients(x, h, c):
        state = h.detach().requires_grad_(), c.detach().requires_grad_()
        _, (h, c) = lstm(x, state)
        return torch.autograd.grad((h * c).sum(), [*state, *lstm.parameters()])

    assert_batches(gradients, torch.randn(3, 5, 2, 4), torch.randn(3, 1, 2, 3), torch.randn(3, 1, 2, 3))


@pytest.mark.parametrize("dim", [0, -1])
def test_batch_norm_updates_each_examples_statistics(dim):
    x, mean, var = torch.randn(3, 5, 4), torch.randn(3, 4), torch.rand(3, 4)
    statistics = [each.movedim(0, dim).clone(memory_format=torch.contiguous_format) for each in (mean, var)]

    def fn(x, mean, var):
        return functional.batch_norm(x, mean, var, training=True)

    actual = vmap(fn, (0, dim, dim), fallback="error")(x, *statistics)
    torch.testing.assert_close(actual, torch.stack(list(map(fn, x, mean, var))))
    torch.testing.assert_close([each.movedim(dim, 0) for each in statistics], [mean, var])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("leading", [(), (2,), (2, 3)])
@pytest.mark.parametrize("in_dims", [(0, 0), (0, None), (None, 0)])
def test_attention_masks_broadcast_as_alone(mode, leading, in_dims):
    for mask_leading in {(), leading, (1,) * len(leading), leading[1:]}:
        inputs = torch.randn(3, *leading, 5, 8), torch.rand(3, *mask_leading, 5, 5) < 0.7
        chosen = [x[0] if d is None else x for x, d in zip(inputs, in_dims, strict=True)]
        with mode():
            assert_batches(
                lambda x, m: functional.scaled_dot_product_attention(x, x, x, m), *chosen, in_dims=in_dims
            )


aten = torch.ops.aten
CUDA_OPS = {
    "flash": lambda x: aten._scaled_dot_product_flash_attention(x, x, x)[:2],
    "efficient": lambda x: aten._scaled_dot_product_efficient_attention(x, x, x, x[:1], True)[:2],
    "cudnn": lambda x: aten._scaled_dot_product_cudnn_attention(x, x, x, None, True)[:2],
    "batch norm": lambda x: aten.cudnn_batch_norm(
        x, x[0, :, 0, 0], x[0, :, 0, 0], None, None, True, 0.1, 1e-5
    )[:3],
}


@pytest.mark.parametrize("name", CUDA_OPS)
def test_cuda_ops_give_each_examples_shapes(name):
    """On the meta device, which has shapes and no values."""
    x = torch.empty(3, 2, 4, 8, 8, device="meta")
    actual = vmap(CUDA_OPS[name], fallback="error")(x)
    assert [y.shape for y in actual] == [(3, *y.shape) for y in CUDA_OPS[name](x[0])]


def test_each_example_routes_its_own_rows_to_experts():
    experts = torch.randn(3, 8, 4)
    ends = torch.tensor([[1, 3, 6], [0, 6, 6], [4, 4, 6]], dtype=torch.int32)
    assert_batches(lambda x, ends: aten._grouped_mm(x, experts, ends), torch.randn(3, 6, 8), ends)


def test_gradients_of_grouped_matmul():
    def loss(experts, x, ends):
        used = torch.arange(6)[:, None] < ends[-1]
        return aten._grouped_mm(x, experts.mT, ends).where(used, 0).sin().sum()

    x, ends = torch.randn(3, 6, 8), torch.tensor([[2, 6], [0, 4], [5, 5]], dtype=torch.int32)
    assert_batches(torch.func.grad(loss), torch.randn(2, 4, 8), x, ends, in_dims=(None, 0, 0))
    assert_batches(torch.func.grad(loss), torch.randn(3, 2, 4, 8), x, ends)

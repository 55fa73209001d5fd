"""Plans run the rules once, with a symbolic batch size, and replay what they emit."""

import pytest
import torch
from tests.engine.rules.tracing import ops_in, traced
from torch.nn import functional

aten = torch.ops.aten


def statistics(w):
    return w[0], w[1].abs()


def written(x, w):
    y = aten.slice_scatter(aten.fill(x, 2.0), aten.copy(x[:, :2], w[0]), 1, 0, 2)
    return aten.select_scatter(aten.diagonal_scatter(y, x.diagonal(0, 1, 2), 0, 1, 2), x[0], 0, 0)


# Each takes a [2, 4, 4] example and a shared [4, 4] matrix, and names the op that must run just once.
FUNCTIONS = {
    "linear": (lambda x, w: functional.linear(x, w, w[0]), aten.addmm.default),
    "matmul": (lambda x, w: x.transpose(0, 1) @ w, aten.mm.default),
    "layer norm": (lambda x, w: functional.layer_norm(x, (4,), w[0], w[1]), aten.native_layer_norm.default),
    "group norm": (lambda x, w: functional.group_norm(x, 2, w[0], w[1]), aten.native_group_norm.default),
    "batch norm": (lambda x, w: functional.batch_norm(x, *statistics(w)), aten.native_batch_norm.default),
    "conv": (lambda x, w: functional.conv1d(x, w[..., None]), aten.convolution.default),
    "attention": (
        lambda x, w: functional.scaled_dot_product_attention(*[x[None]] * 3, w),
        aten._scaled_dot_product_flash_attention_for_cpu.default,
    ),
    "embedding": (lambda x, w: functional.embedding(x.argmax(0), w), aten.embedding.default),
    "index": (lambda x, w: x[:, x[0].argmax(0)], aten.index.Tensor),
    "index put": (lambda x, w: w.index_put((x[0].argmax(0),), w[0]), aten.index_put.default),
    "reshape": (lambda x, w: x.mT.reshape(-1, 1).squeeze().sum(), aten.sum.dim_IntList),
    "functional writes": (written, aten.slice_scatter.default),
    "checked inverse": (lambda x, w: torch.linalg.inv(x + 9 * torch.eye(4)), aten.linalg_inv_ex.default),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_one_trace_serves_every_batch_size(name):
    fn, op = FUNCTIONS[name]
    w = torch.randn(4, 4)
    with torch.inference_mode():
        graph, _ = traced(fn, [torch.randn(7, 2, 4, 4), w], (0, None))
    assert ops_in(graph).count(op) == 1
    for size in (1, 2, 9):
        x = torch.randn(size, 2, 4, 4)
        torch.testing.assert_close(
            graph(x, w), torch.stack([fn(example, w) for example in x]), rtol=1e-4, atol=1e-5
        )

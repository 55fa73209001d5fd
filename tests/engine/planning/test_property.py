"""Random functions on random lengths, against the loop."""

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from tests.oracle import assert_same, loop

from abreast_engine import plan

W, V = torch.randn(2, 4, 4, generator=torch.Generator().manual_seed(0)) / 2


def written(x, y):
    x = x.clone()
    x[:, 1] += y.sum()
    x.t()[2:].mul_(2)
    return x


def attention(x, y, causal=False):
    query, key = (each.view(1, -1, 2, 2).transpose(1, 2) for each in (x, y))
    return F.scaled_dot_product_attention(query, key, key, is_causal=causal).transpose(1, 2).reshape(-1, 4)


# Each takes the last two values, both [L, 4] for some L, and gives another.
STEPS = [
    lambda x, y: F.linear(x, W, V[0]),
    lambda x, y: F.gelu(x @ V),
    lambda x, y: (x @ W * V[0] + V[1]).relu(),
    lambda x, y: (W @ x.t()).t(),
    lambda x, y: x + y,
    lambda x, y: x * y.mean(0),
    lambda x, y: x - x.amax(1, keepdim=True),
    lambda x, y: x.softmax(0),
    lambda x, y: x.softmax(1),
    lambda x, y: (x - x.mean()) / (y.var(0, correction=0) + 1),
    lambda x, y: x + y[-1],
    lambda x, y: F.conv1d(x.t(), torch.stack([W, V, W], 2), V[0], padding=1).t(),
    lambda x, y: x.cumsum(0),
    lambda x, y: x.sort(0).values,
    lambda x, y: x.flip(0),
    lambda x, y: x.roll(1, 1),
    lambda x, y: x.roll(1),
    lambda x, y: x[1:],
    lambda x, y: x[::2],
    lambda x, y: x[-1:],
    lambda x, y: torch.cat([x, y]),
    lambda x, y: torch.cat([x[:, 2:], -x[:, :2]], 1),
    lambda x, y: torch.stack([x, x * 2], 1).sum(1),
    lambda x, y: torch.stack([x, x * 2]).flatten(0, 1),
    lambda x, y: x.t().reshape(-1, 4),
    lambda x, y: x.view(-1, 2, 2).transpose(1, 2).flatten(1),
    lambda x, y: F.pad(x, (1, -1)),
    lambda x, y: F.pad(x, (0, 0, 1, 0)),
    lambda x, y: F.layer_norm(x, (4,), eps=0.1),
    lambda x, y: F.layer_norm(x, x.shape, eps=0.1),
    lambda x, y: x / (x.shape[0] + 1) + torch.arange(x.shape[0])[:, None],
    lambda x, y: (x @ y.t()).tanh() @ y,
    lambda x, y: x if x.shape[0] > 3 else -x,
    lambda x, y: x.sin() if x.sum() > 0.123 else y,
    lambda x, y: x[x[:, 0] > 0.123],
    lambda x, y: attention(x, x, causal=True),
    attention,
    written,
]


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.integers(0, len(STEPS) - 1), min_size=2, max_size=6),
    st.lists(st.integers(0, 9), min_size=3, max_size=14),
    st.booleans(),
)
def test_random_function_on_random_lengths(chain, lengths, pooled):
    def fn(x):
        y = x
        for index in chain:
            x, y = STEPS[index](x, y), x
        return x.sum(0) @ W if pooled else (x, y)

    generator = torch.Generator().manual_seed(sum(lengths))
    examples = [torch.randn(length, 4, generator=generator) for length in lengths]
    batched = plan(fn)
    assert_same(batched.map(examples, return_exceptions=True), loop(fn, examples), atol=1e-4)
    assert "another result" not in batched.explain()

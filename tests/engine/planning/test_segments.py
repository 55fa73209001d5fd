"""Ops that mix positions, run on packed examples, keep each example to itself."""

import math

import pytest
import torch
import torch.nn.functional as F
from tests.oracle import assert_same, loop
from torch import nn

from abreast_engine import plan

W = torch.randn(6, 4, 3, generator=torch.Generator().manual_seed(0))
GRU, LSTM = nn.GRU(4, 4, batch_first=True), nn.LSTM(4, 3, 2, bidirectional=True)

FUNCTIONS = {
    "sums": lambda x: (x.sum(0), x.sum(), x.mean(0, keepdim=True), x.t().mean(-1), (x > 0).sum()),
    "extremes": lambda x: (x.amax(0), x.amin((0, 1)), x.max(), x.min(), (x > 0).int().amax(0)),
    "deviations": lambda x: (x.std(0), x.var(correction=0), (x + 1e3).var(0), x.norm(dim=0)),
    "standardised": lambda x: (x - x.mean(0)) / x.std(),
    "softmax": lambda x: (x.softmax(0), x.t().log_softmax(1), x.logsumexp(0)),
    "promotion": lambda x: (x * x.double().sum(), x.sum(0, dtype=torch.float64), (x > 0).int() * x.mean()),
    "cast": lambda x: (x > x.mean(0)).type_as(x),
    "condition": lambda x: torch.where(x[0, 0] > 0, x, x.amax(0)),
    "expanded": lambda x: torch.cat([x, x.mean(0).expand_as(x)], 1),
    "ends": lambda x: (x[0], x.t()[:, -1], x[1:] - x[:-1], x[1::2], x[-2:], x.t()[:, :2]),
    "picked": lambda x: (x[(x[:, 0] > 0).long() - 1], x.t()[:, (x[0, :3] > 0).long()]),
    "gathered": lambda x: x.gather(0, (x > 0).long()).scatter_add(0, (x < 0).long(), x),
    "convolution": lambda x: F.conv1d(x.t(), W, W[:, 0, 0], padding=1).relu().amax(1),
    "strided": lambda x: F.conv1d(torch.stack([x.t(), -x.t()]), W[:, :2], None, 3, 2, 2, groups=2),
    "last state": lambda x: GRU(x[None])[0][0, -1],
    "own first state": lambda x: GRU(x, x[1:2] * 2),
    "both ways": LSTM,
    "positions": lambda x: (x * torch.arange(len(x)).cos()[:, None]).sum(0),
}


def sequences():
    examples = [torch.randn(length, 4) for length in (7, 9, 12, 7, 30, 8, 11, 9, 9, 17)]
    examples[2][-1], examples[4][0], examples[5][:, 1] = math.nan, math.inf, -math.inf
    return examples


def message_passing(x, edges):
    return torch.zeros_like(x).index_add(0, edges[1], x[edges[0]]).tanh().mean(0)


def graphs():
    examples = [(torch.randn(nodes, 4), torch.randint(nodes, (2, nodes + 5))) for nodes in range(3, 20)]
    examples[3][1][0, 0] = -1
    examples[12][1][0, 0] = len(examples[12][0])  # the next example's first node
    examples[15][1][1, 0] = -1
    return examples


def check(fn, examples, device=None):
    batched, expected = plan(fn, device=device), loop(fn, examples)
    for _ in range(2):  # a first run is by groups too
        assert_same(batched.map(examples, return_exceptions=True), expected, atol=1e-4)
    assert "packed by example" in batched.explain()
    assert "per group" not in batched.explain(), batched.explain()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function(name):
    check(FUNCTIONS[name], sequences())


def test_index_past_an_examples_end_fails_alone():
    check(message_passing, graphs())


def test_empty_and_very_long_segments():
    examples = [torch.rand(length) for length in (3, 4, 5, 6, 7, 8, 3_000_000)]
    for fn in (lambda x: x[3:].sum(), lambda x: x.mean()):
        batched = plan(fn)
        for some in (examples[1:-1], examples[:-1], examples[1:]):
            assert_same(batched.map(some), loop(fn, some), rtol=1e-5)


@pytest.mark.parametrize(
    ("fn", "scale"),
    [
        (lambda x: x.std(0), 1e20),
        (lambda x: x.std(0), 1e-25),
        (lambda x: x.half() / x.sum(), 3e4),
        (lambda x: x.mean(0, dtype=torch.half), 8e4),
        (lambda x: x.sum(0, dtype=torch.complex64), 0.1),
    ],
)
def test_values_unlike_those_of_the_checked_batch(fn, scale):
    batched, whole_numbers = plan(fn), [torch.arange(3.0 * length).view(-1, 3) for length in range(4, 12)]
    for examples in (whole_numbers, [x / x.max() * scale for x in whole_numbers]):
        assert_same(batched.map(examples), loop(fn, examples), rtol=1e-2, atol=0)


def test_bfloat16_convolution_of_odd_channels_keeps_nan_to_its_example():
    weight = W[:, :3].bfloat16()
    batched = plan(lambda x: F.conv1d(x.t(), weight))
    examples = [torch.randn(length, 3).bfloat16() for length in range(4, 12)]
    batched.map(examples)
    examples[3][0] = math.nan
    assert [bool(y.isnan().any()) for y in batched.map(examples)] == [i == 3 for i in range(8)]


def test_a_value_of_fixed_shape_that_depends_on_length_alone():
    def fn(x):
        return x.amax(0) * torch.arange(len(x)).sum().clamp(max=15)

    batched = plan(fn)
    for lengths in ((7, 8, 9), (3, 4, 9)):  # as many examples as features, and at first all at the bound
        examples = [torch.rand(length, 3) for length in lengths]
        assert_same(batched.map(examples), loop(fn, examples))


def test_kept_results_cannot_be_changed_by_a_caller():
    batched, examples = plan(lambda x: torch.arange(len(x))), sequences()
    for _ in range(2):
        results = batched.map(examples)
        assert_same(results, [torch.arange(len(x)) for x in examples])
        results[0].zero_()
    assert "per length: arange" in batched.explain()

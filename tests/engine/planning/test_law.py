"""Each example gets what the loop gives it, on the tier that the function deserves."""

import collections
import dataclasses
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tests.oracle import assert_same, loop
from torch import nn

from abreast_engine import plan

torch.manual_seed(0)
W = torch.randn(6, 5)
TABLE = torch.randn(10, 6)
LINEAR = nn.Linear(6, 6)
CONV = nn.Sequential(
    nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)
).eval()
CONV[1].running_mean.normal_()
CONV[1].running_var.uniform_(0.5, 2)
CELL = nn.GRUCell(6, 4)
LAYER = nn.TransformerEncoderLayer(6, 2, 12, batch_first=True).eval()
Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Record:
    total: torch.Tensor
    note: str


def vectors(count=9):
    return list(torch.randn(count, 6))


def sequences(lengths=(3, 5, 1, 3, 8, 0, 2, 5)):
    return [torch.randn(length, 6) for length in lengths]


def check(fn, examples, tier):
    batched = plan(fn)
    expected = loop(fn, examples)
    for _ in range(2):
        assert_same(batched.map(examples, return_exceptions=True), expected)
    assert batched.tier == tier, batched.explain()
    if tier == "plan":
        assert "lower tier" not in batched.explain(), batched.explain()
        assert "another result" not in batched.explain()
    return batched


def writes_through_views(x):
    out = torch.zeros(3, 6)
    row, column = out[1], out.t()[2]
    row += x
    out[0, ::2] = x[:3]
    column.mul_(2)
    first, second = out.split([1, 2])
    second.unsqueeze_(0).add_(first)
    return out, row, column


def fills_row_by_row(x):
    out = x.new_zeros(4, 6)
    out[0] = x
    before = out * 1
    for row in range(1, 4):
        out[row] = out[row - 1].roll(1)
    return out, before, CELL(x, out[2, :4])


def force(x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(torch.tanh(LINEAR(x)).square().sum(), x)[0]


def two_ways(x):
    if x.sum() > 0:
        return x @ W
    return -x


def checked(x):
    if x[0] > 0.5:
        raise ValueError(f"{x[0]:.2f} is too large")
    return x.exp()


def factor_or_zero(x):
    try:
        return torch.linalg.cholesky(x[:4].view(2, 2) * 0.1 + torch.eye(2) * x[4])
    except RuntimeError:
        return torch.zeros(2, 2)


def halve_until_small(x):
    steps = 0
    while x.norm() > 0.01:
        x, steps = x / 2, steps + 1
    return x, steps


FIXED_SHAPE = {
    "layers": lambda x: F.gelu(LINEAR(x)) @ W + 1,
    "shared input": lambda x: (x @ W, F.linear(x, TABLE), x @ W * W[0] + W[1]),
    "identity": lambda x: x,
    "constant": lambda x: (W, 3, "text", None),
    "nest": lambda x: {"pair": Pair(x.min(), x.max()), "top": x.topk(2), "record": Record(x.sum(), "a")},
    "writes": writes_through_views,
    "read twice": lambda x: (
        (y := x.sin()).relu() + y,
        (z := x.cos()) * z.flip(0),
        (x + 1)[:3] * x[:1, None],
    ),
    "handed back": lambda x: (x.conj_physical().relu(), (y := x.exp()).conj_physical(), y.neg(), x),
    "promoted": lambda x: ((x > 0) * 2, x.long() / 2, x.half() + x, x.sum() * x.double().sum()),
    "rows": fills_row_by_row,
    "gradient": force,
    "func.grad": torch.func.grad(lambda x: (x @ W).sin().sum()),
    "jacobian": torch.func.jacrev(LINEAR),
    "branch": two_ways,
    "raises": checked,
    "item": lambda x: (x / x.abs().max().item(), x.argmax().item()),
    "tolist": lambda x: LINEAR(LINEAR(x)).tolist(),
    "lookup": lambda x: TABLE[x.argmax()] + TABLE[(x[0] * 8).long()],
    "one_hot": lambda x: F.one_hot((x[:2] * 2 + 2).long(), 5),
    "mask": lambda x: x[x > 0].cumsum(0),
    "masked write": lambda x: x.clone().masked_fill_(x < 0, 0.0),
    "solve": lambda x: torch.linalg.solve(W[:5] + torch.diag(x[:5]) + 5 * torch.eye(5), x[1:]),
    "complex": lambda x: torch.view_as_complex(x.view(2, 3).t().contiguous()) * (1 + 2j),
    "fft": lambda x: torch.fft.rfft(x).abs(),
    "numpy result": lambda x: (x @ W).numpy(),
    "einsum": lambda x: torch.einsum("i,ij,kj->k", x, W, W),
    "distribution": lambda x: torch.distributions.Normal(x, 2.0).log_prob(W[:, 0]),
    "unused error": lambda x: (F.embedding((x[0] * 8).long(), TABLE), x)[1],
}


@pytest.mark.parametrize("name", FIXED_SHAPE)
def test_fixed_shapes(name):
    check(FIXED_SHAPE[name], vectors(), "plan")


RAGGED = {
    "per position": lambda x: F.layer_norm(LINEAR(x).relu(), (6,)) @ W,
    "pooled": lambda x: LINEAR(LINEAR(x).tanh().sum(0)),
    "centred": lambda x: LINEAR(LINEAR(x) - x.mean(0)),
    "running sum": lambda x: LINEAR(x).cumsum(0).softmax(-1),
    "softmax along": lambda x: LINEAR(x).softmax(0),
    "flipped": lambda x: LINEAR(x.flip(0)) + x.roll(1, 0),
    "differences": lambda x: LINEAR(x[1:] - x[:-1]),
    "length as number": lambda x: LINEAR(x) / (x.shape[0] + 1) ** 0.5 + torch.arange(x.shape[0])[:, None],
    "returns length": lambda x: (x.shape[0] * 2, x.shape),
    "branch on shape": lambda x: x * 2 if x.shape[0] == 1 else x + 1 if x.shape[0] % 2 else x[::2],
    "len": lambda x: x / max(len(x), 1),
    "gram": lambda x: LINEAR(x) @ x.t(),
    "transposed": lambda x: (W.t() @ LINEAR(x).t()).exp().amax(0),
    "flattened": lambda x: LINEAR(x).t().reshape(-1, 6) @ W,
    "first and last": lambda x: LINEAR(x)[0] + LINEAR(x)[-1],
    "with a token": lambda x: LINEAR(torch.cat([TABLE[:1], x])),
    "positions": lambda x: LINEAR(x + TABLE[: x.shape[0]]),
    "transformer": lambda x: LAYER(x[None])[0],
    "convolution": lambda x: F.conv1d(x.t()[None], W.t()[:, :, None].expand(5, 6, 2))[0].t().tanh(),
}


@pytest.mark.parametrize("name", RAGGED)
def test_mixed_lengths(name):
    check(RAGGED[name], sequences(), "plan")


def test_positionwise_ops_are_packed_and_others_are_not():
    explained = check(RAGGED["running sum"], sequences((2, 3, 4)), "plan").explain()
    assert "packed: linear" in explained
    assert "per group: cumsum" in explained
    assert "every op is batched by a rule" in explained


def test_two_ragged_arguments():
    examples = list(zip(sequences((2, 3, 4, 3)), sequences((5, 3, 2, 3)), strict=True))
    check(lambda a, b: (LINEAR(a) @ LINEAR(b).t()).amax(1), examples, "plan")
    check(lambda a, b: LINEAR(a) + b, examples, "plan")


def test_images_of_different_sizes():
    check(
        lambda x: CONV(x[None])[0],
        [torch.randn(3, h, w) for h, w in ((8, 8), (6, 9), (8, 8), (5, 4))],
        "plan",
    )


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_are_one_program_for_every_length(kind):
    layer = kind(6, 4, num_layers=2, bidirectional=True, batch_first=True)
    explained = check(lambda x: layer(torch.stack([x, -x])), sequences((3, 4, 3, 2, 9, 7)), "plan").explain()
    assert "path 2" not in explained
    assert "every op is batched by a rule" in explained


def test_len_does_not_fix_a_length():
    assert (
        "path 2"
        not in check(lambda x: TABLE[: len(x)] + x / len(x), sequences(range(2, 9)), "plan").explain()
    )


def test_nan_stays_in_its_example():
    examples = sequences((3, 3, 4, 5))
    examples[1][0, 0] = math.nan
    check(RAGGED["transformer"], examples, "plan")


NUMBERS = {
    "scale": (lambda x, s, n: x * s + n, "plan"),
    "arithmetic": (lambda x, s, n: (x.sum() * (2 * s - 1) / n, s**2 + n * n, -n), "plan"),
    "integer tensor": (lambda x, s, n: x.long() * s + x.int() * 2, "plan"),
    "tensor of": (lambda x, s, n: torch.tensor([s, 1.0, n]) + torch.full((3,), s), "plan"),
    "compared": (lambda x, s, n: x.clamp(min=s) if s > 0 else x > s, "plan"),
    "filled": (lambda x, s, n: x.masked_fill(x > 0, s) + torch.where(x > 1, x, s * 2), "plan"),
    "as index": (lambda x, s, n: TABLE[n], "plan"),
    "as size": (lambda x, s, n: x[:n].sum() + sum(range(n)), "plan"),
    "typed": (lambda x, s, n: x * isinstance(s, float) + isinstance(n, float), "plan"),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_python_numbers_vary(name):
    examples = [(x, float(x[0]), index % 4) for index, x in enumerate(vectors())]
    check(*NUMBERS[name][:1], examples, NUMBERS[name][1])


def test_numbers_that_no_tensor_holds():
    examples = [2, 3, 2**40, 2**70, -5]
    assert plan(lambda n: n * n).map(examples) == [n * n for n in examples]
    check(lambda a, b: a**b, [(2.0, 0.5), (-2.0, 0.5), (0.0, -1.0), (1e300, 2.0), (3.0, 2.0)], "plan")


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
def test_numpy_scalars_vary(dtype):
    check(lambda s: (W * s, s * 2 + 1, s / 4, s > 2), list(np.arange(1, 30, dtype=dtype)), "plan")


def test_power_by_a_number_at_minus_infinity():
    check(lambda x, s: x**s, [(torch.tensor([first, 4.0]), 0.5) for first in (1.0, -math.inf, 9.0)], "plan")


def test_dict_keys_that_are_equal_but_differ():
    examples = [{key: torch.ones(2)} for key in (1, True, 1.0, 1)]
    assert plan(lambda d: repr(*d)).map(examples) == ["1", "True", "1.0", "1"]


def test_a_loop_on_data_is_not_planned_for_the_sake_of_its_short_runs():
    def halvings(x):
        count = 0
        while x > 1:
            x, count = x / 2, count + 1
        return count

    check(halvings, list(2.0 ** torch.arange(12)), "vmap")


def test_arithmetic_on_numbers_is_pythons_to_the_last_bit():
    def fn(a, n):
        return 0.1 - a, a * 0.3 + 7, 0.7 / a, a / 3, n * 0.1, 3 - n, a > 0.1, 2**30 - a

    examples = [(index / 10, index) for index in range(1, 40)]
    for tier in ("plan", "vmap"):
        assert plan(fn, tier=tier).map(examples) == loop(fn, examples)


def test_many_values_of_a_number_drop_a_tier():
    examples = [(x, index / 7) for index, x in enumerate(vectors(40))]
    check(lambda x, s: x * math.exp(s), examples, "vmap")


def test_strings_and_none_select_a_program():
    examples = [(x, mode) for x in vectors(3) for mode in ("sum", "max", None, True, False)]
    check(lambda x, mode: x.sum() if mode == "sum" else x.max() if mode else x, examples, "plan")


def test_dtypes_select_a_program():
    check(
        lambda x: x / 2, [x.to(dtype) for x in vectors(2) for dtype in (torch.float64, torch.int32)], "plan"
    )


@pytest.mark.parametrize("convert", [torch.from_numpy, torch.as_tensor, torch.tensor])
def test_arrays_that_become_tensors(convert):
    check(lambda a: convert(a) @ W, [x.numpy() for x in vectors()], "plan")


@pytest.mark.parametrize(
    "fn",
    [
        lambda a: np.sort(a),
        lambda a: torch.from_numpy(a) * (2 if np.asarray(a).max() > 1.5 else 1),
        lambda a: torch.from_numpy(a / 2),
    ],
)
def test_numpy_on_arrays_loops(fn):
    check(fn, [x.numpy() for x in vectors(20)], "loop")


@pytest.mark.parametrize(
    "fn", [lambda x: torch.from_numpy(np.sort(x.numpy())), lambda x: int(np.array(x.numpy()).sum() > 0)]
)
def test_numpy_on_tensors_loops(fn):
    check(fn, [torch.ones(6), *vectors()], "loop")


def clamps_its_data(x, k):
    y = x.clone()
    y.data = y.data.clamp(min=0)
    return y


@pytest.mark.parametrize(
    "fn",
    [
        clamps_its_data,
        lambda x, k: x * k if type(k) is int else x,
        lambda x, k: x * k if isinstance(x.shape[0], int) else x,
        lambda x, k: x[: math.ceil(x.shape[0] * 0.1 * 3)],
        lambda x, k: x[: int(len(x) - len(x) * 0.9)],
    ],
)
def test_difference_that_the_first_example_hides(fn):
    examples = [(torch.ones(27), 1), *((torch.randn(n), n // 10) for n in (10, 20, 30, 20))]
    assert_same(plan(fn).map(examples), loop(fn, examples))


def test_data_dependent_stop_runs_under_vmap():
    explained = check(halve_until_small, [x * 10**i for i, x in enumerate(vectors())], "vmap").explain()
    assert "loops on its data at test_law.py" in explained


@pytest.mark.parametrize("first", [1.0, -1.0])
def test_function_that_catches_an_error(first):
    examples = vectors(12)
    examples[0][4] = first
    assert_same(plan(factor_or_zero).map(examples), loop(factor_or_zero, examples))


def test_torch_cond_is_left_alone():
    check(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), vectors(4), "loop")


def test_examples_that_are_not_nests_are_called_directly():
    assert plan(lambda x: len(x)).map([{1, 2}, torch.zeros(3), "four", torch.zeros(3)]) == [2, 3, 4, 3]


def test_first_error_is_raised():
    with pytest.raises(ValueError, match=r"2\.00 is too large"):
        plan(checked).map([torch.zeros(2), torch.full((2,), 2.0), torch.full((2,), 3.0)])


def test_draws_are_independent():
    draws = torch.stack(
        plan(lambda x: x + torch.randn(6) + torch.empty(6).uniform_()).map([torch.zeros(6)] * 200)
    )
    assert len(draws[:, 0].unique()) == 200
    assert 0.3 < draws.mean() < 0.7


def test_branch_on_a_draw_is_unbiased():
    heads = plan(lambda x: x + 1 if torch.rand(()) < 0.2 else x).map([torch.zeros(())] * 2000)
    assert 0.16 < torch.stack(heads).mean() < 0.24

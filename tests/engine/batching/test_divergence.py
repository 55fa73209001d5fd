"""Python control flow and shapes that depend on an example's values."""

import contextlib
import copy
import math
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tests.engine.batching.compare import check, counted, looped, randn
from tests.oracle import assert_same, loop

from abreast_engine import vmap
from abreast_engine.batching.parts import run_in_parts
from abreast_engine.errors import VmapError
from abreast_engine.torch_private.nests import tree_unflatten

X = randn(12, 5)
N = (X[:, 0].abs() * 3).long().clamp(max=4)


def branch(x):
    return x.sin() if x.sum() > 0 else x.cos()


def halves(x):
    steps = 0
    while x.abs().max() > 0.1:
        x, steps = x / 2, steps + 1
    return x, torch.tensor(steps)


def halves_in_place(x):
    state = x.clone()
    while state.abs().max() > 0.1:
        state[1:] /= 2
        state[0] /= 3
        x += 1
    return state


def keeps_a_view(x):
    y = x * 2
    head = y[:2]
    if x[0] > 0:
        y += 1
    elif x[1] > 0:
        head += 2
    return y, head


def writes_around_a_branch(x):
    x += 1
    if x[0] > 1:
        x[1:].mul_(2)
    x -= 3
    return x.sum()


def catches(x):
    try:
        return torch.linalg.cholesky(torch.eye(2) * x[0]).sum()
    except torch.linalg.LinAlgError:
        return x[1]


def guards_an_index(x):
    k = (x[0] * 4).long()
    return x[k] if 0 <= k < 5 else x.sum()


def changes_a_mask(x):
    x[x > 0] *= 2
    x[x < -1] = 0
    return x


def transposed(x):
    y = torch.outer(x, x[:2]).T
    return y.T.view(-1) if x[0] > 0 else y.reshape(-1)


def padded(values):
    return F.pad(values.flatten(), (0, 40 - values.numel()))


@pytest.mark.parametrize(
    "fn",
    [
        branch,
        halves,
        halves_in_place,
        keeps_a_view,
        writes_around_a_branch,
        catches,
        guards_an_index,
        changes_a_mask,
        transposed,
        lambda x: x * math.exp(x[0].item()),
        lambda x: x[: int(x[0].abs() * 3)].sum(),
        lambda x: sum((x[i] for i in range((x > 0).sum())), torch.zeros(())),
        lambda x: x.topk((x > 0).sum()).values.sum(),
        lambda x: torch.tensor(sorted((x > 0).tolist())),
        lambda x: torch.tensor(len(f"{x[0]:.0f} {x > 0}")),
        lambda x: torch.from_numpy(np.sort(x.numpy())),
        lambda x: torch.tensor(np.median(np.asarray(x.detach().cpu().tolist()))),
        lambda x: torch.tensor_split(x, (x[:2] > 0).cumsum(0))[1].sum(),
        lambda x: torch.Tensor([x[0], x[1]]),
        lambda x: copy.deepcopy(x).add_(1),
        lambda x: padded(x[x > 0]),
        lambda x: padded(X[:2].T[x > 0]),
        lambda x: padded(x.masked_select(X[:2] > x)),
        lambda x: padded(torch.nonzero(X[:3] > x)),
        lambda x: padded(torch.where(x > 0)[0]),
        lambda x: [padded(t) for t in x.round().unique(return_inverse=True, return_counts=True)],
        lambda x: [padded(t) for t in x.sign().unique_consecutive(True, True)],
        lambda x: padded(x.repeat_interleave((x.abs() * 2).long())),
        lambda x: padded(torch.bincount((x.abs() * 2).long(), x)),
        lambda x: padded(F.one_hot((x.abs() * 2).long())),
        lambda x: x * torch.equal(x[:1] > 0, x[1:2] > 0) + torch.allclose(x[0], x[1], atol=1.0),
        lambda x: vmap(lambda v: v * 2 if v > x[0] else x.sum() if x[1] > 0 else -v)(x),
    ],
)
def test_as_alone(fn, any_grad_mode):
    assert not [event for event in check(fn, X) if event.kind == "loop"]


@pytest.mark.parametrize("fn", [halves_in_place, writes_around_a_branch, keeps_a_view])
def test_in_chunks_along_another_dim(fn):
    check(fn, X.T.contiguous(), in_dims=1, chunk_size=5)


def test_unique_along_a_dim_is_not_a_fallback():
    check(lambda x: padded((X[:3] > x).unique(dim=0).float()), X)


@pytest.mark.parametrize("size", [12, 2000])
def test_two_way_branch_costs_two_runs(size):
    fn = counted(branch)
    vmap(fn)(randn(size, 5))
    assert fn.runs == 2


def test_loop_costs_a_run_for_each_stopping_time():
    fn = counted(halves)
    _, steps = vmap(fn)(randn(500, 5) * 30)
    assert fn.runs == len(steps.unique()) > 3


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x if x.abs().sum() else -x,
        lambda x: x * int(x[0].sigmoid() - 0.5),
        lambda x: x * math.isnan((x[0] * 0).abs().add(math.nan).item()),
        lambda x: x[x >= x.median()],
        lambda x: (
            torch.full((2,), x[0]) + x.new_full((2,), x.argmax()) + torch.full_like(N[:2], fill_value=x[1])
        ),
    ],
)
def test_examples_that_agree_stay_together(fn):
    assert check(fn, X) == []


def test_split_names_its_line():
    (event,) = check(branch, X)
    assert (event.kind, event.line) == ("split", f"test_divergence.py:{branch.__code__.co_firstlineno + 1}")


def test_raises_the_first_failing_examples_error():
    def picky(x):
        assert x[0] < 0.5, f"too large: {x[0]}"
        if x[1] < -1:
            raise KeyError(x.tolist())
        return x

    for x in (X, X.flip(0), X[3:]):
        with pytest.raises((AssertionError, KeyError)) as alone:
            looped(picky)(x)
        with pytest.raises(alone.type) as batched:
            vmap(picky)(x)
        assert str(batched.value).splitlines()[0] == str(alone.value).splitlines()[0]


def test_unbatched_writes_land_once():
    closed_over, passed = torch.zeros(()), torch.zeros(())

    def fn(x, passed):
        before = passed.clone()
        closed_over.add_(1)
        passed.add_(1)
        return branch(x) + before + closed_over

    assert_same(vmap(fn, (0, None))(X, passed), looped(branch)(X) + 1)
    assert closed_over == passed == 1


def test_arguments_that_share_memory():
    def fn(a, b):
        a += 1
        if b[0] > 1:
            b *= 2
        return a.clone()

    ours, theirs = X.clone(), X.clone()
    assert_same(vmap(fn)(ours, ours), looped(fn)(theirs, theirs))
    assert_same(ours, theirs)


@pytest.mark.parametrize(
    "fn", [lambda x: x[x > 0], lambda x: x if x[0] > 0 else x.long(), lambda x: x if x[0] > 0 else (x, x)]
)
def test_results_that_cannot_be_stacked(fn):
    with pytest.raises(VmapError, match=r"examples return.*plan\(fn\).map"):
        vmap(fn)(X)


def test_tensors_inside_objects_and_errors_are_the_examples_own():
    def fn(x):
        if x[0] > 0:
            raise ValueError(x)
        return types.SimpleNamespace(doubled=x * 2)

    parts = sorted(run_in_parts(fn, (X,)), key=lambda part: part.rows[0])
    found = [part.error.args[0] if part.error else part.leaves[0].doubled / 2 for part in parts]
    assert_same(torch.stack(found), X)


def test_swallowing_the_end_of_a_run_does_not_repeat_examples():
    def fn(x):
        out = torch.zeros(5)
        with contextlib.suppress(BaseException):
            out += x
        return out if x.sum() > 0 else -out

    check(lambda x: fn(x) * (1 if x.abs().sum() else 0), X)


def test_write_without_gradients_keeps_the_arguments_history():
    def fn(x):
        with torch.no_grad():
            x.add_(1)
        return x * 2 if x[0] > 1 else x * 3

    x = X.clone().requires_grad_()
    vmap(fn)(x).sum().backward()
    assert_same((x.detach(), x.grad), (X + 1, torch.where(X[:, :1] > 0, 2.0, 3.0).expand_as(X)))


def test_conjugated_argument():
    z = torch.complex(X, X + 1).conj()
    assert_same(vmap(lambda z: z.imag * 1 if z.real[0] > 0 else z.imag + 0)(z), -X - 1)


def test_packed_sequences():
    lstm = torch.nn.LSTM(1, 3)
    pack = torch.nn.utils.rnn.pack_padded_sequence
    check(lambda x, n: lstm(pack(x.view(5, 1, 1), n[None] + 1))[1], X, N, fallback="loop")


def test_parts_keep_each_examples_outcome():
    def fn(x, n):
        if n == 0:
            return {"empty": None}
        return x[:n], int(n), X[0].index_select(0, n[None] + 2)

    outcomes = {}
    for part in run_in_parts(fn, (X, N)):
        for i, row in enumerate(part.rows):
            leaves = [x[i] if batched else x for x, batched in zip(part.leaves, part.batched, strict=True)]
            outcomes[row] = part.error or tree_unflatten(leaves, part.structure)
    expected = loop(fn, list(zip(X, N, strict=True)))
    assert {type(outcome) for outcome in expected} == {dict, tuple, IndexError}
    assert_same([outcomes[row] for row in range(len(X))], expected)

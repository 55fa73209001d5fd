"""Aliasing, in-place ops, and tensors made inside the function."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from tests.engine.batching.compare import check, counted, randn
from tests.oracle import assert_same

from abreast_engine import vmap
from abreast_engine.errors import VmapError

X = randn(6, 3, 4)
K = torch.tensor([0, 2, 1, -1, 0, 2])


def through_views(x):
    row, flat = x[1], x.T
    row.mul_(2)
    flat[0] += 1
    x.diagonal().zero_()
    return row, flat, x


def on_an_intermediate(x):
    y = x * 2
    flat = y.contiguous().view(-1)
    flat[::2] = x.sum()
    return y


def reshapes_in_place(x):
    y = x.clone()
    before = y[0]
    y.unsqueeze_(0).transpose_(0, 2).squeeze_(2).t_()
    y[0] += 1
    return y, before


def reshapes_its_argument(x):
    x.t_()[0] = 7
    if x[1, 0] > 0:
        x[1] += 1
    return x


def with_out(x):
    total, both = torch.empty(0), (torch.empty(3), torch.empty(3, dtype=torch.long))
    torch.add(x, 1, out=total)
    torch.max(x, 1, out=both)
    torch.cat([total[:1], total[1:]], out=x)
    return total, both


def made_by_factories(x):
    made = [torch.zeros(2, 2), torch.eye(2), torch.tensor([[1.0, 2], [3, 4]]), X[0, :2, :2] * 2]
    made += [X[0, :2, :2].clone(), X[0, :2, :2].double().float(), X[0].T.reshape(-1)[:4].view(2, 2)]
    views = [tensor[0] for tensor in made]
    for tensor in made:
        tensor[0, 1] = x[0, 0]
    return made, views


def accumulates(x):
    total = torch.zeros(4)
    for row in x:
        total += row
    return total


def swallows_everything(x):
    out = torch.zeros(4)
    try:
        out[:] = x[0]
    except BaseException:
        return out - 1
    return out


def complex_views(x):
    z = torch.complex(x, x + 1).conj()
    z.real.add_(1)
    return z.imag * 1, z @ z.mH, z.resolve_conj()


def foreach(x):
    tensors = [x[0], x[1].clone()]
    torch._foreach_mul_(tensors, 2.0)
    return tensors


@pytest.mark.parametrize(
    "fn",
    [
        through_views,
        on_an_intermediate,
        reshapes_in_place,
        reshapes_its_argument,
        with_out,
        made_by_factories,
        accumulates,
        swallows_everything,
        complex_views,
        lambda x: x.addmm_(x[:, :3].clone(), x + 1).tril_().cumsum_(0),
        lambda x: x.gt_(0.1),
        lambda x: x.clone().resize_(2, 2),
        lambda x: torch.zeros(3, 4).index_fill_(0, x[:, 0].argmax()[None], x[0, 0]),
        lambda x: torch.zeros(3, 4).scatter_(1, x.argsort(1)[:, :2], x),
        lambda x: torch.tensor([[x[0, 0], 1], [x[1, 1] > 0, x.sum().double()]]),
        lambda x: x.new_tensor((x[0, 0], x.argmax())),
        lambda x: F.batch_norm(x, (mean := torch.zeros(4)), torch.ones(4), training=True) + mean,
    ],
)
@pytest.mark.parametrize("in_dims", [0, 1, 2])
def test_as_alone(fn, in_dims, any_grad_mode):
    check(fn, X.movedim(0, in_dims).contiguous(), in_dims=in_dims)


def test_ops_on_lists_loop():
    check(foreach, X, fallback="loop")


def test_result_aliases_the_argument():
    x = X.clone()
    vmap(lambda x: x[0])(x).zero_()
    assert_same(x, torch.cat([X[:, :1] * 0, X[:, 1:]], 1))


def test_cache_that_the_function_fills_stays_unbatched():
    cache = {}

    def fn(x):
        total = torch.zeros(4).add_(x[0])
        return total + cache.setdefault("offset", torch.zeros(4))

    check(fn, X)


def test_failing_write_that_the_function_catches():
    def fn(x):
        with contextlib.suppress(IndexError):
            x[0].index_add_(0, (x[1, :2].abs() * 4).long(), x[2, :2])
        return x

    check(fn, X)


def test_many_tensors_made_inside_cost_few_runs():
    def growing(x):
        return [torch.zeros(n).add_(x[0, 0]) for n in range(1, 30)]

    fn = counted(growing)
    vmap(fn)(X)
    assert fn.runs == 4


@pytest.mark.parametrize(
    "write",
    [
        lambda outside, x: outside.add_(x),
        lambda outside, x: outside[0].copy_(x[0]),
        lambda outside, x: torch.from_numpy(outside.numpy()).add_(x),
        lambda outside, x: torch.sin(x, out=outside),
        lambda outside, x: outside[x[:, 0].argmax()].zero_(),
        lambda outside, x: F.dropout(outside, training=False).add_(x),
        lambda outside, x: F.batch_norm(x, outside[0], outside[1], training=True),
    ],
)
def test_batched_write_to_the_outside_is_an_error(write, any_grad_mode):
    outside = torch.ones(3, 4)
    with pytest.raises(VmapError, match=r"test_writes.py:\d+: .*from outside the function.*clone"):
        vmap(lambda x: write(outside, x))(X)
    assert_same(outside, torch.ones(3, 4))


def test_inner_level_may_not_write_to_an_outer_tensor():
    with pytest.raises(VmapError, match="from outside"):
        vmap(lambda x: vmap(lambda row: x[0].add_(row))(x))(X.clone())


def test_made_inside_two_levels():
    def inner(x, row):
        out = torch.zeros(2, 4)
        out[0], out[1] = row, x[0]
        return out

    check(lambda x: vmap(inner, (None, 0))(x, X[0]), X)


def test_in_place_keeps_the_dtype_error():
    with pytest.raises(RuntimeError, match="can't be cast"):
        vmap(lambda k, x: k.clone().add_(x.sum()))(K, X)


def test_writes_to_an_argument_are_seen_by_autograd():
    x, w = X.clone(), torch.ones((), requires_grad=True)
    loss = (x * w).sum()
    vmap(lambda x: x.add_(1))(x)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def increments(x, k):
    x[k] += 1
    x[0, k] = x[k, 1]
    return x


def makes_one_hot(x, k):
    out = torch.zeros(3, dtype=torch.float64)
    out[k] = 1
    out[k - 1] = x[0, 0]
    return out


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, k: X[0][k],
        lambda x, k: x[k, k],
        lambda x, k: x[None, ..., k, None],
        lambda x, k: X[k, 1:, k],
        lambda x, k: X[1, k][k],
        lambda x, k: X[:, k, [0, 1]],
        increments,
        makes_one_hot,
    ],
)
def test_scalar_index_keeps_the_batch_whole(fn, any_grad_mode):
    assert check(fn, X, K) == []


def writes_to_the_row(x, k):
    x[k][k] = 5
    return x


def reads_the_row_later(x, k):
    row = x[k]
    element = row[k]
    x.add_(1)
    return element


def writes_to_a_row_of_its_own(x, k):
    out = torch.zeros(3, 4)
    out[k].add_(1)
    return out


@pytest.mark.parametrize(
    "fn", [writes_to_the_row, reads_the_row_later, writes_to_a_row_of_its_own, lambda x, k: X[k, :, [0, 1]]]
)
def test_scalar_index_is_a_view(fn, any_grad_mode):
    check(fn, X, K)

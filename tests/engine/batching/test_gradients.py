"""Gradients inside vmap, and through it."""

import pytest
import torch
import torch.nn.functional as F
from tests.engine.batching.compare import check, looped, randn
from tests.oracle import assert_same
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp
from torch.utils.checkpoint import checkpoint

from abreast_engine import register_rule, vmap
from abreast_engine.errors import NoRuleError
from abreast_engine.torch_private.transforms import APPLY

X, W = randn(6, 3), randn(3, 3, seed=1)


class OldStyle(torch.autograd.Function):
    """Its backward is not the derivative of its forward, so that using the wrong one shows."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return (gradient * ctx.saved_tensors[0]).clamp(-0.5, 0.5)


class NewStyle(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.view_as(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    backward = OldStyle.backward


def plain(w, x):
    return (x @ w).tanh().softmax(0).square().sum()


def branches(w, x):
    y = x @ w
    return y[0].sqrt() if y[0] > 0 else y.exp().sum()


def hides_a_nan(w, x):
    y = (x[0] * w[0, 0]).sqrt()
    return w.sum() if y.isnan() else y


def in_place(w, x):
    y = x @ w
    y[1:].mul_(x[1:] * w[0, 1:]).sin_()
    y.addmv_(w, x)
    return y.square().sum()


def made_inside(w, x):
    table, copy = torch.zeros(2, 3), w * 2
    table[0] = x @ w
    copy[1] = x
    return (table @ copy).sin().sum()


def detaches(w, x):
    y = (x @ w).exp()
    return (y * y.detach() + y * (y + 1).detach_()).sum()


def indexes(w, x):
    return (w[x.argmax()] * x).square().sum() + (x @ w)[x > 0].sum()


def nests(w, x):
    return vmap(lambda row, v: (row * x).sin().sum() * v)(w, x).sum()


def new_style(w, x):
    return NewStyle.apply(x @ w).square().sum()


def old_style(w, x):
    return (OldStyle.apply(x @ w) * x).sum()


def uses_data(w, x):
    y = x @ w
    return (y * y.data).sum()


def hooks(w, x):
    y = x @ w
    y.register_hook(lambda gradient: gradient / gradient.norm())
    return y.square().sum()


def checkpoints(w, x):
    return checkpoint(plain, w, x, use_reentrant=False)


def penalises_its_gradient(w, x):
    (slope,) = torch.autograd.grad(plain(w, x), w, create_graph=True)
    return slope.square().sum()


def adapts(w, x):
    return plain(w - grad(plain)(w, x), x)


BATCHED = [plain, branches, hides_a_nan, in_place, made_inside, detaches, indexes, nests]


@pytest.mark.parametrize("fn", [*BATCHED, new_style, adapts])
@pytest.mark.parametrize("argnums", [0, 1])
def test_func_grad_inside(fn, argnums):
    check(grad(fn, argnums), W, X, in_dims=(None, 0))


@pytest.mark.parametrize("transform", [jacrev, jacfwd, hessian, lambda fn: grad(lambda x: grad(fn)(x).sum())])
@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
def test_other_transforms_inside(transform):
    check(transform(lambda x: plain(W, x)), X)


@pytest.mark.parametrize("fn", [*BATCHED, new_style, old_style, hooks, uses_data, checkpoints])
def test_autograd_grad_inside(fn):
    def for_the_input(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(fn(W, x) + x.sum(), x)

    check(for_the_input, X, fallback="loop" if fn is checkpoints else "error")
    w = W.clone().requires_grad_()
    check(lambda x: torch.autograd.grad(fn(w, x), w), X, fallback="loop" if fn is checkpoints else "error")


def test_argument_that_requires_grad():
    x = X.clone().requires_grad_()
    for argument in (x, x * 1):
        slopes = vmap(lambda x: torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0])(argument)
        assert_same(torch.autograd.grad(slopes.sum(), x)[0], -X.sin())
    assert_same(
        torch.autograd.grad(vmap(lambda x: x.mul_(x[0].item()))(x * 1).sum(), x)[0], X[:, :1].expand(6, 3)
    )


def strict(fn):
    return vmap(fn, fallback="error")


strict_about_functions = strict if APPLY else vmap


def gradients(batch, fn):
    w, x = W.clone().requires_grad_(), X.clone().requires_grad_()
    (batch(lambda x: fn(w, x))(x) * torch.arange(6)).sum().backward()
    return w.grad, x.grad


@pytest.mark.parametrize("fn", [*BATCHED, uses_data, penalises_its_gradient, adapts])
def test_backward_through(fn):
    assert_same(gradients(strict, fn), gradients(looped, fn))


@pytest.mark.parametrize("fn", [hooks, checkpoints])
def test_backward_through_python_code_loops(fn):
    assert_same(gradients(vmap, fn), gradients(looped, fn))
    with pytest.raises(NoRuleError, match=r"test_gradients.py:\d+"):
        gradients(strict, fn)


@pytest.mark.parametrize("quantise", [lambda w: w, torch.sign])
def test_custom_function_of_a_shared_weight(quantise):
    class StraightThrough(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cpu")
        def forward(ctx, x, w):
            ctx.save_for_backward(x)
            w = quantise(w)
            return F.linear(x, w)

        @staticmethod
        def backward(ctx, gradient):
            return None, torch.outer(gradient, ctx.saved_tensors[0]).tanh()

    w = W.clone().requires_grad_()
    results = [
        batch(lambda x: StraightThrough.apply(x, w) @ w)(X) for batch in (strict_about_functions, looped)
    ]
    assert_same(*(torch.autograd.grad(result.sum(), w) for result in results))


class Pair(torch.autograd.Function):
    """Saves a result, keeps state on its context, and branches on data both ways."""

    @staticmethod
    def forward(ctx, x, scale, w):
        y = (x @ w).tanh() if x[0] > 0 else x.cos()
        ctx.save_for_backward(y, w)
        ctx.scale, ctx.kept = scale, {"sign": x.sign()}
        return y, x.sum()

    @staticmethod
    def backward(ctx, first, second):
        y, w = ctx.saved_tensors
        slope = first * y * ctx.scale + second * ctx.kept["sign"]
        return slope, None, w * slope if y[1] > 0 else None


class Sorts(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y, ctx.order = x.sort()
        ctx.mark_non_differentiable(ctx.order)
        return y, ctx.order

    @staticmethod
    def backward(ctx, gradient, zeros):
        return gradient[ctx.order] + zeros


class Doubles(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.sin()


class KeepsAGraph(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        with torch.enable_grad():
            ctx.x = x.detach().requires_grad_()
            ctx.y = ctx.x.sin()
        return ctx.y.detach()

    @staticmethod
    def backward(ctx, gradient):
        return torch.autograd.grad(ctx.y, ctx.x, gradient)[0] * 2


class DifferentiatesInBackward(OldStyle):
    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            return torch.autograd.grad(ctx.saved_tensors[0].sin(), ctx.saved_tensors, gradient)


def encloses(w, x):
    class Encloses(OldStyle):
        @staticmethod
        def backward(ctx, gradient):
            return gradient * x

    return Encloses.apply(x @ w).sum()


def without_gradients(w, x):
    with torch.no_grad():
        y = OldStyle.apply(x)
    return (y @ w @ x).sin()


def slope_inside(w, x):
    return torch.autograd.grad(Pair.apply(x, 2.0, w)[0].square().sum(), x, create_graph=True)[0].sum()


@pytest.mark.parametrize(
    ("fn", "batch"),
    [
        (lambda w, x: torch.mul(*Pair.apply(x, 2.0, w)).sum(), strict_about_functions),
        (lambda w, x: Pair.apply(x.detach(), 2.0, w)[1] + x.sum(), vmap),
        (
            lambda w, x: OldStyle.apply(NewStyle.apply(OldStyle.apply(x @ w))).mul_(x).sum(),
            strict_about_functions,
        ),
        (lambda w, x: OldStyle.apply(x @ w.sum(0)), strict_about_functions),
        (old_style, strict_about_functions),
        (new_style, strict_about_functions),
        (without_gradients, strict_about_functions),
        (slope_inside, strict_about_functions),
        (lambda w, x: vmap(lambda row: OldStyle.apply(row * x))(w).square().sum(), vmap),
        (lambda w, x: vmap(lambda row: row * OldStyle.apply(x))(w).square().sum(), vmap),
        (lambda w, x: Sorts.apply(x @ w)[0] @ x, vmap),
        (lambda w, x: Doubles.apply(x @ w) @ x, vmap),
        (encloses, vmap),
        (lambda w, x: KeepsAGraph.apply(x @ w) @ x, vmap),
        (lambda w, x: DifferentiatesInBackward.apply(x @ w) @ x, strict_about_functions),
        (lambda w, x: grad(new_style, 1)(w, x).sum(), vmap),
        (lambda w, x: grad(lambda v: (v * NewStyle.apply(x @ w)).square().sum())(x).sum(), vmap),
        (lambda w, x: checkpoint(plain, w, x, use_reentrant=True), vmap),
        (
            lambda w, x: OldStyle.apply(x @ w)[x.argmax()] if x[0] > 0 else NewStyle.apply(w @ x)[1],
            strict_about_functions,
        ),
    ],
)
def test_backward_through_custom_functions(fn, batch):
    assert_same(gradients(batch, fn), gradients(looped, fn))


def test_second_derivative_through_a_custom_function():
    def run(batch):
        w, x = W.clone().requires_grad_(), X.clone().requires_grad_()
        y = batch(lambda x: Pair.apply(x, 2.0, w)[0])(x)
        (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), (w, x))

    assert_same(run(strict_about_functions), run(looped))


def test_custom_function_is_batched_without_gradients():
    w = W.clone().requires_grad_()
    with torch.no_grad():
        assert check(lambda x: old_style(w, x), X) == []


@torch.library.custom_op("abreast_tests::rounded", mutates_args=())
def rounded(x: torch.Tensor) -> torch.Tensor:
    return x.round()


def test_custom_op_keeps_its_backward():
    rounded.register_autograd(OldStyle.backward, setup_context=NewStyle.setup_context)

    def fn(w, x):
        return (rounded(x @ w) * x).sum()

    expected = gradients(looped, fn)
    assert_same(gradients(vmap, fn), expected)
    register_rule(rounded)(lambda in_dims, x: (rounded(x), in_dims[0]))
    assert_same(gradients(strict, fn), expected)


def test_checkpoint_outside():
    def batch(fn):
        return lambda x: checkpoint(vmap(fn), x, use_reentrant=False)

    assert_same(gradients(batch, plain), gradients(looped, plain))


@pytest.mark.parametrize("fn", [*BATCHED, new_style, adapts])
def test_func_grad_through(fn):
    def loss(batch):
        return grad(lambda w, x: (batch(lambda x: fn(w, x))(x) * torch.arange(6)).sum(), (0, 1))(W, X)

    fallback = "loop" if fn in (made_inside, new_style, adapts) else "error"
    assert_same(loss(lambda fn: vmap(fn, fallback=fallback)), loss(looped))


@pytest.mark.parametrize(
    "transform",
    [
        jacrev,
        jacfwd,
        hessian,
        lambda fn: lambda w: jvp(fn, (w,), (W,)),
        lambda fn: lambda w: torch.vmap(fn)(torch.stack([w, -w])),
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
def test_other_transforms_through(transform):
    actual = transform(lambda w: vmap(plain, (None, 0), fallback="error")(w, X))(W)
    assert_same(actual, transform(lambda w: looped(plain, (None, 0))(w, X))(W))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
def test_dual_tensors_through():
    with forward_ad.dual_level():
        w, x = forward_ad.make_dual(W, W + 1), forward_ad.make_dual(X, X - 1)
        actual, expected = (batch(lambda x: branches(w, x * 2))(x) for batch in (vmap, looped))
        assert_same(forward_ad.unpack_dual(actual), forward_ad.unpack_dual(expected))


def test_func_grad_through_a_module_with_dropout():
    def loss(w):
        return vmap(lambda x: F.dropout(w * 1).sum(), randomness="different", fallback="error")(
            randn(400)
        ).mean()

    assert 0 < (grad(loss)(W) - 1).abs().max() < 0.3


def test_backward_inside_sums_into_outside_leaves():
    def run(batch):
        w = W.clone().requires_grad_()
        batch(lambda x: plain(w, x).backward() or x)(X)
        return w.grad

    assert_same(run(vmap), run(looped))


def test_backward_inside_trains_the_functions_own_leaves():
    def fit(x):
        w = torch.zeros(3, requires_grad=True)
        optimizer = torch.optim.SGD([w], lr=0.1, momentum=0.5)
        for _ in range(3):
            optimizer.zero_grad()
            (w - x).square().sum().backward()
            optimizer.step()
        return w.detach()

    check(fit, X)

"""The randomness modes."""

import pytest
import torch
import torch.nn.functional as F
from tests.engine.batching.compare import check, randn
from tests.oracle import assert_same

from abreast_engine import vmap
from abreast_engine.errors import VmapError

ONES = torch.ones(40)
DRAWS = [
    lambda x: torch.rand(40),
    lambda x: torch.randn(4, 10, dtype=torch.float64, generator=torch.default_generator),
    lambda x: torch.randint(3, 90, (40,)),
    lambda x: torch.randperm(40),
    lambda x: torch.normal(1.0, 2.0, (40,)),
    lambda x: torch.rand_like(x),
    lambda x: torch.randn_like(ONES),
    lambda x: torch.randint_like(x, 50),
    lambda x: x.clone().exponential_(),
    lambda x: torch.empty(40).uniform_(1, 2),
    lambda x: torch.empty(40).bernoulli_(ONES / 2),
    lambda x: F.dropout(x),
    lambda x: F.dropout(ONES),
    lambda x: F.dropout1d(x.view(40, 1)),
    lambda x: F.alpha_dropout(x, training=True),
    lambda x: torch.native_dropout(x, 0.5, True)[0],
    lambda x: F.rrelu(-x, training=True),
    lambda x: F.gumbel_softmax(x),
    lambda x: torch.multinomial(ONES, 20),
]
DRAWS_FROM_VALUES = [
    lambda x: torch.bernoulli(x / 2),
    lambda x: torch.normal(x, ONES[0]),
    lambda x: torch.poisson(x * 9),
    lambda x: torch.multinomial(x.view(2, 20), 9, replacement=True),
    lambda x: torch.distributions.Gamma(x, 1.0).rsample(),
    lambda x: torch.distributions.Dirichlet(x).sample(),
    lambda x: torch.distributions.Binomial(9, x / 2).sample(),
    lambda x: torch.distributions.Categorical(x).sample((30,)),
]


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


@pytest.mark.parametrize("fn", DRAWS + DRAWS_FROM_VALUES)
def test_modes(fn, any_grad_mode):
    x, alone = torch.ones(3, 40), fn(ONES)
    with pytest.raises(VmapError, match=r"test_draws.py:\d+: .*randomness"):
        vmap(fn)(x)
    different = vmap(fn, randomness="different", fallback="error")(x)
    same = vmap(fn, randomness="same", fallback="error" if fn in DRAWS else "loop")(x)
    assert different.shape == same.shape == (3, *alone.shape)
    assert different.dtype == same.dtype == alone.dtype
    assert (len(different.unique(dim=0)), len(same.unique(dim=0))) == (3, 1)


@pytest.mark.parametrize("fn", DRAWS + DRAWS_FROM_VALUES)
def test_different_draws_have_the_right_distribution(fn):
    ours = vmap(fn, randomness="different")(torch.ones(200, 40)).double()
    theirs = torch.stack([fn(ONES) for _ in range(200)]).double()
    assert abs(ours.mean() - theirs.mean()) < 0.1 * theirs.std()
    assert abs(ours.std() / theirs.std() - 1) < 0.1


def test_parameters_stay_with_their_example():
    means = torch.arange(4.0) * 100
    drawn = vmap(lambda mean: torch.normal(mean, ONES), randomness="different")(means)
    assert (drawn - means[:, None]).abs().max() < 6


def test_ops_that_do_not_draw_now_are_allowed(any_grad_mode):
    check(
        lambda x: F.rrelu(F.dropout(x, training=False)) + F.scaled_dot_product_attention(x, x, x),
        randn(3, 1, 2, 4, 8),
    )


@pytest.mark.parametrize("outer", ["same", "different"])
@pytest.mark.parametrize("inner", ["same", "different"])
@pytest.mark.parametrize(
    "draw", [lambda x: torch.rand(()), lambda x: torch.empty(()).uniform_(), torch.rand_like]
)
def test_nested(outer, inner, draw):
    drawn = vmap(vmap(draw, randomness=inner), randomness=outer)(torch.ones(3, 4))
    assert len(drawn.unique()) == (3 if outer == "different" else 1) * (4 if inner == "different" else 1)


def test_same_holds_across_parts_and_chunks_and_then_moves_on():
    fn = vmap(lambda x: torch.rand(2) * 1 if x > 0 else torch.rand(2), randomness="same", chunk_size=4)
    first, second = fn(randn(10)), fn(randn(10))
    assert len(first.unique(dim=0)) == 1
    assert not torch.equal(first, second)


@pytest.mark.parametrize("then", [torch.clone, lambda u: torch.from_numpy(u.numpy()), torch.zeros(()).add])
@pytest.mark.parametrize("draw", [lambda: torch.rand(()), lambda: torch.empty(()).uniform_()])
def test_branching_on_a_draw_is_unbiased(draw, then):
    def fn(x):
        u = draw()
        return torch.stack([then(u), x]) if u < 0.2 else torch.stack([u, -x])

    drawn, sign = vmap(fn, randomness="different")(torch.ones(3000)).T
    assert torch.equal(drawn < 0.2, sign > 0)
    assert abs((sign > 0).float().mean() - 0.2) < 0.03


def test_rejection_sampling_is_unbiased():
    def tries(x):
        while torch.rand(()) > 0.3:
            x = x + 1
        return x

    assert abs(vmap(tries, randomness="different")(torch.ones(5000)).mean() - 1 / 0.3) < 0.15


def test_gradient_uses_the_replayed_draw():
    def fn(x):
        y = F.dropout(x)
        return y if y[0] > 0 else y * 1

    x = torch.ones(20, 8, requires_grad=True)
    y = vmap(fn, randomness="different")(x)
    assert_same(torch.autograd.grad(y.sum(), x)[0], y.detach())

"""Random chains of ops, under random nesting, against nested loops."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tests.engine.batching.compare import looped, randn
from tests.oracle import assert_same

from abreast_engine import vmap


def write_into_new(x, y):
    out = torch.ones(x.shape, dtype=x.dtype)
    out[..., None][..., 0] += x
    return out


def write_through_view(x, y):
    x = x + y.sum()
    view = x[None].transpose(0, -1)
    if y.sum() > 0:
        view.mul_(-2)
    return x


def shrink(x, y):
    while x.abs().sum() > 2:
        x = x / 3
    return x


# Each takes examples of any shape: the value so far, and the second argument.
STEPS = [
    lambda x, y: x.tanh(),
    lambda x, y: x * y.mean(),
    lambda x, y: x[..., None] + y.flatten()[:2],
    lambda x, y: x.sum(-1),
    lambda x, y: x.amax(0, keepdim=True),
    lambda x, y: x.softmax(0),
    lambda x, y: x.cumsum(-1),
    lambda x, y: x.transpose(0, -1),
    lambda x, y: x.contiguous().view(-1),
    lambda x, y: x.squeeze().roll(1),
    lambda x, y: x.expand(2, *x.shape),
    lambda x, y: torch.stack([x, x.cos()], -1),
    lambda x, y: x[..., None] @ y.reshape(1, -1)[:, :2],
    lambda x, y: x.flatten()[y.argmax() % x.numel()],
    lambda x, y: x.flatten().sort().values[:3],
    lambda x, y: torch.where(x > y.mean(), x, 0.5),
    lambda x, y: x + y[y > 0].sum(),
    lambda x, y: x.sin() if x.sum() > y.sum() else -x,
    lambda x, y: x.clone().unsqueeze_(0).clamp_(max=0.7),
    write_into_new,
    write_through_view,
    shrink,
]
SHAPES = st.lists(st.integers(1, 3), max_size=2)
# A level's size, and for each argument the place of its batch dim (wrapped to the rank), or None.
LEVELS = st.tuples(
    st.integers(1, 3),
    st.tuples(*[st.none() | st.integers(0, 4)] * 2).filter(lambda dims: dims != (None, None)),
)


@settings(max_examples=250, derandomize=True, deadline=None, database=None)
@given(
    steps=st.lists(st.sampled_from(STEPS), min_size=1, max_size=6),
    shapes=st.tuples(SHAPES, SHAPES),
    levels=st.lists(LEVELS, min_size=1, max_size=3),
    mode=st.sampled_from([torch.enable_grad, torch.no_grad, torch.inference_mode]),
)
def test_chain(steps, shapes, levels, mode):
    def chain(x, y):
        for step in steps:
            x = step(x, y)
        return x

    ours, theirs, shapes = chain, chain, [list(shape) for shape in shapes]
    for size, places in levels:
        in_dims = tuple(
            None if at is None else at % (len(s) + 1) for at, s in zip(places, shapes, strict=True)
        )
        for dim, shape in zip(in_dims, shapes, strict=True):
            if dim is not None:
                shape.insert(dim, size)
        ours, theirs = vmap(ours, in_dims, fallback="error"), looped(theirs, in_dims)
    tracked = mode is torch.enable_grad
    args = [randn(*shape, seed=seed).double().requires_grad_(tracked) for seed, shape in enumerate(shapes)]
    with mode():
        results = [batched(*args) for batched in (ours, theirs)]
    assert_same(*results)
    if tracked:
        assert_same(*(torch.autograd.grad(r.sin().sum(), args, materialize_grads=True) for r in results))

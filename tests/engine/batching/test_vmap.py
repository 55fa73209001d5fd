"""The contract that vmap shares with torch.func.vmap."""

import collections
import gc
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from tests.engine.batching.compare import check, counted, looped, randn
from tests.oracle import assert_same, loop
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from abreast_engine import register_rule, vmap
from abreast_engine.batching.events import watch
from abreast_engine.batching.shortcut import SHORTCUTS
from abreast_engine.errors import NoRuleError, VmapError

Pair = collections.namedtuple("Pair", "left right")
X, Y = randn(4, 3, 2), randn(3, 4, 2, seed=1)


@pytest.mark.parametrize(
    ("fn", "args", "options"),
    [
        (lambda x, y: x * y, (X, Y), {"in_dims": (0, 1)}),
        (lambda x, y: x * y, (X, Y), {"in_dims": (-3, -2), "out_dims": -1}),
        (lambda x, n: x * n, (X, 3), {"in_dims": (2, None), "out_dims": (1,)}),
        (lambda d: d["a"] + d["b"][0], ({"a": X, "b": [Y]},), {"in_dims": ({"a": 0, "b": 1},)}),
        (lambda p: Pair(p.left, {"s": p.right.sum()}), (Pair(X, X + 1),), {"out_dims": Pair(2, 0)}),
        (lambda x, y: (x, y, y * 2), (X, Y), {"in_dims": (0, None), "out_dims": (1, 0, None)}),
        (lambda x: (x, "label"), (X,), {"out_dims": (0, None)}),
        (lambda x: x.max(0), (X,), {}),
        (lambda x: x.sin() @ x.T, (X,), {"chunk_size": 3, "out_dims": 1}),
        (lambda x: x.sin(), (X,), {"chunk_size": 9}),
        (lambda x: (x @ x.T).softmax(-1).sum(0), (X[:0],), {}),
    ],
)
def test_agrees_with_torch(fn, args, options, any_grad_mode):
    actual, expected = vmap(fn, **options)(*args), torch.func.vmap(fn, **options)(*args)
    assert_same(actual, expected)


@pytest.mark.parametrize(
    ("fn", "args", "options"),
    [
        (torch.add, (X, Y), {}),
        (torch.sin, (), {}),
        (torch.sin, (X,), {"in_dims": 3}),
        (torch.sin, (X,), {"in_dims": [0]}),
        (torch.sin, (X,), {"in_dims": (0, 0)}),
        (torch.sin, (X,), {"in_dims": ("0",)}),
        (torch.sin, (X,), {"in_dims": (None,)}),
        (torch.sin, (torch.tensor(1.0),), {}),
        (torch.add, (X, 1), {}),
        (torch.sin, (X,), {"out_dims": 3}),
        (torch.sin, (X,), {"out_dims": (0, 0)}),
        (torch.sin, (X,), {"out_dims": "0"}),
        (torch.sin, (X,), {"out_dims": None}),
        (lambda x: 1.0, (X,), {}),
        (lambda x: None, (X,), {}),
        (torch.sin, (X,), {"chunk_size": 0}),
        (torch.sin, (X,), {"randomness": "often"}),
    ],
)
def test_refuses_what_torch_refuses(fn, args, options):
    with pytest.raises((ValueError, IndexError, RuntimeError)) as theirs:
        torch.func.vmap(fn, **options)(*args)
    with pytest.raises(theirs.type):
        vmap(fn, **options)(*args)


def test_keyword_arguments_are_shared():
    assert_same(vmap(lambda x, scale: x * scale)(X, scale=X[0]), X * X[0])


def test_runs_once_a_chunk_and_afresh_each_call():
    fn = counted(torch.sin)
    vmap(fn)(X)
    vmap(fn, chunk_size=3)(X)
    assert fn.runs == 3


def test_shows_one_example():
    seen = []
    vmap(lambda x: seen.append((x.shape, x.stride(), x.requires_grad, (x * 2).is_contiguous())) or x, 1)(
        Y.clone().requires_grad_()
    )
    assert seen == [(Y[:, 0].shape, Y[:, 0].stride(), True, True)]


@pytest.mark.parametrize("depth", [2, 3, 5])
def test_nests(depth, any_grad_mode):
    ours = theirs = lambda x, y: (x * y).cumsum(0)
    for level in range(depth):
        in_dims = [(0, None), (None, -1), (-1, 0)][level % 3]
        ours, theirs = vmap(ours, in_dims, fallback="error"), torch.func.vmap(theirs, in_dims)
    x, y = (randn(*[2] * rank, seed=rank) for rank in {2: (2, 2), 3: (3, 3), 5: (4, 4)}[depth])
    assert_same(ours(x, y + 1), theirs(x, y + 1))


def test_an_outer_op_passes_through_the_inner_level():
    with watch() as events:
        result = vmap(lambda x: vmap(lambda y: unruled(x) * y, fallback="error")(Y[:, 0]))(X)
    assert_same(result, X[:, None].flip(-1) * Y[None, :, None, 0])
    assert [event.kind for event in events] == ["loop"]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: F.conv1d(x[None], torch.ones(5, 3, 2)).flatten(),
        lambda x: F.layer_norm(x, [2]).reshape(-1),
        lambda x: unruled(x),
        lambda x: x.sum(0) if x.sum() > 0 else x[0],
        lambda x: x[0] if bool(x.abs().sum() >= 0) else 1 / 0,
    ],
)
def test_empty_batch(fn, any_grad_mode):
    assert vmap(fn, fallback="error")(X[:0]).shape == (0, *fn(X[0]).shape)


def test_threads_have_their_own_levels():
    def work(seed):
        x = randn(seed + 2, 3, 2, seed=seed)
        for _ in range(10):
            check(lambda x: vmap(lambda row: row * 2 if row[0] > 0 else -row)(x).sum(0), x)
        return True

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


def test_function_may_use_a_thread():
    with ThreadPoolExecutor(1) as pool:
        check(lambda x: pool.submit(lambda: x.sin() @ x.T).result() + 1, X)


def test_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        check(lambda x: F.linear(x, X[0]).relu(), X)


def test_inference_mode_inside():
    check(torch.inference_mode()(lambda x: x.T.reshape(-1)[1:] * 2), X)


def test_escaped_tensor_is_an_error():
    escaped = []
    vmap(lambda x: escaped.append(x * 2) or x)(X)
    assert "left over" in repr(escaped[0])
    for use in (
        torch.sin,
        float,
        vmap(torch.sin),
        lambda e: vmap(lambda x: x + e)(X),
        lambda e: vmap(lambda x: e)(X),
    ):
        with pytest.raises((VmapError), match=r"test_vmap.py:\d+.*escaped"):
            use(escaped[0].sum() if use is float else escaped[0])


def test_keeps_no_tensor_alive():
    x = X.clone()
    alive = weakref.ref(x)
    gc.disable()
    try:
        vmap(lambda x: x.add_(1)[0] if x.sum() > 0 else x[1])(x)
        del x
        assert alive() is None
    finally:
        gc.enable()


@torch.library.custom_op("abreast_tests::unruled", mutates_args=())
def unruled(x: torch.Tensor) -> torch.Tensor:
    return x.flip(-1)


@torch.library.custom_op("abreast_tests::ruled", mutates_args=())
def ruled(x: torch.Tensor, shift: float) -> torch.Tensor:
    return x.flip(-1) + shift


def test_custom_op_without_a_rule_loops():
    (event,) = check(lambda x: unruled(x), X, fallback="loop")
    assert (event.kind, event.cause) == ("loop", "abreast_tests.unruled.default")
    assert event.line.startswith("test_vmap.py:")
    with pytest.raises(NoRuleError, match=r"unruled.* at test_vmap.py:\d+: .*no batch rule.*register_rule"):
        vmap(lambda x: unruled(x), fallback="error")(X)


@pytest.mark.parametrize("op", [ruled, torch.ops.abreast_tests.ruled, torch.ops.abreast_tests.ruled.default])
def test_register_rule(op):
    calls = []

    @register_rule(op)
    def rule(in_dims, x, shift):
        calls.append(in_dims)
        return ruled(x.movedim(in_dims[0], 0), shift), 0

    assert check(lambda x: ruled(x, 2.0), Y, in_dims=1) == []
    assert calls == [(1, None)]


def test_refusal_cannot_be_swallowed():
    def careless(x):
        try:
            return unruled(x)
        except Exception:
            return x

    with pytest.raises(NoRuleError):
        vmap(careless, fallback="error")(X)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x @ x,
        lambda x: x.sum(2),
        lambda x: x.view(5),
        lambda x: x + X[0, :, 0],
        lambda x: x[0].add_(x + 1),
        lambda x: x[1:].add_(x[:-1]),
    ],
)
@pytest.mark.parametrize("fallback", ["loop", "error"])
def test_errors_are_those_of_one_example(fn, fallback):
    with pytest.raises((RuntimeError, IndexError)) as alone:
        looped(fn)(X.clone())
    with pytest.raises(alone.type) as batched:
        vmap(fn, fallback=fallback)(X.clone())
    assert str(batched.value) == str(alone.value)


def test_one_hot_checks_its_range(any_grad_mode):
    with pytest.raises(RuntimeError, match="smaller than num_classes"):
        vmap(lambda k: F.one_hot(k, 3))(torch.tensor([0, 7]))


@pytest.mark.parametrize("func", SHORTCUTS, ids=lambda func: func.__name__)
def test_shortcuts_agree_with_the_loop(func):
    """Operands of every rank, kind and batching, since a batch of 0-d tensors is promoted differently."""
    batched = [randn(3).abs(), randn(3).double(), (randn(3, 3) * 4).long(), randn(3, 3, 3), randn(3, 3) > 0]
    shared = [2, 0.5, randn().double(), randn(3), randn(3, 3), torch.tensor(3)]
    operands = [(x, 0) for x in batched] + [(x, None) for x in shared]
    compared = 0
    pairs = [] if func in (F.relu, F.silu) else itertools.product(operands, repeat=2)  # theirs is `inplace`
    for case in [*itertools.product(operands), *pairs]:
        args, in_dims = zip(*case, strict=True)
        if 0 in in_dims and not isinstance(loop(looped(func, in_dims), [args])[0], Exception):
            check(func, *args, in_dims=in_dims)
            compared += 1
    assert compared


def test_traces_with_a_symbolic_batch_size():
    def fn(x):
        table = torch.zeros(2, 2)
        table[0] = x.sum(0)
        return (x.sin() @ table).T.reshape(-1) + torch.rand(()).floor()

    graph = make_fx(lambda x: vmap(fn, randomness="different", fallback="error")(x), tracing_mode="symbolic")(
        X
    )
    assert_same(graph(randn(7, 3, 2)), looped(fn)(randn(7, 3, 2)))


def test_fake_tensors_cannot_branch():
    with FakeTensorMode(), pytest.raises(VmapError, match="fake tensors"):
        vmap(lambda x: x if x.sum() > 0 else -x)(torch.ones(4, 3))

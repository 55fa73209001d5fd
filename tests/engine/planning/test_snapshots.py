import gc
import weakref

import pytest
import torch
from tests.oracle import assert_same, loop
from torch import nn

from abreast_engine import Plan, plan
from abreast_engine.programs import snapshot
from abreast_engine.programs.paths import Paths

SCALE = 2.0
XS = list(torch.randn(6, 4, generator=torch.Generator().manual_seed(0)))


def test_plan_follows_a_weight_whose_version_moves():
    model = nn.Linear(4, 3)
    batched = plan(model)
    for _ in range(3):
        for _ in range(3):
            assert_same(list(batched(torch.stack(XS))), loop(model, XS))
        with torch.no_grad():
            model.weight.mul_(2)


@pytest.mark.parametrize("tier", ["auto", "vmap", "loop"])
def test_plan_is_never_half_old_and_half_new(tier, monkeypatch):
    first, second = nn.Linear(4, 3), nn.Linear(4, 3)

    def fn(x):
        return SCALE * (first(x) if x[0] > 0 else second(x))

    old = loop(fn, XS)
    batched = plan(fn, tier=tier)
    batched.map(XS[:1])
    first.weight.data.mul_(2)
    second.weight.data.mul_(2)
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert_same(batched.map(XS), old)
    batched.refresh()
    assert_same(batched.map(XS), loop(fn, XS))


def test_snapshot_is_taken_at_construction():
    weight, plans = torch.ones(4), []
    for k in range(3):
        plans.append(Plan(lambda x: x * weight + k, follow_weights=False))  # noqa: B023
        weight += 1
    for k, batched in enumerate(plans):
        assert_same(batched.map(XS), [x * (k + 1) + k for x in XS])


def test_method_sees_globals_as_they_were(monkeypatch):
    class Scaled(nn.Module):
        def forward(self, x):
            return x * SCALE / len(x)

    batched = plan(Scaled())
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    examples = [torch.randn(length) for length in range(2, 9)]
    assert_same(batched.map(examples), [x * 2 / len(x) for x in examples])
    assert "path 2" not in batched.explain()


def test_function_still_knows_its_own_objects():
    class Mode:
        pass

    fast = Mode()
    assert plan(lambda mode: mode is fast).map([fast, Mode()]) == [True, False]


def test_same_function_has_one_digest_whatever_the_example():
    def digest(weight, length):
        path, _ = Paths(lambda x, s: (x @ weight).mean(0) * s).route((torch.randn(length, 4), float(length)))
        return path.program.digest

    assert digest(torch.ones(4, 2), 3) == digest(torch.ones(4, 2), 9) != digest(torch.zeros(4, 2), 3)


def test_copies_of_weights_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(snapshot, "_BYTES_BETWEEN_COLLECTIONS", 0)
    weight = torch.randn(4)

    def recurse(x, depth=2):
        return recurse(x * weight, depth - 1) if depth else x

    gc.disable()
    try:
        copies = [weakref.ref(snapshot.Snapshot(recurse).frozen(weight)) for _ in range(3)]
        assert [copy() for copy in copies[:-1]] == [None, None]
    finally:
        gc.enable()

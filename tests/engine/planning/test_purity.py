"""Functions that depend on more than their arguments, or change more than their result."""

import functools
import gc
import itertools
import random
import time

import numpy as np
import pytest
import torch
from tests.oracle import assert_same, loop
from torch import nn

from abreast_engine import plan
from abreast_engine.errors import CaptureError, ImpureError
from abreast_engine.programs.paths import Paths

CALLS = 0


def examples(count=8):
    return list(torch.linspace(-2, 2, count * 3).view(count, 3).clone())


def counts_in_a_closure():
    calls = []
    return lambda x: (calls.append(1), x * len(calls))[1]


def counts_in_a_global():
    global CALLS
    CALLS = 0

    def fn(x):
        global CALLS
        CALLS += 1
        return x + CALLS

    return fn


def counts_in_a_method():
    global CALLS
    CALLS = 0

    class Counting(nn.Module):
        def forward(self, x):
            global CALLS
            CALLS += 1
            return x * CALLS

    return Counting()


def counts_with_an_iterator():
    numbers = itertools.count()
    return lambda x: x + next(numbers)


def counts_on_a_rare_path():
    seen = {"large": 0}

    def fn(x):
        if x[0] > 0.5:
            seen["large"] += 1
        return x * seen["large"]

    return fn


def updates_its_statistics():
    norm = nn.BatchNorm1d(1, affine=False)
    return lambda x: norm(x[:, None]) + norm.running_mean


def writes_through_data():
    total = torch.zeros(5000)
    return lambda x: x + total.data.add_(1)[0]


def draws_from_python():
    random.seed(1)
    return lambda x: x * 2 if random.random() < 0.2 else x


def draws_from_numpy():
    np.random.seed(1)
    return lambda x: x + np.random.rand()


def draws_from_its_own_generators():
    generator, rng = torch.Generator().manual_seed(1), np.random.default_rng(1)
    return lambda x: x + rng.normal() + torch.rand(3, generator=generator)


def makes_a_generator():
    return lambda x: x + torch.rand(3, generator=torch.Generator())


def seeds_torch():
    return lambda x: (torch.manual_seed(3), x + torch.rand(3))[1]


@pytest.mark.parametrize(
    "make",
    [
        counts_in_a_closure, counts_in_a_global, counts_in_a_method, counts_with_an_iterator,
        counts_on_a_rare_path, updates_its_statistics, writes_through_data, draws_from_python,
        draws_from_numpy, draws_from_its_own_generators, makes_a_generator, seeds_torch,
    ],
)  # fmt: skip
def test_impure_function_loops_locally_and_is_refused_remotely(make):
    expected = loop(make(), examples() * 2)
    batched = plan(make())
    assert_same(batched.map(examples()) + batched.map(examples()), expected)
    assert batched.tier == "loop"
    with pytest.raises(ImpureError, match="Serve it by name"):
        Paths(make()).route(examples()[-1])


def test_clock_is_read_for_each_example():
    batched = plan(lambda x: time.perf_counter_ns())
    assert len(set(batched.map(examples()))) == 8
    assert "reads the clock at test_purity.py" in batched.explain()


def test_output_happens_once_per_example(capsys):
    plan(lambda x: print("seen") or x).map(examples())
    assert capsys.readouterr().out == "seen\n" * 8


def test_chance_on_an_unwatched_path_keeps_a_function_off_vmap():
    def fn(x):
        while x.abs().sum() > 0.01:
            x = x / 2
        return x + sum(np.random.rand() for _ in "ab") if x[0] > 0 else x

    results = plan(fn).map([-torch.ones(3)] + [torch.ones(3)] * 5)
    assert len({float(result[0]) for result in results}) == 6


def test_state_set_by_the_first_example_lands_in_the_function_itself():
    class Centred(nn.Module):
        def __init__(self):
            super().__init__()
            self.origin = None

        def forward(self, x):
            if self.origin is None:
                self.origin = x.clone()
            return x - self.origin

    module = Centred()
    assert_same([plan(module).map([x])[0] for x in examples()], loop(Centred(), examples()))
    assert_same(module.origin, examples()[0])


def test_weight_recomputed_on_every_call_is_not_impurity():
    layer = nn.utils.spectral_norm(nn.Linear(3, 2)).eval()
    batched = plan(layer)
    assert_same(batched.map(examples()), loop(layer, examples()))
    assert batched.tier == "plan"


def test_cache_never_keeps_a_stand_in():
    table = functools.cache(lambda scale: torch.arange(3.0) * scale)
    given = [(x, index / 4) for index, x in enumerate(examples(30))]
    assert_same(plan(lambda x, s: x * table(s)).map(given), [x * torch.arange(3.0) * s for x, s in given])
    assert_same(table(7.0), torch.arange(3.0) * 7)


def test_table_built_on_first_use_is_not_impurity():
    class Lazy(nn.Module):
        table = None

        def forward(self, x):
            if self.table is None:
                self.table = torch.arange(3.0)
            return x * self.table

    batched = plan(Lazy())
    assert_same(batched.map(examples()), loop(Lazy(), examples()))
    assert batched.tier == "plan"


def doubles_in_place(x):
    x[1:] *= 2
    return x.sum()


@pytest.mark.parametrize("tier", ["auto", "vmap", "loop"])
def test_writes_to_arguments_land_once(tier):
    given, expected = examples(), examples()
    assert_same(plan(doubles_in_place, tier=tier).map(given), loop(doubles_in_place, expected))
    assert_same(given, expected)
    stacked = torch.stack(examples())
    plan(doubles_in_place, tier=tier)(stacked)
    assert_same(list(stacked), expected)


def test_one_tensor_given_several_times_is_written_each_time():
    assert_same(plan(doubles_in_place).map([torch.ones(3)] * 3), loop(doubles_in_place, [torch.ones(3)] * 3))


@pytest.mark.parametrize(
    "fn",
    [
        lambda d: d.pop("x"),
        lambda d: d.update(x=d["x"].relu()),
        lambda d: d.update(n=d["n"] + 1),
        lambda d: d["x"].unsqueeze_(0),
    ],
)
def test_change_to_an_argument_s_structure_lands(fn):
    given, expected = ([{"x": x.clone(), "n": 1} for x in examples()[::-1]] for _ in range(2))
    assert_same(plan(fn).map(given), loop(fn, expected))
    assert_same(given, expected)


def test_tier_plan_raises_where_it_cannot_be_had():
    with pytest.raises(CaptureError, match=r"NumPy at test_purity\.py"):
        plan(lambda x: np.sort(x.numpy()), tier="plan").map(examples())


def test_what_the_garbage_collector_runs_is_not_the_functions_doing():
    def littering(x):
        return x * len(list(map(list, [()] * 5000)))

    gc.callbacks.append(lambda phase, info: time.perf_counter())
    try:
        batched = plan(littering, tier="plan")
        assert_same(batched.map(examples()), loop(littering, examples()))
    finally:
        gc.callbacks.pop()

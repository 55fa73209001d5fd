"""Every form that a stage may take gives what the loop gives."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from tests.oracle import assert_same, loop
from torch import nn

from abreast_engine import plan
from abreast_engine.planning import choosing, pipeline
from abreast_engine.planning.cpu import compiler, tuning


@pytest.fixture
def last_candidate_wins(monkeypatch):
    monkeypatch.setattr(
        choosing.Contest,
        "run",
        lambda self, candidates, size, *args: candidates[
            self.winners.setdefault(size.bit_length(), len(candidates) - 1)
        ](*args),
    )


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ABREAST_CACHE_DIR", str(tmp_path))
    compiler.compiler.cache_clear()
    return tmp_path / "stages"


def test_contest_picks_the_faster_at_each_size(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def taking(cost):
        return lambda size: clock.append(clock.pop() + cost(size))

    contest, candidates = choosing.Contest(), [taking(lambda size: size), taking(lambda size: 50 + size / 2)]
    for size in (4, 1000) * 20:
        contest.run(candidates, size, size)
    assert contest.winners == {(4).bit_length(): 0, (1000).bit_length(): 1}


@pytest.mark.parametrize("activation", [F.relu, F.gelu, F.silu, torch.tanh])
def test_both_kernels_of_a_layer_keep_nan(activation):
    torch.manual_seed(0)
    conv, linear = nn.Conv2d(3, 3, 3, padding=1), nn.Linear(7, 7)

    def fn(x):
        return activation(linear(x)), activation(conv(x[None]) + x[None]), linear(x.sin()) + x

    examples = list(torch.randn(3, 3, 5, 7))
    examples[1][0, 0, 0] = torch.nan
    batched = plan(fn)
    for _ in range(4):  # the kernels take turns while they are being timed
        assert_same(batched.map(examples), loop(fn, examples))


@pytest.mark.parametrize(
    ("amounts", "value", "folds"),
    [
        ((2, 2, 1, 1), 0, True),
        ((1, 1), 0, True),
        ((0, 0, 0, 0), 1, True),
        ((0, 1, 0, 1), 0, False),
        ((1, 1, 1, 1), 1, False),
        ((-1, -1), 0, False),
        ((1, -1), 0, False),
    ],
)
def test_borders_of_zeros_fold_into_a_convolution(amounts, value, folds):
    conv = nn.Conv2d(3, 4, 3, stride=2, padding=(0, 1))

    def fn(x):
        return conv(F.pad(x[None], amounts, value=value))

    examples, batched = list(torch.randn(3, 3, 6, 7)), plan(fn)
    assert_same(batched.map(examples), loop(fn, examples))
    assert ("constant_pad_nd" not in batched.explain()) == folds


@pytest.mark.usefixtures("last_candidate_wins")
def test_fused_stage_keeps_the_law_and_is_cached(cache, monkeypatch):
    monkeypatch.setattr(tuning.TunedStage, "_variant_key", lambda self, bucket: (True, True))
    table, linear = torch.randn(9, 8), nn.Linear(8, 8)

    def make(scale):
        return lambda x, k: (linear(x).relu() + table[k] * scale).sin().cumsum(0)

    fn = make(torch.tensor(2.0))
    examples = [(torch.randn(8), torch.tensor(k % 9)) for k in range(12)]
    batched = plan(fn)
    batched.warm(examples)
    assert "fused by Inductor" in batched.explain()
    examples[2][0][3] = torch.nan
    for some in (examples, examples[2:3], [*examples[:11], (torch.ones(8), torch.tensor(9))]):
        assert_same(batched.map(some, return_exceptions=True), loop(fn, some))

    compiler.compiler.cache_clear()
    monkeypatch.setenv("CXX", "no-such-compiler")
    other = plan(make(torch.tensor(3.0)))
    other.warm(examples)
    assert "fused by Inductor" in other.explain()
    assert_same(other.map(examples), loop(make(torch.tensor(3.0)), examples))


@pytest.mark.usefixtures("last_candidate_wins")
def test_batch_innermost_layout_keeps_the_law():
    def fn(x):
        offsets = x[None] - x[:, None]
        return (offsets * offsets.square().sum(-1, keepdim=True).exp()).sum(0), x.flatten().flip(0)

    batched = plan(fn)
    for xs in torch.rand(7, 5, 4, 3):
        assert_same(batched.map(xs), loop(fn, xs))
        assert all(result.is_contiguous() for result in batched(xs))


def test_lanes_keep_the_law_and_the_thread_count(monkeypatch):
    monkeypatch.setattr(pipeline, "_LEAST_FOR_LANES", 0)
    table, linear, before = torch.randn(9, 8), nn.Linear(8, 8), torch.get_num_threads()

    def fn(ids):
        return linear(table[ids]).cumsum(0)

    examples = [torch.randint(9, (length,)) for length in range(2, 20)] + [torch.tensor([1, 99, 2])]
    torch.set_num_threads(2)
    try:
        assert_same(plan(fn).map(examples, return_exceptions=True), loop(fn, examples))
        assert any(thread.name.startswith("abreast-lane") for thread in threading.enumerate())
        with ThreadPoolExecutor(1) as new_thread:
            assert torch.get_num_threads() == new_thread.submit(torch.get_num_threads).result() == 2
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("obstacle", ["no compiler", "time limit"])
def test_plan_runs_when_compiling_fails(obstacle, cache, monkeypatch):
    if obstacle == "no compiler":
        monkeypatch.setenv("CXX", "no-such-compiler")
    else:
        monkeypatch.setattr(compiler, "WALL_SECONDS", 0.2)
    batched, xs = plan(lambda x: (x * len(obstacle)).sin() + x), torch.randn(5, 3)
    batched.warm(xs)
    assert_same(batched(xs), (xs * len(obstacle)).sin() + xs)
    assert "fused" not in batched.explain()
    assert not os.listdir(cache)


def test_small_job_starts_no_compiler(cache):
    plan(lambda x: (x * 5).cos() - x).map(list(torch.randn(10, 3)))
    assert not cache.exists()


def test_wrong_library_is_dropped(monkeypatch, last_candidate_wins):
    class Wrong(tuning.Fused):
        def __init__(self, *args, **kwargs):
            self.library = compiler.Future()
            self.library.set_result(None)

        def bound(self):
            return lambda sizes, x: [x]

    monkeypatch.setattr(tuning, "Fused", Wrong)
    batched, xs = plan(lambda x: (x * 6).cos() - x), torch.randn(5, 3)
    batched.warm(xs)
    assert_same(batched(xs), (xs * 6).cos() - xs)

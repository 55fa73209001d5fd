"""The stacked call, who owns results, and how much is captured."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from tests.oracle import assert_same, loop
from torch import nn

from abreast_engine import plan
from abreast_engine.planning import tiers
from abreast_engine.planning.pipeline import Pipeline

torch.manual_seed(0)
MODEL = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 3))
TABLE = torch.randn(5, 2)


def stacked_loop(fn, xs):
    return torch.stack(loop(fn, xs)).detach()


@pytest.mark.parametrize("fn", [MODEL, lambda x: x.exp() if x[0] > 0 else -x])
def test_one_plan_serves_every_batch_size(fn):
    batched = plan(fn)
    for size in (5, 1, 2, 5, 5, 1, 1, 300, 300):
        xs = torch.randn(size, 4)
        assert_same(batched(xs), stacked_loop(fn, xs))
    assert batched.explain().count("path ") <= 2


def test_batch_larger_than_a_buffer_keeps_its_order():
    xs = torch.randn(700, 4096)
    assert_same(plan(lambda x: x.flip(0) + 1)(xs), xs.flip(1) + 1)


def test_empty_batches():
    assert plan(MODEL)(torch.zeros(0, 4)).shape == (0, 3)
    assert plan(MODEL).map([]) == []


def test_nests_arrays_and_shared_values():
    xs, arrays = torch.randn(3, 4), np.arange(6.0).reshape(3, 2)
    result = plan(lambda d, s: {"y": d["x"] * s, "a": d["a"], "n": s + 1})({"x": xs, "a": arrays}, 2)
    assert_same(result, {"y": xs * 2, "a": arrays, "n": torch.full((3,), 3)})


def test_error_is_raised_after_the_call_has_become_routine():
    batched = plan(lambda k: TABLE[k])
    for _ in range(3):
        assert_same(batched(torch.tensor([1, 4])), TABLE[[1, 4]])
    with pytest.raises(IndexError, match="index 7 is out of bounds"):
        batched(torch.tensor([1, 7]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(2, 4), torch.ones(3, 4)), "same number of examples"),
        ((torch.ones(3, 3).tril(),) * 2, "differ in"),
    ],
)
def test_what_cannot_be_stacked_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        plan(lambda x, y: x[y > 0])(*arguments)


@pytest.mark.parametrize("tier", ["auto", "vmap", "loop"])
def test_results_own_their_memory(tier):
    def fn(x):
        y = MODEL(x)
        return x, x[1:], y, y, y[:1], y.expand(2, 3), TABLE

    batched, xs = plan(fn, tier=tier), torch.randn(3, 4, requires_grad=True)
    tensors = [x for result in (*batched.map(xs), batched(xs), batched(xs), batched(xs)) for x in result]
    assert len({x.untyped_storage().data_ptr() for x in (*tensors, xs, TABLE)}) == len(tensors) + 2
    assert all(x.untyped_storage().nbytes() == x.nbytes for x in tensors)
    assert not any(x.requires_grad or x.is_inference() for x in tensors)


def test_stream_of_new_shapes_stops_being_captured():
    def fn(x):
        return x.sum() / float(x.shape[0])

    examples = [torch.randn(length) for length in range(1, 60)] * 2
    batched = plan(fn)
    assert_same(batched.map(examples), loop(fn, examples))
    assert batched.explain().count("path ") == tiers.MAX_FIXED_LENGTHS + 1


def test_batch_is_halved_when_memory_runs_out(monkeypatch):
    run, sizes = Pipeline.run, []

    def run_if_small(self, groups):
        sizes.append(sum(group.count for group in groups))
        if sizes[-1] > 10:
            raise torch.OutOfMemoryError
        return run(self, groups)

    monkeypatch.setattr(Pipeline, "run", run_if_small)
    xs = torch.randn(40, 4)
    assert_same(plan(MODEL)(xs), stacked_loop(MODEL, xs))
    assert sizes == [40, 20, 10, 10, 20, 10, 10]


def test_pipeline_that_disagrees_with_its_program_is_dropped(monkeypatch):
    run = Pipeline.run
    monkeypatch.setattr(
        Pipeline, "run", lambda *args: [(groups, [x + 1 for x in xs]) for groups, xs in run(*args)]
    )
    batched, xs = plan(lambda x: x.sin() * 17), torch.randn(4, 3)
    assert_same(batched(xs), xs.sin() * 17)
    assert "another result" in batched.explain()


def test_op_without_a_rule_is_named_with_its_line():
    @torch.library.custom_op("abreast_tests::planned_triple", mutates_args=())
    def triple(x: torch.Tensor) -> torch.Tensor:
        return x * 3

    triple.register_fake(torch.empty_like)
    batched, xs = plan(lambda x: triple(x) + 1), torch.randn(4, 3)
    assert_same(batched(xs), xs * 3 + 1)
    assert "planned_triple" in batched.explain().partition("under eager vmap")[2]
    assert "test_calls.py" in batched.explain()


def test_threads_plan_and_call_one_module_at_once():
    def work(seed):
        xs = torch.randn(seed + 2, 4, generator=torch.Generator().manual_seed(seed))
        return plan(lambda x: MODEL(x) + seed)(xs), MODEL(xs) + seed

    with ThreadPoolExecutor(4) as threads:
        for actual, expected in threads.map(work, range(12)):
            assert_same(actual, expected)


def test_caller_s_modes_do_not_reach_the_function():
    xs = torch.randn(3, 4)
    with torch.inference_mode(), torch.autocast("cpu"):
        result = plan(MODEL)(xs)
    assert_same(result, stacked_loop(MODEL, xs))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_a_result_of_another_layout_does_not_fail_its_batch():
    x = torch.randn(3)
    plain, packed = plan(lambda x: x * 2).map([x, x.to_mkldnn()])
    assert_same([plain, packed.to_dense()], [x * 2, x * 2])

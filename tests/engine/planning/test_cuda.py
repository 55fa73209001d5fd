"""Plans on a real GPU."""

import pytest
import torch
import torch.nn.functional as F
from tests.engine.planning import test_law, test_segments
from tests.oracle import assert_same, loop
from torch import nn

from abreast_engine import plan

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.mark.parametrize("name", [*test_law.FIXED_SHAPE, *test_law.RAGGED])
def test_function_with_weights_on_the_host(name):
    fn = (test_law.FIXED_SHAPE | test_law.RAGGED)[name]
    examples = test_law.sequences() if name in test_law.RAGGED else test_law.vectors()
    batched = plan(fn, device="cuda")
    for _ in range(4):
        assert_same(batched.map(examples, return_exceptions=True), loop(fn, examples))
    assert "another result" not in batched.explain()


@pytest.mark.parametrize("name", test_segments.FUNCTIONS)
def test_packed_by_example(name):
    test_segments.check(test_segments.FUNCTIONS[name], test_segments.sequences(), "cuda")


def test_bad_edge_fails_alone():
    test_segments.check(test_segments.message_passing, test_segments.graphs(), "cuda")


@pytest.mark.parametrize("tier", ["auto", "vmap", "loop"])
def test_bad_index_fails_alone_with_weights_on_the_gpu(tier):
    table = torch.randn(10, 4, device="cuda")
    examples = [torch.tensor([index, 1]) for index in (10, 2, 3, -1, 4, 5)]
    results = plan(lambda ids: F.embedding(ids, table), device="cuda", tier=tier).map(examples, True)
    assert [type(results[row]) for row in (0, 3)] == [IndexError] * 2
    assert_same([results[row] for row in (1, 2, 4, 5)], [table.cpu()[examples[row]] for row in (1, 2, 4, 5)])


def test_cuda_graphs_serve_every_batch_size_in_full_precision():
    model = nn.Sequential(nn.Conv2d(32, 32, 3), nn.ReLU(), nn.Flatten(0), nn.Linear(32 * 36, 4))
    batched = plan(model, device="cuda")
    batches = [torch.randn(size, 32, 8, 8) for size in (8, 8, 7, 8, 1, 1, 1, 7)]
    results = [batched(xs.cuda()) for xs in batches]
    assert "CUDA graphs" in batched.explain()
    assert_same([list(result.cpu()) for result in results], [loop(model, xs) for xs in batches])


@pytest.mark.parametrize("causal", [False, True])
def test_packed_attention_keeps_examples_apart(causal):
    def fn(x):
        heads = x.view(1, -1, 2, 16).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads * 2, heads + 1, is_causal=causal)

    examples = [torch.randn(length, 32) for length in (3, 70, 3, 9, 130, 2)]
    examples[3][:] = torch.nan
    batched = plan(fn, device="cuda")
    results = batched.map(examples)
    del results[3], examples[3]
    assert_same(results, loop(fn, examples))
    assert "packed attention" in batched.explain()
